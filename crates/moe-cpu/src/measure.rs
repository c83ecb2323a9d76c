//! The processor's peak rate: the matmul's micro-kernel, on operands that stay in L1.

use std::hint::black_box;
use std::time::{Duration, Instant};

use moe_core::contract::Measure;
use moe_core::{DType, Result};

use crate::Cpu;
use crate::matmul::kernel::{Lookahead, MAX_STRIP, MAX_VECTORS, Operands, multiply};
use crate::simd::{MAX_LANES, Simd, with_simd};

const WORDS: usize = 128;
const ROUNDS: usize = 10_000;

#[repr(align(64))]
struct Aligned<T>(T);

/// Returns the FLOPs done.
#[inline(always)]
fn spin<S: Simd>(simd: S, dtype: DType) -> usize {
    // As an f32 and as a pair of bf16 alike, an ordinary small number.
    let tokens = Aligned([f32::from_bits(0x3c13_3c57); MAX_VECTORS * WORDS * MAX_LANES]);
    let mut sums = Aligned([0.0; MAX_VECTORS * MAX_STRIP * MAX_LANES]);
    let operands = Operands {
        lines: std::array::from_fn(|line| tokens.0[line * WORDS..].as_ptr()),
        step: 1,
        words: WORDS,
        panel: tokens.0.as_ptr(),
        panel_stride: WORDS * S::LANES,
        sums: sums.0.as_mut_ptr(),
        sums_strides: [S::LANES, S::STRIP * S::LANES],
        accumulate: false,
    };
    let (pairs, mut lookahead) = (S::HAS_PAIRS && dtype == DType::BF16, Lookahead::NONE);
    for _ in 0..ROUNDS {
        // SAFETY: both arrays are sized for the widest set, and pairs are used only where they exist.
        unsafe {
            if S::HAS_PAIRS && pairs {
                multiply::<S, true>(simd, black_box(operands), MAX_VECTORS, &mut lookahead);
            } else {
                multiply::<S, false>(simd, black_box(operands), MAX_VECTORS, &mut lookahead);
            }
        }
    }
    (2 << u8::from(pairs)) * ROUNDS * WORDS * MAX_VECTORS * S::LANES * S::STRIP
}

impl Measure for Cpu {
    fn peak_flops(&self, dtype: DType) -> Result<f64> {
        let (mut flops, mut fastest) = (0, Duration::MAX);
        for _ in 0..10 {
            let start = Instant::now();
            flops = rayon::broadcast(|_| with_simd!(self, |simd| spin(simd, dtype))).into_iter().sum();
            fastest = fastest.min(start.elapsed());
        }
        Ok(flops as f64 / fastest.as_secs_f64())
    }
}
