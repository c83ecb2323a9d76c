//! The function between an expert's two projections.

use crate::check::{Check, WIDE_FLOATS, any, is};
use crate::contract::{ActivateRequest, Device};
use crate::{Backend, Result, Tensor, View, ViewMut};

const CHECK: Check = Check("activate");

/// The function between an expert's two projections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    /// `silu(gate) * up`, of a row that holds `I` gate values and then `I` up values.
    SwiGlu,
}

/// `activation` of each row of `x`, `[rows, 2I]`: `[rows, I]`.
pub fn activate<'a, B: Backend>(
    device: &B,
    x: impl Into<View<'a, B>>,
    activation: Activation,
) -> Result<Tensor<B>> {
    let x = x.into();
    let mut out = Tensor::empty(device, x.dtype(), &output_shape(x)?)?;
    activate_into(device, &mut out, x, activation)?;
    Ok(out)
}

/// [`activate`] into `out`.
pub fn activate_into<'o, 'x, B: Backend>(
    device: &B,
    out: impl Into<ViewMut<'o, B>>,
    x: impl Into<View<'x, B>>,
    activation: Activation,
) -> Result<()> {
    let (out, x) = (out.into(), x.into());
    let [rows, width] = output_shape(x)?;
    CHECK.tensor("out", out.layout(), WIDE_FLOATS, [is("rows", rows), is("width", width)])?;
    device.activate(ActivateRequest { out, x, activation })
}

fn output_shape<B: Device>(x: View<'_, B>) -> Result<[usize; 2]> {
    let [rows, columns] = CHECK.tensor("x", x.layout(), WIDE_FLOATS, [any("rows"), any("2 * width")])?;
    CHECK.that(columns.is_multiple_of(2), || {
        format!("`x` has {columns} columns, which cannot be gate and up halves")
    })?;
    Ok([rows, columns / 2])
}
