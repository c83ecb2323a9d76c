//! Filling the codes and the scales of quantised weights on a device, one matrix at a time.

use moe_core::internal::Format;
use moe_core::{Backend, DType, OwnedWeights, Packing, Result, Tensor, View, convert};

use crate::error::invalid_argument;
use crate::quant::Planes;
use crate::quant::round::Quantizer;

pub(super) struct PlaneWriter<B: Backend> {
    format: Format,
    rows_per_scale: usize,
    codes: Tensor<B>,
    scales: Tensor<B>,
}

impl<B: Backend> PlaneWriter<B> {
    pub fn new(device: &B, format: Format, shape: [usize; 3], rows_per_scale: usize) -> Result<Self> {
        let ([matrices, rows, columns], row) = (shape, format.row());
        let codes = Tensor::empty(device, row.codes.0, &[matrices, rows, columns * row.codes.1 / row.block])?;
        let scales_shape = [matrices, rows.div_ceil(rows_per_scale), format.scale_row_length(columns)];
        Ok(Self {
            format,
            rows_per_scale,
            codes,
            scales: Tensor::empty(device, row.scales.0, &scales_shape)?,
        })
    }

    /// Writes rows of matrix number `matrix`, from `first_row` on.
    pub fn write(&mut self, matrix: usize, first_row: usize, planes: &Planes) -> Result<()> {
        write_rows(&mut self.codes, matrix, first_row, &planes.codes)?;
        write_rows(&mut self.scales, matrix, first_row / self.rows_per_scale, &planes.scales)
    }

    pub fn finish(self) -> Result<OwnedWeights<B>> {
        OwnedWeights::packed(self.format.packing(), self.codes, self.scales)
    }
}

/// Writes rows of one matrix of `stack`, which has three axes.
pub(super) fn write_rows<B: Backend>(
    stack: &mut Tensor<B>,
    matrix: usize,
    first_row: usize,
    bytes: &[u8],
) -> Result<()> {
    let (device, shape) = (stack.device().clone(), stack.shape());
    let offset = (matrix * shape[1] + first_row) * shape[2] * stack.dtype().size();
    device.write(stack.view_mut().into_memory(), offset, bytes)
}

/// Quantises a stack of this `shape`, whose f32 matrices `dense` gives one at a time.
///
/// For errors, `name` gives the tensor that a matrix and a row come from.
pub(super) fn quantize_each<'a, B: Backend>(
    device: &B,
    name: impl Fn(usize, usize) -> &'a str,
    shape: [usize; 3],
    packing: Packing,
    dense: impl Fn(usize) -> Result<Tensor<B>>,
) -> Result<OwnedWeights<B>> {
    let refuse = |name, cause| invalid_argument(format!("cannot quantise `{name}` to {packing}: {cause}"));
    let quantizer = Quantizer::new(packing, shape[2]).map_err(|cause| refuse(name(0, 0), cause))?;
    let mut writer = PlaneWriter::new(device, quantizer.format, shape, quantizer.rows_per_scale)?;
    for matrix in 0..shape[0] {
        let values = dense(matrix)?.to_vec::<f32>()?;
        if let Some(at) = values.iter().position(|value| value.is_nan() || value.abs() > quantizer.limit) {
            return Err(refuse(name(matrix, at / shape[2]), format!("it has the weight {:e}", values[at])));
        }
        writer.write(matrix, 0, &quantizer.quantize(&values, shape[2]))?;
    }
    writer.finish()
}

/// Quantises dense `[E, outputs, inputs]` weights that are not from a checkpoint, such as the program's built-in ones.
pub fn quantize_weights<B: Backend>(
    device: &B,
    weights: View<'_, B>,
    packing: Packing,
) -> Result<OwnedWeights<B>> {
    let &[matrices, rows @ (1..), columns @ (1..)] = weights.shape() else {
        return Err(invalid_argument(format!(
            "`weights` has shape {:?}, expected matrices",
            weights.shape()
        )));
    };
    let dense = |matrix| convert(device, weights.select(matrix)?, DType::F32);
    quantize_each(device, |_, _| "weights", [matrices, rows, columns], packing, dense)
}

/// The formats that weights can be quantised to.
pub fn quantization_targets() -> impl Iterator<Item = Packing> {
    Quantizer::packings()
}
