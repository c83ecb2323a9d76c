//! Attention in one pass that stores no scores, and a backward pass that recomputes them.

use moe_core::internal::{allocate_scratch, scratch_views};
use moe_core::{DType, Layout, Result, Scratch, Tensor, View, ViewMut, convert};

use super::operands::{Operands, extents};
use super::{Attention, AttentionGradients};
use crate::SparseBackend;
use crate::check::{AnyView, Check};
use crate::contract::{AttentionBackwardRequest, AttentionRequest, ElementwiseRequest, Operation};

const FORWARD: Check = Check("fused_attention");
const BACKWARD: Check = Check("fused_attention_backward");

impl<B: SparseBackend> Attention<B> {
    /// Returns the output, `[B, heads, M, D]`, and the log-sum-exp of each query's scaled scores, f32 `[B, heads, M]`.
    ///
    /// - Queries are `[B, heads, M, L]`, keys `[B, key_heads, N, L]` and values `[B, key_heads, N, D]`, all of one
    ///   dtype. `L` and `D` are at most 256. With CSR, the axis of heads may be left out everywhere.
    /// - The pattern has `heads` heads, or one that all share.
    /// - `key_heads` divides `heads`, and adjacent heads of the queries share one head of keys and values.
    ///
    /// A query that sees nothing gives zeros and a log-sum-exp of -inf. A key or value that it does not see may hold
    /// anything. The first call on a pattern waits for the device.
    pub fn fused<'q, 'k, 'v>(
        &self,
        queries: impl Into<View<'q, B>>,
        keys: impl Into<View<'k, B>>,
        values: impl Into<View<'v, B>>,
    ) -> Result<(Tensor<B>, Tensor<B>)> {
        let (device, inputs) = (self.pattern.device(), [queries.into(), keys.into(), values.into()]);
        let operands = Operands::new(self, FORWARD, inputs)?;
        operands.on_device(&[])?;
        let shape = operands.out_shape();
        let mut out = Tensor::empty(device, inputs[0].dtype(), &operands.for_caller(&shape))?;
        let mut log_sum_exp = Tensor::empty(device, DType::F32, &operands.for_caller(&shape[..3]))?;
        let mut scratch = allocate_scratch(device, &[self.forward_layouts(&operands)?])?;
        let copies = self.aligned_copies(inputs)?;
        let [queries, keys, values] = or_copies(inputs, &copies);
        self.fused_into(&mut out, &mut log_sum_exp, queries, keys, values, &mut scratch)?;
        Ok((out, log_sum_exp))
    }

    /// [`fused`](Self::fused) into `out` and a contiguous `log_sum_exp`, with [`scratch`](Self::scratch).
    ///
    /// On a GPU it is fastest if every row is contiguous and starts on 16 bytes.
    pub fn fused_into<'o, 'l, 'q, 'k, 'v>(
        &self,
        out: impl Into<ViewMut<'o, B>>,
        log_sum_exp: impl Into<ViewMut<'l, B>>,
        queries: impl Into<View<'q, B>>,
        keys: impl Into<View<'k, B>>,
        values: impl Into<View<'v, B>>,
        scratch: &mut Scratch<B>,
    ) -> Result<()> {
        let operands = Operands::new(self, FORWARD, [queries.into(), keys.into(), values.into()])?;
        let out = operands.like("out", out.into(), operands.out_shape())?;
        let log_sum_exp = operands.log_sum_exp(log_sum_exp.into())?;
        operands.on_device(&[("out", out.view()), ("log_sum_exp", log_sum_exp.view())])?;
        if operands.is_empty() {
            let [batch, heads, rows, _] = operands.out_shape();
            self.fill(out, 0.0)?;
            return self.fill(log_sum_exp.reshape(&[1, batch, heads, rows])?, f32::NEG_INFINITY);
        }
        let (device, rows) = (self.pattern.device(), operands.rows()?);
        let inputs = operands.inputs(&rows);
        let scratch =
            scratch_views(scratch, device, FORWARD.0, device.attention_scratch(inputs.shape(None))?)?;
        device.attention(AttentionRequest { out, log_sum_exp, inputs, scratch })
    }

    /// From the `gradient` of the output, and what [`fused`](Self::fused) took and gave.
    ///
    /// The first call on a pattern builds its transpose, and waits for the device.
    pub fn fused_backward<'g, 'q, 'k, 'v, 'o, 'l>(
        &self,
        gradient: impl Into<View<'g, B>>,
        queries: impl Into<View<'q, B>>,
        keys: impl Into<View<'k, B>>,
        values: impl Into<View<'v, B>>,
        out: impl Into<View<'o, B>>,
        log_sum_exp: impl Into<View<'l, B>>,
    ) -> Result<AttentionGradients<B>> {
        let views @ [gradient, queries, keys, values, out] =
            [gradient.into(), queries.into(), keys.into(), values.into(), out.into()];
        let operands = Operands::new(self, BACKWARD, [queries, keys, values])?;
        let others = [("gradient", gradient), ("out", out)];
        for (name, view) in others {
            operands.like(name, view, operands.out_shape())?;
        }
        operands.on_device(&others)?;
        let device = self.pattern.device();
        let like = |input: View<'_, B>| Tensor::empty(device, input.dtype(), input.shape());
        let mut all =
            AttentionGradients { queries: like(queries)?, keys: like(keys)?, values: like(values)? };
        let mut scratch = allocate_scratch(device, &[self.backward_layouts(&operands)?])?;
        let copies = self.aligned_copies(views)?;
        let [gradient, queries, keys, values, out] = or_copies(views, &copies);
        let gradients = [&mut all.queries, &mut all.keys, &mut all.values];
        self.fused_backward_into(gradients, gradient, queries, keys, values, out, log_sum_exp, &mut scratch)?;
        Ok(all)
    }

    /// [`fused_backward`](Self::fused_backward) into the `gradients` of the queries, the keys and the values, with
    /// [`training_scratch`](Self::training_scratch).
    #[expect(clippy::too_many_arguments, reason = "those of `fused_backward`, the results and the scratch")]
    pub fn fused_backward_into<'r, 'g, 'q, 'k, 'v, 'o, 'l>(
        &self,
        gradients: [impl Into<ViewMut<'r, B>>; 3],
        gradient: impl Into<View<'g, B>>,
        queries: impl Into<View<'q, B>>,
        keys: impl Into<View<'k, B>>,
        values: impl Into<View<'v, B>>,
        out: impl Into<View<'o, B>>,
        log_sum_exp: impl Into<View<'l, B>>,
        scratch: &mut Scratch<B>,
    ) -> Result<()> {
        let operands = Operands::new(self, BACKWARD, [queries.into(), keys.into(), values.into()])?;
        let grad_out = operands.like("gradient", gradient.into(), operands.out_shape())?;
        let out = operands.like("out", out.into(), operands.out_shape())?;
        let log_sum_exp = operands.log_sum_exp(log_sum_exp.into())?;
        let [grad_queries, grad_keys, grad_values] = gradients.map(Into::into);
        let grad_queries = operands.like("gradients[0]", grad_queries, extents(operands.queries))?;
        let grad_keys = operands.like("gradients[1]", grad_keys, extents(operands.keys))?;
        let grad_values = operands.like("gradients[2]", grad_values, extents(operands.values))?;
        operands.on_device(&[
            ("gradient", grad_out),
            ("out", out),
            ("log_sum_exp", log_sum_exp),
            ("gradients[0]", grad_queries.view()),
            ("gradients[1]", grad_keys.view()),
            ("gradients[2]", grad_values.view()),
        ])?;
        if operands.is_empty() {
            return [grad_queries, grad_keys, grad_values]
                .into_iter()
                .try_for_each(|out| self.fill(out, 0.0));
        }
        let (device, rows, columns) = (self.pattern.device(), operands.rows()?, operands.columns()?);
        let (inputs, transposed) = (operands.inputs(&rows), columns.lines());
        let layouts = device.attention_scratch(inputs.shape(Some(transposed)))?;
        device.attention_backward(AttentionBackwardRequest {
            grad_queries,
            grad_keys,
            grad_values,
            grad_out,
            out,
            log_sum_exp,
            inputs,
            transposed,
            scratch: scratch_views(scratch, device, BACKWARD.0, layouts)?,
        })
    }

    /// Room for [`fused_into`](Self::fused_into) on inputs of these shapes and this dtype.
    ///
    /// It also prepares the pattern, so that no such call allocates or waits.
    pub fn scratch<'q, 'k, 'v>(
        &self,
        queries: impl Into<View<'q, B>>,
        keys: impl Into<View<'k, B>>,
        values: impl Into<View<'v, B>>,
    ) -> Result<Scratch<B>> {
        let operands = Operands::new(self, FORWARD, [queries.into(), keys.into(), values.into()])?;
        allocate_scratch(self.pattern.device(), &[self.forward_layouts(&operands)?])
    }

    /// As [`scratch`](Self::scratch), for [`fused_backward_into`](Self::fused_backward_into) too.
    pub fn training_scratch<'q, 'k, 'v>(
        &self,
        queries: impl Into<View<'q, B>>,
        keys: impl Into<View<'k, B>>,
        values: impl Into<View<'v, B>>,
    ) -> Result<Scratch<B>> {
        let operands = Operands::new(self, FORWARD, [queries.into(), keys.into(), values.into()])?;
        let uses = [self.forward_layouts(&operands)?, self.backward_layouts(&operands)?];
        allocate_scratch(self.pattern.device(), &uses)
    }

    fn forward_layouts(&self, operands: &Operands<'_, B>) -> Result<Vec<Layout>> {
        if operands.is_empty() {
            return Ok(Vec::new());
        }
        self.pattern.device().attention_scratch(operands.inputs(&operands.rows()?).shape(None))
    }

    fn backward_layouts(&self, operands: &Operands<'_, B>) -> Result<Vec<Layout>> {
        if operands.is_empty() {
            return Ok(Vec::new());
        }
        let (rows, columns) = (operands.rows()?, operands.columns()?);
        self.pattern.device().attention_scratch(operands.inputs(&rows).shape(Some(columns.lines())))
    }

    /// Contiguous copies of the views that would keep a kernel from loading 16 bytes at a time.
    fn aligned_copies<const N: usize>(&self, views: [View<'_, B>; N]) -> Result<[Option<Tensor<B>>; N]> {
        let mut copies = [const { None }; N];
        for (copy, view) in copies.iter_mut().zip(views).filter(|(_, view)| gains_by_a_copy(view.layout())) {
            *copy = Some(convert(self.pattern.device(), view, view.dtype())?);
        }
        Ok(copies)
    }

    /// Sets every element of `out`, which has four axes.
    fn fill(&self, out: ViewMut<'_, B>, value: f32) -> Result<()> {
        if out.is_empty() {
            return Ok(());
        }
        // Every pattern's first offset is zero. As a mask, it keeps nothing.
        let offsets = self.pattern.index().offsets;
        let zero = |dtype| {
            let layout = Layout::strided(dtype, out.shape(), &[0; 4], offsets.layout().byte_offset())?;
            View::new(offsets.memory(), layout)
        };
        let (x, operation) = (zero(DType::F32)?, Operation::Keep(zero(DType::U8)?, value));
        self.pattern.device().elementwise(ElementwiseRequest { out, x, operation })
    }
}

fn gains_by_a_copy(layout: &Layout) -> bool {
    let whole = |elements: usize| elements.is_multiple_of(16 / layout.dtype().size());
    let (last, strides) = (layout.shape().len() - 1, layout.strides());
    let is_aligned = strides[last] == 1
        && layout.byte_offset().is_multiple_of(16)
        && (0..last).all(|axis| layout.shape()[axis] == 1 || whole(strides[axis]));
    whole(layout.shape()[last]) && !is_aligned
}

fn or_copies<'a, B: SparseBackend, const N: usize>(
    views: [View<'a, B>; N],
    copies: &'a [Option<Tensor<B>>; N],
) -> [View<'a, B>; N] {
    std::array::from_fn(|index| copies[index].as_ref().map_or(views[index], Tensor::view))
}
