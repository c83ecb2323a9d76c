//! The experts' inputs on the host, and what both passes must make of them.

use moe_core::{Activation, DType, Packing, Parameter};
use moe_cpu::reference::{self, Plan, bias_gradient, combine, gather, pair_dot};
use ndarray::{Array2, Array3, ArrayD, Ix2, Ix3, s};

use super::Outcome;
use super::backward::{Expected, Target};
use super::bounded::Bounded;
use super::compare::expect_close;
use super::products::{by_group, outer_by_group};
use crate::packed::HostWeights;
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
}

/// The gradients of the tokens and of the routing weights, which a router carries on, and the parameters'.
pub type ExpertsGradients = ([Bounded; 2], Vec<Expected>);

impl Operands {
    pub fn draw(
        random: &mut Random,
        [tokens, hidden, width, experts]: [usize; 4],
        [dtype, of_weights]: [DType; 2],
        activation: Activation,
        biased: bool,
    ) -> Self {
        let (spread, projected) =
            (|inputs: usize| (inputs.max(1) as f64).sqrt().recip(), activation.operands() * width);
        Self {
            x: random.array(dtype, (tokens, hidden), 1.0),
            gate_up: random.array(of_weights, (experts, projected, hidden), spread(hidden)),
            down: random.array(of_weights, (experts, hidden, width), spread(width)),
            biases: [projected, hidden]
                .map(|outputs| random.array(of_weights, (experts, outputs), f64::from(biased))),
            activation,
            dtype,
            are_packed: false,
        }
    }

    /// Replaces both projections with packed ones, and returns those.
    pub fn pack(&mut self, packing: Packing, seed: u64) -> Outcome<Vec<HostWeights>> {
        self.are_packed = true;
        let pack = |(matrices, seed): (&mut Array3<f64>, u64)| {
            let spread = (matrices.dim().2.max(1) as f32).sqrt().recip();
            let host = HostWeights::random(packing, matrices.dim().into(), 128, spread, seed)?;
            *matrices = host.unpack()?;
            Ok(host)
        };
        [&mut self.gate_up, &mut self.down].into_iter().zip(seed >> 40..).map(pack).collect()
    }

    fn bounded(&self, weights: &Array3<f64>) -> Bounded<Ix3> {
        let exact = Bounded::exact(weights);
        if self.are_packed { exact.rounded(DType::F32).rounded(self.dtype) } else { exact }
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
        let (weights, terms) = (self.bounded([&self.gate_up, &self.down][projection]), rows.values.ncols());
        let sums = rows.times(&weights, terms, |rows, weights| by_group(rows, weights, plan.groups()))?;
        Ok(sums.plus(&self.bias_of_each_row(projection, plan), terms))
    }

    /// Checks the result, of `dtype`, and the pre-activation if one was `kept`.
    pub fn expect_forward(
        &self,
        (out, dtype): (&ArrayD<f64>, DType),
        kept: Option<&Array2<f64>>,
        weights: &Array2<f64>,
        plan: &Plan,
    ) -> Outcome {
        let projected = self.project(0, &Bounded::exact(&gather(self.x.view(), None, plan)?), plan)?;
        if let Some(kept) = kept {
            let expected = self.reference().pre_activation(self.x.view(), plan)?;
            expect_close(
                "pre_activation",
                self.dtype,
                &kept.clone().into_dyn(),
                &expected,
                &projected.errors,
            )?;
        }
        let results = self.project(1, &projected.activated(self.activation)?.rounded(self.dtype), plan)?;
        let sums = results.rounded(self.dtype).times(
            &Bounded::exact(weights),
            weights.ncols(),
            |rows, weights| combine(rows.view(), Some(weights.view()), plan),
        )?;
        let expected = self.reference().forward(self.x.view(), weights.view(), plan)?;
        expect_close("out", dtype, out, &expected, &sums.errors)
    }

    /// The reference's gradients. It starts from the pre-activation that the device `kept`, since rounding one may
    /// cross a kink of the activation.
    pub fn gradients(
        &self,
        gradient: &Array2<f64>,
        kept: &Array2<f64>,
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
        let carry_back = |rows: &Bounded, weights: &Array3<f64>| {
            let sums = rows.times(&self.bounded(weights), weights.dim().1, |rows, weights| {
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

        let (of_results, activated) = (gathered(gradient)?, Bounded::exact(kept).activated(self.activation)?);
        let of_activated = carry_back(&of_results, &self.down)?;
        let of_projected = weigh(&of_activated)?.through_activation(kept, self.activation)?.rounded(dtype);
        let of_x = carry_back(&of_projected, &self.gate_up)?
            .times(&units, weights.ncols(), |rows, _| combine(rows.view(), None, plan))?;
        let of_weights = row_dots(&of_activated, &activated, width)?
            .plus(&row_dots(&of_results, &self.bias_of_each_row(1, plan), hidden)?, width);

        let all =
            self.reference().backward(gradient.view(), kept.view(), self.x.view(), weights.view(), plan)?;
        let parameters = vec![
            Expected::new(
                Target::Of(Parameter::GateUp),
                all.gate_up,
                outer(&of_projected, &gathered(&self.x)?)?.errors,
            ),
            Expected::new(
                Target::Of(Parameter::Down),
                all.down,
                outer(&of_results, &weigh(&activated)?.rounded(dtype))?.errors,
            ),
            Expected::new(
                Target::Of(Parameter::GateUpBias),
                all.gate_up_bias,
                column_sums(&of_projected)?.errors,
            ),
            Expected::new(
                Target::Of(Parameter::DownBias),
                all.down_bias,
                column_sums(&weigh(&of_results)?)?.errors,
            ),
        ];
        Ok(([Bounded { values: all.x, ..of_x }, Bounded { values: all.weights, ..of_weights }], parameters))
    }
}

/// A pre-activation from the device, with zeros for its unused rows, which may hold anything.
pub fn used_rows(kept: ArrayD<f64>, plan: &Plan) -> Outcome<Array2<f64>> {
    let mut kept = kept.into_dimensionality::<Ix2>()?;
    for (mut row, pair) in kept.rows_mut().into_iter().zip(plan.pair_of_row()) {
        if pair.is_none() {
            row.fill(0.0);
        }
    }
    Ok(kept)
}
