//! A matmul as the kernels take it.

use std::ops::Range;

use moe_core::contract::{Device, Runs};
use moe_core::{Activation, Result, View, Weights};

use super::Side;
use super::weights::Quantized;
use crate::launch::operand::BINDING_ALIGNMENT;
use crate::{Wgpu, unsupported};

/// One grouped matmul, as tiles.wgsl describes it. It writes only the rows that belong to a group.
#[derive(Clone)]
pub(crate) struct Problem<'a> {
    pub(super) op: &'static str,
    pub(super) out: View<'a, Wgpu>,
    /// As they are stored, with their names.
    pub(super) factors: [(&'static str, View<'a, Wgpu>); 2],
    /// Set if the second is the codes of quantised weights.
    pub(super) quantized: Option<Quantized<'a>>,
    /// Set if the first is the codes of FP8 rows.
    pub(super) row_scales: Option<View<'a, Wgpu>>,
    pub(super) is_weight_gradient: bool,
    pub(super) is_right_transposed: bool,
    pub(super) runs: Runs<'a, Wgpu>,
    pub(super) gathered: Side,
    pub(super) local: Range<usize>,
    pub(super) bias: Option<View<'a, Wgpu>>,
    pub(super) add: bool,
    pub(super) activation: Option<Activation>,
    /// An output for the values before the activation, which are saved for backward.
    pub(super) pre_activation: Option<View<'a, Wgpu>>,
}

pub(super) fn is_transposed(matrices: View<'_, Wgpu>) -> bool {
    matches!(*matrices.layout().strides(), [_, 1, stride] if stride != 1)
}

/// How many of `matrices` fit one binding, but at least one. If they are interleaved, they are not to be split.
pub(crate) fn matrices_per_binding(wgpu: &Wgpu, matrices: View<'_, Wgpu>) -> usize {
    let matrix_bytes = matrices.layout().strides()[0].saturating_mul(matrices.dtype().size()) as u64;
    let room =
        wgpu.context.limits.max_storage_buffer_binding_size.min(u32::MAX.into()) - BINDING_ALIGNMENT as u64;
    let are_apart =
        matrices.layout().strides().iter().all(|&stride| stride <= matrices.layout().strides()[0]);
    room.checked_div(matrix_bytes).filter(|_| are_apart).map_or(usize::MAX, |count| count.max(1) as usize)
}

impl<'a> Problem<'a> {
    /// Rows times weights, plus a bias if there is one.
    pub fn projection(
        op: &'static str,
        [out, x]: [View<'a, Wgpu>; 2],
        weights: Weights<'a, Wgpu>,
        bias: Option<View<'a, Wgpu>>,
        runs: Runs<'a, Wgpu>,
    ) -> Result<Self> {
        let (stored, quantized, is_right_transposed) = match weights {
            Weights::Dense(weights) if is_transposed(weights) => (weights.transpose(1, 2)?, None, true),
            Weights::Dense(weights) => (weights, None, false),
            Weights::Packed(packed) => {
                let (codes, quantized) = Quantized::of(op, packed)?;
                (codes, Some(quantized), packed.is_transposed())
            }
            _ => return Err(unsupported(op, "these weights")),
        };
        Ok(Self {
            op,
            out,
            factors: [("x", x), ("weights", stored)],
            quantized,
            row_scales: None,
            is_weight_gradient: false,
            is_right_transposed,
            runs,
            gathered: Side::Left,
            local: 0..runs.count(),
            bias,
            add: false,
            activation: None,
            pre_activation: None,
        })
    }

    pub fn activated(self, activation: Activation, pre_activation: Option<View<'a, Wgpu>>) -> Self {
        Self { activation: Some(activation), pre_activation, ..self }
    }

    /// Takes as many groups at a time as have their matrices in one binding, which spares the kernel a choice of pages.
    pub fn run(&self, wgpu: &'a Wgpu) -> Result<()> {
        let matrices = if self.is_weight_gradient { self.out } else { self.factors[1].1 };
        let at_once = matrices_per_binding(wgpu, matrices);
        let run_from = |first: usize| {
            let (count, mut part) = (at_once.min(self.local.len() - first), self.clone());
            part.local = self.local.start + first..self.local.start + first + count;
            part.bias = self.bias.map(|bias| bias.narrow(0, first, count)).transpose()?;
            if let Some(quantized) = &mut part.quantized {
                quantized.scales = quantized.scales.narrow(0, first, count)?;
            }
            *(if self.is_weight_gradient { &mut part.out } else { &mut part.factors[1].1 }) =
                matrices.narrow(0, first, count)?;
            part.launch(wgpu)
        };
        wgpu.batch(|| (0..self.local.len().max(1)).step_by(at_once).try_for_each(run_from))
    }
}
