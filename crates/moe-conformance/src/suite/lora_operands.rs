//! Experts with adapters on the host, and what both passes must make of them.
//!
//! The expected values are the reference's, from merged weights. Their bounds follow the factored products.

use moe_core::{DType, Parameter};
use moe_cpu::reference::{self, Plan, bias_gradient, combine, gather, pair_dot};
use ndarray::{Array2, Array3, ArrayD};

use super::Outcome;
use super::backward::{Expected, Target};
use super::bounded::Bounded;
use super::operands::Operands;
use super::products::{by_group, outer_by_group};

/// `a` and `b`. A projection without an adapter has one of rank zero here.
pub type Factors = [Array3<f64>; 2];

pub struct LoraOperands<'a> {
    base: &'a Operands,
    adapters: &'a [Factors; 2],
    merged: [Array3<f64>; 2],
    weights: &'a Array2<f64>,
    plan: &'a Plan,
}

fn reference_of([a, b]: &Factors) -> reference::Adapter<'_, f64> {
    reference::Adapter::new(a.view(), b.view())
}

fn transposed(matrices: &Array3<f64>) -> Array3<f64> {
    matrices.clone().permuted_axes([0, 2, 1])
}

impl<'a> LoraOperands<'a> {
    pub fn new(
        base: &'a Operands,
        adapters: &'a [Factors; 2],
        weights: &'a Array2<f64>,
        plan: &'a Plan,
    ) -> Outcome<Self> {
        let merged = [
            reference_of(&adapters[0]).merged(base.gate_up.view())?,
            reference_of(&adapters[1]).merged(base.down.view())?,
        ];
        Ok(Self { base, adapters, merged, weights, plan })
    }

