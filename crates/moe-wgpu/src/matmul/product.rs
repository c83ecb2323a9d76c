//! A matmul as the kernels take it.

use std::ops::Range;

use moe_core::contract::{Device, Runs};
use moe_core::{Activation, Packed, Packing, Result, View, Weights};

use super::Side;
use crate::operand::{BINDING_ALIGNMENT, has_quads};
use crate::permute::as_words;
use crate::{Wgpu, unsupported};

/// Those that the shaders know.
const PACKINGS: [Packing; 5] = [Packing::Mxfp4, Packing::Q8_0, Packing::Q4K, Packing::Q6K, Packing::Fp8];

/// The problem of tiles.wgsl. It writes only the rows that belong to a group.
#[derive(Clone)]
pub(crate) struct Product<'a> {
    pub(super) op: &'static str,
    pub(super) out: View<'a, Wgpu>,
    /// As they are stored, with their names.
    pub(super) factors: [(&'static str, View<'a, Wgpu>); 2],
    /// Set if the second is the codes of packed weights.
    pub(super) scales: Option<Scales<'a>>,
    pub(super) is_weight_gradient: bool,
    pub(super) is_right_turned: bool,
    pub(super) runs: Runs<'a, Wgpu>,
    pub(super) gathered: Side,
    pub(super) local: Range<usize>,
    pub(super) bias: Option<View<'a, Wgpu>>,
    pub(super) add: bool,
    pub(super) activation: Option<Activation>,
    /// For the results as they are before the activation.
    pub(super) kept: Option<View<'a, Wgpu>>,
}

#[derive(Clone, Copy)]
pub(super) struct Scales<'a> {
    pub(super) view: View<'a, Wgpu>,
    /// The constant of packed.wgsl, or none for the FP8 of dense.wgsl.
    pub(super) packing_code: Option<u32>,
    pub(super) rows_per_scale: usize,
}

impl<'a> Scales<'a> {
    /// And the codes, as the shader takes them.
    fn of(op: &'static str, packed: Packed<'a, Wgpu>) -> Result<(View<'a, Wgpu>, Self)> {
        let code = PACKINGS
            .iter()
            .position(|&known| known == packed.packing())
            .ok_or_else(|| unsupported(op, "this packing"))?;
        let (words, is_fp8) =
            (as_words(packed.codes()).filter(|&words| has_quads(words)), packed.packing() == Packing::Fp8);
        // The core's rules leave only FP8, and weights without elements, with no such words.
        let packing_code = (words.is_some() || !is_fp8).then_some(code as u32);
        let scales = Self { view: packed.scales(), packing_code, rows_per_scale: packed.rows_per_scale() };
        Ok((words.unwrap_or(packed.codes()), scales))
    }
}

pub(super) fn is_transposed(matrices: View<'_, Wgpu>) -> bool {
    matches!(*matrices.layout().strides(), [_, 1, stride] if stride != 1)
}

impl<'a> Product<'a> {
    /// Rows times weights, plus a bias if there is one.
    pub fn projection(
        op: &'static str,
        [out, x]: [View<'a, Wgpu>; 2],
        weights: Weights<'a, Wgpu>,
        bias: Option<View<'a, Wgpu>>,
        runs: Runs<'a, Wgpu>,
    ) -> Result<Self> {
        let (stored, scales, is_right_turned) = match weights {
            Weights::Dense(weights) if is_transposed(weights) => (weights.transpose(1, 2)?, None, true),
            Weights::Dense(weights) => (weights, None, false),
            Weights::Packed(packed) => {
                let (codes, scales) = Scales::of(op, packed)?;
                (codes, Some(scales), packed.is_transposed())
            }
            _ => return Err(unsupported(op, "these weights")),
        };
        Ok(Self {
            op,
            out,
            factors: [("x", x), ("weights", stored)],
            scales,
            is_weight_gradient: false,
            is_right_turned,
            runs,
            gathered: Side::Left,
            local: 0..runs.count(),
            bias,
            add: false,
            activation: None,
            kept: None,
        })
    }

    pub fn activated(self, activation: Activation, kept: Option<View<'a, Wgpu>>) -> Self {
        Self { activation: Some(activation), kept, ..self }
    }

    /// Takes as many groups at a time as have their matrices in one binding, which spares the kernel a choice of pages.
    pub fn run(&self, wgpu: &'a Wgpu) -> Result<()> {
        let matrices = if self.is_weight_gradient { self.out } else { self.factors[1].1 };
        let matrix_bytes = matrices.layout().strides()[0].saturating_mul(matrices.dtype().size()) as u64;
        let room = wgpu.context.limits.max_storage_buffer_binding_size.min(u32::MAX.into())
            - BINDING_ALIGNMENT as u64;
        let are_apart =
            matrices.layout().strides().iter().all(|&stride| stride <= matrices.layout().strides()[0]);
        let at_once = room
            .checked_div(matrix_bytes)
            .filter(|_| are_apart)
            .map_or(usize::MAX, |count| count.max(1) as usize);
        let run_from = |first: usize| {
            let (count, mut part) = (at_once.min(self.local.len() - first), self.clone());
            part.local = self.local.start + first..self.local.start + first + count;
            part.bias = self.bias.map(|bias| bias.narrow(0, first, count)).transpose()?;
            if let Some(scales) = &mut part.scales {
                scales.view = scales.view.narrow(0, first, count)?;
            }
            *(if self.is_weight_gradient { &mut part.out } else { &mut part.factors[1].1 }) =
                matrices.narrow(0, first, count)?;
            part.launch(wgpu)
        };
        wgpu.batch(|| (0..self.local.len().max(1)).step_by(at_once).try_for_each(run_from))
    }
}
