//! Decoding scales its sums and not its weights, which must not cost it any of the tokens' range.

use moe_cpu::{
    Cpu, DType, Groups, MatmulOptions, Packed, Packing, Result, Tensor, convert, f16, grouped_matmul_into,
};

const INPUTS: usize = 64;

/// The product of one row of Q8_0, all `code * scale`, with a row of `token`.
fn product(code: u8, scale: f32, token: f32, dtype: DType) -> Result<f32> {
    let cpu = Cpu::new();
    let codes = Tensor::from_slice(&cpu, &[code; INPUTS], &[1, 1, INPUTS])?;
    let scales = Tensor::from_slice(&cpu, &[f16::from_f32(scale); 2], &[1, 1, 2])?;
    let x = convert(&cpu, &Tensor::from_slice(&cpu, &[token; INPUTS], &[1, INPUTS])?, dtype)?;
    let (weights, groups) =
        (Packed::new(Packing::Q8_0, &codes, &scales)?, Groups::from_sizes(&cpu, &[1], 1)?);
    let mut out = Tensor::empty(&cpu, DType::F32, &[1, 1])?;
    grouped_matmul_into(&cpu, &mut out, &x, weights, &groups, MatmulOptions::new())?;
    Ok(out.to_vec::<f32>()?[0])
}

#[test]
fn huge_tokens_do_not_overflow() -> Result<()> {
    for dtype in [DType::BF16, DType::F32] {
        assert_eq!(product(64, 2f32.powi(-14), 2f32.powi(126), dtype)?, 2f32.powi(124), "{dtype}");
    }
    Ok(())
}

#[test]
fn tiny_tokens_keep_their_bits() -> Result<()> {
    let token = (1.0 + 2f32.powi(-12)) * 2f32.powi(-120);
    assert_eq!(product(1, 1024.0, token, DType::F32)?, token * 1024.0 * INPUTS as f32);
    Ok(())
}
