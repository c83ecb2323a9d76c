//! The Hopper GEMM for quantised weights: when a product takes it, its tiles, and its launch.

use std::ops::RangeInclusive;

use moe_core::internal::Format;
use moe_core::{DType, Result};

use super::formats::{has_codebook_of_ranks, has_ragged_rows};
use super::repack::{FRAGMENT_HEADERS, LAYOUT_HEADERS, PANEL, Recipe};
use super::{Form, Gemm, LowRankTerm, Product, TILE, Variant};
use crate::Cuda;
use crate::jit::{Kernel, Program, Source, cuda_struct, fixed_kernel, source};
use crate::ops::arguments::Matrix;
use crate::runtime::launch::blocks_for_threads;

/// With the kernel for cards without wgmma.
pub(super) const SHARED_HEADERS: &[Source] = &[
    source!("gemm/quantized/low_rank.cuh"),
    source!("gemm/quantized/results.cuh"),
    source!("gemm/quantized/units.cuh"),
    source!("ptx/copies.cuh"),
];
const HEADERS: &[Source] = &[
    source!("gemm/quantized/config.cuh"),
    source!("gemm/quantized/consumer.cuh"),
    source!("gemm/quantized/main_loop.cuh"),
    source!("gemm/quantized/producer.cuh"),
    source!("gemm/quantized/scheduler.cuh"),
    source!("gemm/quantized/short_loop.cuh"),
    source!("ptx/wgmma_registers.cuh"),
];

/// Of a multiprocessor. The driver takes one KiB of it for each block.
const SHARED_BYTES: usize = 228 << 10;
/// For the cached groups and the barriers, of all a multiprocessor's blocks.
const BOOKKEEPING_BYTES: usize = 8 << 10;
/// The most that formats/codebook.cuh or repacked/pair_table.cuh takes, beside the kernel's own shared memory.
const TABLE_BYTES: usize = 32 << 10;
/// With `Packed` weights the ring holds only tokens. The more stages, the further ahead the producer permutes them.
const PACKED_STAGES: RangeInclusive<usize> = 3..=5;
/// From this many inputs on, a tile takes longer than a launch of the GEMV, which shares a row among its warps.
const LONG_ROW: i32 = 2048;

fixed_kernel!(
    pub(crate) ClearCounters(u64, i32) = Program::new(source!("gemm/quantized/clear_counters.cu"), c"clear_counters")
);

cuda_struct! {
    pub(super) struct Projections {
        both: [Gemm; 2],
        counters: u64,
        term: LowRankTerm,
    }
}

/// gemm/quantized/kernel.cu explains the fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tiling {
    tokens: usize,
    granule: usize,
    consumers: usize,
    blocks: usize,
}

impl Tiling {
    /// Each with the most rows that a group may have on average. Short tiles leave registers for more warpgroups, which
    /// decoding needs to keep up with memory.
    pub fn all(variant: Variant) -> impl Iterator<Item = (usize, Self)> {
        const fn tiling([tokens, granule, consumers, blocks]: [usize; 4]) -> Tiling {
            Tiling { tokens, granule, consumers, blocks }
        }
        const REPACKED: &[(usize, Tiling)] = &[
            (8, tiling([24, 8, 1, 4])),
            (16, tiling([32, 8, 1, 4])),
            (32, tiling([48, 8, 4, 1])),
            (64, tiling([80, 8, 3, 1])),
            (usize::MAX, tiling([144, 16, 2, 1])),
        ];
        const PACKED: &[(usize, Tiling)] =
            &[(48, tiling([64, 16, 3, 1])), (usize::MAX, tiling([160, 32, 2, 1]))];
        let all = if variant.is_repacked { REPACKED } else { PACKED };
        let adapted = all.iter().map(move |&(most, tiling)| match wants_pair_table(variant) {
            // A multiprocessor has room for only one table, so its blocks become one.
            true => (most, Self { consumers: tiling.consumers * tiling.blocks, blocks: 1, ..tiling }),
            false => (most, tiling),
        });
        adapted.filter(move |(_, tiling)| {
            variant.is_repacked || PACKED_STAGES.contains(&tiling.stages(variant, 1))
        })
    }

    fn stage_bytes(self, recipe: Option<Recipe>, depth: usize) -> usize {
        let weights = recipe.map_or(0, |recipe| 2 * PANEL * recipe.bytes_of(depth));
        depth * self.tokens * 2 * PANEL + self.consumers * weights
    }

