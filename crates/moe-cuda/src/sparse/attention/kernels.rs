//! The kernels of `kernels/sparse/attention`, and the tiles that each takes.

use cudarc::driver::sys::CUtensorMap;
use moe_core::DType;

use super::schedule::AttentionSchedule;
use crate::jit::{DEFAULT_THREADS, Kernel, Program, Source, cuda_enum, cuda_struct, source};
use crate::sparse::operands::{Index, Stack};

const HEADERS: &[Source] = &[
    source!("ptx/copies.cuh"),
    source!("ptx/named_barrier.cuh"),
    source!("ptx/wgmma_fragments.cuh"),
    source!("sparse/sparse.cuh"),
    source!("sparse/attention/accumulators.cuh"),
    source!("sparse/attention/backward.cuh"),
    source!("sparse/attention/diagonal.cuh"),
    source!("sparse/attention/double_buffer.cuh"),
    source!("sparse/attention/forward.cuh"),
    source!("sparse/attention/fragments.cuh"),
    source!("sparse/attention/passes.cuh"),
    source!("sparse/attention/problem.cuh"),
    source!("sparse/attention/rows.cuh"),
    source!("sparse/attention/schedule.cuh"),
    source!("sparse/attention/sm90/engine.cuh"),
    source!("sparse/attention/sm90/pipeline.cuh"),
    source!("sparse/attention/sm90/producer.cuh"),
];

/// The shared memory of a multiprocessor on Hopper, and what the driver keeps of it for each block.
const SM90_SHARED_BYTES: usize = 228 << 10;
const RESERVED_BYTES: usize = 1024;
const ROWS_THREADS: usize = 128;

cuda_enum! {
    /// problem.cuh says what each computes.
    pub(super) enum AttentionPass {
        Forward,
        GradQueries,
        GradKeysAndValues,
        GradKeys,
        GradValues,
    }
}

impl AttentionPass {
    pub fn is_transposed(self) -> bool {
        !matches!(self, Self::Forward | Self::GradQueries)
    }

    fn own_sides(self) -> usize {
        if self == Self::Forward { 1 } else { 2 }
    }
}

cuda_struct! {
    /// problem.cuh explains the fields.
    #[derive(Default)]
    pub(super) struct Attention {
        pub own: [Stack; 2],
        pub streamed: [Stack; 2],
        pub results: [Stack; 2],
        pub out: Stack,
        pub log_sum_exp: u64,
        pub statistics: [u64; 2],
        pub partials: [u64; 2],
        pub partial_log_sum_exp: u64,
        pub widths: [i32; 2],
        pub heads: i32,
        pub group: i32,
        pub queries: i32,
        pub causal: i32,
        pub scale: f32,
    }
}

cuda_struct! {
    pub(super) struct AttentionMaps {
        pub own: [CUtensorMap; 2],
        pub streamed: [CUtensorMap; 2],
    }
}

/// The settings that they all have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Common {
    pub pass: AttentionPass,
    pub element: DType,
    pub block: usize,
    /// Of the wider side, rounded up to 64.
    pub width: usize,
    pub aligned: bool,
}

impl Common {
    fn program(self, file: Source, entry: &'static std::ffi::CStr) -> Program {
        Program::new(file, entry)
            .headers(HEADERS)
            .without_grid_limit()
            .set("PASS", self.pass)
            .set("ELEMENT", self.element)
            .set("BLOCK", self.block)
            .set("WIDTH", self.width)
            .set("ALIGNED", self.aligned)
    }

    fn has_own_in_registers(self) -> bool {
        self.width <= if self.pass.is_transposed() { 64 } else { 128 }
    }
}

/// The persistent kernel on wgmma.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Sm90(pub Common);

impl Sm90 {
    pub fn blocks_per_multiprocessor(self) -> usize {
        if self.0.block == 64 && self.0.width <= 128 { 2 } else { 1 }
    }

    fn step(self) -> usize {
        if self.0.pass == AttentionPass::Forward && self.0.width <= 128 { self.0.block } else { 64 }
    }

    /// The size of `Storage` in sm90/pipeline.cuh.
    fn shared_bytes(self, own_stages: usize, streamed_stages: usize) -> usize {
        const TASK_BYTES: usize = 208;
        const BARRIER_BYTES: usize = 16;
        let (Common { pass, block, width, .. }, step) = (self.0, self.step());
        let statistics = if pass.is_transposed() { 4 * step } else { 16 };
        own_stages * (pass.own_sides() * block * width * 2 + BARRIER_BYTES)
            + streamed_stages * (step * width * 2 + statistics + BARRIER_BYTES)
            + TASK_BYTES
    }
}

impl Kernel for Sm90 {
    type Parameters = (Attention, Index, AttentionSchedule, AttentionMaps);

