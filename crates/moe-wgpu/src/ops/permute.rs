//! Moving rows.

use moe_core::contract::{
    CombineBackwardRequest, ConvertRequest, Device, PairDotRequest, PermuteOps, PermuteRequest, SCALE_BLOCK,
    ScalesRequest,
};
use moe_core::{DType, Layout, Result, Routing, Scaled, ScaledMut, View};

use crate::Wgpu;
use crate::launch::operand::has_quads;
use crate::launch::{Launch, THREADS};
use crate::ops::routing::has_lists;
use crate::shader::{Source, sources};

/// The quads that a thread of chunks.wgsl moves.
const QUADS_PER_THREAD: usize = 4;
/// The most threads that share a chunk.
const MAX_SPAN: usize = 16;
/// The threads of a workgroup of pair_dot.wgsl.
const DOT_THREADS: usize = 64;
/// The blocks that a workgroup of scales.wgsl takes.
const BLOCKS_PER_ITEM: usize = 16;
/// In unused_rows.wgsl, this many threads look at this many rows.
const CLEAR_LANES: usize = 32;
const CLEAR_ROWS: usize = 8;

/// The workgroups of unused_rows.wgsl that look at all these rows.
pub(crate) fn clearing_items(rows: usize, threads: usize) -> usize {
    rows.div_ceil(threads / CLEAR_LANES * CLEAR_ROWS)
}

impl<'a> Launch<'a> {
    /// Adds pairs.wgsl.
    fn with_pairs(self, routing: Option<&'a Routing<Wgpu>>, weights: Option<View<'a, Wgpu>>) -> Result<Self> {
        let top_k = routing.map_or(1, Routing::top_k);
        let pairs = routing.map(|routing| {
            let count = routing.tokens() * top_k;
            if has_lists(top_k) {
                routing.planner_scratch().narrow(0, 0, 2 * count)
            } else {
                routing.row_of_pair().reshape(&[count])
            }
        });
        let launch =
            self.with(sources!["permute/pairs"]).input("pairs", pairs.transpose()?).called("routing");
        Ok(launch.input("weights", weights).number("top_k", top_k).flag("is_listed", has_lists(top_k)))
    }

    /// Adds unused_rows.wgsl.
    pub(crate) fn with_clearing(self) -> Self {
        self.with(sources!["permute/unused_rows"])
            .size("CLEAR_LANES", CLEAR_LANES)
            .size("CLEAR_ROWS", CLEAR_ROWS)
    }

    /// Clears the unused rows of `routing`. Returns the items that this takes, which come first.
    fn with_unused_rows(self, routing: Option<&'a Routing<Wgpu>>, threads: usize) -> (Self, usize) {
        let rows = routing.map_or(0, Routing::rows);
        let launch =
            self.with_clearing().input("pair_of_row", routing.map(Routing::pair_of_row)).called("routing");
        let items = clearing_items(rows, threads);
        (launch.number("rows", rows).number("clearing_items", items), items)
    }
}

/// An input and an output of one width, and how their rows belong to tokens.
#[derive(Clone, Copy)]
pub(crate) struct Move<'a> {
    pub op: &'static str,
    pub out: View<'a, Wgpu>,
    pub out_scales: Option<View<'a, Wgpu>>,
    pub x: Scaled<'a, Wgpu>,
    pub weights: Option<View<'a, Wgpu>>,
    pub routing: Option<&'a Routing<Wgpu>>,
}

impl<'a> Move<'a> {
    fn new(op: &'static str, out: &'a ScaledMut<'a, Wgpu>, x: Scaled<'a, Wgpu>) -> Self {
        Self { op, out: out.values.view(), out_scales: out.scales, x, weights: None, routing: None }
    }

    fn of(op: &'static str, request: &'a PermuteRequest<'a, Wgpu>) -> Self {
        Self {
            weights: request.weights,
            routing: Some(request.routing),
            ..Self::new(op, &request.out, request.x)
        }
    }

    fn is_scaled(&self) -> bool {
        self.x.scales.or(self.out_scales).is_some()
    }

