//! The experts' inputs on the host, and what both passes must make of them.

use moe_core::{Activation, ActivationFormat, DType, Parameter};
use moe_cpu::reference::{self, Plan, bias_gradient, combine, gather, pair_dot};
use ndarray::{Array2, Array3, ArrayD, Ix2, Ix3, s};

use super::Outcome;
use super::backward::{Expected, Target};
use super::bounded::Bounded;
use super::fp8_mode::{Rounded, expect_near, scaled_products};
use super::int8_mode::int8_products;
use super::products::{by_group, outer_by_group};
use crate::random::Random;

/// From this many FP8 activations on, the few that round the other way cannot add up to much.
const MANY_ACTIVATIONS: usize = 8192;

/// Scaled so that every intermediate value is near one.
pub struct Operands {
    pub x: Array2<f64>,
    pub gate_up: Array3<f64>,
    pub down: Array3<f64>,
    /// Of the two projections; zeros unless they were asked for.
    pub biases: [Array2<f64>; 2],
    pub activation: Activation,
    /// That of the tokens, which intermediate rows are rounded to.
    pub dtype: DType,
    /// Whether the weights are decoded, and so may be rounded too.
    are_packed: bool,
    /// The products that the first projection takes. Each one's share of the input's gradient is rounded.
    parts: usize,
    /// Set for FP8 activations.
    pub fp8: Option<Rounded>,
    /// Whether the forward pass has int8 activations.
    pub is_int8: bool,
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
            fp8: None,
            is_int8: false,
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

    pub fn bias_of_each_row(&self, projection: usize, plan: &Plan) -> Bounded {
        let biases = &self.biases[projection];
        let mut rows = Array2::zeros((plan.pair_of_row().len(), biases.ncols()));
        for (group, bias) in plan.groups().iter().zip(biases.rows()) {
            rows.slice_mut(s![group.clone(), ..]).assign(&bias);
        }
        Bounded::exact(&rows)
    }

    pub fn project(&self, projection: usize, rows: &Bounded, plan: &Plan) -> Outcome<Bounded> {
        let (weights, terms) = ([&self.gate_up, &self.down][projection], rows.values.ncols());
        let sums = match &self.fp8 {
            Some(fp8) => scaled_products(rows, weights, fp8.is_mxfp4[projection], plan.groups())?,
            None if self.is_int8 => int8_products(rows, weights, plan.groups())?,
            None => rows.times(&self.bounded(weights, self.dtype), terms, |rows, weights| {
                by_group(rows, weights, plan.groups())
            })?,
        };
        Ok(sums.plus(&self.bias_of_each_row(projection, plan), terms))
    }

    /// The first projection of each row.
    pub fn pre_activation(&self, plan: &Plan) -> Outcome<Bounded> {
        let x = self.fp8.as_ref().map_or(&self.x, |fp8| &fp8.x);
        let rows = Bounded::exact(&gather(x.view(), None, plan)?);
        let (rows, format) = if self.is_int8 {
            (rows.in_int8(), ActivationFormat::Int8)
        } else {
            (rows, ActivationFormat::Float)
        };
        let expected = self.reference().with_activation_format(format).pre_activation(x.view(), plan)?;
        Ok(self.project(0, &rows, plan)?.around(expected))
    }

    fn output(&self, pre_activation: &Bounded, weights: &Array2<f64>, plan: &Plan) -> Outcome<Bounded> {
        let activated = pre_activation.activated(self.activation)?;
        let activated = match self.fp8 {
            Some(_) => activated.quantized(),
            None if self.is_int8 => activated.in_int8(),
            None => activated.rounded(self.dtype),
        };
        let results = self.project(1, &activated, plan)?;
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
        let bounded = self.output(pre_activation, weights, plan)?;
        if self.fp8.is_none() {
            let format = if self.is_int8 { ActivationFormat::Int8 } else { ActivationFormat::Float };
            let expected = self.reference().with_activation_format(format).forward(
                self.x.view(),
                weights.view(),
                plan,
            )?;
            return bounded.around(expected).expect("out", dtype, out);
        }
        // These bounds hold only around their own values, which start from the device's quantised tokens.
        bounded.expect("out", dtype, out)?;
        if !self.has_many_activations(plan) {
            return Ok(());
        }
        let experts = self.reference().with_activation_format(ActivationFormat::Fp8);
        expect_near("out", out, &experts.forward(self.x.view(), weights.view(), plan)?)
    }

