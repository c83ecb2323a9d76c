//! Products of a sparse and a dense tensor (SpMM). Dense times sparse is the transpose of sparse times dense.

use moe_core::{DType, Result, Tensor, View, ViewMut};

use crate::check::{AnyView, Check};
use crate::contract::SparseMatmulRequest;
use crate::dense::with_contiguous_rows;
use crate::masked_matmul::sampled_product;
use crate::{SparseBackend, SparseTensor, SparseView};

const SPARSE_DENSE: Check = Check("sparse_dense_matmul");
const DENSE_SPARSE: Check = Check("dense_sparse_matmul");

/// `a * b`, `[..., M, D]` in the dtype of `b`, which is `[..., N, D]`. Only entries count, and a row without any is zero.
pub fn sparse_dense_matmul<'a, 'b, B: SparseBackend>(
    device: &B,
    a: impl Into<SparseView<'a, B>>,
    b: impl Into<View<'b, B>>,
) -> Result<Tensor<B>> {
    let (a, b) = (a.into(), b.into());
    product(device, &a, check_right(SPARSE_DENSE, "b", b, &a, COLUMNS, None)?, b.dtype())
}

/// [`sparse_dense_matmul`] into `out`. For CSR it is fastest if the rows of `b` are contiguous.
pub fn sparse_dense_matmul_into<'o, 'a, 'b, B: SparseBackend>(
    device: &B,
    out: impl Into<ViewMut<'o, B>>,
    a: impl Into<SparseView<'a, B>>,
    b: impl Into<View<'b, B>>,
) -> Result<()> {
    let a = a.into();
    let b = check_right(SPARSE_DENSE, "b", b.into(), &a, COLUMNS, None)?;
    run(device, check_right(SPARSE_DENSE, "out", out.into(), &a, ROWS, Some(b.shape()[3]))?, &a, b)
}

/// The gradients of `a` and `b`, in their dtypes, from that of a [`sparse_dense_matmul`]'s result.
///
/// If `a` is a transposed view, the first is that of the tensor behind it, and so matches the stored values.
pub fn sparse_dense_matmul_backward<'g, 'a, 'b, B: SparseBackend>(
    device: &B,
    gradient: impl Into<View<'g, B>>,
    a: impl Into<SparseView<'a, B>>,
    b: impl Into<View<'b, B>>,
) -> Result<(SparseTensor<B>, Tensor<B>)> {
    let (check, a) = (Check("sparse_dense_matmul_backward"), a.into());
    let b = check_right(check, "b", b.into(), &a, COLUMNS, None)?;
    let gradient = check_right(check, "gradient", gradient.into(), &a, ROWS, Some(b.shape()[3]))?;
    Ok((values_gradient(device, &a, [gradient, b])?, product(device, &a.transpose()?, gradient, b.dtype())?))
}

/// `a * b`, `[..., D, N]` in the dtype of `a`, which is `[..., D, M]`.
pub fn dense_sparse_matmul<'a, 'b, B: SparseBackend>(
    device: &B,
    a: impl Into<View<'a, B>>,
    b: impl Into<SparseView<'b, B>>,
) -> Result<Tensor<B>> {
    let (a, b) = (a.into(), b.into());
    let x = check_left(DENSE_SPARSE, "a", a, &b, ROWS, None)?;
    transposed_product(device, &b.transpose()?, x, a.dtype())
}

/// [`dense_sparse_matmul`] into `out`. For CSR it is fastest if the columns of `a` are contiguous.
///
/// It reads `b` by columns. Unless [`Pattern::transpose`](crate::Pattern::transpose) has been called, the first call
/// does that, which allocates and waits.
pub fn dense_sparse_matmul_into<'o, 'a, 'b, B: SparseBackend>(
    device: &B,
    out: impl Into<ViewMut<'o, B>>,
    a: impl Into<View<'a, B>>,
    b: impl Into<SparseView<'b, B>>,
) -> Result<()> {
    let b = b.into();
    let x = check_left(DENSE_SPARSE, "a", a.into(), &b, ROWS, None)?;
    let out = check_left(DENSE_SPARSE, "out", out.into(), &b, COLUMNS, Some(x.shape()[3]))?;
    run(device, out, &b.transpose()?, x)
}

