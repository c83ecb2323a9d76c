//! Which kernel runs each pass of fused attention, on what grid, and with how much scratch.

use moe_core::{DType, Layout, Result};
use moe_sparse::contract::{AttentionLines, AttentionShape};

use super::kernels::{AttentionPass, Common, Merge, Rows, Sm90, Tiled};
use super::schedule::{Lines, Schedule};
use crate::Cuda;

/// The widest head whose keys' and values' gradients fit the registers of a block kernel together.
const JOINT_WIDTH: usize = 128;

/// How every tensor of a call can be loaded.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Loads {
    ByElement,
    Aligned,
    /// Aligned, and no axis of an input is broadcast.
    ByTma,
}

#[derive(Clone, Copy)]
pub(super) enum Choice {
    Sm90(Sm90),
    Tiled(Tiled),
    Rows(Rows),
}

/// One pass: a launch, and a merge if it has long lines.
pub(super) struct Step<'a> {
    pub common: Common,
    pub kernel: Choice,
    pub lines: AttentionLines<'a, Cuda>,
    pub schedule: Schedule,
    pub blocks: usize,
    pub merge_blocks: usize,
}

impl<'a> Step<'a> {
    fn new(cuda: &Cuda, shape: AttentionShape<'a, Cuda>, common: Common, kernel: Choice) -> Self {
        let (lines, own_heads) = match shape.transposed.filter(|_| common.pass.is_transposed()) {
            Some(transposed) => (transposed, shape.key_heads),
            None => (shape.lines, shape.heads),
        };
        // A single layout serves every own head, and every member of that head's group.
        let (sharing_heads, members) =
            if lines.index.heads == 1 { (own_heads, shape.heads / own_heads) } else { (1, 1) };
        let block = common.block;
        let items_at_once = match kernel {
            Choice::Sm90(kernel) => kernel.blocks_per_multiprocessor() as f64,
            Choice::Tiled(_) => 128.0 / block as f64,
            Choice::Rows(_) => 16.0 / block as f64,
        };
        let workers = items_at_once * cuda.context.multiprocessors as f64;
        let lengths = Lines {
            falling_lengths: lines.falling_lengths,
            total_length: lines.index.columns.shape()[0] * members,
            leading: lines.leading,
            copies: shape.batch * sharing_heads,
            block,
        };
        let schedule = Schedule::new(lengths, workers);
        let blocks = match kernel {
            Choice::Sm90(_) => schedule.items().min(workers as usize),
            Choice::Tiled(kernel) => schedule.items() * (block / kernel.own_rows),
            Choice::Rows(_) => (schedule.items() * block).div_ceil(Rows::WARPS),
        };
        let merge_blocks = (schedule.long_copies() * block).div_ceil(Merge::WARPS);
        Self { common, kernel, lines, schedule, blocks, merge_blocks }
    }

    /// A block of the persistent kernel has two items of its own, and claims any more from a counter.
    pub fn needs_counter(&self) -> bool {
        matches!(self.kernel, Choice::Sm90(_)) && self.schedule.items() > 2 * self.blocks
    }
}

/// The forward pass, or the passes of the backward one if `shape` has a transpose. They all use one kind of kernel.
pub(super) fn steps<'a>(cuda: &Cuda, shape: AttentionShape<'a, Cuda>, loads: Loads) -> Vec<Step<'a>> {
    use AttentionPass::*;
    let (target, block) = (cuda.context.target, shape.lines.index.block);
    let width = shape.key_width.max(shape.value_width).next_multiple_of(64);
    let common =
        |pass| Common { pass, element: shape.dtype, block, width, aligned: loads != Loads::ByElement };
    let passes = |is_joint| match (shape.transposed, is_joint) {
        (None, _) => [Forward].as_slice(),
        (_, true) => &[GradQueries, GradKeysAndValues],
        (_, false) => &[GradQueries, GradKeys, GradValues],
    };
    let on_blocks = |common: Common| {
        if block == 1 || shape.dtype == DType::F32 || target.features < 80 {
            Tiled::on_plain_cores(common, cuda.context.shared_bytes).map(Choice::Tiled)
        } else if target.has_wgmma() && block >= 64 && loads == Loads::ByTma {
            Some(Choice::Sm90(Sm90(common)))
        } else {
            Some(Choice::Tiled(Tiled::on_tensor_cores(common)))
        }
    };
    let step = |pass, kernel| Step::new(cuda, shape, common(pass), kernel);
    let tiled = passes(width <= JOINT_WIDTH).iter().map(|&pass| Some(step(pass, on_blocks(common(pass))?)));
    tiled.collect::<Option<_>>().unwrap_or_else(|| {
        passes(true).iter().map(|&pass| step(pass, Choice::Rows(Rows(common(pass))))).collect()
    })
}

/// The counter; the two statistics; the partial results of each side; and the partial log-sum-exp.
///
/// The passes take turns with them. They suffice for any strides, though those decide the kernel and so the cutting.
pub(crate) fn scratch(cuda: &Cuda, shape: AttentionShape<'_, Cuda>) -> Result<Vec<Layout>> {
    let steps = [Loads::ByElement, Loads::ByTma].into_iter().flat_map(|loads| steps(cuda, shape, loads));
    let sizes = steps.map(|step| (step.schedule.long_items() * step.common.block, step.common.width));
    let (rows, width) = sizes.max().unwrap_or_default();
    let (index, is_backward) = (shape.lines.index, usize::from(shape.transposed.is_some()));
    let statistics = [is_backward * shape.batch, shape.heads, index.rows * index.block];
    let shapes: [&[usize]; 6] = [
        &[1],
        &statistics,
        &statistics,
        &[is_backward * rows, width],
        &[rows, width],
        &[(1 - is_backward) * rows],
    ];
    shapes.into_iter().map(|shape| Layout::contiguous(DType::F32, shape)).collect()
}