    fn stages(self, variant: Variant, depth: usize) -> usize {
        let has_table = self.has_pair_table(variant) || variant.format.is_some_and(has_codebook_of_ranks);
        let taken = self.span_bytes(variant) + if has_table { TABLE_BYTES } else { 0 };
        let room = ((SHARED_BYTES - BOOKKEEPING_BYTES) / self.blocks - 1024).saturating_sub(taken);
        let stages = room / self.stage_bytes(variant.recipe(), depth);
        if variant.is_repacked { stages } else { stages.min(*PACKED_STAGES.end()) }
    }

    /// Longer tiles are seldom short enough to use it.
    fn has_pair_table(self, variant: Variant) -> bool {
        wants_pair_table(variant) && self.consumers == 4
    }

    /// Of the consumers' own copies of `Packed` weights: two spans of 256 inputs for each row.
    fn span_bytes(self, variant: Variant) -> usize {
        let Some(format) = variant.format.filter(|_| !variant.is_repacked) else { return 0 };
        let bytes = 256 / format.block() * format.code_bytes();
        self.consumers * 4 * PANEL * (bytes + if bytes.is_multiple_of(32) { 16 } else { 0 })
    }

    /// The steps in a stage, for projections of these many `steps`. Deeper stages take fewer barriers.
    pub fn depth(self, variant: Variant, steps: [usize; 2]) -> usize {
        let recipe = variant.recipe();
        let suits = |&depth: &usize| {
            let fits_headers =
                recipe.is_some_and(|recipe| recipe.header_steps == 1 || recipe.header_steps % depth == 0);
            // Two stages are enough only if each takes long to multiply.
            let enough = if self.consumers == 2 { 2 } else { 3 };
            fits_headers
                && steps.iter().all(|steps| steps % depth == 0)
                && self.stages(variant, depth) >= enough
        };
        [2, 3].into_iter().find(suits).unwrap_or(1)
    }
}

