//! Products of quantised weights with tokens that are rounded to int8, which take the processor's dot product of bytes.
//!
//! Weights are read as they are stored, and unpacked into bytes with a scale and an offset for each *group* of 16 or 32.
//! The [`tokens`] were rounded before. Each group then adds
//!
//! `weights' scale * token's scale * dot(codes, codes) + weights' offset * sum of the token's rounded values`
//!
//! to an f32 accumulator. Both kernels give a lane a whole group, so that no sum across lanes comes before that step.
//! In the [`gemv`] the lanes are the groups of one row, which is unpacked in registers. In the [`gemm`] they are
//! tokens, and a few rows of [`weights`] at a time are unpacked into L1. A format may have a hand-tuned GEMV that
//! works [`across_rows`], as every interleaved one does, and on AMX the GEMM has a micro-kernel of its own.

pub(crate) mod across_rows;
#[cfg(target_arch = "x86_64")]
mod amx;
mod gemm;
mod gemv;
mod tokens;
mod weights;

use crate::Cpu;
use crate::formats::QuantizedMatrix;
use crate::gemm::{Product, Tile};
use crate::simd::Simd;
use crate::simd::byte_dot::{ByteDot, Vector, with_byte_dot};
pub(crate) use gemv::{MAX_INPUTS as MAX_GEMV_INPUTS, SpansKernel, multiply_spans};
pub(crate) use tokens::{round_blocks, round_lanes, round_rows};

/// The bytes in a lane.
const QUAD: usize = 4;

/// Computes `tile` of `product`, whose weights are quantised and not transposed.
///
/// # Safety
/// No other thread may use the tile's part of the output.
pub(crate) unsafe fn compute(cpu: &Cpu, product: &Product<'_>, tile: &Tile, buffer: &mut [f32]) {
    // SAFETY: the caller's promise.
    with_byte_dot!(cpu, |dot| unsafe {
        match gemv::suits(product) {
            true => gemv::compute(dot, product, tile, buffer),
            false => gemm::compute(dot, product, tile, buffer),
        }
    });
}

/// Whether `product` goes to the GEMM, and that takes all its inputs at once.
pub(crate) fn packs_whole_tokens(product: &Product<'_>) -> bool {
    !gemv::suits(product) && product.x.inputs() <= weights::COLUMNS
}

/// The weights of one half of `product`, and the row at which that half starts.
fn weights_of<'a>(product: &'a Product<'a>, half: usize) -> (&'a QuantizedMatrix<'a>, usize) {
    let (operand, top) = product.half(half);
    let weights =
        operand.quantized.as_ref().expect("the core allows only quantised weights with int8 activations");
    assert!(!weights.is_transposed() && weights.columns() == product.x.inputs());
    (weights, top)
}

/// `accumulator` plus one group in each lane. Each pair holds what belongs to the weights and to the token.
#[inline(always)]
fn add_group<D: ByteDot>(
    dot: D,
    integers: Vector<D>,
    [weight_scales, token_scales]: [Vector<D>; 2],
    [offsets, token_sums]: [Vector<D>; 2],
    accumulator: Vector<D>,
) -> Vector<D> {
    let simd = dot.simd();
    // The integers are the last to be ready, so they have the fewest steps ahead.
    let (scales, sum) =
        (simd.multiply(weight_scales, token_scales), simd.multiply_add(offsets, token_sums, accumulator));
    simd.multiply_add(dot.to_floats(integers), scales, sum)
}
