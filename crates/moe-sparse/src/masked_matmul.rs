//! Products that are worked out on a pattern alone (SDDMM).

use moe_core::{DType, Result, Tensor, View, ViewMut};

use crate::check::{AnyView, Check};
use crate::contract::SampledMatmulRequest;
use crate::dense::with_contiguous_rows;
use crate::matmul::{product, transposed_product};
use crate::{Pattern, SparseBackend, SparseTensor, SparseView};

const CHECK: Check = Check("masked_matmul");

/// `a * b` at the entries of `pattern`, in the dtype of `a`. `a` is `[..., M, L]`, and `b` is `[..., L, N]`.
pub fn masked_matmul<'a, 'b, B: SparseBackend>(
    device: &B,
    a: impl Into<View<'a, B>>,
    b: impl Into<View<'b, B>>,
    pattern: &Pattern<B>,
) -> Result<SparseTensor<B>> {
    let [left, right] = check_factors(CHECK, a.into(), b.into(), pattern, None)?;
    sampled_product(device, [left, right], pattern, left.dtype())
}

/// [`masked_matmul`] into the values `out`. For CSR it is fastest if `b` is the transpose of a row-major tensor.
pub fn masked_matmul_into<'o, 'a, 'b, B: SparseBackend>(
    device: &B,
    out: impl Into<ViewMut<'o, B>>,
    a: impl Into<View<'a, B>>,
    b: impl Into<View<'b, B>>,
    pattern: &Pattern<B>,
) -> Result<()> {
    run(device, out.into(), check_factors(CHECK, a.into(), b.into(), pattern, None)?, pattern)
}

/// The gradients of `a` and `b`, in their shapes and dtypes, from that of a [`masked_matmul`]'s result.
///
/// They are `gradient * transpose(b)` and `transpose(a) * gradient`, which the products' `_into` forms also give.
pub fn masked_matmul_backward<'g, 'a, 'b, B: SparseBackend>(
    device: &B,
    gradient: impl Into<SparseView<'g, B>>,
    a: impl Into<View<'a, B>>,
    b: impl Into<View<'b, B>>,
) -> Result<(Tensor<B>, Tensor<B>)> {
    let (check, gradient) = (Check("masked_matmul_backward"), gradient.into());
    let [left, right] = check_factors(check, a.into(), b.into(), &gradient.pattern, Some(gradient.batch()))?;
    let grad_a = product(device, &gradient, right, left.dtype())?;
    Ok((grad_a, transposed_product(device, &gradient.transpose()?, left, right.dtype())?))
}

/// Returns `a` and the transpose of `b`, as a request takes them.
fn check_factors<'a, B: SparseBackend>(
    check: Check,
    a: View<'a, B>,
    b: View<'a, B>,
    pattern: &Pattern<B>,
    batch: Option<usize>,
) -> Result<[View<'a, B>; 2]> {
    let [rows, columns] = pattern.matrix_shape().map(Some);
    let a = pattern.check_dense(check, "a", a, batch, [("rows", rows), ("inputs", None)])?;
    let (batch, inputs) = (Some(a.shape()[0]), Some(a.shape()[3]));
    Ok([
        a,
        pattern
            .check_dense(check, "b", b, batch, [("inputs", inputs), ("columns", columns)])?
            .transposed()?,
    ])
}

/// `left * transpose(right)` on `pattern`, for checked operands of four axes.
pub(crate) fn sampled_product<B: SparseBackend>(
    device: &B,
    [left, right]: [View<'_, B>; 2],
    pattern: &Pattern<B>,
    dtype: DType,
) -> Result<SparseTensor<B>> {
    let mut out = SparseTensor::empty(pattern, dtype, left.shape()[0])?;
    let copies =
        [with_contiguous_rows(device, left, pattern)?, with_contiguous_rows(device, right, pattern)?];
    let factors =
        [copies[0].as_ref().map_or(left, Tensor::view), copies[1].as_ref().map_or(right, Tensor::view)];
    run(device, out.values_mut(), factors, pattern)?;
    Ok(out)
}

fn run<B: SparseBackend>(
    device: &B,
    out: ViewMut<'_, B>,
    [left, right]: [View<'_, B>; 2],
    pattern: &Pattern<B>,
) -> Result<()> {
    let out = pattern.check_values(CHECK, "out", out, Some(left.shape()[0]))?;
    if out.is_empty() {
        return Ok(());
    }
    device.sampled_matmul(SampledMatmulRequest { out, index: pattern.index(), left, right })
}