    /// Whether there are many, and no token is so large that its own few decide the norm.
    fn has_many_activations(&self, plan: &Plan) -> bool {
        let count = plan.pair_of_row().iter().flatten().count() * self.down.dim().2;
        count >= MANY_ACTIVATIONS && self.x.iter().all(|value| value.abs() < 10.0)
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

    /// Gradients `rows` of `dtype` times the transpose of `weights`, as the device stores them.
    pub fn carry_back(
        &self,
        rows: &Bounded,
        dtype: DType,
        weights: &Array3<f64>,
        plan: &Plan,
    ) -> Outcome<Bounded> {
        let sums = rows.times(&self.bounded(weights, dtype), weights.dim().1, |rows, weights| {
            by_group(rows, &weights.clone().permuted_axes([0, 2, 1]), plan.groups())
        })?;
        Ok(sums.rounded(self.dtype))
    }

    /// The gradient of each row's token, from that of its pre-activation.
    pub fn back_through_gate_up(&self, grad_projected: &Bounded, plan: &Plan) -> Outcome<Bounded> {
        let through_part = |part: usize| {
            let length = self.gate_up.dim().1 / self.parts;
            let rows = part * length..(part + 1) * length;
            let weights = self.gate_up.slice(s![.., rows.clone(), ..]).to_owned();
            self.carry_back(&grad_projected.columns(rows), self.dtype, &weights, plan)
        };
        (1..self.parts)
            .try_fold(through_part(0)?, |sum, part| Ok(sum.plus(&through_part(part)?, 1).rounded(self.dtype)))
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
        let with_copy = |projection: usize| self.fp8.as_ref().filter(|fp8| fp8.has_copy[projection]);
        let through_copy = |rows: &Bounded, weights: &Array3<f64>| {
            let sums = scaled_products(rows, &weights.clone().permuted_axes([0, 2, 1]), false, groups);
            sums.map(|sums| sums.rounded(dtype))
        };
        let grad_activated = match with_copy(1) {
            Some(fp8) => through_copy(&gathered(&fp8.gradient)?, &self.down)?,
            None => self.carry_back(&grad_results, gradient_dtype, &self.down, plan)?,
        };
        let grad_projected =
            weigh(&grad_activated)?.through_activation(saved, self.activation)?.rounded(dtype);
        let grad_rows = match with_copy(0) {
            Some(_) => through_copy(&grad_projected.quantized(), &self.gate_up)?,
            None => self.back_through_gate_up(&grad_projected, plan)?,
        };
        let grad_x = grad_rows.times(&units, weights.ncols(), |rows, _| combine(rows.view(), None, plan))?;
        let grad_weights = row_dots(&grad_activated, &activated, width)?
            .plus(&row_dots(&grad_results, &self.bias_of_each_row(1, plan), hidden)?, width);

        let mut gate_up = outer(&grad_projected, &gathered(&self.x)?)?;
        let mut down = outer(&grad_results, &weigh(&activated)?.rounded(dtype))?;
        let mut biases = [column_sums(&grad_projected)?, column_sums(&weigh(&grad_results)?)?];
        let mut carried = [grad_x, grad_weights];
        // With FP8 products, the bounds hold only around their own values.
        if with_copy(0).or(with_copy(1)).is_none() {
            let all = self.reference().backward(
                gradient.view(),
                saved.view(),
                self.x.view(),
                weights.view(),
                plan,
            )?;
            (gate_up.values, down.values) = (all.gate_up, all.down);
            (biases[0].values, biases[1].values) = (all.gate_up_bias, all.down_bias);
            (carried[0].values, carried[1].values) = (all.x, all.weights);
        }
        let [gate_up_bias, down_bias] = biases;
        let parameters = vec![
            Expected::new(Target::Of(Parameter::GateUp), gate_up),
            Expected::new(Target::Of(Parameter::Down), down),
            Expected::new(Target::Of(Parameter::GateUpBias), gate_up_bias),
            Expected::new(Target::Of(Parameter::DownBias), down_bias),
        ];
        Ok((carried, parameters))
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
