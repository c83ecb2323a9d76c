//! Copying, with a change of dtype, strides or scale.

use crate::contract::{ConvertRequest, MAX_EXTENT};
use crate::internal::check::{Check, FLOATS, any, is};
use crate::{Backend, DType, Element, Result, Scaled, ScaledMut, Tensor, View, ViewMut};

const CHECK: Check = Check("convert");

/// A row-major copy of `x` in `dtype`. See [`convert_into`].
pub fn convert<'a, B: Backend>(device: &B, x: impl Into<Scaled<'a, B>>, dtype: DType) -> Result<Tensor<B>> {
    let x = x.into();
    let mut out = Tensor::empty(device, dtype, x.values.shape())?;
    convert_into(device, &mut out, x)?;
    Ok(out)
}

impl<B: Backend> View<'_, B> {
    /// Waits for `device`, whose memory this must be, and reads the elements in row-major order.
    pub fn to_vec<T: Element>(self, device: &B) -> Result<Vec<T>> {
        convert(device, self, self.dtype())?.to_vec()
    }
}

/// `out = x`, for equal shapes of any rank, or for matrices if either has scales.
///
/// Equal dtypes without scales copy bits. Otherwise both must be floats: values round to nearest
/// even, and FP8 saturates.
pub fn convert_into<'o, 'x, B: Backend>(
    device: &B,
    out: impl Into<ScaledMut<'o, B>>,
    x: impl Into<Scaled<'x, B>>,
) -> Result<()> {
    let (out, x) = (out.into(), x.into());
    if out.values.dtype() != x.values.dtype() {
        CHECK.dtype("x", x.values.dtype(), FLOATS)?;
        CHECK.dtype("out", out.values.dtype(), FLOATS)?;
    }
    if x.scales.is_some() || out.scales.is_some() {
        return convert_matrix(device, out, x);
    }
    CHECK.same_shape(out.values.layout(), x.values.layout())?;
    if x.values.layout().element_count() == 0 {
        return Ok(());
    }
    device.batch(|| convert_any_rank(device, out.values, x.values))
}

/// Back ends take matrices, so leading axes are merged where both sides allow it and walked where not.
fn convert_any_rank<B: Backend>(device: &B, mut out: ViewMut<'_, B>, x: View<'_, B>) -> Result<()> {
    if let (Ok(out), Ok(x)) = (out.view_mut().flatten_rows(), x.flatten_rows()) {
        let (rows, columns) = (x.shape()[0], x.shape()[1]);
        let mut out = out;
        for row in (0..rows).step_by(MAX_EXTENT) {
            for column in (0..columns).step_by(MAX_EXTENT) {
                let (height, width) = (MAX_EXTENT.min(rows - row), MAX_EXTENT.min(columns - column));
                let out = out.view_mut().narrow(0, row, height)?.narrow(1, column, width)?;
                let x = x.narrow(0, row, height)?.narrow(1, column, width)?;
                convert_matrix(device, out.into(), x.into())?;
            }
        }
        return Ok(());
    }
    (0..x.shape()[0])
        .try_for_each(|index| convert_any_rank(device, out.view_mut().select(index)?, x.select(index)?))
}

fn convert_matrix<B: Backend>(device: &B, out: ScaledMut<'_, B>, x: Scaled<'_, B>) -> Result<()> {
    let [rows, columns] = CHECK.shape("x", x.values.layout(), [any("rows"), any("columns")])?;
    CHECK.shape("out", out.values.layout(), [is("rows", rows), is("columns", columns)])?;
    device.convert(ConvertRequest { out: out.checked(CHECK, "out")?, x: x.checked(CHECK, "x")? })
}
