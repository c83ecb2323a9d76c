//! Each format through each kernel that can take it. The number of tokens and their dtype choose the kernel.

use moe_cpu::InstructionSet::*;
use moe_cpu::internal::Format;
use moe_cpu::ndarray::{Array2, Axis};
use moe_cpu::{
    Cpu, DType, Groups, MatmulOptions, Packed, Result, Tensor, array, bf16, convert, grouped_matmul_into,
    reference,
};

const OUTPUTS: usize = 19;
/// Longer than a block of the GEMM's reduction and than the GEMV's buffer, and a multiple of neither.
const INPUTS: usize = 1280;

fn processors() -> impl Iterator<Item = Cpu> {
    let sets = [Portable, Avx2, Avx512, Avx512Bf16, Amx, Neon, NeonBf16];
    sets.into_iter().filter_map(|set| Cpu::with_instructions(set).ok())
}

/// The codes and the scales of a matrix. These bytes are finite in any format.
fn planes(format: Format, rows: usize, columns: usize, rows_per_scale: usize) -> Result<[Tensor<Cpu>; 2]> {
    let [(code_dtype, codes), (scale_dtype, _)] = format.packing().parts();
    let (codes, scales) = (columns * codes / format.block(), format.scale_row_length(columns));
    Ok([
        plane(code_dtype, rows, codes, |index| index * 89 % 127 + index / 3 % 2 * 128)?,
        plane(scale_dtype, rows.div_ceil(rows_per_scale), scales, |index| 58 + index * 3 % 7)?,
    ])
}

fn plane(dtype: DType, rows: usize, length: usize, byte: fn(usize) -> usize) -> Result<Tensor<Cpu>> {
    let bytes: Vec<u8> = (0..rows * length * dtype.size()).map(|index| byte(index) as u8).collect();
    Tensor::from_bytes(&Cpu::new(), dtype, &bytes, &[1, rows, length])
}

/// Returns the results.
fn check(
    cpu: &Cpu,
    packed: Packed<'_, Cpu>,
    weights: &Array2<f64>,
    rows: usize,
    dtype: DType,
) -> Result<Array2<f32>> {
    // These are exact in every dtype.
    let x = Array2::from_shape_fn((rows, weights.ncols()), |(row, input)| {
        ((row * 31 + input * 17) % 29) as f32 / 8.0 - 1.75
    });
    let (tokens, groups) = (convert(cpu, array::view(&x)?, dtype)?, Groups::from_sizes(cpu, &[rows], rows)?);
    let mut out = Array2::from_elem((rows, weights.nrows()), f32::NAN);
    grouped_matmul_into(cpu, array::view_mut(&mut out)?, &tokens, packed, &groups, MatmulOptions::new())?;

    let x = x.mapv(f64::from);
    let error_against = |weights: &Array2<f64>| -> Result<f64> {
        let expected = reference::linear(x.view(), weights.view())?;
        Ok(((out.mapv(f64::from) - &expected).pow2().sum() / expected.pow2().sum()).sqrt())
    };
    let mut error = error_against(weights)?;
    if dtype == DType::BF16 && rows > 8 {
        // With bf16 tokens, the GEMM may round the weights to bf16.
        error = error.min(error_against(&weights.mapv(|weight| bf16::from_f32(weight as f32).to_f64()))?);
    }
    assert!(error < 1e-4, "{} on {cpu:?}, {rows} rows of {dtype}: off by {error}", packed.packing());
    Ok(out)
}

#[test]
fn every_kernel_agrees_with_the_reference() -> Result<()> {
    for &format in Format::ALL {
        // FP8 alone may end in a short block.
        let [codes, scales] =
            planes(format, OUTPUTS, INPUTS - if format == Format::Fp8 { 96 } else { 0 }, 1)?;
        let stored = Packed::new(format.packing(), &codes, &scales)?;
        for packed in [stored, stored.transpose()] {
            let weights = reference::unpack::<f64>(packed)?.index_axis_move(Axis(0), 0);
            for cpu in processors() {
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

#[test]
fn a_transposed_product_may_have_many_inputs_and_end_in_a_short_step() -> Result<()> {
    let shared_scales = [(Format::Fp8, 128)];
    for (format, rows_per_scale) in Format::ALL.iter().map(|&format| (format, 1)).chain(shared_scales) {
        let columns = if format == Format::Fp8 { 256 + 37 } else { 256 + format.block() };
        let [codes, scales] = planes(format, 256 + 45, columns, rows_per_scale)?;
        let packed = Packed::new(format.packing(), &codes, &scales)?.transpose();
        let weights = reference::unpack::<f64>(packed)?.index_axis_move(Axis(0), 0);
        for cpu in processors() {
            for (rows, dtype) in
                [(1, DType::F32), (1, DType::BF16), (2, DType::F16), (3, DType::BF16), (5, DType::F32)]
            {
                check(&cpu, packed, &weights, rows, dtype)?;
            }
        }
    }
    Ok(())
}

#[test]
fn a_transposed_product_has_the_same_bits_with_any_number_of_threads() -> Result<()> {
    // With one thread these columns make the widest tiles, and with three the narrowest.
    let pools = [1, 3].map(|threads| rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap());
    for format in [Format::Q4K, Format::Q8_0, Format::Q4_0, Format::Mxfp4, Format::Fp8] {
        let [codes, scales] = planes(format, 37, 4096 + 256 + format.block(), 1)?;
        let packed = Packed::new(format.packing(), &codes, &scales)?.transpose();
        let weights = reference::unpack::<f64>(packed)?.index_axis_move(Axis(0), 0);
        for (cpu, rows) in processors().flat_map(|cpu| [(cpu, 1), (cpu, 2), (cpu, 5)]) {
            let [one, three] = pools
                .each_ref()
                .map(|pool| pool.install(|| check(&cpu, packed, &weights, rows, DType::BF16)));
            assert!(one? == three?, "{format:?} on {cpu:?}, {rows} rows");
        }
    }
    Ok(())
}
