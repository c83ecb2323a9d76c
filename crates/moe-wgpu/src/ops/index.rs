//! The small ops around a plan.

use moe_core::contract::{
    Device, IndexOps, IntegerRequest, ReplicateRequest, Runs, SortRequest, TakeRequest,
};
use moe_core::{DType, Layout, Result, View};

use crate::launch::{Launch, THREADS};
use crate::ops::counting_sort::{CountingSort, histograms_length};
use crate::shader::{ShaderEnum, Source, shader_enum, sources};
use crate::{Wgpu, unsupported};

const DIGIT_BITS: u32 = 8;
const DIGITS: usize = 1 << DIGIT_BITS;
/// The shortest tile of a row that gets a workgroup.
const MIN_TILE: usize = 4096;

shader_enum! {
    /// The steps of cumsum.wgsl.
    enum Step { SumTiles, ScanTotals, ScanTiles }
}

/// The length and the number of a row's tiles, which one workgroup can scan.
fn tiles_of(columns: usize) -> (usize, usize) {
    let tile = MIN_TILE.max(columns.div_ceil(THREADS));
    (tile, columns.div_ceil(tile))
}

impl Wgpu {
    /// Sets each element of a vector or a matrix, the `argument` of `op`, to the low `bits`.
    pub(crate) fn fill(
        &self,
        op: &'static str,
        argument: &'static str,
        out: View<'_, Self>,
        bits: u32,
    ) -> Result<()> {
        let (rows, columns) =
            if let [rows, columns] = *out.shape() { (rows, columns) } else { (1, out.shape()[0]) };
        self.launch(op, sources!["index/fill"])
            .output("out", out)
            .called(argument)
            .bits("bits", bits)
            .run_flat(rows, columns)
    }

    fn over_groups<'a>(
        &'a self,
        op: &'static str,
        sources: &[Source],
        request: &'a ReplicateRequest<'a, Self>,
    ) -> Result<Launch<'a>> {
        let launch = self.launch(op, sources).input("x", request.x).output("out", request.out.view());
        launch.with_groups(Runs::Groups(request.groups), 0..request.groups.count())
    }
}

impl IndexOps for Wgpu {
    fn sort_scratch(&self, dtype: DType, length: usize) -> Result<Vec<Layout>> {
        let indices =
            [length, histograms_length(length, DIGITS), DIGITS, DIGITS].map(|length| (DType::I32, length));
        [(dtype, length)]
            .into_iter()
            .chain(indices)
            .map(|(dtype, length)| Layout::contiguous(dtype, &[length]))
            .collect()
    }

    fn sort(&self, request: SortRequest<'_, Self>) -> Result<()> {
        let SortRequest { sorted, positions, keys, bits, scratch, .. } = request;
        let [spare_keys, spare_positions, histograms, starts, lengths] = scratch.as_slice() else {
            return Err(unsupported("sort", "this scratch"));
        };
        let targets = [[sorted.view(), positions.view()], [spare_keys.view(), spare_positions.view()]];
        let (length, passes) = (keys.shape()[0], bits.div_ceil(DIGIT_BITS).max(1));
        let pass = |pass: u32| {
            // The passes alternate so that the last writes the outputs.
            let (target, shift) = ((passes - 1 - pass) as usize % 2, pass * DIGIT_BITS);
            let earlier = (pass > 0).then_some(targets[1 - target]);
            let has_sign = shift + DIGIT_BITS == 8 * keys.dtype().size() as u32 && bits == shift + DIGIT_BITS;
            let sort = CountingSort {
                op: "sort",
                entries: length,
                buckets: 1 << DIGIT_BITS.min(bits - shift),
                scratch: histograms.view(),
                reserved: 0,
                starts: starts.view(),
                lengths: lengths.view(),
                counts: None,
                max_entries: length,
                multiple: 1,
                capacity: None,
            };
            sort.run(self, |launch| {
                launch
                    .with(sources!["sort/digits"])
                    .input("keys", earlier.map_or(keys, |[keys, _]| keys))
                    .input("earlier_positions", earlier.map(|[_, positions]| positions))
                    .output("sorted", targets[target][0])
                    .output("positions", targets[target][1])
                    .bits("shift", shift)
                    .bits("sign_bit", u32::from(has_sign) << (DIGIT_BITS - 1))
            })
        };
        self.batch(|| (0..passes).try_for_each(pass))
    }

    fn histogram(&self, request: IntegerRequest<'_, Self>) -> Result<()> {
        let (out, x) = (request.out.view(), request.x);
        let (tile, tiles) = tiles_of(x.shape()[1]);
        self.batch(|| {
            self.fill("histogram", "out", out, 0)?;
            self.launch("histogram", sources!["index/histogram"])
                .threads(THREADS)
                .input("x", x)
                .output("out", out)
                .number("bins", out.shape()[1])
                .number("columns", x.shape()[1])
                .number("tile", tile)
                .number("tiles", tiles)
                .run(x.shape()[0] * tiles)
        })
    }

    fn cumsum(&self, request: IntegerRequest<'_, Self>, inclusive: bool) -> Result<()> {
        let (rows, columns) = (request.x.shape()[0], request.x.shape()[1]);
        let (tile, tiles) = tiles_of(columns);
        let steps =
            [(Step::SumTiles, rows * tiles), (Step::ScanTotals, rows), (Step::ScanTiles, rows * tiles)];
        let run = |&(step, items): &(Step, usize)| {
            self.launch("cumsum", sources!["index/cumsum"])
                .with_scan()
                .with_enum::<Step>()
                .constant("STEP", step.code())
                .input("x", request.x)
                .update("out", request.out.view())
                .number("columns", columns)
                .number("tile", tile)
                .number("tiles", tiles)
                .flag("inclusive", inclusive)
                .run(items)
        };
        self.batch(|| steps[if tiles > 1 { 0 } else { 2 }..].iter().try_for_each(run))
    }

    fn round_up(&self, request: IntegerRequest<'_, Self>, multiple: i64) -> Result<()> {
        self.launch("round_up", sources!["index/round_up"])
            .input("x", request.x)
            .output("out", request.out.view())
            .bits("multiple_low", multiple as u32)
            .bits("multiple_high", (multiple >> 32) as u32)
            .run_flat(request.x.shape()[0], request.x.shape()[1])
    }

    fn take(&self, request: TakeRequest<'_, Self>) -> Result<()> {
        self.launch("take", sources!["index/take"])
            .input("x", request.x)
            .input("indices", request.indices.reshape(&[request.indices.layout().element_count()])?)
            .called("routing")
            .output("out", request.out.view())
            .number("x_columns", request.x.shape()[1])
            .run_flat(request.out.shape()[0], request.out.shape()[1])
    }

    fn replicate(&self, request: ReplicateRequest<'_, Self>) -> Result<()> {
        let shape = request.out.shape();
        self.over_groups("replicate", sources!["index/replicate"], &request)?.run_flat(shape[0], shape[1])
    }

    fn replicate_backward(&self, request: ReplicateRequest<'_, Self>) -> Result<()> {
        let launch =
            self.over_groups("replicate_backward", sources!["index/replicate_backward"], &request)?;
        launch.with_reductions().run(request.out.layout().element_count())
    }
}
