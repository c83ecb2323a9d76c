//! Carrying rounding errors through an op of several steps.
//!
//! The worst case, in which all errors add up, grows with the length of each sum. After two matmuls in 16 bits it can
//! exceed the result itself. So each value also carries the sum of the squares of its errors, which is how
//! independent errors add up, and a result as a whole is held to that.

use moe_core::{Activation, DType};
use moe_cpu::reference;
use ndarray::{Array, Array2, ArrayD, Axis, Dimension, Ix2, Zip, concatenate, s};

use super::Outcome;
use super::compare::{
    F32_STEP, FUNCTION_ERROR, expect_close, expect_close_in_norm, rounding_error, sum_error,
};

/// Values, and how far a right back end's may lie from each.
#[derive(Clone)]
pub struct Bounded<D: Dimension = Ix2> {
    pub values: Array<f64, D>,
    /// The sum of the largest effects of all the roundings behind each value.
    pub errors: Array<f64, D>,
    /// The sum of their squares.
    pub squares: Array<f64, D>,
}

impl<D: Dimension> Bounded<D> {
    pub fn exact(values: &Array<f64, D>) -> Self {
        Self::within(values.clone(), Array::zeros(values.raw_dim()))
    }

    /// Values that each have one error.
    pub fn within(values: Array<f64, D>, errors: Array<f64, D>) -> Self {
        Self { squares: errors.pow2(), values, errors }
    }

    /// The same bounds around the reference's own results.
    pub fn around(self, values: Array<f64, D>) -> Self {
        Self { values, ..self }
    }

    pub fn into_dyn(self) -> Bounded<ndarray::IxDyn> {
        let Self { values, errors, squares } = self;
        Bounded { values: values.into_dyn(), errors: errors.into_dyn(), squares: squares.into_dyn() }
    }

    pub fn magnitudes(&self) -> Array<f64, D> {
        self.values.abs() + &self.errors
    }

    /// The magnitudes of a back end whose errors do not all point one way.
    fn usual_magnitudes(&self) -> Array<f64, D> {
        self.values.abs() + self.squares.sqrt()
    }

    pub fn rounded(self, dtype: DType) -> Self {
        let lost = |magnitudes: Array<f64, D>| magnitudes.mapv_into(|size| rounding_error(dtype, size));
        let (most, usual) = (lost(self.magnitudes()), lost(self.usual_magnitudes()));
        Self { errors: self.errors + most, squares: self.squares + usual.pow2(), ..self }
    }

    /// Sums in f32 of up to `terms` products of the two. `product` says which, and subtracts none.
    pub fn times<E: Dimension, F: Dimension>(
        &self,
        other: &Bounded<E>,
        terms: usize,
        product: impl Fn(&Array<f64, D>, &Array<f64, E>) -> moe_core::Result<Array<f64, F>>,
    ) -> Outcome<Bounded<F>> {
        let (values, magnitudes) =
            (product(&self.values, &other.values)?, product(&self.values.abs(), &other.values.abs())?);
        let largest = product(&self.magnitudes(), &other.magnitudes())? * (1.0 + sum_error(terms));
        // Each addition rounds a partial sum. Tensor cores truncate, and those errors all point towards zero.
        let own = (&magnitudes * ((terms + 2) as f64).sqrt() + values.abs() * terms as f64) * F32_STEP;
        let mut squares = own.pow2();
        if self.squares.iter().any(|&square| square != 0.0) {
            squares += &product(&self.squares, &(other.values.pow2() + &other.squares))?;
        }
        if other.squares.iter().any(|&square| square != 0.0) {
            squares += &product(&self.values.pow2(), &other.squares)?;
        }
        Ok(Bounded { values, errors: largest - magnitudes, squares })
    }

    /// With `other` as one more of the `terms`, first or last.
    pub fn plus(self, other: &Self, terms: usize) -> Self {
        let most = (self.magnitudes() + other.magnitudes()) * sum_error(terms);
        let usual = (self.usual_magnitudes() + other.usual_magnitudes()) * sum_error(terms);
        Self {
            values: self.values + &other.values,
            errors: self.errors + &other.errors + most,
            squares: self.squares + &other.squares + usual.pow2(),
        }
    }

