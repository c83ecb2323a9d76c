//! The host side of the Hopper GEMM: which problems it takes, its tiles, and its epilogue.

use cudarc::driver::sys;
use moe_core::{DType, Result};

use super::repack::with_weight_box;
use super::tensor_map::{BOX_COLUMNS, RAGGED_ROWS, Tensor, UNUSED_MAP};
use super::{Form, Gemm, Product, Variant};
use crate::Cuda;
use crate::jit::{DTypeCode, Kernel, Program, Source, cuda_enum, cuda_struct, source};
use crate::ops::activation::ActivationKind;
use crate::ops::arguments::Matrix;
use crate::runtime::context::Current;

const SLAB_ROWS: u32 = 64;
pub(super) const STAGING_ROWS: u32 = 16;
const BLOCK_ROWS: usize = 128;
/// The inputs of one wgmma.
const SLICE: u32 = 16;
pub(super) const CLUSTERED_ROWS: usize = BLOCK_ROWS * 3 / 4;
pub(super) const SHARED_LIMIT: usize = 227 << 10;
/// The staging tiles, the barriers, and room to align.
const SHARED_OVERHEAD: usize = (32 << 10) + 1024 + 1024;

pub(super) const HEADERS: &[Source] = &[
    source!("gemm/sm90/backward_epilogue.cuh"),
    source!("gemm/sm90/config.cuh"),
    source!("gemm/sm90/consumer.cuh"),
    source!("gemm/sm90/decoded_weights.cuh"),
    source!("gemm/sm90/epilogue.cuh"),
    source!("gemm/sm90/gather.cuh"),
    source!("gemm/sm90/main_loop_16.cuh"),
    source!("gemm/sm90/pipeline.cuh"),
    source!("gemm/sm90/producer.cuh"),
    source!("gemm/sm90/scheduler.cuh"),
    source!("gemm/sm90/staging.cuh"),
];