    fn program(self) -> Program {
        let (blocks, in_registers) = (self.blocks_per_multiprocessor(), self.0.has_own_in_registers());
        let fits =
            |own, streamed| self.shared_bytes(own, streamed) <= SM90_SHARED_BYTES / blocks - RESERVED_BYTES;
        // Own rows in registers free their stage at once, so only the others gain by a second.
        let own = if !in_registers && fits(2, 4) { 2 } else { 1 };
        let streamed = (3..=12).rfind(|&count| fits(own, count)).unwrap_or(2);
        self.0
            .program(source!("sparse/attention/sm90/kernel.cu"), c"attention_sm90")
            .set("STEP", self.step())
            .set("OWN_IN_REGISTERS", in_registers)
            .set("BLOCKS_PER_MULTIPROCESSOR", blocks)
            .set("OWN_STAGES", own)
            .set("KEY_STAGES", streamed.div_ceil(2))
            .set("VALUE_STAGES", streamed / 2)
            .threads("THREADS", 128 + 2 * self.0.block)
            .shared_bytes(self.shared_bytes(own, streamed))
    }
}

/// The two kernels of double_buffer.cuh: on `mma.sync`, or on plain cores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tiled {
    pub common: Common,
    tensor_cores: bool,
    /// Of a thread block.
    pub own_rows: usize,
    step: usize,
}

impl Tiled {
    /// Its tiles fit every card from sm_80 on.
    pub fn on_tensor_cores(common: Common) -> Self {
        let step = 64 / common.pass.own_sides() / if common.width <= 128 { 1 } else { 2 };
        Self { common, tensor_cores: true, own_rows: common.block.min(64), step: step.min(common.block) }
    }

    /// With the largest tiles that fit in `room` bytes of shared memory, if any do.
    pub fn on_plain_cores(common: Common, room: usize) -> Option<Self> {
        [(128, 64), (128, 32), (64, 32), (64, 16), (32, 16), (16, 16)]
            .into_iter()
            // The backward pass lacks the registers for the first.
            .skip(usize::from(common.pass != AttentionPass::Forward))
            .map(|(own_rows, step)| Self { common, tensor_cores: false, own_rows, step })
            .find(|kernel| kernel.own_rows <= common.block && kernel.shared_bytes() <= room)
    }

    fn shared_bytes(self) -> usize {
        let Common { pass, width, .. } = self.common;
        let row = if self.tensor_cores { 2 * width } else { 4 * width + 16 };
        pass.own_sides() * self.own_rows * row + 4 * self.step * (row + 4 * usize::from(pass.is_transposed()))
    }
}

impl Kernel for Tiled {
    type Parameters = (Attention, Index, AttentionSchedule);

    fn program(self) -> Program {
        let program = match self.tensor_cores {
            true => (self.common.program(source!("sparse/attention/sm80.cu"), c"attention_sm80"))
                .set("OWN_IN_REGISTERS", self.common.has_own_in_registers()),
            false => {
                self.common.program(source!("sparse/attention/simt_blocks.cu"), c"attention_simt_blocks")
            }
        };
        program
            .set("OWN_ROWS", self.own_rows)
            .set("STEP", self.step)
            .threads("THREADS", 2 * self.own_rows)
            .shared_bytes(self.shared_bytes())
    }
}

/// A warp for each row, on plain cores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Rows(pub Common);

impl Rows {
    pub const WARPS: usize = ROWS_THREADS / 32;
}

impl Kernel for Rows {
    type Parameters = (Attention, Index, AttentionSchedule);

    fn program(self) -> Program {
        self.0
            .program(source!("sparse/attention/simt_rows.cu"), c"attention_simt_rows")
            .threads("THREADS", ROWS_THREADS)
    }
}

/// Joins the parts of long lines, with a warp for each row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Merge(pub Common);

impl Merge {
    pub const WARPS: usize = DEFAULT_THREADS / 32;
}

impl Kernel for Merge {
    type Parameters = (Attention, Index, AttentionSchedule);

    fn program(self) -> Program {
        self.0.program(source!("sparse/attention/merge.cu"), c"attention_merge")
    }
}

/// Each kernel in a forward and a transposed pass, and each pass in some kernel. The other settings take turns.
#[cfg(test)]
pub(crate) fn programs(target: crate::jit::nvrtc::Target) -> Vec<Program> {
    use {AttentionPass::*, DType::*};
    let common = |pass, element, block, width, aligned| Common { pass, element, block, width, aligned };
    let plain = |common| Program::of(Tiled::on_plain_cores(common, 64 << 10).expect("these tiles fit"));
    let mut programs = vec![
        Program::of(Rows(common(Forward, BF16, 1, 192, true))),
        Program::of(Rows(common(GradKeysAndValues, F32, 32, 64, false))),
        Program::of(Merge(common(Forward, F16, 128, 128, true))),
        Program::of(Merge(common(GradKeysAndValues, F32, 1, 64, false))),
        plain(common(Forward, F32, 16, 64, true)),
        plain(common(GradValues, if target.features >= 80 { F32 } else { F16 }, 16, 64, false)),
    ];
    if target.features >= 80 {
        let samples = [common(Forward, F16, 16, 64, false), common(GradQueries, BF16, 128, 64, true)];
        programs.extend(samples.map(|common| Program::of(Tiled::on_tensor_cores(common))));
    }
    if target.has_wgmma() {
        let samples = [
            common(Forward, BF16, 128, 128, true),
            common(GradQueries, F16, 64, 64, true),
            common(GradKeysAndValues, BF16, 128, 128, true),
            common(GradKeys, F16, 64, 192, true),
        ];
        programs.extend(samples.map(|common| Program::of(Sm90(common))));
    }
    programs
}
