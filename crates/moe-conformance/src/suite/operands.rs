//! The experts' inputs on the host, and what both passes must make of them.

use moe_core::{Activation, DType, Parameter};
use moe_cpu::reference::{self, Plan, bias_gradient, combine, gather, pair_dot};
use ndarray::{Array2, Array3, ArrayD, Ix2, Ix3, s};

use super::Outcome;
use super::backward::{Expected, Target};
use super::bounded::Bounded;
use super::products::{by_group, outer_by_group};
use crate::random::Random;

/// Scaled so that every intermediate value is near one.
pub struct Operands {
    pub x: Array2<f64>,
    pub gate_up: Array3<f64>,
    pub down: Array3<f64>,
    /// Of the two projections; zeros unless they were asked for.
    pub biases: [Array2<f64>; 2],
    activation: Activation,
    /// That of the tokens, which intermediate rows are rounded to.
    dtype: DType,
    /// Whether the weights are decoded, and so may be rounded too.
    are_packed: bool,
    /// The products that the first projection takes. Each one's share of the input's gradient is rounded.
    parts: usize,
}

/// The gradients of the tokens and of the routing weights, which a router carries on, and the parameters'.
pub type ExpertsGradients = ([Bounded; 2], Vec<Expected>);

impl Operands {
    pub fn draw(
        random: &mut Random,
        [tokens, hidden, width, experts]: [usize; 4],
        [dtype, weight_dtype]: [DType; 2],
        activation: Activation,
        biased: bool,
    ) -> Self {
        let (spread, projected) =
            (|inputs: usize| (inputs.max(1) as f64).sqrt().recip(), activation.operands() * width);
        Self {
            x: random.array(dtype, (tokens, hidden), 1.0),
            gate_up: random.array(weight_dtype, (experts, projected, hidden), spread(hidden)),
            down: random.array(weight_dtype, (experts, hidden, width), spread(width)),
            biases: [projected, hidden]
                .map(|outputs| random.array(weight_dtype, (experts, outputs), f64::from(biased))),
            activation,
            dtype,
            are_packed: false,
            parts: 1,
        }
    }

    /// Takes projections that a back end decodes. The first is stored in this many `parts`.
    pub fn replace_with_decoded(&mut self, [gate_up, down]: [Array3<f64>; 2], parts: usize) {
        (self.gate_up, self.down, self.are_packed, self.parts) = (gate_up, down, true, parts);
    }

    /// Decoded weights may be rounded to the `dtype` of the rows that they multiply.
    fn bounded(&self, weights: &Array3<f64>, dtype: DType) -> Bounded<Ix3> {
        let exact = Bounded::exact(weights);
        if self.are_packed { exact.rounded(DType::F32).rounded(dtype) } else { exact }
    }

