//! Products with a LoRA adapter's term, which the Hopper GEMM sums as more steps of the same reduction.

use moe_core::contract::{LoraMatmulRequest, LowRank, MatmulRequest, Runs};
use moe_core::{Activation, Result, View, Weights};

use super::Product;
use super::tensor_map::{BOX_COLUMNS, Tensor};
use crate::Cuda;
use crate::ops::arguments::Arguments;

impl Product {
    /// The whole of `request`, if the Hopper GEMM takes it. Its results may go through an `activation` into that view,
    /// and the request's output is then the pre-activation.
    pub fn adapted(
        cuda: &Cuda,
        request: &LoraMatmulRequest<'_, Cuda>,
        activation: Option<(View<'_, Cuda>, Activation)>,
    ) -> Result<Option<Self>> {
        let (arguments, MatmulRequest { out, x, weights, runs, local, bias, .. }) =
            (cuda.arguments("experts"), &request.product);
        if !matches!(weights, Weights::Dense(_)) {
            return Ok(None);
        }
        let results = activation.map_or(out.view(), |(results, _)| results);
        let mut product = Self::projection(arguments, [results, *x], *weights, *bias, *runs, local.clone())?;
        if let Some((_, activation)) = activation {
            product = product.activated(arguments, activation, Some(out.view()))?;
        }
        product.on_hopper_with((cuda, arguments), request.low_rank.as_ref())
    }

    /// This product with any `term`, if the Hopper GEMM takes both. They must have one dtype and one form.
    pub fn on_hopper_with(
        mut self,
        (cuda, arguments): (&Cuda, Arguments<'_>),
        term: Option<&LowRank<'_, Cuda>>,
    ) -> Result<Option<Self>> {
        if !self.can_run_on_hopper(cuda) {
            return Ok(None);
        }
        let Some(&LowRank { reduced, expand, groups, .. }) = term else { return Ok(Some(self)) };
        // Only the operands of this product are used, so any matrix with its rows can stand for its output.
        let mut own = Self::projection(
            arguments,
            [reduced; 2],
            expand.into(),
            None,
            Runs::Groups(groups),
            0..groups.count(),
        )?;
        (own.problem.outputs, own.variant.activation) = (self.problem.outputs, self.variant.activation);
        let operands: [Tensor; 2] = own.operands();
        let is_alike = own.variant.form == self.variant.form && own.dtypes[1..] == self.dtypes[1..];
        let fits = self
            .problem
            .inputs
            .checked_add(own.problem.inputs.saturating_add(2 * BOX_COLUMNS as i32))
            .is_some();
        self.low_rank = Some(operands);
        Ok((is_alike && fits && operands.iter().all(Tensor::suits_tma)).then_some(self))
    }
}
