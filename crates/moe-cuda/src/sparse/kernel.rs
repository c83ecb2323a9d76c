//! The kernels of `kernels/sparse`, and their compile-time settings.

use std::ffi::CStr;

use moe_core::DType;

use super::softmax::part_rows;
use crate::arguments::dtype_code;
use crate::kernel::{Source, source};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SparseKernel {
    pub kind: Kind,
    /// `OUT`, `FIRST` and `SECOND` of sparse.cuh.
    pub dtypes: [DType; 3],
    pub block: usize,
}

/// A `width` is the elements that one instruction moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    CsrMatmul { width: usize, span: usize },
    CsrSampled { width: usize },
    Blocks(Tiles),
    Softmax { width: usize },
    SoftmaxBackward { width: usize },
    Elements(Map),
}

/// The settings of tile_product.cuh.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tiles {
    pub sampled: bool,
    pub columns: usize,
    pub transposed: [bool; 2],
    pub tensor_cores: bool,
    pub aligned: bool,
}

impl Tiles {
    /// `TILE_ROWS`.
    pub fn rows(block: usize) -> usize {
        block.min(64)
    }

    /// `WARP_WIDTH`, the most columns that a warp takes.
    fn warp_width(self, block: usize) -> usize {
        if self.tensor_cores && block >= 64 { 64 } else { 32 }
    }
}

/// `Operation` of elements.cu.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Map {
    Clear,
    Add,
    Multiply,
    Scale,
    Keep,
    Expand,
    Sample,
    Reorder,
}

impl SparseKernel {
    pub fn source(&self) -> (Source, &'static CStr) {
        match self.kind {
            Kind::CsrMatmul { .. } => (source!("sparse/", "csr_matmul.cu"), c"csr_matmul"),
            Kind::CsrSampled { .. } => (source!("sparse/", "csr_sampled.cu"), c"csr_sampled"),
            Kind::Blocks(_) => (source!("sparse/", "block_matmul.cu"), c"block_matmul"),
            Kind::Softmax { .. } => (source!("sparse/", "softmax.cu"), c"softmax"),
            Kind::SoftmaxBackward { .. } => (source!("sparse/", "softmax.cu"), c"softmax_backward"),
            Kind::Elements(_) => (source!("sparse/", "elements.cu"), c"elements"),
        }
    }

    pub fn defines(&self) -> Vec<(&'static str, usize)> {
        let [out, first, second] = self.dtypes.map(|dtype| dtype_code(Some(dtype)) as usize);
        let own = match self.kind {
            Kind::CsrMatmul { width, span } => vec![("WIDTH", width), ("SPAN", span)],
            Kind::CsrSampled { width } => vec![("WIDTH", width)],
            Kind::Softmax { width } | Kind::SoftmaxBackward { width } => {
                vec![("WIDTH", width), ("PART_ROWS", part_rows(width))]
            }
            Kind::Blocks(
                tiles @ Tiles { sampled, columns, transposed: [left, right], tensor_cores, aligned },
            ) => {
                vec![
                    ("SAMPLED", sampled.into()),
                    ("TILE_COLUMNS", columns),
                    ("WARP_WIDTH", tiles.warp_width(self.block)),
                    ("LEFT_TRANSPOSED", left.into()),
                    ("RIGHT_TRANSPOSED", right.into()),
                    ("TENSOR_CORES", tensor_cores.into()),
                    ("ALIGNED", aligned.into()),
                ]
            }
            Kind::Elements(map) => vec![("OPERATION", map as usize)],
        };
        [vec![("OUT", out), ("FIRST", first), ("SECOND", second), ("BLOCK", self.block)], own].concat()
    }

    pub fn threads(&self) -> usize {
        match self.kind {
            Kind::Blocks(tiles) => {
                32 * Tiles::rows(self.block).div_ceil(32)
                    * tiles.columns.div_ceil(tiles.warp_width(self.block))
            }
            _ => 256,
        }
    }

    /// Each kind in each of its sizes. The dtypes and the switches take turns.
    #[cfg(test)]
    pub fn all(has_tensor_cores: bool) -> Vec<Self> {
        use {DType::*, Kind::*, Map::*};
        let mut kinds = Vec::new();
        for width in [1, 4, 8] {
            kinds.extend([2, 8, 16, 32].map(|span| (CsrMatmul { width, span }, 1)));
            kinds.push((CsrSampled { width }, 1));
        }
        for (width, block) in [(1, 1), (1, 16), (8, 16), (8, 128)] {
            kinds.push((Softmax { width }, block));
        }
        let maps = [Clear, Add, Multiply, Scale, Keep, Expand, Sample, Reorder];
        kinds.extend(maps.into_iter().map(Elements).zip([1, 32].into_iter().cycle()));
        for block in [16, 32, 64, 128] {
            for (sampled, columns) in [(true, Tiles::rows(block)), (false, 64), (false, 128)] {
                for tensor_cores in [false, true].into_iter().filter(|&wanted| has_tensor_cores || !wanted) {
                    let turn = kinds.len() / 2;
                    let (transposed, aligned) = ([turn % 2 == 1, turn % 4 > 1], tensor_cores && turn % 5 > 0);
                    kinds
                        .push((Blocks(Tiles { sampled, columns, transposed, tensor_cores, aligned }), block));
                }
            }
        }
        let dtypes = [[BF16; 3], [F32, F16, F16], [F16, BF16, F32], [F32; 3]];
        let complete = |(turn, (kind, block))| {
            let choices = if matches!(kind, Blocks(Tiles { tensor_cores: true, .. })) { 2 } else { 4 };
            Self { kind, dtypes: dtypes[turn / 3 % choices], block }
        };
        kinds.into_iter().enumerate().map(complete).collect()
    }
}
