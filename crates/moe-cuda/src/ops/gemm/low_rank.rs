//! Products with a LoRA adapter's term. The Hopper GEMM sums it as more steps of the same reduction, and the GEMMs for
//! quantised weights add it before their epilogue.

use moe_core::contract::{LoraMatmulRequest, LowRank, MatmulRequest, Runs};
use moe_core::{Activation, Result, View, Weights};

use super::tensor_map::{BOX_COLUMNS, Tensor};
use super::{Gemm, Product};
use crate::Cuda;
use crate::jit::cuda_struct;
use crate::ops::arguments::{Arguments, Matrix};

cuda_struct! {
    /// A rank of zero says that there is none.
    #[derive(Default)]
    pub(super) struct LowRankTerm {
        reduced: Matrix,
        expand: Matrix,
        group_stride: i64,
        pub rank: i32,
    }
}

impl Product {
    /// The whole of `request`, if one kernel takes it. Its results may go through an `activation` into that view, and
    /// the request's output is then the pre-activation.
    pub fn adapted(
        cuda: &Cuda,
        request: &LoraMatmulRequest<'_, Cuda>,
        activation: Option<(View<'_, Cuda>, Activation)>,
    ) -> Result<Option<Self>> {
        let (arguments, MatmulRequest { out, x, weights, runs, local, bias, .. }) =
            (cuda.arguments("experts"), &request.product);
        if !matches!(weights, Weights::Dense(_) | Weights::Packed(_) | Weights::Repacked(_)) {
            return Ok(None);
        }
        let results = activation.map_or(out.view(), |(results, _)| results);
        let mut product = Self::projection(arguments, [results, *x], *weights, *bias, *runs, local.clone())?;
        if let Some((_, activation)) = activation {
            product = product.activated(arguments, activation, Some(out.view()))?;
        }
        if !product.suits_quantized_gemm(cuda) {
            return product.on_hopper_with((cuda, arguments), request.low_rank.as_ref());
        }
        let Some(term) = &request.low_rank else { return Ok(Some(product)) };
        let Some(own) = product.term_as_product(arguments, term)? else { return Ok(None) };
        let Gemm { x: reduced, weights: expand, group_stride, inputs: rank, .. } = own.problem;
        product.term = LowRankTerm { reduced, expand, group_stride, rank };
        Ok((reduced.aligned != 0 && expand.aligned != 0 && rank % 8 == 0).then_some(product))
    }

    /// This product with any `term`, if the Hopper GEMM takes both.
    pub fn on_hopper_with(
        mut self,
        (cuda, arguments): (&Cuda, Arguments<'_>),
        term: Option<&LowRank<'_, Cuda>>,
    ) -> Result<Option<Self>> {
        if !self.can_run_on_hopper(cuda) {
            return Ok(None);
        }
        let Some(term) = term else { return Ok(Some(self)) };
        let Some(own) = self.term_as_product(arguments, term)? else { return Ok(None) };
        let (operands, more_inputs) =
            (own.operands(), own.problem.inputs.saturating_add(2 * BOX_COLUMNS as i32));
        self.term_operands = Some(operands);
        let fits = self.problem.inputs.checked_add(more_inputs).is_some();
        Ok((fits && operands.iter().all(Tensor::suits_tma)).then_some(self))
    }

    /// `None` unless the term has the form of this product, and the dtype of its rows.
    fn term_as_product(&self, arguments: Arguments<'_>, term: &LowRank<'_, Cuda>) -> Result<Option<Self>> {
        let &LowRank { reduced, expand, groups, .. } = term;
        // Only the operands of this product are used, so any matrix with its rows can stand for its output.
        let (runs, all) = (Runs::Groups(groups), 0..groups.count());
        let mut own = Self::projection(arguments, [reduced; 2], expand.into(), None, runs, all)?;
        (own.problem.outputs, own.variant.activation) = (self.problem.outputs, self.variant.activation);
        Ok((own.variant.form == self.variant.form && own.dtypes[1..] == [self.dtypes[1]; 2]).then_some(own))
    }
}
