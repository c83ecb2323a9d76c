//! The forward pass with adapters.

use super::{Adapter, LoraPass};
use crate::contract::{
    ExpertsInputs, LoraActivationRequest, LoraMatmulRequest, LowRank, MatmulRequest, PermuteRequest, Runs,
};
use crate::{Backend, Layout, Result, View, ViewMut};

impl<'a, B: Backend> LoraPass<'a, B> {
    /// The activation, the experts' outputs, and the rows of the second adapter's rank.
    pub(super) fn forward_scratch(&self) -> Result<Vec<Layout>> {
        let shape = self.base.shape();
        [shape.width, shape.hidden, self.ranks()[1]]
            .into_iter()
            .map(|columns| shape.rows_of(columns))
            .collect()
    }

    pub(super) fn forward(
        &self,
        out: ViewMut<'_, B>,
        [pre_activation, mut first_reduced]: [ViewMut<'_, B>; 2],
        mut scratch: Vec<ViewMut<'_, B>>,
    ) -> Result<()> {
        let (device, ExpertsInputs { x, experts, weights, routing }) = (self.base.device, self.base.inputs);
        let [activated, results, second_reduced] = scratch.as_mut_slice() else {
            unreachable!("`forward_scratch` has three layouts")
        };
        let (gathered, groups) = (Runs::Gathered(routing), Runs::Groups(routing.groups()));

        let first = MatmulRequest::new(pre_activation, x, experts.gate_up(), gathered);
        let projection = LoraMatmulRequest {
            product: MatmulRequest { bias: experts.gate_up_bias(), ..first },
            low_rank: self.reduce(self.gate_up, &mut first_reduced, x, gathered)?,
        };
        let activation = experts.activation();
        device.lora_activation(LoraActivationRequest {
            out: activated.view_mut(),
            projection,
            activation,
        })?;

        let second = MatmulRequest::new(results.view_mut(), activated.view(), experts.down(), groups);
        device.lora_matmul(LoraMatmulRequest {
            product: MatmulRequest { bias: experts.down_bias(), ..second },
            low_rank: self.reduce(self.down, second_reduced, activated.view(), groups)?,
        })?;
        device.combine(PermuteRequest::new(out, results.view(), Some(weights), routing))
    }

    /// Multiplies `rows` by the first factor of `adapter` into `reduced`. The second factor is left to the term.
    pub(super) fn reduce<'r>(
        &self,
        adapter: Option<Adapter<'a, B>>,
        reduced: &'r mut ViewMut<'_, B>,
        rows: View<'_, B>,
        runs: Runs<'_, B>,
    ) -> Result<Option<LowRank<'r, B>>>
    where
        'a: 'r,
    {
        let Some(Adapter { a, b }) = adapter else { return Ok(None) };
        self.base.device.grouped_matmul(MatmulRequest::new(reduced.view_mut(), rows, a.into(), runs))?;
        Ok(Some(LowRank { reduced: reduced.view(), expand: b, groups: self.base.inputs.routing.groups() }))
    }
}