    fn reference(&self) -> reference::Experts<'_, f64> {
        reference::Experts::new(self.merged[0].view(), self.merged[1].view(), self.base.activation)
            .with_biases(self.base.biases[0].view(), self.base.biases[1].view())
    }

    fn gathered(&self, tokens: &Array2<f64>) -> Outcome<Bounded> {
        Ok(Bounded::exact(&gather(tokens.view(), None, self.plan)?))
    }

    fn multiply(&self, rows: &Bounded, factor: &Array3<f64>) -> Outcome<Bounded> {
        rows.times(&Bounded::exact(factor), rows.values.ncols(), |rows, matrices| {
            by_group(rows, matrices, self.plan.groups())
        })
    }

    /// `rows` times a factor, as the device stores them.
    fn reduce(&self, rows: &Bounded, factor: &Array3<f64>) -> Outcome<Bounded> {
        Ok(self.multiply(rows, factor)?.rounded(self.base.dtype))
    }

    /// The stored sum of a `product`, which may itself have been stored, and a low-rank term.
    fn with_term(&self, product: Bounded, reduced: &Bounded, expand: &Array3<f64>) -> Outcome<Bounded> {
        let term = self.multiply(reduced, expand)?;
        Ok(product.plus(&term, expand.dim().2).rounded(self.base.dtype))
    }

    fn project(&self, projection: usize, rows: &Bounded) -> Outcome<Bounded> {
        let [a, b] = &self.adapters[projection];
        let product = self.base.project(projection, rows, self.plan)?.rounded(self.base.dtype);
        self.with_term(product, &self.reduce(rows, a)?, b)
    }

    fn output(&self, pre_activation: &Bounded) -> Outcome<Bounded> {
        let activated = pre_activation.activated(self.base.activation)?.rounded(self.base.dtype);
        self.project(1, &activated)?.times(
            &Bounded::exact(self.weights),
            self.weights.ncols(),
            |rows, weights| combine(rows.view(), Some(weights.view()), self.plan),
        )
    }

    /// Checks what the device `saved`, and its result `out` of `dtype`, both from the tokens and from that.
    pub fn expect_forward(&self, out: &ArrayD<f64>, dtype: DType, saved: &[Array2<f64>; 2]) -> Outcome {
        let (x, rows) = (self.base.x.view(), self.gathered(&self.base.x)?);
        let projected = self.project(0, &rows)?.around(self.reference().pre_activation(x, self.plan)?);
        projected.expect("pre_activation", self.base.dtype, &saved[0].clone().into_dyn())?;
        let reduced = self.multiply(&rows, &self.adapters[0][0])?;
        reduced.expect("saved[1]", self.base.dtype, &saved[1].clone().into_dyn())?;
        let expected = self.reference().forward(x, self.weights.view(), self.plan)?;
        self.output(&projected)?.around(expected).expect("out", dtype, out)?;
        self.output(&Bounded::exact(&saved[0]).rounded(self.base.dtype))?.expect("out", dtype, out)
    }

    /// Those of the tokens, the routing weights, the four factors and the two biases, from the `saved` pre-activation.
    pub fn gradients(
        &self,
        (gradient, gradient_dtype): (&Array2<f64>, DType),
        saved: &Array2<f64>,
    ) -> Outcome<Vec<Expected>> {
        let (Self { base, adapters: [[first_a, first_b], [second_a, second_b]], plan, .. }, dtype) =
            (self, self.base.dtype);
        let longest = plan.groups().iter().map(|group| group.len()).max().unwrap_or(0);
        let ones = Array2::ones((self.weights.nrows(), 1));
        let (factors, units) =
            (Bounded::exact(&gather(ones.view(), Some(self.weights.view()), plan)?), Bounded::exact(&ones));
        let weigh = |rows: &Bounded| rows.times(&factors, 1, |rows, factors| Ok(rows * factors));
        let outer = |left: &Bounded, right: &Bounded| {
            left.times(right, longest, |left, right| outer_by_group(left, right, plan.groups()))
        };
        let column_sums =
            |rows: &Bounded| rows.times(&units, longest, |rows, _| bias_gradient(rows.view(), plan.groups()));
        let row_dots = |left: &Bounded, right: &Bounded| {
            left.times(right, left.values.ncols(), |left, right| {
                pair_dot((left * right).view(), Array2::ones((ones.nrows(), left.ncols())).view(), plan)
            })
        };

        let (rows, grad_results) = (self.gathered(&base.x)?, self.gathered(gradient)?);
        let activated = Bounded::exact(saved).activated(base.activation)?;
        let weighted = weigh(&activated)?.rounded(dtype);
        let grad_second = self.reduce(&grad_results, &transposed(second_b))?;
        let through_down = base.carry_back(&grad_results, gradient_dtype, &base.down, plan)?;
        let grad_activated = self.with_term(through_down, &grad_second, &transposed(second_a))?;
        let grad_projected =
            weigh(&grad_activated)?.through_activation(saved, base.activation)?.rounded(dtype);
        let grad_first = self.reduce(&grad_projected, &transposed(first_b))?;
        let through_gate_up = base.back_through_gate_up(&grad_projected, plan)?;
        let grad_rows = self.with_term(through_gate_up, &grad_first, &transposed(first_a))?;
        let grad_x =
            grad_rows.times(&units, self.weights.ncols(), |rows, _| combine(rows.view(), None, plan))?;
        let grad_weights = row_dots(&grad_activated, &activated)?
            .plus(&row_dots(&grad_results, &base.bias_of_each_row(1, plan))?, activated.values.ncols());

        let all = self.reference().backward(
            gradient.view(),
            saved.view(),
            base.x.view(),
            self.weights.view(),
            plan,
        )?;
        let [grad_first_a, grad_first_b] = reference_of(&self.adapters[0]).gradients(all.gate_up.view())?;
        let [grad_second_a, grad_second_b] = reference_of(&self.adapters[1]).gradients(all.down.view())?;
        let factor = |parameter, left: &Bounded, right: &Bounded, values| {
            Outcome::Ok(Expected::new(Target::Of(parameter), outer(left, right)?.around(values)))
        };
        let bias = |parameter, rows: &Bounded, values| {
            Outcome::Ok(Expected::new(Target::Of(parameter), column_sums(rows)?.around(values)))
        };
        Ok(vec![
            Expected::new(Target::Input, grad_x.around(all.x)),
            Expected::new(Target::RoutingWeights, grad_weights.around(all.weights)),
            factor(Parameter::GateUpLoraA, &grad_first, &rows, grad_first_a)?,
            factor(Parameter::GateUpLoraB, &grad_projected, &self.reduce(&rows, first_a)?, grad_first_b)?,
            factor(Parameter::DownLoraA, &grad_second, &weighted, grad_second_a)?,
            factor(Parameter::DownLoraB, &grad_results, &self.reduce(&weighted, second_a)?, grad_second_b)?,
            bias(Parameter::GateUpBias, &grad_projected, all.gate_up_bias)?,
            bias(Parameter::DownBias, &weigh(&grad_results)?, all.down_bias)?,
        ])
    }
}
