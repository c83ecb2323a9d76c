//! Copies of the CPU back end's tensors and weights, for torch to own.

use moe_core::internal::Format;
use moe_core::{DType, View, Weights};
use moe_cpu::Cpu;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use crate::device::Call;
use crate::error::to_python;
use crate::tensor::{Foreign, Place, torch_name};

/// A new tensor of these row-major `bytes`.
pub fn bytes_to_torch<'py>(
    py: Python<'py>,
    bytes: &[u8],
    dtype: DType,
    shape: &[usize],
) -> PyResult<Bound<'py, PyAny>> {
    let torch = py.import("torch")?;
    let options = [("dtype", torch.getattr(torch_name(dtype))?), ("device", "cpu".into_bound_py_any(py)?)];
    let tensor = torch.call_method("empty", (shape,), Some(&options.into_py_dict(py)?))?;
    let call = Call { device: Cpu::new(), place: Place::Cpu };
    let out: Foreign = tensor.extract()?;
    let mut out = call.lend("out", &out).map_err(to_python)?;
    out.output().map_err(to_python)?.into_memory().copy_from_slice(bytes);
    Ok(tensor)
}

/// `view` is contiguous, as all of a layer's tensors are.
pub fn to_torch<'py>(py: Python<'py>, view: View<'_, Cpu>) -> PyResult<Bound<'py, PyAny>> {
    bytes_to_torch(py, bytes_of(view), view.dtype(), view.shape())
}

fn bytes_of<'a>(view: View<'a, Cpu>) -> &'a [u8] {
    let layout = view.layout();
    &view.memory()[layout.byte_offset()..][..layout.element_count() * layout.dtype().size()]
}

/// One stack of weights: a tensor if it is dense, or else a format with its codes and scales.
pub fn planes_to_torch<'py>(py: Python<'py>, weights: Weights<'_, Cpu>) -> PyResult<Bound<'py, PyAny>> {
    let (packing, codes, scales) = match weights {
        Weights::Dense(values) => return to_torch(py, values),
        Weights::Packed(packed) => {
            (packed.packing(), to_torch(py, packed.codes())?, to_torch(py, packed.scales())?)
        }
        Weights::Blocks(blocks) => {
            let (format, [matrices, rows, inputs]) = (Format::of(blocks.packing()), blocks.stored_shape());
            let [codes, scales] = moe_core::internal::gguf_planes(format, bytes_of(blocks.bytes()));
            let plane = |bytes: &[u8], block_bytes: usize| {
                bytes_to_torch(py, bytes, DType::U8, &[matrices, rows, inputs / format.block() * block_bytes])
            };
            (blocks.packing(), plane(&codes, format.code_bytes())?, plane(&scales, format.scale_bytes())?)
        }
        _ => unreachable!("this CPU does not interleave, and a stack is not composite"),
    };
    (packing.to_string(), codes, scales).into_bound_py_any(py)
}
