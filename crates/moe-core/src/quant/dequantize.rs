//! Quantised weights as a dense tensor.

use super::composite::Part;
use crate::contract::{DequantizeRequest, ReorderRequest, Runs};
use crate::internal::check::{Check, WIDE_FLOATS, any};
use crate::{Backend, DType, Result, Tensor, ViewMut, Weights, convert, convert_into};

const CHECK: Check = Check("dequantize");

/// The values that `weights` stand for, `[E, outputs, inputs]` in `dtype`, which is f32, f16 or bf16.
///
/// Each weight is decoded to f32 and then rounded once.
pub fn dequantize<'a, B: Backend>(
    device: &B,
    weights: impl Into<Weights<'a, B>>,
    dtype: DType,
) -> Result<Tensor<B>> {
    let weights = weights.into();
    CHECK.dtype("dtype", dtype, WIDE_FLOATS)?;
    let shape = weights.shape(CHECK, "weights", [any("experts"), any("outputs"), any("inputs")])?;
    weights.check_device(device, CHECK.0, "weights")?;
    if weights.is_quantized_and_transposed() {
        return convert(
            device,
            dequantize(device, weights.transpose()?, dtype)?.view().transpose(1, 2)?,
            dtype,
        );
    }
    let mut out = Tensor::empty(device, dtype, &shape)?;
    if shape.contains(&0) {
        return Ok(out);
    }
    for (index, Part { weights, order }) in weights.parts().into_iter().enumerate() {
        let part @ [matrices, rows, _] = weights.stored_shape();
        let mut out = out.view_mut().narrow(1, index * rows, rows)?;
        let Some(order) = order else {
            decode(device, out, weights)?;
            continue;
        };
        let mut stored = Tensor::empty(device, dtype, &part)?;
        decode(device, stored.view_mut(), weights)?;
        for matrix in 0..matrices {
            device.reorder_columns(ReorderRequest {
                out: out.view_mut().select(matrix)?,
                x: stored.view().select(matrix)?,
                order: order.select(1)?.narrow(0, matrix, 1)?,
                runs: Runs::Even { rows, count: 1 },
                add: false,
            })?;
        }
    }
    Ok(out)
}

fn decode<B: Backend>(device: &B, out: ViewMut<'_, B>, weights: Weights<'_, B>) -> Result<()> {
    match weights.dense() {
        Some(values) => convert_into(device, out, values),
        None => device.dequantize(DequantizeRequest { out, weights }),
    }
}
