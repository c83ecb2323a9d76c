//! Each format through each kernel that can take it. The number of tokens and their dtype choose the kernel.

use moe_cpu::InstructionSet::*;
use moe_cpu::internal::Format;
use moe_cpu::ndarray::{Array2, Axis};
use moe_cpu::{
    Cpu, DType, Groups, MatmulOptions, Packed, Result, Tensor, array, convert, grouped_matmul_into, reference,
};

const OUTPUTS: usize = 19;
/// Longer than a block of the GEMM's reduction and than the GEMV's buffer, and a multiple of neither.
const INPUTS: usize = 1280;

fn plane(dtype: DType, length: usize, byte: fn(usize) -> usize) -> Result<Tensor<Cpu>> {
    let bytes: Vec<u8> = (0..OUTPUTS * length * dtype.size()).map(|index| byte(index) as u8).collect();
    Tensor::from_bytes(&Cpu::new(), dtype, &bytes, &[1, OUTPUTS, length])
}

fn check(cpu: &Cpu, packed: Packed<'_, Cpu>, weights: &Array2<f64>, rows: usize, dtype: DType) -> Result<()> {
    // These are exact in every dtype.
    let x = Array2::from_shape_fn((rows, weights.ncols()), |(row, input)| {
        ((row * 31 + input * 17) % 29) as f32 / 8.0 - 1.75
    });
    let (tokens, groups) = (convert(cpu, array::view(&x)?, dtype)?, Groups::from_sizes(cpu, &[rows], rows)?);
    let mut out = Array2::from_elem((rows, weights.nrows()), f32::NAN);
    grouped_matmul_into(cpu, array::view_mut(&mut out)?, &tokens, packed, &groups, MatmulOptions::new())?;

    let x = x.mapv(f64::from);
    let expected = reference::linear(x.view(), weights.view())?;
    // With bf16 tokens, the GEMM may round the weights to bf16.
    let tolerance = if dtype == DType::BF16 && rows > 8 { 1e-2 } else { 1e-4 };
    let error = ((out.mapv(f64::from) - &expected).pow2().sum() / expected.pow2().sum()).sqrt();
    assert!(error < tolerance, "{} on {cpu:?}, {rows} rows of {dtype}: off by {error}", packed.packing());
    Ok(())
}

#[test]
fn every_kernel_agrees_with_the_reference() -> Result<()> {
    let sets = [Portable, Avx2, Avx512, Avx512Bf16, Amx, Neon, NeonBf16];
    for &format in Format::ALL {
        let [(code_dtype, codes), (scale_dtype, _)] = format.packing().parts();
        // FP8 alone may end in a short block. These bytes are finite as the codes and scales of any format.
        let (blocks, missing) = (INPUTS / format.block(), if format == Format::Fp8 { 96 } else { 0 });
        let codes =
            plane(code_dtype, blocks * codes - missing, |index| index * 89 % 127 + index / 3 % 2 * 128)?;
        let scales = plane(scale_dtype, format.scale_row_length(INPUTS), |index| 58 + index * 3 % 7)?;
        let stored = Packed::new(format.packing(), &codes, &scales)?;
        for packed in [stored, stored.transpose()] {
            let weights = reference::unpack::<f64>(packed)?.index_axis_move(Axis(0), 0);
            for cpu in sets.into_iter().filter_map(|set| Cpu::with_instructions(set).ok()) {
                for rows in 1..=9 {
                    for dtype in [DType::F32, DType::F16, DType::BF16] {
                        check(&cpu, packed, &weights, rows, dtype)?;
                    }
                }
            }
        }
    }
    Ok(())
}
