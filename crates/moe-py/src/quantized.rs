//! Weights as an op's operand, dense or quantised, and the conversions between their forms.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, PoisonError};

use moe_core::internal::{self, Format};
use moe_core::{ActivationFormat, DType, Layout, Packed, Packing, Result, View, Weights, convert_into};
use moe_cpu::Cpu;
use pyo3::prelude::*;

use crate::device::{Call, Host, Lent, on_device};
use crate::error::{invalid, to_python};
use crate::export::planes_to_torch;
use crate::tensor::{Foreign, Place};

/// Values, scales and a format. Dense weights have only the first, and repacked ones have no scales.
///
/// Quantised data comes as bytes, `[E, outputs, bytes of a row]`, so that no cast of a module can round it.
pub type Operand = (Foreign, Option<Foreign>, Option<String>);

/// A device, a format, and the rows of a matrix with the bytes of each.
type RepackedLayout = (String, Packing, [usize; 2]);

/// The inputs of each layout that this process has written. Nothing else tells whether bytes suit a device's kernels.
static REPACKED: LazyLock<Mutex<HashMap<RepackedLayout, usize>>> = LazyLock::new(Mutex::default);

pub fn parse_format(name: &str) -> Result<Packing> {
    parse_among(name, &Vec::from_iter(Format::ALL.iter().map(|format| format.packing())))
}

fn parse_among(name: &str, choices: &[Packing]) -> Result<Packing> {
    let names = Vec::from_iter(choices.iter().map(|&packing| Format::of(packing).name()));
    names
        .iter()
        .position(|&own| own == name)
        .map(|index| choices[index])
        .ok_or_else(|| invalid(format!("`format` is {name:?}, expected one of {}", names.join(", "))))
}

/// An [`Operand`] of the call.
pub struct LentWeights<B: Host> {
    values: Lent<B>,
    form: Form<B>,
}

enum Form<B: Host> {
    Dense,
    Packed { packing: Packing, scales: Lent<B> },
    Repacked { packing: Packing, shape: [usize; 3] },
}

impl<B: Host> LentWeights<B> {
    pub fn new(call: &Call<B>, name: &str, (values, scales, format): &Operand) -> Result<Self> {
        let values = call.lend(name, values)?;
        let form = match (format.as_deref().map(parse_format).transpose()?, call.optional(name, scales)?) {
            (None, _) => Form::Dense,
            (Some(packing), Some(scales)) => Form::Packed { packing, scales },
            (Some(packing), None) => {
                let [matrices, rows, bytes] = byte_shape(name, values.view())?;
                let layout = (call.place.to_string(), packing, [rows, bytes]);
                let inputs = REPACKED.lock().unwrap_or_else(PoisonError::into_inner).get(&layout).copied();
                let inputs = inputs.ok_or_else(|| {
                    invalid(format!(
                        "`{name}` was not repacked for {}; move its module with `to`",
                        call.place
                    ))
                })?;
                Form::Repacked { packing, shape: [matrices, rows, inputs] }
            }
        };
        Ok(Self { values, form })
    }

    pub fn weights(&self) -> Result<Weights<'_, B>> {
        let values = self.values.view();
        match self.form {
            Form::Dense => Ok(values.into()),
            Form::Packed { packing, ref scales } => packed(packing, values, scales.view()).map(Into::into),
            Form::Repacked { packing, shape } => {
                let bytes = values.reshape(&[shape[0], shape[1] * values.shape()[2]])?;
                Ok(Weights::Repacked(internal::repacked_from_bytes(packing, shape, bytes)))
            }
        }
    }
}

fn byte_shape<B: Host>(name: &str, bytes: View<'_, B>) -> Result<[usize; 3]> {
    let is_plain = bytes.dtype() == DType::U8 && bytes.layout().is_contiguous();
    let shape = bytes.shape().try_into().ok().filter(|_| is_plain);
    shape.ok_or_else(|| {
        invalid(format!("`{name}` is {:?}, expected contiguous bytes of 3 axes", bytes.layout()))
    })
}

