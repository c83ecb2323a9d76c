//! From sparse to dense, and back. Each is the other's gradient.

use moe_core::{Result, Tensor, View, ViewMut, convert};

use crate::check::{AnyView, Check};
use crate::contract::{MoveRequest, Movement};
use crate::{Format, Pattern, SparseBackend, SparseTensor, SparseView};

/// `x` as a dense tensor, zero outside its entries.
pub fn to_dense<'a, B: SparseBackend>(device: &B, x: impl Into<SparseView<'a, B>>) -> Result<Tensor<B>> {
    let x = x.into();
    let mut out = Tensor::empty(device, x.dtype(), &x.shape())?;
    to_dense_into(device, &mut out, x)?;
    Ok(out)
}

/// [`to_dense`] into `out`.
pub fn to_dense_into<'o, 'x, B: SparseBackend>(
    device: &B,
    out: impl Into<ViewMut<'o, B>>,
    x: impl Into<SparseView<'x, B>>,
) -> Result<()> {
    let x = x.into();
    let out = whole(Check("to_dense"), "out", out.into(), &x.pattern, Some(x.batch()))?;
    if out.is_empty() {
        return Ok(());
    }
    let (out, x) = if x.is_transposed { (out.transposed()?, x.transpose()?) } else { (out, x) };
    device.move_entries(MoveRequest { out, x: x.stored, movement: Movement::Expand(x.pattern.index()) })
}

/// The elements of `dense`, `[..., M, N]`, at the entries of `pattern`.
pub fn sample<'a, B: SparseBackend>(
    device: &B,
    dense: impl Into<View<'a, B>>,
    pattern: &Pattern<B>,
) -> Result<SparseTensor<B>> {
    let dense = dense.into();
    let batch = whole(Check("sample"), "dense", dense, pattern, None)?.shape()[0];
    let mut out = SparseTensor::empty(pattern, dense.dtype(), batch)?;
    sample_into(device, out.values_mut(), dense, pattern)?;
    Ok(out)
}

/// [`sample`] into the values `out`.
pub fn sample_into<'o, 'x, B: SparseBackend>(
    device: &B,
    out: impl Into<ViewMut<'o, B>>,
    dense: impl Into<View<'x, B>>,
    pattern: &Pattern<B>,
) -> Result<()> {
    let check = Check("sample");
    let x = whole(check, "dense", dense.into(), pattern, None)?;
    let out = pattern.check_values(check, "out", out.into(), Some(x.shape()[0]))?;
    if out.is_empty() {
        return Ok(());
    }
    device.move_entries(MoveRequest { out, x, movement: Movement::Sample(pattern.index()) })
}

fn whole<B: SparseBackend, V: AnyView>(
    check: Check,
    name: &str,
    dense: V,
    pattern: &Pattern<B>,
    batch: Option<usize>,
) -> Result<V> {
    let [rows, columns] = pattern.matrix_shape().map(Some);
    pattern.check_dense(check, name, dense, batch, [("rows", rows), ("columns", columns)])
}

/// A row-major copy of `operand`, `[B, heads, rows, length]`, if a product on `pattern` gains by one.
///
/// CSR reads a whole row for each entry, so a row whose elements lie apart costs many times more.
pub(crate) fn with_contiguous_rows<B: SparseBackend>(
    device: &B,
    operand: View<'_, B>,
    pattern: &Pattern<B>,
) -> Result<Option<Tensor<B>>> {
    let (shape, strides) = (operand.shape(), operand.layout().strides());
    let gains =
        pattern.format() == Format::Csr && shape[3] > 1 && strides[3] > 1 && pattern.entries() > shape[2];
    gains.then(|| convert(device, operand, operand.dtype())).transpose()
}
