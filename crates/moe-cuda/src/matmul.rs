//! Grouped matmul: the problem as the kernels take it, and the choice among them.

use moe_core::contract::{ActivateRequest, MAX_EXTENT, MatmulOps, MatmulRequest, WeightGradientRequest};
use moe_core::{Activation, DType, Experts, OutputMode, Result, Routing, View, ViewMut, Weights};

use crate::Cuda;
use crate::arguments::{Arguments, GroupTable, Matrix, byte_stride};
use crate::kernel::Kernel;
use crate::launch::{blocks_for_warps, launch};

/// The rows, and the weight rows, in a tile of matmul_mma.cu and matmul_fma.cu.
const GENERAL_TILE: usize = 128;
/// No kernel's tile has fewer rows or outputs.
const SMALLEST_TILE: usize = 64;

/// `Form` of matmul.cuh, which says what each computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Form {
    Plain,
    GatheredSwiGlu,
    TransposedWeights,
    WeightGradient,
}

impl Form {
    /// The outputs that a tile of this many weight rows gives.
    pub fn outputs_of(self, weight_rows: usize) -> usize {
        weight_rows >> u8::from(self == Self::GatheredSwiGlu)
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Matmul {
    pub out: Matrix,
    pub x: Matrix,
    pub weights: Matrix,
    bias: Matrix,
    pub group_stride: i64,
    pub groups: GroupTable,
    pair_of_row: u64,
    top_k: i32,
    pub inputs: i32,
    pub outputs: i32,
    pub height: i32,
    add: i32,
}

/// A product, ready to queue. It writes only the rows that belong to a group.
#[derive(Clone, Copy)]
pub(crate) struct Product {
    pub problem: Matmul,
    pub form: Form,
    /// Of the output, the input and the weights.
    pub dtypes: [DType; 3],
}

impl Product {
    /// From views as they are stored, and their names.
    fn new(
        arguments: Arguments<'_>,
        form: Form,
        views: [(&str, View<'_, Cuda>); 3],
        groups: GroupTable,
    ) -> Result<Self> {
        let [out, x, weights] = views.map(|(_, view)| view);
        let [out_matrix, x_matrix, weights_matrix] = views.map(|(name, view)| arguments.matrix(name, view));
        let problem = Matmul {
            out: out_matrix?,
            x: x_matrix?,
            weights: weights_matrix?,
            bias: Matrix::default(),
            group_stride: byte_stride(if form == Form::WeightGradient { out } else { weights }, 0),
            groups,
            pair_of_row: 0,
            top_k: 1,
            inputs: x.shape()[1] as i32,
            outputs: out.shape()[out.shape().len() - 1] as i32,
            height: x.shape()[1] as i32,
            add: 0,
        };
        let product = Self { problem, form, dtypes: [out, x, weights].map(|view| view.dtype()) };
        if product.max_tiles(SMALLEST_TILE, SMALLEST_TILE) > MAX_EXTENT {
            return Err(arguments.unsupported("a product of 2^31 tiles"));
        }
        Ok(product)
    }

    /// Rows straight from `x`.
    pub fn plain(
        arguments: Arguments<'_>,
        out: &mut ViewMut<'_, Cuda>,
        x: View<'_, Cuda>,
        (name, weights): (&str, Weights<'_, Cuda>),
        groups: GroupTable,
    ) -> Result<Self> {
        let weights = dense(arguments, weights)?;
        let is_transposed = matches!(*weights.layout().strides(), [_, 1, stride] if stride != 1);
        let (form, stored) = if is_transposed {
            (Form::TransposedWeights, weights.transpose(1, 2)?)
        } else {
            (Form::Plain, weights)
        };
        Self::new(arguments, form, [("out", out.view()), ("x", x), (name, stored)], groups)
    }

    /// Rows from their tokens in `x`, through the experts' first projection and their activation.
    pub fn fused(
        arguments: Arguments<'_>,
        out: &mut ViewMut<'_, Cuda>,
        x: View<'_, Cuda>,
        experts: &Experts<'_, Cuda>,
        routing: &Routing<Cuda>,
    ) -> Result<Self> {
        if experts.activation() != Activation::SwiGlu {
            return Err(arguments.unsupported("this activation"));
        }
        let views = [("scratch", out.view()), ("x", x), ("gate_up", dense(arguments, experts.gate_up())?)];
        let mut product =
            Self::new(arguments, Form::GatheredSwiGlu, views, arguments.groups(routing.groups())?)?;
        product.problem.pair_of_row = arguments.address("routing", routing.pair_of_row())?;
        product.problem.top_k = routing.top_k() as i32;
        Ok(product)
    }

    /// An upper bound on the tiles of this size, since the groups' lengths stay on the device.
    pub fn max_tiles(&self, tile_rows: usize, tile_outputs: usize) -> usize {
        let Matmul { groups, outputs, height, .. } = self.problem;
        let (rows, groups) = (groups.rows as usize, groups.count as usize);
        let row_blocks = match self.form {
            Form::WeightGradient => groups * (height as usize).div_ceil(tile_rows),
            _ => (rows + groups.min(rows) * (tile_rows - 1)) / tile_rows,
        };
        row_blocks.saturating_mul((outputs as usize).div_ceil(tile_outputs))
    }

    /// Whether there is a bias, or an output to add to.
    pub fn has_extras(&self) -> bool {
        self.problem.bias.data != 0 || self.problem.add != 0
    }

    pub fn launch(&self, cuda: &Cuda) -> Result<()> {
        let (Self { problem, form, dtypes: [_, element, of_weights] }, target) = (*self, cuda.context.target);
        let (on_tensor_cores, extras) =
            (element == of_weights && element.size() == 2 && target.features >= 80, self.has_extras());
        if on_tensor_cores && target.has_wgmma() && self.suits_hopper() {
            return self.launch_on_hopper(cuda, element);
        }
        let kernel = if on_tensor_cores {
            Kernel::MatmulMma { form, extras, element }
        } else {
            Kernel::MatmulFma { form, extras }
        };
        // Each block searches the groups from the start, so a few waves of blocks beat one block a tile.
        let tiles = self.max_tiles(GENERAL_TILE, form.outputs_of(GENERAL_TILE));
        // SAFETY: both kernels take one `Matmul`. The core checked its shapes, and groups lie within their rows.
        unsafe { launch!(cuda, kernel, tiles.min(64 * cuda.context.multiprocessors), problem) }
    }
}

fn dense<'a>(arguments: Arguments<'_>, weights: Weights<'a, Cuda>) -> Result<View<'a, Cuda>> {
    if let Weights::Dense(view) = weights { Ok(view) } else { Err(arguments.unsupported("these weights")) }
}

impl MatmulOps for Cuda {
    fn grouped_matmul(&self, request: MatmulRequest<'_, Self>) -> Result<()> {
        let MatmulRequest { mut out, x, weights, groups, local, bias, mode, .. } = request;
        let arguments = self.arguments(if groups.is_some() { "grouped_matmul" } else { "linear" });
        if !matches!(mode, OutputMode::Replace | OutputMode::ReplaceLocal | OutputMode::Add) {
            return Err(arguments.unsupported("this output mode"));
        }
        let table = match groups {
            Some(groups) => arguments.groups(groups)?.narrow(local),
            None => GroupTable { starts: 0, lengths: 0, count: 1, rows: out.shape()[0] as i32 },
        };
        let mut product = Product::plain(arguments, &mut out, x, ("weights", weights), table)?;
        product.problem.bias = arguments.optional("bias", bias)?;
        product.problem.add = (mode == OutputMode::Add).into();
        if groups.is_none() || mode != OutputMode::Replace {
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

    fn weight_gradient(&self, request: WeightGradientRequest<'_, Self>) -> Result<()> {
        let (arguments, WeightGradientRequest { out, gradient, x, groups, local, add, .. }) =
            (self.arguments("weight_gradient"), request);
        let views = [("out", out.view()), ("gradient", gradient), ("x", x)];
        let mut product =
            Product::new(arguments, Form::WeightGradient, views, arguments.groups(groups)?.narrow(local))?;
        product.problem.add = add.into();
        product.launch(self)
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
