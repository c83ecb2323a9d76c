//! The processor's peak rate: the matmul's instruction, on registers alone.

use std::hint::black_box;
use std::time::{Duration, Instant};

use moe_core::contract::Measure;
use moe_core::{DType, Result};

use crate::Cpu;
use crate::matmul::kernel::{MAX_STRIP, MAX_VECTORS};
use crate::simd::{Simd, with_simd};

const ROUNDS: usize = 1 << 22;
/// As an f32 and as a pair of bf16 alike, an ordinary small number.
const FACTOR: f32 = f32::from_bits(0x3c13_3c57);

/// Returns the FLOPs done.
#[inline(always)]
fn spin<S: Simd, const PAIRS: bool>(simd: S) -> usize {
    let factor = simd.splat(black_box(FACTOR));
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

/// # Safety
/// The matrix unit must be available.
#[cfg(target_arch = "x86_64")]
unsafe fn spin_matrix_unit() -> usize {
    use crate::simd::amx::{MatrixUnit, SIDE};
    let factors = [FACTOR; SIDE * SIDE];
    // SAFETY: the caller proves the unit, and `factors` fills a register.
    unsafe {
        let unit = MatrixUnit::configure();
        unit.load::<4>(factors.as_ptr(), SIDE);
        unit.load::<5>(factors.as_ptr(), SIDE);
        for _ in 0..ROUNDS / 4 {
            unit.multiply::<0, 4, 5>();
            unit.multiply::<1, 4, 5>();
            unit.multiply::<2, 4, 5>();
            unit.multiply::<3, 4, 5>();
        }
    }
    4 * ROUNDS * SIDE.pow(3)
}

#[inline(always)]
fn spin_on<S: Simd>(simd: S, dtype: DType) -> usize {
    #[cfg(target_arch = "x86_64")]
    if simd.has_matrix_unit() && dtype == DType::BF16 {
        // SAFETY: just checked.
        return unsafe { spin_matrix_unit() };
    }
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
