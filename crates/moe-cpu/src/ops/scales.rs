//! FP8 scales, from the largest finite magnitudes.

use std::sync::atomic::{AtomicU32, Ordering};

use moe_core::contract::{SCALE_BLOCK, ScalesRequest};

use crate::Cpu;
use crate::matrix::{Matrix, MatrixMut};
use crate::parallel::for_each_range;
use crate::simd::{Portable, with_simd};

/// The bits of the largest finite magnitude. Bits have the order of their magnitudes, and vectorise.
#[inline(always)]
pub(super) fn largest_finite(values: &[f32]) -> u32 {
    values.iter().fold(0, |bits, value| bits.max(if value.is_finite() { value.abs().to_bits() } else { 0 }))
}

/// The scale that brings the magnitude with these `bits` to `largest`.
#[inline(always)]
pub(super) fn scale_of(bits: u32, largest: f32) -> f32 {
    (f32::from_bits(bits) / largest).max(f32::MIN_POSITIVE)
}

pub(crate) fn scales(cpu: &Cpu, request: ScalesRequest<'_, Cpu>) {
    let ScalesRequest { out, x, whole_tensor, largest, .. } = request;
    let (out, x) = (MatrixMut::new(out), Matrix::new(x));
    let scale = |bits| [scale_of(bits, largest)];
    let overall = AtomicU32::new(0);
    for_each_range(x.rows(), x.columns() * x.dtype().size(), |rows| {
        let (mut buffer, mut highest) = ([0.0; SCALE_BLOCK], 0);
        with_simd!(cpu, |simd| for row in rows {
            for column in (0..x.columns()).step_by(SCALE_BLOCK) {
                let block = &mut buffer[..SCALE_BLOCK.min(x.columns() - column)];
                x.read(simd, row, column, block);
                let bits = largest_finite(block);
                highest = bits.max(highest);
                if !whole_tensor {
                    // SAFETY: each row is in one range, and so has one thread.
                    unsafe { out.write(simd, row, column / SCALE_BLOCK, &scale(bits)) };
                }
            }
        });
        overall.fetch_max(highest, Ordering::Relaxed);
    });
    if whole_tensor {
        // SAFETY: the other threads have finished.
        unsafe { out.write(Portable, 0, 0, &scale(overall.into_inner())) };
    }
}