    /// A launch of chunks.wgsl, and its items.
    fn in_chunks(self, wgpu: &'a Wgpu, sources: &[Source], tokens: usize) -> Result<(Launch<'a>, usize)> {
        let columns = self.out.shape()[1];
        let threads = columns.div_ceil(4 * QUADS_PER_THREAD);
        let span = threads.next_power_of_two().min(MAX_SPAN);
        let chunks = threads.div_ceil(span);
        let launch = wgpu
            .launch(self.op, sources)
            .with(sources!["permute/chunks", "common/fp8"])
            .threads(THREADS)
            .size("DEPTH", QUADS_PER_THREAD)
            .size("SCALE_BLOCK", SCALE_BLOCK)
            .with_pairs(self.routing, self.weights)?
            .input("x", self.x.values)
            .input("x_scales", self.x.scales)
            .input("out_scales", self.out_scales)
            .output("out", self.out)
            .quads(&["x", "out"], true)
            .constant("SCALED", self.is_scaled())
            .number("tokens", tokens)
            .number("columns", columns)
            .number("chunks", chunks)
            // No shader reads this. It makes the launch fail if the count of chunks would overflow a u32.
            .number("all_chunks", tokens * chunks)
            .bits("span_log2", span.ilog2());
        Ok((launch, (tokens * chunks).div_ceil(THREADS / span)))
    }

    pub fn combine(self, wgpu: &'a Wgpu, add: bool) -> Result<()> {
        let (launch, items) = self.in_chunks(wgpu, sources!["permute/combine"], self.out.shape()[0])?;
        launch.constant("ADD", add).run(items)
    }

    fn gather(self, wgpu: &'a Wgpu) -> Result<()> {
        let (out, x) = (self.out, self.x.values);
        if out.dtype() != x.dtype() || self.is_scaled() || self.weights.is_some() {
            return self.gather_as(wgpu, false);
        }
        let copy = |out, x: View<'a, Wgpu>| Self { out, x: x.into(), ..self }.gather_as(wgpu, true);
        match (as_words(out), as_words(x)) {
            (Some(out), Some(x)) if has_quads(out) && has_quads(x) => copy(out, x),
            _ if x.dtype().size() > 4 => {
                wgpu.batch(|| (0..2).try_for_each(|half| copy(half_of(out, half)?, half_of(x, half)?)))
            }
            _ => copy(out, x),
        }
    }

    fn gather_as(self, wgpu: &'a Wgpu, is_copy: bool) -> Result<()> {
        let (launch, items) = self.in_chunks(wgpu, sources!["permute/gather"], self.x.values.shape()[0])?;
        let (launch, clearing) = launch.constant("COPY", is_copy).with_unused_rows(self.routing, THREADS);
        launch.run(clearing + items)
    }
}