    pub fn reference(&self) -> reference::Experts<'_, f64> {
        reference::Experts::new(self.gate_up.view(), self.down.view(), self.activation)
            .with_biases(self.biases[0].view(), self.biases[1].view())
    }

    fn bias_of_each_row(&self, projection: usize, plan: &Plan) -> Bounded {
        let biases = &self.biases[projection];
        let mut rows = Array2::zeros((plan.pair_of_row().len(), biases.ncols()));
        for (group, bias) in plan.groups().iter().zip(biases.rows()) {
            rows.slice_mut(s![group.clone(), ..]).assign(&bias);
        }
        Bounded::exact(&rows)
    }

    fn project(&self, projection: usize, rows: &Bounded, plan: &Plan) -> Outcome<Bounded> {
        let (weights, terms) =
            (self.bounded([&self.gate_up, &self.down][projection], self.dtype), rows.values.ncols());
        let sums = rows.times(&weights, terms, |rows, weights| by_group(rows, weights, plan.groups()))?;
        Ok(sums.plus(&self.bias_of_each_row(projection, plan), terms))
    }

    /// The first projection of each row.
    pub fn pre_activation(&self, plan: &Plan) -> Outcome<Bounded> {
        let projected = self.project(0, &Bounded::exact(&gather(self.x.view(), None, plan)?), plan)?;
        Ok(projected.around(self.reference().pre_activation(self.x.view(), plan)?))
    }

    fn output(&self, pre_activation: &Bounded, weights: &Array2<f64>, plan: &Plan) -> Outcome<Bounded> {
        let results =
            self.project(1, &pre_activation.activated(self.activation)?.rounded(self.dtype), plan)?;
        results.rounded(self.dtype).times(&Bounded::exact(weights), weights.ncols(), |rows, weights| {
            combine(rows.view(), Some(weights.view()), plan)
        })
    }

    /// Checks the result of inference, of `dtype`, which shows no stage between.
    pub fn expect_inference(
        &self,
        (out, dtype): (&ArrayD<f64>, DType),
        pre_activation: &Bounded,
        weights: &Array2<f64>,
        plan: &Plan,
    ) -> Outcome {
        let expected = self.reference().forward(self.x.view(), weights.view(), plan)?;
        self.output(pre_activation, weights, plan)?.around(expected).expect("out", dtype, out)
    }

    /// Checks the pre-activation that the device `saved`, and then its result from that.
    pub fn expect_training(
        &self,
        (out, dtype): (&ArrayD<f64>, DType),
        (saved, pre_activation): (&Array2<f64>, &Bounded),
        weights: &Array2<f64>,
        plan: &Plan,
    ) -> Outcome {
        pre_activation.expect("pre_activation", self.dtype, &saved.clone().into_dyn())?;
        // The device activated the values that it had before it rounded them.
        self.output(&Bounded::exact(saved).rounded(self.dtype), weights, plan)?.expect("out", dtype, out)
    }

    /// The reference's gradients. It starts from the pre-activation that the device `saved`, since rounding one may
    /// cross a kink of the activation.
    pub fn gradients(
        &self,
        (gradient, gradient_dtype): (&Array2<f64>, DType),
        saved: &Array2<f64>,
        weights: &Array2<f64>,
        plan: &Plan,
    ) -> Outcome<ExpertsGradients> {
        let (groups, (_, hidden, width), dtype) = (plan.groups(), self.down.dim(), self.dtype);
        let longest = groups.iter().map(|group| group.len()).max().unwrap_or(0);
        let gathered = |x: &Array2<f64>| Outcome::Ok(Bounded::exact(&gather(x.view(), None, plan)?));
        let ones = Array2::ones((plan.row_of_pair().nrows(), 1));
        let (factors, units) =
            (Bounded::exact(&gather(ones.view(), Some(weights.view()), plan)?), Bounded::exact(&ones));
        let weigh = |rows: &Bounded| rows.times(&factors, 1, |rows, factors| Ok(rows * factors));
        let carry_back = |rows: &Bounded, rows_dtype, weights: &Array3<f64>| {
            let sums = rows.times(&self.bounded(weights, rows_dtype), weights.dim().1, |rows, weights| {
                by_group(rows, &weights.clone().permuted_axes([0, 2, 1]), groups)
            });
            sums.map(|sums| sums.rounded(dtype))
        };
        let outer = |left: &Bounded, right: &Bounded| {
            left.times(right, longest, |left, right| outer_by_group(left, right, groups))
        };
        let column_sums =
            |rows: &Bounded| rows.times(&units, longest, |rows, _| bias_gradient(rows.view(), groups));
        let row_dots = |left: &Bounded, right: &Bounded, terms| {
            left.times(right, terms, |left, right| {
                pair_dot((left * right).view(), Array2::ones((ones.nrows(), left.ncols())).view(), plan)
            })
        };

        let (grad_results, activated) =
            (gathered(gradient)?, Bounded::exact(saved).activated(self.activation)?);
        let grad_activated = carry_back(&grad_results, gradient_dtype, &self.down)?;
        let grad_projected =
            weigh(&grad_activated)?.through_activation(saved, self.activation)?.rounded(dtype);
        let through_part = |part: usize| {
            let length = self.gate_up.dim().1 / self.parts;
            let rows = part * length..(part + 1) * length;
            carry_back(
                &grad_projected.columns(rows.clone()),
                dtype,
                &self.gate_up.slice(s![.., rows, ..]).to_owned(),
            )
        };
        let mut grad_rows = through_part(0)?;
        for part in 1..self.parts {
            grad_rows = grad_rows.plus(&through_part(part)?, 1).rounded(dtype);
        }
        let grad_x = grad_rows.times(&units, weights.ncols(), |rows, _| combine(rows.view(), None, plan))?;
        let grad_weights = row_dots(&grad_activated, &activated, width)?
            .plus(&row_dots(&grad_results, &self.bias_of_each_row(1, plan), hidden)?, width);

        let all =
            self.reference().backward(gradient.view(), saved.view(), self.x.view(), weights.view(), plan)?;
        let parameter = |parameter, bounded| Expected { target: Target::Of(parameter), bounded };
        let parameters = vec![
            parameter(
                Parameter::GateUp,
                outer(&grad_projected, &gathered(&self.x)?)?.around(all.gate_up).into_dyn(),
            ),
            parameter(
                Parameter::Down,
                outer(&grad_results, &weigh(&activated)?.rounded(dtype))?.around(all.down).into_dyn(),
            ),
            parameter(
                Parameter::GateUpBias,
                column_sums(&grad_projected)?.around(all.gate_up_bias).into_dyn(),
            ),
            parameter(
                Parameter::DownBias,
                column_sums(&weigh(&grad_results)?)?.around(all.down_bias).into_dyn(),
            ),
        ];
        Ok(([grad_x.around(all.x), grad_weights.around(all.weights)], parameters))
    }
}

/// A pre-activation from the device, with zeros for its unused rows, which may hold anything.
pub fn used_rows(saved: ArrayD<f64>, plan: &Plan) -> Outcome<Array2<f64>> {
    let mut saved = saved.into_dimensionality::<Ix2>()?;
    for (mut row, pair) in saved.rows_mut().into_iter().zip(plan.pair_of_row()) {
        if pair.is_none() {
            row.fill(0.0);
        }
    }
    Ok(saved)
}
