//! The softmax of each row's entries.

use moe_core::{Result, ViewMut};

use crate::check::{AnyView, Check};
use crate::contract::{SoftmaxBackwardRequest, SoftmaxRequest};
use crate::{SparseBackend, SparseTensor, SparseView};

/// What happens to the values before a softmax. By default, nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SoftmaxOptions {
    scale: f32,
    pub(crate) causal: bool,
}

impl SoftmaxOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self { scale: 1.0, causal: false }
    }

    /// Multiplies them by `scale`, which must be positive and finite.
    #[must_use]
    pub fn scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Takes those whose column is past their row as -inf, inside blocks too.
    #[must_use]
    pub fn causal(self) -> Self {
        Self { causal: true, ..self }
    }

    pub(crate) fn checked_scale(self, check: Check) -> Result<f32> {
        check.that(self.scale > 0.0 && self.scale.is_normal(), || {
            format!("`scale` is {}, expected a positive, finite number that is not subnormal", self.scale)
        })?;
        Ok(self.scale)
    }
}

impl Default for SoftmaxOptions {
    fn default() -> Self {
        Self::new()
    }
}

/// The softmax over each row's stored elements, zeros included.
///
/// A row that is all -inf gives zeros. A row that holds NaN or +inf gives NaN.
pub fn softmax<'a, B: SparseBackend>(
    device: &B,
    x: impl Into<SparseView<'a, B>>,
    options: SoftmaxOptions,
) -> Result<SparseTensor<B>> {
    let x = x.into();
    let mut out = SparseTensor::empty(&x.pattern, x.dtype(), x.batch())?;
    softmax_into(device, out.values_mut(), x, options)?;
    Ok(out)
}

/// [`softmax`] into the values `out`.
pub fn softmax_into<'o, 'x, B: SparseBackend>(
    device: &B,
    out: impl Into<ViewMut<'o, B>>,
    x: impl Into<SparseView<'x, B>>,
    options: SoftmaxOptions,
) -> Result<()> {
    let (check, sparse) = (Check("softmax"), x.into());
    let (x, scale) = (sparse.in_order(check, "x")?, options.checked_scale(check)?);
    let out = sparse.pattern.check_values(check, "out", out.into(), Some(sparse.batch()))?;
    if out.is_empty() {
        return Ok(());
    }
    device.sparse_softmax(SoftmaxRequest {
        out,
        index: sparse.pattern.index(),
        x,
        scale,
        causal: options.causal,
    })
}

/// The gradient of a [`softmax`]'s input, from that of its result `probabilities`, in the dtype of the latter.
///
/// It is `scale * p * (g - sum(p * g))` over each row. Where `p` is zero, `g` is not used and the result is zero.
pub fn softmax_backward<'g, 'p, B: SparseBackend>(
    device: &B,
    gradient: impl Into<SparseView<'g, B>>,
    probabilities: impl Into<SparseView<'p, B>>,
    options: SoftmaxOptions,
) -> Result<SparseTensor<B>> {
    let probabilities = probabilities.into();
    let mut out = SparseTensor::empty(&probabilities.pattern, probabilities.dtype(), probabilities.batch())?;
    softmax_backward_into(device, out.values_mut(), gradient, probabilities, options)?;
    Ok(out)
}

/// [`softmax_backward`] into the values `out`.
pub fn softmax_backward_into<'o, 'g, 'p, B: SparseBackend>(
    device: &B,
    out: impl Into<ViewMut<'o, B>>,
    gradient: impl Into<SparseView<'g, B>>,
    probabilities: impl Into<SparseView<'p, B>>,
    options: SoftmaxOptions,
) -> Result<()> {
    let (check, sparse) = (Check("softmax_backward"), probabilities.into());
    let [probabilities, gradient] =
        SparseView::alike(check, [("probabilities", &sparse), ("gradient", &gradient.into())])?;
    let (index, scale) = (sparse.pattern.index(), options.checked_scale(check)?);
    let out = sparse.pattern.check_values(check, "out", out.into(), Some(sparse.batch()))?;
    if out.is_empty() {
        return Ok(());
    }
    device.sparse_softmax_backward(SoftmaxBackwardRequest { out, index, gradient, probabilities, scale })
}
