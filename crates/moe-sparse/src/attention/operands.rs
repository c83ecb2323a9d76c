//! The checks of fused attention.

use moe_core::internal::check::WIDE_FLOATS;
use moe_core::{DType, Result, View};

use super::Attention;
use crate::check::{AnyView, Axis, Check};
use crate::contract::{AttentionInputs, MAX_ATTENTION_WIDTH};
use crate::pattern::OrderedPattern;
use crate::{Format, Pattern, SparseBackend};

/// Checked inputs, with the four axes of a request. The other arguments are checked against them.
pub(super) struct Operands<'a, B: SparseBackend> {
    pub queries: View<'a, B>,
    pub keys: View<'a, B>,
    pub values: View<'a, B>,
    pattern: &'a Pattern<B>,
    check: Check,
    /// Whether the caller's tensors have an axis of heads. With CSR they need none.
    has_heads: bool,
    scale: f32,
    causal: bool,
}

impl<'a, B: SparseBackend> Operands<'a, B> {
    pub fn new(attention: &'a Attention<B>, check: Check, inputs: [View<'a, B>; 3]) -> Result<Self> {
        let ([queries, keys, values], pattern) = (inputs, &attention.pattern);
        check.dtype("queries", queries.dtype(), WIDE_FLOATS)?;
        let has_heads = pattern.format() != Format::Csr || queries.shape().len() != 3;
        let causal = attention.options.causal;
        let mut own = Self { queries, keys, values, pattern, check, has_heads, scale: 1.0, causal };

        let [rows, columns] = pattern.matrix_shape().map(Some);
        let heads = ("heads", Some(pattern.heads()).filter(|&heads| heads != 1));
        own.queries =
            own.tensor("queries", queries, [("batch", None), heads, ("queries", rows), ("inputs", None)])?;
        let [batch, heads, _, inputs] = extents(own.queries);
        let (batch, columns) = (("batch", Some(batch)), ("keys", columns));
        own.keys =
            own.tensor("keys", keys, [batch, ("key heads", None), columns, ("inputs", Some(inputs))])?;
        let key_heads = own.keys.shape()[1];
        check.that(heads.is_multiple_of(key_heads), || {
            format!("`keys` has {key_heads} heads, which does not divide the {heads} of `queries`")
        })?;
        own.values =
            own.tensor("values", values, [batch, ("key heads", Some(key_heads)), columns, ("width", None)])?;
        for (name, width) in [("queries", inputs), ("values", own.values.shape()[3])] {
            check.that((1..=MAX_ATTENTION_WIDTH).contains(&width), || {
                format!(
                    "`{name}` has a width of {width}, expected 1 to {MAX_ATTENTION_WIDTH}; \
                     `Attention::forward` takes any"
                )
            })?;
        }
        own.scale = attention.options(own.queries).checked_scale(check)?;
        Ok(own)
    }

    /// `[B, heads, M, D]`.
    pub fn out_shape(&self) -> [usize; 4] {
        let [batch, heads, rows, _] = extents(self.queries);
        [batch, heads, rows, self.values.shape()[3]]
    }

    /// A shape of the request, or its axes, as the caller has them.
    pub fn for_caller<T: Copy>(&self, axes: &[T]) -> Vec<T> {
        let mut axes = axes.to_vec();
        if !self.has_heads {
            axes.remove(1);
        }
        axes
    }

    /// Checks that `view` has this shape and the inputs' dtype.
    pub fn like<V: AnyView>(&self, name: &str, view: V, shape: [usize; 4]) -> Result<V> {
        self.tensor(name, view, named(shape))
    }

    pub fn log_sum_exp<V: AnyView>(&self, view: V) -> Result<V> {
        let (shape, layout) = (self.out_shape(), view.layout());
        self.check.dtype("log_sum_exp", layout.dtype(), &[DType::F32])?;
        self.check.axes("log_sum_exp", layout.shape(), &self.for_caller(&named(shape)[..3]))?;
        self.check.that(view.is_empty() || layout.is_contiguous(), || {
            format!("`log_sum_exp` has strides {:?}, but it must be contiguous", layout.strides())
        })?;
        view.reshape(&shape[..3])
    }

    /// Checks that the inputs and `others` are on the pattern's device.
    pub fn on_device(&self, others: &[(&str, View<'_, B>)]) -> Result<()> {
        let inputs = [("queries", self.queries), ("keys", self.keys), ("values", self.values)];
        let device = self.pattern.device();
        inputs
            .iter()
            .chain(others)
            .try_for_each(|(name, view)| device.check_memory(self.check.0, name, view.memory()))
    }

    /// Whether no query sees a key, so that the results are constant.
    pub fn is_empty(&self) -> bool {
        self.queries.is_empty() || self.pattern.entries() == 0
    }

    /// The lines of the queries. The operands must not be empty.
    pub fn rows(&self) -> Result<OrderedPattern<B>> {
        self.pattern.ordered(1)
    }

    /// The lines of the keys. The operands must not be empty.
    pub fn columns(&self) -> Result<OrderedPattern<B>> {
        self.pattern.transpose()?.ordered(self.queries.shape()[1] / self.keys.shape()[1])
    }

    pub fn inputs<'r>(&'r self, rows: &'r OrderedPattern<B>) -> AttentionInputs<'r, B> {
        let Self { queries, keys, values, scale, causal, .. } = *self;
        AttentionInputs { lines: rows.lines(), queries, keys, values, scale, causal }
    }

    fn tensor<V: AnyView>(&self, name: &str, view: V, axes: [Axis; 4]) -> Result<V> {
        let (dtype, expected) = (view.layout().dtype(), self.queries.dtype());
        self.check.that(dtype == expected, || {
            format!(
                "`{name}` is {dtype}, but `queries` is {expected}; only `Attention::forward` mixes dtypes"
            )
        })?;
        self.check.axes(name, view.layout().shape(), &self.for_caller(&axes))?;
        match *view.layout().shape() {
            [batch, rows, width] => view.reshape(&[batch, 1, rows, width]),
            _ => Ok(view),
        }
    }
}

pub(super) fn extents<B: SparseBackend>(view: View<'_, B>) -> [usize; 4] {
    view.shape().try_into().expect("the checks give four axes")
}

fn named([batch, heads, rows, width]: [usize; 4]) -> [Axis; 4] {
    [("batch", Some(batch)), ("heads", Some(heads)), ("tokens", Some(rows)), ("width", Some(width))]
}