/// The same bytes as rows of i32, if they are such rows.
fn as_words(matrix: View<'_, Wgpu>) -> Option<View<'_, Wgpu>> {
    let (layout, size) = (matrix.layout(), matrix.dtype().size());
    let words = |elements: usize| (elements * size).is_multiple_of(4).then_some(elements * size / 4);
    let ((columns, leading), (&step, outer)) = (layout.shape().split_last()?, layout.strides().split_last()?);
    let shape = [leading, &[words(*columns)?]].concat();
    let strides = outer.iter().map(|&stride| words(stride)).chain([Some(1)]).collect::<Option<Vec<_>>>()?;
    let words = Layout::strided(DType::I32, &shape, &strides, layout.byte_offset()).ok()?;
    View::new(matrix.memory(), words).ok().filter(|_| step == 1)
}

/// The low or the high word of each element of 64 bits.
fn half_of(matrix: View<'_, Wgpu>, half: usize) -> Result<View<'_, Wgpu>> {
    let layout = matrix.layout();
    let strides = [2 * layout.strides()[0], 2 * layout.strides()[1]];
    View::new(
        matrix.memory(),
        Layout::strided(DType::I32, layout.shape(), &strides, layout.byte_offset() + 4 * half)?,
    )
}

impl Wgpu {
    /// The dot products, and with `gathered` also the tokens times these weights, into this output.
    fn dot_pairs(
        &self,
        op: &'static str,
        request: &PairDotRequest<'_, Self>,
        gathered: Option<[View<'_, Self>; 2]>,
    ) -> Result<()> {
        let PairDotRequest { out: dots, rows, tokens, routing, .. } = request;
        let workgroups_per_token = routing.rows().div_ceil(routing.tokens().max(1)).min(routing.top_k());
        let (launch, clearing) = self
            .launch(op, sources!["permute/pair_dot"])
            .threads(DOT_THREADS)
            .size("SCALE_BLOCK", SCALE_BLOCK)
            .with_reductions()
            .with_pairs(Some(routing), gathered.map(|[_, weights]| weights))?
            .input("x", tokens.values)
            .called("tokens")
            .input("x_scales", tokens.scales)
            .input("y", rows.values)
            .called("rows")
            .input("y_scales", rows.scales)
            .output("out", gathered.map(|[out, _]| out))
            .output("dots", dots.view())
            .quads(&["x", "y", "out"], true)
            .constant("SCALED", tokens.scales.or(rows.scales).is_some())
            .number("columns", rows.values.shape()[1])
            .number("workgroups_per_token", workgroups_per_token.max(1))
            .with_unused_rows(gathered.map(|_| *routing), DOT_THREADS);
        self.batch(|| {
            if has_lists(routing.top_k()) {
                self.fill(op, "out", dots.view(), 0)?;
            }
            launch.run(clearing + routing.tokens() * workgroups_per_token.max(1))
        })
    }
}

impl PermuteOps for Wgpu {
    fn convert(&self, request: ConvertRequest<'_, Self>) -> Result<()> {
        Move::new("convert", &request.out, request.x).gather(self)
    }

    fn gather(&self, request: PermuteRequest<'_, Self>) -> Result<()> {
        Move::of("gather", &request).gather(self)
    }

    fn combine(&self, request: PermuteRequest<'_, Self>) -> Result<()> {
        Move::of("combine", &request).combine(self, request.add)
    }

    fn pair_dot(&self, request: PairDotRequest<'_, Self>) -> Result<()> {
        self.dot_pairs("pair_dot", &request, None)
    }

    fn combine_backward(&self, request: CombineBackwardRequest<'_, Self>) -> Result<()> {
        const OP: &str = "combine_backward";
        let CombineBackwardRequest { dot, rows_gradient, weights, .. } = request;
        let gather = Move {
            weights: Some(weights),
            routing: Some(dot.routing),
            ..Move::new(OP, &rows_gradient, dot.tokens)
        };
        // With scales, one kernel would need more than eight bindings.
        if gather.is_scaled() || dot.rows.scales.is_some() {
            return self.batch(|| gather.gather(self).and_then(|()| self.dot_pairs(OP, &dot, None)));
        }
        self.dot_pairs(OP, &dot, Some([gather.out, weights]))
    }

    fn scales(&self, request: ScalesRequest<'_, Self>) -> Result<()> {
        let ScalesRequest { out, x, whole_tensor, largest, .. } = request;
        self.batch(|| {
            if whole_tensor {
                self.fill("quantize", "scales", out.view(), f32::MIN_POSITIVE.to_bits())?;
            }
            self.launch("quantize", sources!["permute/scales", "common/fp8"])
                .size("SCALE_BLOCK", SCALE_BLOCK)
                .size("BLOCKS", BLOCKS_PER_ITEM)
                .with_reductions()
                .input("x", x)
                .output("out", out.view())
                .called("scales")
                .quads(&["x"], true)
                .number("columns", x.shape()[1])
                .flag("whole_tensor", whole_tensor)
                .float("largest", largest)
                .run(x.shape()[0] * x.shape()[1].div_ceil(SCALE_BLOCK * BLOCKS_PER_ITEM))
        })
    }
}
