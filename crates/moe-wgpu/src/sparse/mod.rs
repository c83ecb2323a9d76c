//! CSR and block-sparse tensors.

mod attention;
mod elements;
mod products;

use moe_core::{Layout, Result};
use moe_sparse::contract::{
    AttentionBackwardRequest, AttentionRequest, AttentionShape, ElementwiseRequest, Index, MoveRequest,
    SampledMatmulRequest, SoftmaxBackwardRequest, SoftmaxRequest, SparseMatmulRequest, SparseOps,
};

use crate::Wgpu;
use crate::launch::Launch;
use crate::shader::sources;

impl<'a> Launch<'a> {
    /// Adds what a kernel needs to walk the lines of a pattern.
    fn by_line(self, index: Index<'a, Wgpu>) -> Self {
        self.input("offsets", index.offsets)
            .called("pattern")
            .input("columns", index.columns)
            .input("longest_first", index.longest_first)
            .number("line_count", index.heads * index.rows)
            .number("head_rows", index.rows)
            .number("block", index.block)
    }

    /// Adds what a kernel needs to find where each entry of a pattern lies.
    fn by_entry(self, index: Option<Index<'a, Wgpu>>) -> Self {
        self.input("lines", index.map(|index| index.lines))
            .called("pattern")
            .input("columns", index.map(|index| index.columns))
            .number("entries", index.map_or(0, |index| index.columns.shape()[0]))
            .number("head_rows", index.map_or(0, |index| index.rows))
            .number("block", index.map_or(0, |index| index.block))
    }
}

/// Of elements, in all the batches.
fn rows(index: Index<'_, Wgpu>, batches: usize) -> usize {
    batches.saturating_mul(index.heads * index.rows * index.block)
}

impl SparseOps for Wgpu {
    fn sampled_matmul(&self, request: SampledMatmulRequest<'_, Self>) -> Result<()> {
        products::sampled_matmul(self, request)
    }

    fn sparse_matmul(&self, request: SparseMatmulRequest<'_, Self>) -> Result<()> {
        products::sparse_matmul(self, request)
    }

    fn sparse_softmax(&self, request: SoftmaxRequest<'_, Self>) -> Result<()> {
        self.launch("softmax", sources!["sparse/softmax", "sparse/rows"])
            .with_reductions()
            .by_line(request.index)
            .input("x", request.x)
            .output("out", request.out.view())
            .quads(&["x", "out"], true)
            .float("scale", request.scale)
            .flag("causal", request.causal)
            .run(rows(request.index, request.x.shape()[0]))
    }

    fn sparse_softmax_backward(&self, request: SoftmaxBackwardRequest<'_, Self>) -> Result<()> {
        self.launch("softmax_backward", sources!["sparse/softmax_backward", "sparse/rows"])
            .with_reductions()
            .by_line(request.index)
            .input("gradient", request.gradient)
            .input("probabilities", request.probabilities)
            .output("out", request.out.view())
            .quads(&["gradient", "probabilities", "out"], true)
            .float("scale", request.scale)
            .run(rows(request.index, request.gradient.shape()[0]))
    }

    fn move_entries(&self, request: MoveRequest<'_, Self>) -> Result<()> {
        elements::move_entries(self, request)
    }

    fn elementwise(&self, request: ElementwiseRequest<'_, Self>) -> Result<()> {
        elements::elementwise(self, request)
    }

    fn attention_scratch(&self, shape: AttentionShape<'_, Self>) -> Result<Vec<Layout>> {
        attention::scratch(shape)
    }

    fn attention(&self, request: AttentionRequest<'_, Self>) -> Result<()> {
        attention::forward(self, request)
    }

    fn attention_backward(&self, request: AttentionBackwardRequest<'_, Self>) -> Result<()> {
        attention::backward(self, request)
    }
}
