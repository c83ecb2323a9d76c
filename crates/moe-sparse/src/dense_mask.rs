//! Dense products under a dense mask.

use moe_core::{DType, Groups, MatmulOptions, Result, Tensor, View, convert, grouped_matmul_into};

use crate::SparseBackend;
use crate::arithmetic::run;
use crate::check::{AnyView, Axis, Check, zeros};
use crate::contract::Operation;

/// `a * b` as a dense tensor in the dtype of `a`: -inf where a u8 `mask` is zero, or with a float `mask` added.
///
/// `a` is `[..., M, L]` and `b` is `[..., L, N]`, with up to two leading axes. `mask` is broadcast to the result.
pub fn dense_masked_matmul<'a, 'b, 'm, B: SparseBackend>(
    device: &B,
    a: impl Into<View<'a, B>>,
    b: impl Into<View<'b, B>>,
    mask: impl Into<View<'m, B>>,
) -> Result<Tensor<B>> {
    let (check, a, b) = (Check("dense_masked_matmul"), a.into(), b.into());
    let shape = check_factors(check, a, b)?;
    let mask = check_mask(check, mask.into(), &shape)?;
    // A sum is rounded only once.
    let (dtype, operation) = match mask.dtype() {
        DType::U8 => (a.dtype(), Operation::Keep(mask, f32::NEG_INFINITY)),
        _ => (DType::F32, Operation::Add(mask)),
    };
    map(device, batched_product(device, a, b, dtype)?.view(), operation, a.dtype())
}

/// The gradients of `a` and `b`, in their dtypes, from that of a [`dense_masked_matmul`]'s result.
///
/// Where a u8 `mask` is zero, `gradient` is not used. The gradient of a float `mask` is `gradient`, summed over
/// any axes that the mask was broadcast along.
pub fn dense_masked_matmul_backward<'g, 'a, 'b, 'm, B: SparseBackend>(
    device: &B,
    gradient: impl Into<View<'g, B>>,
    a: impl Into<View<'a, B>>,
    b: impl Into<View<'b, B>>,
    mask: impl Into<View<'m, B>>,
) -> Result<(Tensor<B>, Tensor<B>)> {
    let (check, gradient, a, b) =
        (Check("dense_masked_matmul_backward"), gradient.into(), a.into(), b.into());
    let shape = check_factors(check, a, b)?;
    let (mask, last) = (check_mask(check, mask.into(), &shape)?, shape.len() - 1);
    let matrix = [("rows", Some(shape[last - 1])), ("columns", Some(shape[last]))];
    check.floats("gradient", gradient.layout(), &axes(&shape, matrix))?;
    let kept = (mask.dtype() == DType::U8)
        .then(|| map(device, gradient, Operation::Keep(mask, 0.0), gradient.dtype()));
    let kept = kept.transpose()?;
    let gradient = kept.as_ref().map_or(gradient, Tensor::view);
    let grad_a = batched_product(device, gradient, b.transposed()?, a.dtype())?;
    Ok((grad_a, batched_product(device, a.transposed()?, gradient, b.dtype())?))
}

/// The leading axes of `shape`, and then `matrix`.
fn axes(shape: &[usize], matrix: [Axis; 2]) -> Vec<Axis> {
    let leading = ["batch", "heads"].into_iter().zip(&shape[..shape.len().saturating_sub(2)]);
    leading.map(|(name, &extent)| (name, Some(extent))).chain(matrix).collect()
}

/// Returns the shape of the product.
fn check_factors<B: SparseBackend>(check: Check, a: View<'_, B>, b: View<'_, B>) -> Result<Vec<usize>> {
    check.floats("a", a.layout(), &axes(a.shape(), [("rows", None), ("inputs", None)]))?;
    let last = a.shape().len() - 1;
    check.floats(
        "b",
        b.layout(),
        &axes(a.shape(), [("inputs", Some(a.shape()[last])), ("columns", None)]),
    )?;
    for (name, shape) in [("a", a.shape()), ("b", b.shape())] {
        check.extent(
            &format!("the number of rows in all matrices of `{name}`"),
            shape[..last].iter().product(),
        )?;
    }
    Ok([&a.shape()[..last], &b.shape()[last..]].concat())
}

/// Returns it with the four axes of a request.
fn check_mask<'a, B: SparseBackend>(check: Check, mask: View<'a, B>, shape: &[usize]) -> Result<View<'a, B>> {
    check.that(matches!(mask.dtype(), DType::U8 | DType::F32 | DType::F16 | DType::BF16), || {
        format!("`mask` is {}, expected u8 or f32 or f16 or bf16", mask.dtype())
    })?;
    let refuse = |_| {
        check.error(format!("`mask` has shape {:?}, which does not broadcast to {shape:?}", mask.shape()))
    };
    mask.broadcast(shape).map_err(refuse)?.reshape(&four_axes(shape))
}

fn four_axes(shape: &[usize]) -> [usize; 4] {
    let mut all = [1; 4];
    all[4 - shape.len()..].copy_from_slice(shape);
    all
}

fn map<B: SparseBackend>(
    device: &B,
    x: View<'_, B>,
    operation: Operation<'_, B>,
    dtype: DType,
) -> Result<Tensor<B>> {
    let (mut out, shape) = (Tensor::empty(device, dtype, x.shape())?, four_axes(x.shape()));
    run(device, out.view_mut().reshape(&shape)?, x.reshape(&shape)?, operation)?;
    Ok(out)
}

/// `a * b` for each matrix, as one grouped matmul.
fn batched_product<B: SparseBackend>(
    device: &B,
    a: View<'_, B>,
    b: View<'_, B>,
    dtype: DType,
) -> Result<Tensor<B>> {
    let ([batch, heads, rows, inputs], [.., columns]) = (four_axes(a.shape()), four_axes(b.shape()));
    let mut out = Tensor::empty(device, dtype, &[&a.shape()[..a.shape().len() - 1], &[columns]].concat())?;
    if out.view().is_empty() {
        return Ok(out);
    }
    let (count, mut copies) = (batch * heads, [None, None]);
    let [grad_a, grad_b] = &mut copies;
    let x = reshaped(device, a, &[count * rows, inputs], grad_a)?;
    let weights = reshaped(device, b, &[count, inputs, columns], grad_b)?.transposed()?;
    let mut sizes = zeros(count)?;
    sizes.fill(rows);
    let groups = Groups::from_sizes(device, &sizes, count * rows)?;
    let results = out.view_mut().reshape(&[count * rows, columns])?;
    grouped_matmul_into(device, results, x, weights, &groups, MatmulOptions::new())?;
    Ok(out)
}

/// `view` in `shape`, by way of `copy` if its strides need one.
fn reshaped<'a, B: SparseBackend>(
    device: &B,
    view: View<'a, B>,
    shape: &[usize],
    copy: &'a mut Option<Tensor<B>>,
) -> Result<View<'a, B>> {
    view.reshape(shape).or_else(|_| copy.insert(convert(device, view, view.dtype())?).view().reshape(shape))
}
