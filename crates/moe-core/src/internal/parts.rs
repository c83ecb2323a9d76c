//! The parts of a layer that no public method shows, for a framework that rebuilds the layer in its own terms.

use crate::contract::Device;
use crate::{Parameter, View, Weights};

/// The name of `parameter` in messages.
pub fn parameter_name(parameter: Parameter) -> &'static str {
    parameter.name()
}

/// One stack of `weights`, or the gate's and the up projection's. Each may have a column order, i32 `[2, E, inputs]`:
/// the input that each stored column multiplies, and the stored column of each input.
pub fn stacks<B: Device>(weights: Weights<'_, B>) -> Vec<(Weights<'_, B>, Option<View<'_, B>>)> {
    weights.parts().into_iter().map(|part| (part.weights, part.order)).collect()
}
