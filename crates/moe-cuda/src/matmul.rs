//! Grouped matmul: the problem as the kernels take it, and the choice among them.

use moe_core::contract::{ActivateRequest, MAX_EXTENT, MatmulOps, MatmulRequest};
use moe_core::{Activation, DType, Groups, Result, Routing, View, ViewMut, Weights};

use crate::Cuda;
use crate::arguments::{Arguments, GroupTable, Matrix, byte_stride};
use crate::kernel::Kernel;
use crate::launch::{blocks_for_warps, launch};

/// The rows, and the weight rows, in a tile of matmul_mma.cu and matmul_fma.cu.
const GENERAL_TILE: usize = 128;
/// No kernel's tile has fewer rows or outputs.
const SMALLEST_TILE: usize = 64;

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Matmul {
    pub out: Matrix,
    pub x: Matrix,
    pub weights: Matrix,
    pub group_stride: i64,
    pub groups: GroupTable,
    pair_of_row: u64,
    top_k: i32,
    pub inputs: i32,
    pub outputs: i32,
}

impl Matmul {
    /// An upper bound on the tiles of this size, since the groups' lengths stay on the device.
    pub fn max_tiles(&self, tile_rows: usize, tile_outputs: usize) -> usize {
        let (rows, groups) = (self.groups.rows as usize, self.groups.count as usize);
        (rows + groups.min(rows) * (tile_rows - 1)) / tile_rows
            * (self.outputs as usize).div_ceil(tile_outputs)
    }
}

/// Where a product's rows come from.
#[derive(Clone, Copy)]
pub(crate) enum Rows<'a> {
    /// Straight from `x`. Without groups, one has them all.
    Plain(Option<&'a Groups<Cuda>>),
    /// From each row's token, and the results go through the activation.
    Fused(&'a Routing<Cuda>, Activation),
}

/// A product, ready to queue. It writes only the rows that belong to a group.
pub(crate) struct Product {
    pub problem: Matmul,
    pub fused: bool,
    /// The dtype of both operands, if they have the same 16-bit one.
    pub element: Option<DType>,
    pub out_dtype: DType,
}

impl Product {
    pub fn new(
        arguments: Arguments<'_>,
        out: &mut ViewMut<'_, Cuda>,
        x: View<'_, Cuda>,
        (name, weights): (&str, Weights<'_, Cuda>),
        rows: Rows<'_>,
    ) -> Result<Self> {
        let Weights::Dense(weights) = weights else { return Err(arguments.unsupported("these weights")) };
        let (groups, routing) = match rows {
            Rows::Plain(groups) => (groups, None),
            Rows::Fused(routing, Activation::SwiGlu) => (Some(routing.groups()), Some(routing)),
            Rows::Fused(..) => return Err(arguments.unsupported("this activation")),
        };
        let one_group = GroupTable { starts: 0, lengths: 0, count: 1, rows: out.shape()[0] as i32 };
        let problem = Matmul {
            out: arguments.matrix("out", out.view())?,
            x: arguments.matrix("x", x)?,
            weights: arguments.matrix(name, weights)?,
            group_stride: byte_stride(weights, 0),
            groups: groups.map_or(Ok(one_group), |groups| arguments.groups(groups))?,
            pair_of_row: routing
                .map_or(Ok(0), |routing| arguments.address("routing", routing.pair_of_row()))?,
            top_k: routing.map_or(1, Routing::top_k) as i32,
            inputs: x.shape()[1] as i32,
            outputs: out.shape()[1] as i32,
        };
        if problem.max_tiles(SMALLEST_TILE, SMALLEST_TILE) > MAX_EXTENT {
            return Err(arguments.unsupported("a product of 2^31 tiles"));
        }
        let element = Some(x.dtype()).filter(|&dtype| dtype == weights.dtype() && dtype.size() == 2);
        Ok(Self { problem, fused: routing.is_some(), element, out_dtype: out.dtype() })
    }

    pub fn launch(&self, cuda: &Cuda) -> Result<()> {
        let Self { problem, fused, element, .. } = *self;
        let target = cuda.context.target;
        let kernel = match element {
            Some(element) if target.has_wgmma() && self.suits_hopper() => {
                return self.launch_on_hopper(cuda, element);
            }
            Some(element) if target.features >= 80 => Kernel::MatmulMma { fused, element },
            _ => Kernel::MatmulFma { fused },
        };
        // Each block searches the groups from the start, so a few waves of blocks beat one block a tile.
        let tiles = problem.max_tiles(GENERAL_TILE, GENERAL_TILE >> u8::from(fused));
        // SAFETY: both kernels take one `Matmul`. The core checked its shapes, and groups lie within their rows.
        unsafe { launch!(cuda, kernel, tiles.min(64 * cuda.context.multiprocessors), problem) }
    }
}

impl MatmulOps for Cuda {
    fn grouped_matmul(&self, request: MatmulRequest<'_, Self>) -> Result<()> {
        let MatmulRequest { mut out, x, weights, groups, .. } = request;
        let arguments = self.arguments(if groups.is_some() { "grouped_matmul" } else { "linear" });
        let product = Product::new(arguments, &mut out, x, ("weights", weights), Rows::Plain(groups))?;
        if groups.is_none() {
            return product.launch(self);
        }
        // Loaded first, so that a failure leaves the output untouched.
        self.load(Kernel::ZeroGaps)?;
        product.launch(self)?;
        let Matmul { out, groups, outputs, .. } = product.problem;
        let blocks = blocks_for_warps(groups.rows as usize).min(2 * self.context.multiprocessors);
        // SAFETY: the parameters are those of zero_gaps.cu, and groups are in order and within the rows of `out`.
        unsafe { launch!(self, Kernel::ZeroGaps, blocks, out, groups, outputs) }
    }

    fn activate(&self, request: ActivateRequest<'_, Self>) -> Result<()> {
        let arguments = self.arguments("activate");
        if request.activation != Activation::SwiGlu {
            return Err(arguments.unsupported("this activation"));
        }
        let (rows, width) = (request.out.shape()[0], request.out.shape()[1]);
        let (out, x) = (arguments.matrix("out", request.out.view())?, arguments.matrix("x", request.x)?);
        // SAFETY: the parameters are those of activate.cu, and the core checked the shapes.
        unsafe { launch!(self, Kernel::Activate, blocks_for_warps(rows), out, x, rows as i32, width as i32) }
    }
}
