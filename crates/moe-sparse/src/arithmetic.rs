//! Arithmetic on values. The gradient of a sum is the result's own, and that of a product is a product.

use moe_core::{Result, View, ViewMut};

use crate::check::{AnyView, Check};
use crate::contract::{ElementwiseRequest, Operation};
use crate::{SparseBackend, SparseTensor, SparseView};

/// `a + b`, for equal patterns, in the dtype of `a`.
pub fn add<'a, 'b, B: SparseBackend>(
    device: &B,
    a: impl Into<SparseView<'a, B>>,
    b: impl Into<SparseView<'b, B>>,
) -> Result<SparseTensor<B>> {
    like(a.into(), |out, a| add_into(device, out, a, b))
}

/// [`add`] into the values `out`.
pub fn add_into<'o, 'a, 'b, B: SparseBackend>(
    device: &B,
    out: impl Into<ViewMut<'o, B>>,
    a: impl Into<SparseView<'a, B>>,
    b: impl Into<SparseView<'b, B>>,
) -> Result<()> {
    let (check, a) = (Check("add"), a.into());
    let [x, other] = SparseView::alike(check, [("a", &a), ("b", &b.into())])?;
    run(device, a.pattern.check_values(check, "out", out.into(), Some(a.batch()))?, x, Operation::Add(other))
}

/// `a * b` element by element, for equal patterns, in the dtype of `a`.
pub fn mul<'a, 'b, B: SparseBackend>(
    device: &B,
    a: impl Into<SparseView<'a, B>>,
    b: impl Into<SparseView<'b, B>>,
) -> Result<SparseTensor<B>> {
    like(a.into(), |out, a| mul_into(device, out, a, b))
}

/// [`mul`] into the values `out`.
pub fn mul_into<'o, 'a, 'b, B: SparseBackend>(
    device: &B,
    out: impl Into<ViewMut<'o, B>>,
    a: impl Into<SparseView<'a, B>>,
    b: impl Into<SparseView<'b, B>>,
) -> Result<()> {
    let (check, a) = (Check("mul"), a.into());
    let [x, other] = SparseView::alike(check, [("a", &a), ("b", &b.into())])?;
    run(
        device,
        a.pattern.check_values(check, "out", out.into(), Some(a.batch()))?,
        x,
        Operation::Multiply(other),
    )
}

/// `factor * x`.
pub fn scale<'a, B: SparseBackend>(
    device: &B,
    x: impl Into<SparseView<'a, B>>,
    factor: f32,
) -> Result<SparseTensor<B>> {
    like(x.into(), |out, x| scale_into(device, out, x, factor))
}

/// [`scale`] into the values `out`.
pub fn scale_into<'o, 'x, B: SparseBackend>(
    device: &B,
    out: impl Into<ViewMut<'o, B>>,
    x: impl Into<SparseView<'x, B>>,
    factor: f32,
) -> Result<()> {
    let (check, x) = (Check("scale"), x.into());
    let out = x.pattern.check_values(check, "out", out.into(), Some(x.batch()))?;
    run(device, out, x.in_order(check, "x")?, Operation::Scale(factor))
}

/// A tensor like `x`, whose values `fill` writes.
fn like<'a, B: SparseBackend>(
    x: SparseView<'a, B>,
    fill: impl FnOnce(ViewMut<'_, B>, SparseView<'a, B>) -> Result<()>,
) -> Result<SparseTensor<B>> {
    let mut out = SparseTensor::empty(&x.pattern, x.dtype(), x.batch())?;
    fill(out.values_mut(), x)?;
    Ok(out)
}

pub(crate) fn run<'a, B: SparseBackend>(
    device: &B,
    out: ViewMut<'a, B>,
    x: View<'a, B>,
    operation: Operation<'a, B>,
) -> Result<()> {
    if out.is_empty() { Ok(()) } else { device.elementwise(ElementwiseRequest { out, x, operation }) }
}
