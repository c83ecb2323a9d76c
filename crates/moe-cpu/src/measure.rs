//! The processor's peak rate: the matmul's instruction, on registers alone.

use std::hint::black_box;
use std::time::{Duration, Instant};

use moe_core::contract::Measure;
use moe_core::{DType, Result};

use crate::Cpu;
use crate::matmul::kernel::{MAX_STRIP, MAX_VECTORS};
use crate::simd::{Simd, with_simd};

const ROUNDS: usize = 1 << 22;

/// Returns the FLOPs done.
#[inline(always)]
fn spin<S: Simd, const PAIRS: bool>(simd: S) -> usize {
    // As an f32 and as a pair of bf16 alike, an ordinary small number.
    let factor = simd.splat(black_box(f32::from_bits(0x3c13_3c57)));
    // As many sums as the micro-kernel has, which the compiler cannot know to be equal.
    let (mut sums, count) = ([factor; MAX_STRIP * MAX_VECTORS], S::STRIP * MAX_VECTORS);
    for sum in &mut sums[..count] {
        *sum = simd.splat(black_box(0.0));
    }
    for _ in 0..ROUNDS {
        for sum in &mut sums[..count] {
            *sum = match PAIRS {
                true => simd.dot_pairs(factor, factor, *sum),
                false => simd.multiply_add(factor, factor, *sum),
            };
        }
    }
    for &sum in &sums[..count] {
        black_box(sum);
    }
    (2 << u8::from(PAIRS)) * ROUNDS * count * S::LANES
}

#[inline(always)]
fn spin_on<S: Simd>(simd: S, dtype: DType) -> usize {
    if S::HAS_PAIRS && dtype == DType::BF16 { spin::<S, true>(simd) } else { spin::<S, false>(simd) }
}

impl Measure for Cpu {
    fn peak_flops(&self, dtype: DType) -> Result<f64> {
        let (mut flops, mut fastest) = (0, Duration::MAX);
        for _ in 0..10 {
            let start = Instant::now();
            flops = rayon::broadcast(|_| with_simd!(self, |simd| spin_on(simd, dtype))).into_iter().sum();
            fastest = fastest.min(start.elapsed());
        }
        Ok(flops as f64 / fastest.as_secs_f64())
    }
}
