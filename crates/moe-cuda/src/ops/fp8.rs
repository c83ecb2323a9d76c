//! FP8 activations: which cards have them, and the kernels that quantise rows and weights.

use moe_core::contract::{QuantizeRowsRequest, QuantizeWeightsRequest, SCALE_BLOCK};
use moe_core::{DType, Error, ErrorKind, Result, View, ViewMut};

use crate::Cuda;
use crate::jit::{Kernel, Program, Source, cuda_struct, source};
use crate::ops::arguments::{Arguments, Matrix, byte_stride};
use crate::ops::permute::blocks_for_items;

pub(crate) const SCALE_HEADER: Source = source!("fp8/scale.cuh");
pub(crate) const INSTRUCTION_HEADERS: &[Source] =
    &[source!("ptx/fp8.cuh"), source!("ptx/wgmma_registers.cuh")];
const QUANTIZE: Source = source!("fp8/quantize.cu");
/// The blocks of a row that a warp takes.
const ROW_DEPTH: usize = 4;
/// The first that has `mma.sync` for E4M3.
const OLDEST_NVRTC: [i32; 2] = [12, 4];

/// The order of the codes in a block of a row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Order {
    #[default]
    Plain,
    /// See `store_interleaved` in fp8/scale.cuh.
    Interleaved,
}

cuda_struct! {
    #[derive(Default)]
    struct Fp8Matrices {
        codes: Matrix,
        scales: Matrix,
    }
}

/// Each has the input's dtype if that can be read four elements at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct QuantizeRows(Option<DType>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct QuantizeWeights(Option<DType>);

fn program(entry: &'static std::ffi::CStr, input: Option<DType>) -> Program {
    Program::new(QUANTIZE, entry)
        .headers(&[SCALE_HEADER])
        .set("IN", input)
        .expect("FP8_BLOCK", SCALE_BLOCK)
        .expect("ROW_DEPTH", ROW_DEPTH)
}

impl Kernel for QuantizeRows {
    type Parameters = (Matrix, Matrix, Matrix, i32, i32, i32);

    fn program(self) -> Program {
        program(c"quantize_rows", self.0)
    }
}

impl Kernel for QuantizeWeights {
    type Parameters = (Fp8Matrices, Fp8Matrices, Matrix, i64, i32, i32, i32);

    fn program(self) -> Program {
        program(c"quantize_weights", self.0)
    }
}

fn dtype_of_fours(view: View<'_, Cuda>, matrix: Matrix) -> Option<DType> {
    (matrix.aligned != 0 && view.shape().last()?.is_multiple_of(4)).then_some(view.dtype())
}

pub(super) fn check_card(cuda: &Cuda) -> Result<()> {
    let (features, nvrtc) = (cuda.context.target.features, &cuda.context.nvrtc);
    let lack = if features < 89 {
        format!(
            "FP8 activations need the tensor cores of sm_89 or later, and this device runs as sm_{features}"
        )
    } else if !nvrtc.is_at_least(OLDEST_NVRTC) {
        format!("FP8 activations need NVRTC 12.4 or later, and this is {}", nvrtc.version())
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorKind::Unsupported, "fp8", lack))
}

pub(super) fn quantize_rows(cuda: &Cuda, request: QuantizeRowsRequest<'_, Cuda>) -> Result<()> {
    let planes = [request.values.view(), request.scales.view()];
    quantize(cuda, cuda.arguments("quantize_rows"), planes, request.x, Order::Plain)
}

/// Interleaved `codes` must have room for whole blocks.
pub(super) fn quantize(
    cuda: &Cuda,
    arguments: Arguments<'_>,
    [codes, scales]: [View<'_, Cuda>; 2],
    x: View<'_, Cuda>,
    order: Order,
) -> Result<()> {
    let (input, rows, columns) = (arguments.matrix("x", x)?, x.shape()[0], x.shape()[1]);
    let [codes, scales] = [arguments.matrix("values", codes)?, arguments.matrix("scales", scales)?];
    let blocks = blocks_for_items(rows * columns.div_ceil(ROW_DEPTH * SCALE_BLOCK))?;
    let parameters =
        (codes, scales, input, rows as i32, columns as i32, i32::from(order == Order::Interleaved));
    // SAFETY: the core checked the shapes, and the kernel suits the alignment.
    unsafe { cuda.launch(QuantizeRows(dtype_of_fours(x, input)), blocks, parameters) }
}

pub(super) fn quantize_weights(cuda: &Cuda, request: QuantizeWeightsRequest<'_, Cuda>) -> Result<()> {
    let QuantizeWeightsRequest { weights, codes, scales, transposed, .. } = request;
    let arguments = cuda.arguments("quantize_weights");
    // The kernel steps through the rows of all matrices, even if each has only one.
    let plane = |name, view: &ViewMut<'_, Cuda>| {
        let row_stride = (view.shape()[2] * view.dtype().size()) as i64;
        Ok::<_, Error>(Matrix { row_stride, ..arguments.matrix(name, view.view())? })
    };
    let planes = |[codes, scales]: &[ViewMut<'_, Cuda>; 2]| {
        Ok::<_, Error>(Fp8Matrices { codes: plane("codes", codes)?, scales: plane("scales", scales)? })
    };
    let (out, transposed) = (planes(&[codes, scales])?, transposed.as_ref().map(planes).transpose()?);
    let (input, [matrices, rows, columns]) =
        (arguments.matrix("weights", weights)?, [0, 1, 2].map(|axis| weights.shape()[axis]));
    let blocks = matrices * rows.div_ceil(SCALE_BLOCK) * columns.div_ceil(SCALE_BLOCK);
    let [matrices, rows, columns] = [matrices, rows, columns].map(|size| size as i32);
    let parameters =
        (out, transposed.unwrap_or_default(), input, byte_stride(weights, 0), matrices, rows, columns);
    // SAFETY: the core checked the shapes, every output is contiguous, and the kernel suits the alignment.
    unsafe { cuda.launch(QuantizeWeights(dtype_of_fours(weights, input)), blocks, parameters) }
}

#[cfg(test)]
pub(super) fn programs() -> Vec<Program> {
    let inputs = [Some(DType::F32), Some(DType::BF16), None];
    inputs
        .into_iter()
        .flat_map(|input| [Program::of(QuantizeRows(input)), Program::of(QuantizeWeights(input))])
        .collect()
}
