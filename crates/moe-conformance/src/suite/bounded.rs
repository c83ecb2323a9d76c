//! Carrying rounding errors through an op of several steps.

use moe_core::{Activation, DType};
use moe_cpu::reference;
use ndarray::{Array, Array2, Axis, Dimension, Ix2, concatenate, s};

use super::Outcome;
use super::compare::{FUNCTION_ERROR, rounding_error, sum_error};

/// Values, and how far a right back end's may lie from each.
#[derive(Clone)]
pub struct Bounded<D: Dimension = Ix2> {
    pub values: Array<f64, D>,
    pub errors: Array<f64, D>,
}

impl<D: Dimension> Bounded<D> {
    pub fn exact(values: &Array<f64, D>) -> Self {
        Self { errors: Array::zeros(values.raw_dim()), values: values.clone() }
    }

    pub fn magnitudes(&self) -> Array<f64, D> {
        self.values.abs() + &self.errors
    }

    pub fn rounded(self, dtype: DType) -> Self {
        let lost = self.magnitudes().mapv(|magnitude| rounding_error(dtype, magnitude));
        Self { errors: self.errors + lost, ..self }
    }

    /// Sums in f32 of up to `terms` products of the two. `product` says which, and subtracts none.
    pub fn times<E: Dimension, F: Dimension>(
        &self,
        other: &Bounded<E>,
        terms: usize,
        product: impl Fn(&Array<f64, D>, &Array<f64, E>) -> moe_core::Result<Array<f64, F>>,
    ) -> Outcome<Bounded<F>> {
        let largest = product(&self.magnitudes(), &other.magnitudes())? * (1.0 + sum_error(terms));
        let errors = largest - product(&self.values.abs(), &other.values.abs())?;
        Ok(Bounded { values: product(&self.values, &other.values)?, errors })
    }

    /// With `other` as one more of the `terms`, first or last.
    pub fn plus(self, other: &Self, terms: usize) -> Self {
        let lost = (self.magnitudes() + other.magnitudes()) * sum_error(terms);
        Self { values: self.values + &other.values, errors: self.errors + &other.errors + lost }
    }
}

/// Past this an exponential overflows f32, and what it divides counts as zero.
const UNDERFLOW: f64 = 1e-37;

impl Bounded {
    pub fn activated(&self, activation: Activation) -> Outcome<Self> {
        let values = reference::activate(self.values.view(), activation)?;
        let ([gate, up], [of_gate, of_up]) =
            (halves(&self.magnitudes(), activation), halves(&self.errors, activation));
        let [slopes, _] = halves(&Self::slopes(&self.values, activation)?.values, activation);
        // An exponential's argument is rounded too, which acts as an error in the gate.
        let own =
            (values.abs() + slopes.abs() * &gate) * FUNCTION_ERROR + (&gate + 1.0) * (&up + 1.0) * UNDERFLOW;
        // No function here is steeper than this, or larger than its argument where it has a gate.
        let steepest = if activation == Activation::ReluSquared { &gate * 2.0 } else { (up + 1.0) * 1.2 };
        Ok(Self { errors: own + steepest * of_gate + gate * of_up, values })
    }

    /// The derivative of the activation by each element of `x`.
    pub fn slopes(x: &Array2<f64>, activation: Activation) -> Outcome<Self> {
        let [gate, up] = halves(&x.abs(), activation);
        let values = reference::activate_backward(Array2::ones(gate.dim()).view(), x.view(), activation)?;
        Ok(Self {
            values,
            errors: for_each_operand(&((gate + 1.0) * (up + 1.0) * FUNCTION_ERROR), activation),
        })
    }

    /// The gradient of an activation's `x`, if this is that of its result.
    pub fn through_activation(&self, x: &Array2<f64>, activation: Activation) -> Outcome<Self> {
        self.times(&Self::slopes(x, activation)?, 2, |gradient, slopes| {
            Ok(for_each_operand(gradient, activation) * slopes)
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
