//! Decoding scales its sums or its tokens and not its weights, which must not cost it any of the tokens' range.

use moe_cpu::InstructionSet::*;
use moe_cpu::{
    Cpu, DType, Groups, MatmulOptions, Packed, Packing, Result, Tensor, convert, f16, grouped_matmul_into,
};

const SIDE: usize = 128;

/// Checks the product of a square of Q8_0, all `code * scale`, with a row of `token`: as stored, and transposed.
fn check(code: u8, scale: f32, token: f32, dtype: DType, expected: f32) -> Result<()> {
    let sets = [Portable, Avx2, Avx512, Avx512Bf16, Amx, Neon, NeonBf16];
    for cpu in sets.into_iter().filter_map(|set| Cpu::with_instructions(set).ok()) {
        let codes = Tensor::from_slice(&cpu, &[code; SIDE * SIDE], &[1, SIDE, SIDE])?;
        let scales = Tensor::from_slice(&cpu, &[f16::from_f32(scale); SIDE * 4], &[1, SIDE, 4])?;
        let x = convert(&cpu, &Tensor::from_slice(&cpu, &[token; SIDE], &[1, SIDE])?, dtype)?;
        let (stored, groups) =
            (Packed::new(Packing::Q8_0, &codes, &scales)?, Groups::from_sizes(&cpu, &[1], 1)?);
        for weights in [stored, stored.transpose()] {
            let mut out = Tensor::empty(&cpu, DType::F32, &[1, SIDE])?;
            grouped_matmul_into(&cpu, &mut out, &x, weights, &groups, MatmulOptions::new())?;
            let is_transposed = weights.is_transposed();
            assert_eq!(
                out.to_vec::<f32>()?,
                [expected; SIDE],
                "{dtype} on {cpu:?}, transposed: {is_transposed}"
            );
        }
    }
    Ok(())
}

#[test]
fn huge_tokens_do_not_overflow() -> Result<()> {
    for dtype in [DType::BF16, DType::F32] {
        check(64, 2f32.powi(-14), 2f32.powi(126), dtype, 2f32.powi(125))?;
        // The token times the scale is infinite.
        check(0, 1024.0, 2f32.powi(126), dtype, 0.0)?;
    }
    Ok(())
}

#[test]
fn tiny_tokens_keep_their_bits() -> Result<()> {
    let token = (1.0 + 2f32.powi(-12)) * 2f32.powi(-120);
    check(1, 1024.0, token, DType::F32, token * 1024.0 * SIDE as f32)
}
