//! Borrowed values on a pattern.

use std::fmt;

use moe_core::contract::Device;
use moe_core::{DType, Result, View};

use crate::check::{AnyView, Check};
use crate::{Pattern, SparseTensor};

/// A sparse tensor whose values someone else holds, with any strides. It is cheap to clone.
#[derive(Clone)]
pub struct SparseView<'a, B: Device> {
    /// As the view shows it.
    pub(crate) pattern: Pattern<B>,
    /// With the four axes of a request, and as they are stored.
    pub(crate) stored: View<'a, B>,
    /// Whether they are stored for the pattern's transpose.
    pub(crate) is_transposed: bool,
}

impl<'a, B: Device> SparseView<'a, B> {
    /// `values` is f32, f16 or bf16: `[B, entries]`, or for blocks `[B, entries, block, block]`.
    pub fn new(pattern: &Pattern<B>, values: impl Into<View<'a, B>>) -> Result<Self> {
        let stored = pattern.check_values(Check("sparse"), "values", values.into(), None)?;
        pattern.device().check_memory("sparse", "values", stored.memory())?;
        Ok(Self { pattern: pattern.clone(), stored, is_transposed: false })
    }

    /// Swaps rows and columns without moving a value. See [`Pattern::transpose`] for the cost of the first call.
    ///
    /// Products and [`to_dense`](crate::to_dense) take the result. Other ops need a [`SparseTensor::from_view`] of it.
    pub fn transpose(self) -> Result<Self> {
        Ok(Self { pattern: self.pattern.transpose()?, is_transposed: !self.is_transposed, ..self })
    }

    /// Where the entries are.
    pub fn pattern(&self) -> &Pattern<B> {
        &self.pattern
    }

    /// The type of the values.
    pub fn dtype(&self) -> DType {
        self.stored.dtype()
    }

    /// The dense shape: `[B, M, N]`, or for blocks `[B, C, M, N]`.
    pub fn shape(&self) -> Vec<usize> {
        self.pattern.dense_shape(self.batch(), self.pattern.matrix_shape())
    }

    pub(crate) fn batch(&self) -> usize {
        self.stored.shape()[0]
    }

    /// The blocks as the view shows them, and where each entry is among them unless they are in order.
    pub(crate) fn entries(&self) -> Result<(View<'a, B>, Option<View<'_, B>>)> {
        Ok(if self.is_transposed {
            (self.stored.transposed()?, self.pattern.sources())
        } else {
            (self.stored, None)
        })
    }

    /// The values, for an op that needs them in order.
    pub(crate) fn in_order(&self, check: Check, name: &str) -> Result<View<'a, B>> {
        check.that(!self.is_transposed, || {
            format!("`{name}` is a transposed view; copy it with `SparseTensor::from_view`")
        })?;
        Ok(self.stored)
    }

    /// The values of two operands that must be in order, and alike but for their dtypes.
    pub(crate) fn alike(
        check: Check,
        [(first_name, first), (name, second)]: [(&str, &Self); 2],
    ) -> Result<[View<'a, B>; 2]> {
        check.that(first.shape() == second.shape(), || {
            format!("`{name}` has shape {:?}, but `{first_name}` has {:?}", second.shape(), first.shape())
        })?;
        check.that(first.pattern == second.pattern, || {
            format!(
                "`{name}` is {:?}, in other places than `{first_name}`, {:?}",
                second.pattern, first.pattern
            )
        })?;
        Ok([first.in_order(check, first_name)?, second.in_order(check, name)?])
    }
}

impl<'a, B: Device> From<&'a SparseTensor<B>> for SparseView<'a, B> {
    fn from(tensor: &'a SparseTensor<B>) -> Self {
        tensor.view()
    }
}

impl<'a, B: Device> From<&SparseView<'a, B>> for SparseView<'a, B> {
    fn from(view: &SparseView<'a, B>) -> Self {
        view.clone()
    }
}

impl<B: Device> fmt::Debug for SparseView<'_, B> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "SparseView({} of {} {:?})", self.batch(), self.dtype(), self.pattern)
    }
}