    /// Holds `results`, which were rounded to `dtype` once more, to both bounds.
    pub fn expect(&self, name: &str, dtype: DType, results: &ArrayD<f64>) -> Outcome {
        expect_close(name, dtype, results, &self.values, &self.errors)?;
        let rounded = self.clone().rounded(dtype).into_dyn();
        expect_close_in_norm(name, results, &rounded.values, &rounded.squares)
    }
}

/// Past this an exponential overflows f32, and what it divides counts as zero.
const UNDERFLOW: f64 = 1e-37;

impl Bounded {
    pub fn columns(&self, range: std::ops::Range<usize>) -> Self {
        let part = |all: &Array2<f64>| all.slice(s![.., range.clone()]).to_owned();
        Self { values: part(&self.values), errors: part(&self.errors), squares: part(&self.squares) }
    }

    pub fn activated(&self, activation: Activation) -> Outcome<Self> {
        let values = reference::activate(self.values.view(), activation)?;
        let ([gate, up], [gate_errors, up_errors]) =
            (halves(&self.magnitudes(), activation), halves(&self.errors, activation));
        let [derivatives, _] = halves(&Self::derivatives(&self.values, activation)?.values, activation);
        // An exponential's argument is rounded too, which acts as an error in the gate.
        let own = (values.abs() + derivatives.abs() * &gate) * FUNCTION_ERROR
            + (&gate + 1.0) * (&up + 1.0) * UNDERFLOW;
        let mut squares = own.pow2();
        for operand in 0..activation.operands() {
            squares += &self.effect_of(operand, activation, &values)?.pow2();
        }
        // No function here is steeper than this, or larger than its argument where it has a gate.
        let steepest = if activation == Activation::ReluSquared { &gate * 2.0 } else { (up + 1.0) * 1.2 };
        Ok(Self { errors: own + steepest * gate_errors + gate * up_errors, squares, values })
    }

    /// How far the `activated` values move when one operand moves by its usual error. Unlike a derivative, this holds
    /// beside a kink too.
    fn effect_of(
        &self,
        operand: usize,
        activation: Activation,
        activated: &Array2<f64>,
    ) -> Outcome<Array2<f64>> {
        let columns = s![.., operand * activated.ncols()..(operand + 1) * activated.ncols()];
        let mut effect = Array2::zeros(activated.dim());
        for sign in [-1.0, 1.0] {
            let mut moved = self.values.clone();
            moved.slice_mut(columns).scaled_add(sign, &self.squares.slice(columns).sqrt());
            Zip::from(&mut effect)
                .and(&reference::activate(moved.view(), activation)?)
                .and(activated)
                .for_each(|effect: &mut f64, moved, value| *effect = effect.max((moved - value).abs()));
        }
        Ok(effect)
    }

    /// The derivative of the activation by each element of `x`.
    fn derivatives(x: &Array2<f64>, activation: Activation) -> Outcome<Self> {
        let [gate, up] = halves(&x.abs(), activation);
        let values = reference::activate_backward(Array2::ones(gate.dim()).view(), x.view(), activation)?;
        Ok(Self::within(values, for_each_operand(&((gate + 1.0) * (up + 1.0) * FUNCTION_ERROR), activation)))
    }

    /// The gradient of an activation's `x`, if this is that of its result.
    pub fn through_activation(&self, x: &Array2<f64>, activation: Activation) -> Outcome<Self> {
        self.times(&Self::derivatives(x, activation)?, 2, |gradient, derivatives| {
            Ok(for_each_operand(gradient, activation) * derivatives)
        })
    }
}

/// The gate and the up values. Without a gate the second is zero.
fn halves(x: &Array2<f64>, activation: Activation) -> [Array2<f64>; 2] {
    let width = x.ncols() / activation.operands();
    let gate = x.slice(s![.., ..width]).to_owned();
    let up = if activation.operands() == 2 {
        x.slice(s![.., width..]).to_owned()
    } else {
        Array2::zeros(gate.dim())
    };
    [gate, up]
}

fn for_each_operand(matrix: &Array2<f64>, activation: Activation) -> Array2<f64> {
    concatenate(Axis(1), &vec![matrix.view(); activation.operands()]).expect("copies have one height")
}