/// As [`sparse_dense_matmul_backward`], for a [`dense_sparse_matmul`].
pub fn dense_sparse_matmul_backward<'g, 'a, 'b, B: SparseBackend>(
    device: &B,
    gradient: impl Into<View<'g, B>>,
    a: impl Into<View<'a, B>>,
    b: impl Into<SparseView<'b, B>>,
) -> Result<(Tensor<B>, SparseTensor<B>)> {
    let (check, b) = (Check("dense_sparse_matmul_backward"), b.into());
    let x = check_left(check, "a", a.into(), &b, ROWS, None)?;
    let gradient = check_left(check, "gradient", gradient.into(), &b, COLUMNS, Some(x.shape()[3]))?;
    Ok((transposed_product(device, &b, gradient, x.dtype())?, values_gradient(device, &b, [x, gradient])?))
}

/// An axis of the sparse matrix, and its name.
type Side = (usize, &'static str);
const ROWS: Side = (0, "rows");
const COLUMNS: Side = (1, "columns");

/// Checks `[..., side, width]`.
fn check_right<B: SparseBackend, V: AnyView>(
    check: Check,
    name: &str,
    dense: V,
    sparse: &SparseView<'_, B>,
    (axis, side): Side,
    width: Option<usize>,
) -> Result<V> {
    let axes = [(side, Some(sparse.pattern.matrix_shape()[axis])), ("width", width)];
    sparse.pattern.check_dense(check, name, dense, Some(sparse.batch()), axes)
}

/// Checks `[..., width, side]`, and returns its transpose.
fn check_left<B: SparseBackend, V: AnyView>(
    check: Check,
    name: &str,
    dense: V,
    sparse: &SparseView<'_, B>,
    (axis, side): Side,
    width: Option<usize>,
) -> Result<V> {
    let axes = [("width", width), (side, Some(sparse.pattern.matrix_shape()[axis]))];
    sparse.pattern.check_dense(check, name, dense, Some(sparse.batch()), axes)?.transposed()
}

/// `left * transpose(right)` at the entries of `sparse`, arranged as its values are stored.
fn values_gradient<B: SparseBackend>(
    device: &B,
    sparse: &SparseView<'_, B>,
    [left, right]: [View<'_, B>; 2],
) -> Result<SparseTensor<B>> {
    if sparse.is_transposed {
        return sampled_product(device, [right, left], &sparse.pattern.transpose()?, sparse.dtype());
    }
    sampled_product(device, [left, right], &sparse.pattern, sparse.dtype())
}

/// `matrix * x`, for a checked `x` of four axes.
pub(crate) fn product<B: SparseBackend>(
    device: &B,
    matrix: &SparseView<'_, B>,
    x: View<'_, B>,
    dtype: DType,
) -> Result<Tensor<B>> {
    let (&[batch, heads, _, width], [rows, _]) = (four_axes(&x), matrix.pattern.matrix_shape());
    let mut out = Tensor::empty(device, dtype, &matrix.pattern.dense_shape(batch, [rows, width]))?;
    run_on_rows(device, out.view_mut().reshape(&[batch, heads, rows, width])?, matrix, x)?;
    Ok(out)
}

/// The transpose of [`product`].
pub(crate) fn transposed_product<B: SparseBackend>(
    device: &B,
    matrix: &SparseView<'_, B>,
    x: View<'_, B>,
    dtype: DType,
) -> Result<Tensor<B>> {
    let (&[batch, heads, _, width], [rows, _]) = (four_axes(&x), matrix.pattern.matrix_shape());
    let mut out = Tensor::empty(device, dtype, &matrix.pattern.dense_shape(batch, [width, rows]))?;
    run_on_rows(device, out.view_mut().reshape(&[batch, heads, width, rows])?.transposed()?, matrix, x)?;
    Ok(out)
}

fn four_axes<'v, B: SparseBackend>(view: &'v View<'_, B>) -> &'v [usize; 4] {
    view.shape().try_into().expect("the checks give four axes")
}

fn run_on_rows<B: SparseBackend>(
    device: &B,
    out: ViewMut<'_, B>,
    matrix: &SparseView<'_, B>,
    x: View<'_, B>,
) -> Result<()> {
    let copy = with_contiguous_rows(device, x, &matrix.pattern)?;
    run(device, out, matrix, copy.as_ref().map_or(x, Tensor::view))
}

fn run<B: SparseBackend>(
    device: &B,
    out: ViewMut<'_, B>,
    matrix: &SparseView<'_, B>,
    x: View<'_, B>,
) -> Result<()> {
    if out.is_empty() {
        return Ok(());
    }
    let (values, sources) = matrix.entries()?;
    device.sparse_matmul(SparseMatmulRequest { out, index: matrix.pattern.index(), values, sources, x })
}
