//! The RMS norm, which some families have inside their MoE block.

use crate::contract::{Device, RmsNorm, RmsNormBackwardRequest, RmsNormRequest};
use crate::internal::check::{Check, WIDE_FLOATS, any, is};
use crate::{Backend, Result, View, ViewMut};

/// See [`RmsNormRequest`].
pub fn rms_norm_into<B: Backend>(
    device: &B,
    out: ViewMut<'_, B>,
    [x, weight]: [View<'_, B>; 2],
    epsilon: f32,
) -> Result<()> {
    let norm = RmsNorm { x, weight, epsilon };
    norm.validate(Check("rms_norm"), [("out", Some(out.view()))])?;
    device.rms_norm(RmsNormRequest { out, norm })
}

/// See [`RmsNormBackwardRequest`].
pub fn rms_norm_backward_into<B: Backend>(
    device: &B,
    (out, add): (Option<ViewMut<'_, B>>, bool),
    weight_terms: Option<ViewMut<'_, B>>,
    [gradient, x, weight]: [View<'_, B>; 3],
    epsilon: f32,
) -> Result<()> {
    let norm = RmsNorm { x, weight, epsilon };
    let matrices = [
        ("out", out.as_ref().map(ViewMut::view)),
        ("weight_terms", weight_terms.as_ref().map(ViewMut::view)),
        ("gradient", Some(gradient)),
    ];
    norm.validate(Check("rms_norm_backward"), matrices)?;
    device.rms_norm_backward(RmsNormBackwardRequest { out, add, weight_terms, gradient, norm })
}

pub(crate) fn check_epsilon(check: Check, epsilon: f32) -> Result<()> {
    check.that(epsilon.is_finite() && epsilon >= 0.0, || {
        format!("`epsilon` is {epsilon}, expected a finite number that is not negative")
    })
}

impl<B: Device> RmsNorm<'_, B> {
    /// Checks the inputs, and that each of the named `matrices` has the shape of `x`.
    fn validate<const N: usize>(
        &self,
        check: Check,
        matrices: [(&str, Option<View<'_, B>>); N],
    ) -> Result<()> {
        check_epsilon(check, self.epsilon)?;
        let [rows, columns] =
            check.tensor("x", self.x.layout(), WIDE_FLOATS, [any("rows"), any("columns")])?;
        check.tensor("weight", self.weight.layout(), WIDE_FLOATS, [is("columns", columns)])?;
        let shape = [is("rows", rows), is("columns", columns)];
        matrices.into_iter().try_for_each(|(name, matrix)| {
            matrix.map_or(Ok(()), |matrix| check.floats(name, matrix.layout(), &shape))
        })
    }
}