fn wants_pair_table(variant: Variant) -> bool {
    variant.is_repacked && matches!(variant.format, Some(Format::Iq4Nl | Format::Iq4Xs))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct QuantizedGemm {
    pub variant: Variant,
    /// Of the output and the tokens.
    pub dtypes: [DType; 2],
    pub tiling: Tiling,
    pub depth: usize,
    pub saves: bool,
    pub fused: bool,
    pub has_low_rank: bool,
}

impl Kernel for QuantizedGemm {
    type Parameters = (Projections,);

    fn program(self) -> Program {
        let Self { variant, dtypes: [out, element], tiling, depth, saves, fused, has_low_rank } = self;
        let Tiling { tokens, granule, consumers, blocks } = tiling;
        let stages = tiling.stages(variant, depth);
        let ring_bytes = stages * tiling.stage_bytes(variant.recipe(), depth);
        variant
            .program(source!("gemm/quantized/kernel.cu"), c"gemm_quantized", None)
            .headers(&[HEADERS, SHARED_HEADERS, LAYOUT_HEADERS, FRAGMENT_HEADERS].concat())
            .set("ELEMENT", element)
            .set("OUT", out)
            .set("SAVES", saves)
            .set("FUSED", fused)
            .set("LOW_RANK", has_low_rank)
            .set("TOKENS", tokens)
            .set("GRANULE", granule)
            .set("CONSUMERS", consumers)
            .set("BLOCKS", blocks)
            .set("PAIR_TABLE", tiling.has_pair_table(variant))
            .set("STAGES", stages)
            .set("DEPTH", depth)
            .threads("THREADS", 128 * consumers + if blocks == 1 { 128 } else { 32 })
            // The kernel's struct is padded to the period of the swizzle.
            .shared_bytes(
                (ring_bytes + tiling.span_bytes(variant) + BOOKKEEPING_BYTES / blocks).next_multiple_of(1024),
            )
    }
}

impl Product {
    /// Whether the weights are quantised, aligned, and in whole panels.
    pub(super) fn has_whole_panels(&self) -> bool {
        let Gemm { weights, inputs, outputs, .. } = self.problem;
        self.variant.format.is_some_and(|format| weights.aligned != 0 || !has_ragged_rows(format))
            && [inputs, outputs].iter().all(|&size| size > 0 && (size as usize).is_multiple_of(PANEL))
    }

    /// Whether such weights multiply aligned 16-bit rows in ragged groups, and are not transposed.
    pub(super) fn is_laid_out_in_panels(&self, cuda: &Cuda) -> bool {
        (cuda.context.target.has_wgmma() || self.variant.is_repacked)
            && self.suits_tensor_cores(cuda)
            && self.variant.form == Form::Plain
            && self.has_whole_panels()
            && self.problem.x.aligned != 0
            && self.problem.groups.starts != 0
    }

    pub(super) fn suits_quantized_gemm(&self, cuda: &Cuda) -> bool {
        let (Gemm { out, x, pre_activation, add, .. }, [out_dtype, element, _]) = (self.problem, self.dtypes);
        // The kernel holds row strides, and the starts of the tokens in chunks of 16 bytes, in 32 bits.
        let is_plain = |matrix: Matrix| matrix.aligned != 0 && u32::try_from(matrix.row_stride).is_ok();
        self.is_laid_out_in_panels(cuda)
            && (out_dtype == element || out_dtype == DType::F32)
            && add == 0
            && is_plain(out)
            && (pre_activation.data == 0 || is_plain(pre_activation))
            && u32::try_from(x.row_stride as usize / 16 * self.source_rows).is_ok()
    }

    /// On repacked weights it beats the GEMV, unless a few tiles with long rows would leave most of the card idle. That is
    /// so for a shared expert on a few tokens.
    pub(super) fn prefers_quantized_gemm(&self, cuda: &Cuda) -> bool {
        let tiles = self.max_tiles(TILE, self.variant.outputs_of(TILE));
        let is_narrow = self.problem.inputs >= LONG_ROW && 4 * tiles <= cuda.context.multiprocessors;
        self.variant.is_repacked && !is_narrow && self.suits_quantized_gemm(cuda)
    }

    /// Whether one launch should do this first projection and the `second`.
    pub fn fuses_with(&self, cuda: &Cuda, second: &Self) -> bool {
        let has_one_format = self.variant.format == second.variant.format;
        cuda.context.target.has_wgmma()
            && has_one_format
            && self.prefers_quantized_gemm(cuda)
            && second.prefers_quantized_gemm(cuda)
    }

    /// Queues this first projection and the `second`.
    ///
    /// # Safety
    /// [`fuses_with`](Self::fuses_with) must hold, and `counters` must have one i32 more than the groups have rows.
    pub unsafe fn launch_fused(&self, cuda: &Cuda, second: &Self, counters: u64) -> Result<()> {
        let count = self.problem.groups.rows + 1;
        // SAFETY: the caller's promise.
        unsafe {
            cuda.launch(ClearCounters, blocks_for_threads(count as usize), (counters, count))?;
            self.launch_quantized(cuda, Some((second, counters)))
        }
    }

    /// # Safety
    /// [`suits_quantized_gemm`](Self::suits_quantized_gemm) must hold. A `fused` projection comes with zeroed counters.
    pub(super) unsafe fn launch_quantized(&self, cuda: &Cuda, fused: Option<(&Self, u64)>) -> Result<()> {
        let (Self { problem, variant, dtypes: [out, element, _], .. }, (second, counters)) =
            (*self, fused.unwrap_or((self, 0)));
        let (_, tiling) =
            Tiling::all(variant).find(|&(most, _)| self.mean_rows() <= most).expect("the last takes any");
        let both = [problem, second.problem];
        let kernel = QuantizedGemm {
            // The kernel looks for a bias at run time.
            variant: Variant { extras: false, ..variant },
            dtypes: [out, element],
            tiling,
            depth: tiling.depth(variant, both.map(|problem| problem.inputs as usize / PANEL)),
            saves: problem.pre_activation.data != 0,
            fused: fused.is_some(),
            has_low_rank: self.term.rank > 0,
        };
        let tiles = |product: &Self| {
            product.max_tiles(tiling.tokens, product.variant.outputs_of(2 * PANEL * tiling.consumers))
        };
        let tiles = tiles(self) + fused.map_or(0, |_| tiles(second));
        let blocks = tiles.min(tiling.blocks * cuda.context.multiprocessors);
        // SAFETY: the core checked the shapes, groups lie within their rows, and the caller checked the rest.
        unsafe { cuda.launch(kernel, blocks, (Projections { both, counters, term: self.term },)) }
    }
}
