//! The epilogue of the GEMM and the GEMV: what happens to finished accumulators.

use std::ops::Range;

use super::Product;
use crate::activation::{ActivationKernel, LINE, Line};
use crate::int8;
use crate::matrix::MatrixMut;
use crate::simd::{Simd, outlined};

/// The outputs that are activated together.
pub(crate) const CHUNK: usize = LINE;

/// An activation that results go through on their way out. If it is gated, the weights have gate and up halves.
#[derive(Clone, Copy)]
pub(crate) struct Fusion<'a> {
    pub activation: ActivationKernel,
    /// Gets the results before the activation, which the backward pass needs.
    pub saved: Option<MatrixMut<'a>>,
}

/// Adds the bias and the old output to one row's accumulators, and activates and stores them.
/// `lines` holds those of the gate half, and then as many of the up half if there is one.
///
/// # Safety
/// No other thread may use that part of the output.
#[inline(never)]
pub(crate) unsafe fn epilogue<S: Simd>(
    simd: S,
    product: &Product<'_>,
    lines: &mut [Line],
    row: usize,
    outputs: Range<usize>,
) {
    let (width, count) = (product.out.columns(), outputs.len().div_ceil(CHUNK));
    let pre_activation = product.fusion.as_ref().map_or(Some(&product.out), |fusion| fusion.saved.as_ref());
    // SAFETY: the caller's promise.
    outlined!(simd, unsafe {
        for half in 0..product.halves() {
            let accumulators = &mut lines[half * count..].as_flattened_mut()[..outputs.len()];
            let column = half * width + outputs.start;
            if let Some(bias) = &product.bias {
                bias.merge(simd, 0, column, accumulators, |result, bias| result + bias);
            }
            if product.add {
                product.out.add_to(simd, row, column, accumulators);
            }
            if let Some(out) = pre_activation {
                out.write(simd, row, column, accumulators);
            }
        }
        let Some(fusion) = &product.fusion else { return };
        let (results, ups) = lines[..product.halves() * count].split_at_mut(count);
        activate(simd.base(), &fusion.activation, results, ups);
        let results = results.as_flattened_mut();
        if product.is_int8 {
            int8::round_blocks(simd.base(), results, outputs.len());
        }
        product.out.write(simd, row, outputs.start, &results[..outputs.len()]);
    });
}

/// Replaces each line of `gates` by its activation. Without a gate, there are no `ups`.
#[inline(never)]
pub(super) fn activate<S: Simd>(simd: S, activation: &ActivationKernel, gates: &mut [Line], ups: &[Line]) {
    outlined!(
        simd,
        for (index, gates) in gates.iter_mut().enumerate() {
            *gates = activation.forward(simd, [gates, ups.get(index).unwrap_or(gates)]);
        }
    );
}
