//! The two sparse products, for CSR and for blocks.

use moe_core::{Result, View};
use moe_sparse::contract::{SampledMatmulRequest, SparseMatmulRequest};

use super::rows;
use crate::Wgpu;
use crate::launch::operand::has_quads;
use crate::launch::{Launch, SLICE_COLUMNS, THREADS};
use crate::shader::sources;

/// The entries of a workgroup of csr_sampled.wgsl.
const CSR_ENTRIES: usize = 32;

impl<'a> Launch<'a> {
    /// Adds fragments.wgsl, for `out = left * transpose(right)`.
    fn with_fragments(
        self,
        out: View<'a, Wgpu>,
        [left, right]: [(&'static str, View<'a, Wgpu>); 2],
    ) -> Result<Self> {
        let as_stored = |view: View<'a, Wgpu>| match view.layout().strides() {
            [.., lines, inputs] if lines < inputs => view.transpose(2, 3).map(|view| (view, true)),
            _ => Ok((view, false)),
        };
        let mut factors = [as_stored(left.1)?, as_stored(right.1)?];
        // Elements can be read either way round, so one shader serves them all.
        let in_quads = factors.iter().all(|&(view, _)| has_quads(view));
        if !in_quads {
            factors = [(left.1, false), (right.1, false)];
        }
        Ok(self
            .with(sources!["sparse/fragments"])
            .input("left", factors[0].0)
            .called(left.0)
            .input("right", factors[1].0)
            .called(right.0)
            .output("out", out)
            .quads(&["left", "right"], in_quads)
            .quads(&["out"], in_quads)
            .constant("LEFT_TRANSPOSED", factors[0].1)
            .constant("RIGHT_TRANSPOSED", factors[1].1))
    }
}

pub(super) fn sparse_matmul(wgpu: &Wgpu, request: SparseMatmulRequest<'_, Wgpu>) -> Result<()> {
    let SparseMatmulRequest { out, index, values, sources, x, .. } = request;
    let (rows, width) = (rows(index, x.shape()[0]), x.shape()[3]);
    let launch = |files| {
        wgpu.launch("sparse_matmul", files).by_line(index).input("sources", sources).number("width", width)
    };
    if index.block > 1 {
        let factors = [("values", values), ("dense", x.transpose(2, 3)?)];
        return launch(sources!["sparse/block_matmul"])
            .with_fragments(out.view(), factors)?
            .run_flat(rows / 4, width.div_ceil(4));
    }
    launch(sources!["sparse/csr_matmul"])
        .with_slices()
        .input("values", values)
        .input("dense", x)
        .output("out", out.view())
        .quads(&["dense", "out"], true)
        .run(rows.saturating_mul(width.div_ceil(SLICE_COLUMNS)))
}

pub(super) fn sampled_matmul(wgpu: &Wgpu, request: SampledMatmulRequest<'_, Wgpu>) -> Result<()> {
    let SampledMatmulRequest { out, index, left, right, .. } = request;
    let (count, quads) = (out.shape()[0] * out.shape()[1], index.block / 4);
    let launch =
        |files| wgpu.launch("masked_matmul", files).by_entry(Some(index)).number("inputs", left.shape()[3]);
    if index.block > 1 {
        let factors = [("a", left), ("b", right)];
        return launch(sources!["sparse/block_sampled"])
            .with_fragments(out.view(), factors)?
            .run_flat(count * quads, quads);
    }
    launch(sources!["sparse/csr_sampled"])
        .threads(THREADS)
        .size("SPAN", THREADS / CSR_ENTRIES)
        .input("left", left)
        .called("a")
        .input("right", right)
        .called("b")
        .output("out", out.view())
        .quads(&["left", "right"], true)
        .number("count", count)
        .run(count.div_ceil(CSR_ENTRIES))
}