cuda_enum! {
    /// How results leave the kernel.
    pub(crate) enum EpilogueKind {
        /// Each thread stores its own.
        Direct,
        /// Through staging tiles in shared memory, and TMA.
        Staged,
        /// The same, for an output whose columns are contiguous.
        StagedTransposed,
        /// They are the gradient of an activation's output, and go back through it.
        ActivationBackward,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Epilogue {
    kind: EpilogueKind,
    /// The activation that results go back through, or the identity.
    backward: ActivationKind,
}

impl Epilogue {
    pub fn storing(kind: EpilogueKind) -> Self {
        Self { kind, backward: ActivationKind::default() }
    }

    pub fn back_through(activation: ActivationKind) -> Self {
        Self { kind: EpilogueKind::ActivationBackward, backward: activation }
    }
}

cuda_struct! {
    pub(crate) struct EpilogueArguments {
        out_map: sys::CUtensorMap,
        pre_activation_map: sys::CUtensorMap,
        routing_weights: Matrix,
        weighted: Matrix,
        dots: Matrix,
    }
}

cuda_struct! {
    pub(crate) struct LowRankMaps {
        reduced: sys::CUtensorMap,
        expand: sys::CUtensorMap,
    }
}

impl EpilogueArguments {
    fn mapped([out_map, pre_activation_map]: [sys::CUtensorMap; 2]) -> Self {
        Self {
            out_map,
            pre_activation_map,
            ..Self::routed(Matrix::default(), Matrix::default(), Matrix::default())
        }
    }

    /// For [`Epilogue::back_through`].
    pub fn routed(routing_weights: Matrix, weighted: Matrix, dots: Matrix) -> Self {
        Self { out_map: UNUSED_MAP, pre_activation_map: UNUSED_MAP, routing_weights, weighted, dots }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Sm90Gemm {
    pub variant: Variant,
    pub element: DType,
    pub tiling: Tiling,
    pub epilogue: Epilogue,
    /// The slices in the last step of an adapter's term, or 0 without one.
    pub rank_slices: usize,
}

impl Kernel for Sm90Gemm {
    /// The maps are those of the input and the weights.
    type Parameters = (Gemm, EpilogueArguments, sys::CUtensorMap, sys::CUtensorMap, LowRankMaps);

    fn program(self) -> Program {
        let Self { variant, element, tiling, epilogue, rank_slices } = self;
        let warpgroups = if epilogue.kind == EpilogueKind::ActivationBackward { 4 } else { 3 };
        with_weight_box(variant.program(source!("gemm/sm90/kernel.cu"), c"gemm_sm90", Some(element)))
            .headers(HEADERS)
            .set("ELEMENT", element)
            .set("TILE_WEIGHTS", tiling.weights)
            .set("STAGES", tiling.stages())
            .set("THIN", tiling.is_thin)
            .set("RANK_SLICES", rank_slices)
            .set("EPILOGUE", epilogue.kind)
            .set("BACKWARD_NONLINEARITY", epilogue.backward.nonlinearity)
            .set("BACKWARD_GATED", epilogue.backward.gated)
            .threads("THREADS", 128 * warpgroups)
            .cluster(tiling.cluster)
            .shared_bytes(tiling.shared_bytes())
            .expect("BLOCK_ROWS", BLOCK_ROWS)
            .expect("SLAB", SLAB_ROWS as usize)
            .expect("MainLoop::STEP", BOX_COLUMNS as usize)
            .expect("STAGING_ROWS", STAGING_ROWS as usize)
            .expect("STAGING_COLUMNS", BOX_COLUMNS as usize)
            .expect("RAGGED_ROWS", RAGGED_ROWS as usize)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tiling {
    /// Weight rows in a tile.
    pub weights: usize,
    /// Blocks that share them.
    pub cluster: usize,
    /// Whether the product gathers tokens for very few outputs, which gemm/sm90/scheduler.cuh orders for L2.
    pub is_thin: bool,
}

impl Tiling {
    /// The widths that the kernel has, narrowest first. Half a tile needs 64 lines if it is transposed or a gate.
    fn widths(variant: Variant) -> &'static [usize] {
        &[64, 128, 256][usize::from(variant.form != Form::Plain || variant.activation.gated)..]
    }

    pub fn choose(product: &Product, multiprocessors: usize) -> Self {
        let Product { problem, variant, .. } = *product;
        if problem.outputs as u32 <= BOX_COLUMNS && !variant.activation.gated {
            return Self::narrowest(variant);
        }
        let widths = Self::widths(variant);
        let pays = |&weights: &usize| product.fills_tiles_of(weights, multiprocessors);
        let weights = widths.iter().copied().rfind(pays).unwrap_or(widths[0]);
        // Sharing weights helps once some groups have rows for both blocks. Apart, a full block and a nearly empty one
        // drift, and each reads the weights from memory.
        let mean_rows = if variant.form == Form::WeightGradient {
            problem.height
        } else {
            problem.groups.rows / problem.groups.count
        };
        let shares = mean_rows as usize >= CLUSTERED_ROWS && variant.format.is_none();
        Self { weights, cluster: 1 + usize::from(shares), is_thin: false }
    }

    /// For outputs that fit in one box, as an adapter's do. Such a product only streams its rows.
    fn narrowest(variant: Variant) -> Self {
        Self { weights: BOX_COLUMNS as usize, cluster: 1, is_thin: variant.gathered }
    }

    fn stage_bytes(&self) -> usize {
        (BLOCK_ROWS + self.weights) * 128
    }

    pub fn stages(&self) -> usize {
        (SHARED_LIMIT - SHARED_OVERHEAD) / self.stage_bytes()
    }

    pub fn shared_bytes(&self) -> usize {
        self.stages() * self.stage_bytes() + SHARED_OVERHEAD
    }

    #[cfg(test)]
    pub(super) fn all(variant: Variant) -> impl Iterator<Item = Self> + Clone {
        let clusters = 1..=1 + usize::from(variant.format.is_none());
        let others = Self::widths(variant).iter().flat_map(move |&weights| {
            clusters.clone().map(move |cluster| Self { weights, cluster, is_thin: false })
        });
        (!variant.activation.gated).then(|| Self::narrowest(variant)).into_iter().chain(others)
    }
}

impl Product {
    /// The input and the weights.
    pub(super) fn operands(&self) -> [Tensor; 2] {
        let Gemm { x, weights, group_stride, groups, inputs, outputs, height, .. } = self.problem;
        let lines = outputs * self.variant.activation.operands() as i32;
        let [columns, rows] = match self.variant.form {
            Form::Plain => [inputs, lines],
            Form::TransposedWeights => [lines, inputs],
            Form::WeightGradient => {
                return [
                    Tensor::ragged(x, [height, groups.rows]),
                    Tensor::ragged(weights, [outputs, groups.rows]),
                ];
            }
        };
        [
            Tensor::stack(x, [inputs, groups.rows, 1], 0),
            Tensor::stack(weights, [columns, rows, groups.count], group_stride),
        ]
    }

    pub fn can_run_on_hopper(&self, cuda: &Cuda) -> bool {
        let ([x, weights], Variant { form, gathered, activation, .. }) = (self.operands(), self.variant);
        // The gather needs no map, but copies whole 16-byte chunks; and a box must start on one.
        let suits_gather = x.matrix.aligned != 0 && x.columns > 0 && x.columns % 8 == 0;
        let suits_gate = !activation.gated || form == Form::Plain || self.problem.outputs % 8 == 0;
        let suits_weights = self.variant.format.map_or(weights.suits_tma(), |_| self.has_whole_panels());
        cuda.context.target.has_wgmma()
            && self.suits_tensor_cores(cuda)
            && suits_weights
            && suits_gate
            && if gathered { suits_gather } else { x.suits_tma() }
    }

    /// How results leave, and the maps of the output and of the pre-activation.
    fn choose_epilogue(&self, current: &Current) -> Result<(EpilogueKind, [sys::CUtensorMap; 2])> {
        let Gemm { out, pre_activation, group_stride, groups, outputs, height, .. } = self.problem;
        let suits = |tensor: &Tensor| {
            tensor.matrix.dtype == DTypeCode::of(self.dtypes[1])
                && tensor.suits_tma()
                && tensor.columns % 8 == 0
        };
        let mut rows = Tensor::stack(out, [outputs, groups.rows, 1], 0);
        if self.variant.form == Form::WeightGradient {
            let aligned =
                out.row_stride == 2 && (out.data as i64 | out.column_stride | group_stride) % 16 == 0;
            let stored =
                Matrix { row_stride: out.column_stride, column_stride: 2, aligned: aligned.into(), ..out };
            let columns = Tensor::stack(stored, [height, outputs, groups.count], group_stride);
            if suits(&columns) {
                return Ok((
                    EpilogueKind::StagedTransposed,
                    [columns.tensor_map(current, [STAGING_ROWS, BOX_COLUMNS])?, UNUSED_MAP],
                ));
            }
            rows = Tensor::stack(out, [outputs, height, groups.count], group_stride);
        }
        let halves = [outputs, groups.rows, self.variant.activation.operands() as i32];
        let pre_activation =
            (pre_activation.data != 0).then(|| Tensor::stack(pre_activation, halves, 2 * i64::from(outputs)));
        if !suits(&rows) || !pre_activation.iter().all(suits) {
            return Ok((EpilogueKind::Direct, [UNUSED_MAP; 2]));
        }
        let map = |tensor: Tensor| tensor.tensor_map(current, [BOX_COLUMNS, STAGING_ROWS]);
        Ok((EpilogueKind::Staged, [map(rows)?, pre_activation.map_or(Ok(UNUSED_MAP), map)?]))
    }

    pub fn launch_on_hopper(&self, cuda: &Cuda) -> Result<()> {
        let current = cuda.context.enter()?;
        let (kind, maps) = self.choose_epilogue(&current)?;
        let tiling = Tiling::choose(self, cuda.context.multiprocessors);
        // SAFETY: `choose_epilogue` chose one that suits the outputs, and built its maps.
        unsafe { self.launch_sm90(cuda, tiling, Epilogue::storing(kind), EpilogueArguments::mapped(maps)) }
    }

    /// # Safety
    /// The product must suit the kernel, and its output and `arguments` must be as `epilogue` needs them.
    pub unsafe fn launch_sm90(
        &self,
        cuda: &Cuda,
        tiling: Tiling,
        epilogue: Epilogue,
        arguments: EpilogueArguments,
    ) -> Result<()> {
        let (Self { mut problem, variant, dtypes: [_, element, _], .. }, [x, weights]) =
            (*self, self.operands());
        let (current, multiprocessors) = (&cuda.context.enter()?, cuda.context.multiprocessors);
        let x_map =
            if variant.gathered { UNUSED_MAP } else { x.tensor_map(current, [BOX_COLUMNS, SLAB_ROWS])? };
        let box_rows = if variant.form == Form::Plain { tiling.weights as u32 / 2 } else { SLAB_ROWS };
        let weights_map = match variant.format {
            Some(_) => UNUSED_MAP,
            None => weights.tensor_map(current, [BOX_COLUMNS, box_rows])?,
        };
        let (mut low_rank, mut rank_slices) = (LowRankMaps { reduced: UNUSED_MAP, expand: UNUSED_MAP }, 0);
        if let Some([reduced, expand]) = self.term_operands {
            low_rank.reduced = reduced.tensor_map(current, [BOX_COLUMNS, SLAB_ROWS])?;
            low_rank.expand = expand.tensor_map(current, [BOX_COLUMNS, box_rows])?;
            problem.inputs = (problem.inputs as u32).next_multiple_of(BOX_COLUMNS) as i32 + reduced.columns;
            rank_slices = ((reduced.columns as u32 - 1) % BOX_COLUMNS / SLICE + 1) as usize;
        }
        let tiles = self.max_tiles(BLOCK_ROWS * tiling.cluster, variant.outputs_of(tiling.weights));
        let blocks = tiles.min(multiprocessors / tiling.cluster) * tiling.cluster;
        let kernel = Sm90Gemm { variant, element, tiling, epilogue, rank_slices };
        // SAFETY: each map that this variant uses is built. TMA clips to the maps; the kernel clips its other accesses
        // to the groups, which lie within the rows.
        unsafe { cuda.launch(kernel, blocks, (problem, arguments, x_map, weights_map, low_rank)) }
    }
}