fn packed<'a, B: Host>(packing: Packing, codes: View<'a, B>, scales: View<'a, B>) -> Result<Packed<'a, B>> {
    let typed = |name: &str, bytes: View<'a, B>, dtype: DType| {
        let [matrices, rows, length] = byte_shape(name, bytes)?;
        if !length.is_multiple_of(dtype.size()) {
            return Err(invalid(format!(
                "`{name}` has rows of {length} bytes, but those of {packing} are {dtype}"
            )));
        }
        View::new(bytes.memory(), Layout::contiguous(dtype, &[matrices, rows, length / dtype.size()])?)
    };
    let [(code_dtype, _), (scale_dtype, _)] = packing.parts();
    Packed::new(packing, typed("codes", codes, code_dtype)?, typed("scales", scales, scale_dtype)?)
}

/// The names of the dtypes of a format's codes and scales.
#[pyfunction]
pub fn plane_dtypes(format: &str) -> PyResult<[&'static str; 2]> {
    Ok(parse_format(format).map_err(to_python)?.parts().map(|(dtype, _)| crate::tensor::torch_name(dtype)))
}

/// Checks the planes. Returns `[E, outputs, inputs]`, and the bytes of a repacked row if their device repacks them.
#[pyfunction]
pub fn describe_planes(
    py: Python<'_>,
    codes: Foreign,
    scales: Foreign,
    format: &str,
) -> PyResult<([usize; 3], Option<usize>)> {
    let mut description = ([0; 3], None);
    on_device!(py, codes, |call| {
        let (codes, scales) = (call.lend("codes", &codes)?, call.lend("scales", &scales)?);
        let weights = packed(parse_format(format)?, codes.view(), scales.view())?;
        let shape = weights.stored_shape();
        description = (shape, repacked_row_bytes(&call.device, weights));
        Ok(())
    })?;
    Ok(description)
}

fn repacked_row_bytes<B: Host>(device: &B, weights: Packed<'_, B>) -> Option<usize> {
    device.repacked_bytes(weights).map(|bytes| bytes / weights.stored_shape()[1])
}

#[pyfunction]
pub fn repack(py: Python<'_>, out: Foreign, codes: Foreign, scales: Foreign, format: &str) -> PyResult<()> {
    on_device!(py, codes, |call| {
        let (codes, scales) = (call.lend("codes", &codes)?, call.lend("scales", &scales)?);
        let weights = packed(parse_format(format)?, codes.view(), scales.view())?;
        let mut out = call.lend("out", &out)?;
        let [matrices, rows, bytes] = byte_shape("out", out.view())?;
        internal::repack_into(&call.device, out.output()?.reshape(&[matrices, rows * bytes])?, weights)?;
        let [_, rows, inputs] = weights.stored_shape();
        let layout = (call.place.to_string(), weights.packing(), [rows, bytes]);
        REPACKED.lock().unwrap_or_else(PoisonError::into_inner).insert(layout, inputs);
        Ok(())
    })
}

#[pyfunction]
pub fn dequantize(py: Python<'_>, out: Foreign, weights: Operand) -> PyResult<()> {
    on_device!(py, out, |call| {
        let (mut out, weights) = (call.lend("out", &out)?, LentWeights::new(call, "weights", &weights)?);
        let values = moe_core::dequantize(&call.device, weights.weights()?, out.view().dtype())?;
        convert_into(&call.device, out.output()?, &values)
    })
}

/// The format, the codes and the scales of dense `weights` on the CPU. The format may have shorter blocks than asked for.
#[pyfunction]
pub fn quantize<'py>(py: Python<'py>, weights: Foreign, format: &str) -> PyResult<Bound<'py, PyAny>> {
    let call = Call { device: Cpu::new(), place: Place::Cpu };
    let quantized = crate::pool::run(py, || {
        let weights = call.lend("weights", &weights)?;
        let packing = parse_among(format, &Vec::from_iter(moe_models::internal::quantization_targets()))?;
        moe_models::internal::quantize_weights(&call.device, weights.view(), packing)
    });
    planes_to_torch(py, (&quantized.map_err(to_python)?).into())
}

/// The argument `activations`.
pub fn parse_activation_format(name: Option<&str>) -> Result<ActivationFormat> {
    match name {
        None => Ok(ActivationFormat::Float),
        Some("fp8") => Ok(ActivationFormat::Fp8),
        Some("int8") => Ok(ActivationFormat::Int8),
        Some(other) => {
            Err(invalid(format!("`activations` is '{other}', expected \"fp8\", \"int8\" or None")))
        }
    }
}
