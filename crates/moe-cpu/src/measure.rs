//! The processor's peak rate: the GEMM micro-kernel's instruction, on registers alone.

use std::hint::black_box;
use std::time::{Duration, Instant};

use moe_core::contract::Measure;
use moe_core::{DType, Result};

use crate::Cpu;
use crate::gemm::micro_kernel::{MAX_MR, MAX_VECTORS};
use crate::simd::{Simd, with_simd};

const ROUNDS: usize = 1 << 22;
/// As an f32 and as a pair of bf16 alike, an ordinary small number.
const FACTOR: f32 = f32::from_bits(0x3c13_3c57);

/// Returns the FLOPs done.
#[inline(always)]
fn spin<S: Simd, const BF16_DOT: bool>(simd: S) -> usize {
    let factor = simd.splat(black_box(FACTOR));
    // As many accumulators as the micro-kernel has, which the compiler cannot know to be equal.
    let (mut accumulators, count) = ([factor; MAX_MR * MAX_VECTORS], S::MR * MAX_VECTORS);
    for accumulator in &mut accumulators[..count] {
        *accumulator = simd.splat(black_box(0.0));
    }
    for _ in 0..ROUNDS {
        for accumulator in &mut accumulators[..count] {
            *accumulator = match BF16_DOT {
                true => simd.dot_bf16(factor, factor, *accumulator),
                false => simd.multiply_add(factor, factor, *accumulator),
            };
        }
    }
    for &accumulator in &accumulators[..count] {
        black_box(accumulator);
    }
    (2 << u8::from(BF16_DOT)) * ROUNDS * count * S::LANES
}

/// # Safety
/// AMX must be available.
#[cfg(target_arch = "x86_64")]
unsafe fn spin_amx() -> usize {
    use crate::simd::amx::{Amx, SIDE};
    let factors = [FACTOR; SIDE * SIDE];
    // SAFETY: the caller proves that AMX is there, and `factors` fills a register.
    unsafe {
        let amx = Amx::configure(SIDE);
        amx.load::<4>(factors.as_ptr(), SIDE);
        amx.load::<6>(factors.as_ptr(), SIDE);
        for _ in 0..ROUNDS / 4 {
            amx.multiply::<0, 4, 6>();
            amx.multiply::<1, 4, 6>();
            amx.multiply::<2, 4, 6>();
            amx.multiply::<3, 4, 6>();
        }
    }
    4 * ROUNDS * SIDE.pow(3)
}

#[inline(always)]
fn spin_on<S: Simd>(simd: S, dtype: DType) -> usize {
    #[cfg(target_arch = "x86_64")]
    if simd.has_amx() && dtype == DType::BF16 {
        // SAFETY: just checked.
        return unsafe { spin_amx() };
    }
    if S::HAS_BF16_DOT && dtype == DType::BF16 { spin::<S, true>(simd) } else { spin::<S, false>(simd) }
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
