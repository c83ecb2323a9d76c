//! The experts, step by step.

use moe_core::{Activation, ActivationFormat, Result};
use ndarray::{Array2, Array3, ArrayView2, ArrayView3, s};
use num_traits::Float;

use super::{
    Fp8Matrix, Plan, activate, activate_backward, bias_gradient, combine, expect_shape, gather,
    grouped_matmul, pair_dot, round_to_int8, weight_gradient,
};

/// See [`moe_core::Experts`].
#[derive(Clone, Copy, Debug)]
pub struct Experts<'a, F> {
    projections: [ArrayView3<'a, F>; 2],
    biases: [Option<ArrayView2<'a, F>>; 2],
    activation: Activation,
    format: ActivationFormat,
}

/// The result of [`Experts::backward`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ExpertsGradients<F> {
    /// Of the tokens.
    pub x: Array2<F>,
    /// Of the routing weights.
    pub weights: Array2<F>,
    /// Of the first projection.
    pub gate_up: Array3<F>,
    /// Of its bias, or of one that is zero.
    pub gate_up_bias: Array2<F>,
    /// Of the second projection.
    pub down: Array3<F>,
    /// Of its bias, or of one that is zero.
    pub down_bias: Array2<F>,
}

impl<'a, F: Float + 'static> Experts<'a, F> {
    /// See [`moe_core::Experts::new`].
    pub fn new(gate_up: ArrayView3<'a, F>, down: ArrayView3<'a, F>, activation: Activation) -> Self {
        Self { projections: [gate_up, down], biases: [None; 2], activation, format: ActivationFormat::Float }
    }

    /// See [`moe_core::Experts::with_biases`].
    #[must_use]
    pub fn with_biases(self, gate_up_bias: ArrayView2<'a, F>, down_bias: ArrayView2<'a, F>) -> Self {
        Self { biases: [Some(gate_up_bias), Some(down_bias)], ..self }
    }

    /// See [`moe_core::Experts::with_activation_format`]. The projections are the values of the quantised weights.
    ///
    /// The backward pass then rounds its rows too, as that of weights with an FP8 copy does. For frozen weights, take it
    /// without this.
    #[must_use]
    pub fn with_activation_format(self, format: ActivationFormat) -> Self {
        Self { format, ..self }
    }

    /// The first projection of each row's token.
    pub fn pre_activation(&self, x: ArrayView2<'_, F>, plan: &Plan) -> Result<Array2<F>> {
        self.project(0, gather(self.rounded(x).view(), None, plan)?, plan)
    }

    /// Each token's weighted sum of its experts' outputs. See [`moe_core::experts`].
    pub fn forward(
        &self,
        x: ArrayView2<'_, F>,
        weights: ArrayView2<'_, F>,
        plan: &Plan,
    ) -> Result<Array2<F>> {
        let activated = activate(self.pre_activation(x, plan)?.view(), self.activation)?;
        combine(self.project(1, self.rounded(activated.view()), plan)?.view(), Some(weights), plan)
    }

    /// Every gradient, from that of the result. See [`moe_core::ExpertsPass::backward_into`].
    pub fn backward(
        &self,
        gradient: ArrayView2<'_, F>,
        pre_activation: ArrayView2<'_, F>,
        x: ArrayView2<'_, F>,
        weights: ArrayView2<'_, F>,
        plan: &Plan,
    ) -> Result<ExpertsGradients<F>> {
        let ([gate_up, down], groups) =
            (self.projections.map(|matrices| matrices.permuted_axes([0, 2, 1])), plan.groups());
        let activated = activate(pre_activation, self.activation)?;
        let grad_results = gather(gradient, Some(weights), plan)?;
        let rounded = self.rounded(gradient);
        let rounded_rows = gather(rounded.view(), Some(weights), plan)?;
        let grad_activated = grouped_matmul(rounded_rows.view(), down.as_standard_layout().view(), groups)?;
        let grad_projected = activate_backward(grad_activated.view(), pre_activation, self.activation)?;
        let grad_rows = grouped_matmul(
            self.rounded(grad_projected.view()).view(),
            gate_up.as_standard_layout().view(),
            groups,
        )?;
        // An expert's output is these two, and only the product meets the gradient in its rounded form.
        let products = grouped_matmul(activated.view(), self.projections[1], groups)?;
        let biases = self.add_bias(1, Array2::zeros(products.dim()), plan)?;
        Ok(ExpertsGradients {
            x: combine(grad_rows.view(), None, plan)?,
            gate_up: weight_gradient(grad_projected.view(), gather(x, None, plan)?.view(), groups)?,
            gate_up_bias: bias_gradient(grad_projected.view(), groups)?,
            down: weight_gradient(grad_results.view(), activated.view(), groups)?,
            down_bias: bias_gradient(grad_results.view(), groups)?,
            weights: pair_dot(products.view(), rounded.view(), plan)?
                + pair_dot(biases.view(), gradient, plan)?,
        })
    }

    /// `rows` as a product reads them.
    fn rounded(&self, rows: ArrayView2<'_, F>) -> Array2<F> {
        match self.format {
            ActivationFormat::Fp8 => Fp8Matrix::of_rows(rows).values(),
            ActivationFormat::Int8 => round_to_int8(rows),
            _ => rows.to_owned(),
        }
    }

    fn project(&self, which: usize, rows: Array2<F>, plan: &Plan) -> Result<Array2<F>> {
        self.add_bias(which, grouped_matmul(rows.view(), self.projections[which], plan.groups())?, plan)
    }

    fn add_bias(&self, which: usize, mut out: Array2<F>, plan: &Plan) -> Result<Array2<F>> {
        if let Some(biases) = self.biases[which] {
            expect_shape("experts", "bias", biases.shape(), &[plan.groups().len(), out.ncols()])?;
            for (rows, bias) in plan.groups().iter().zip(biases.rows()) {
                out.slice_mut(s![rows.clone(), ..]).scaled_add(F::one(), &bias);
            }
        }
        Ok(out)
    }
}
