//! A torch tensor, as an address and a layout.

use std::ops::Deref;

use moe_core::{DType, Layout};
use moe_foreign::Array;
pub use moe_foreign::Place;
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::error::to_python;

const DTYPES: [(&str, DType); 10] = [
    ("bfloat16", DType::BF16),
    ("float32", DType::F32),
    ("int32", DType::I32),
    ("int64", DType::I64),
    ("float16", DType::F16),
    ("int16", DType::I16),
    ("uint8", DType::U8),
    ("bool", DType::U8),
    ("float8_e4m3fn", DType::F8E4M3),
    ("float8_e5m2", DType::F8E5M2),
];

/// An argument of the current call, whose caller keeps the tensor alive.
pub struct Foreign(Array);

impl Deref for Foreign {
    type Target = Array;

    fn deref(&self) -> &Array {
        &self.0
    }
}

impl<'py> FromPyObject<'_, 'py> for Foreign {
    type Error = PyErr;

    fn extract(tensor: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let py = tensor.py();
        let place = if tensor.getattr(intern!(py, "is_cuda"))?.is_truthy()? {
            Place::Cuda(tensor.call_method0(intern!(py, "get_device"))?.extract()?)
        } else if tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
            Place::Cpu
        } else {
            return Err(PyValueError::new_err(format!(
                "a tensor is on {}, expected cpu or cuda",
                tensor.getattr("device")?
            )));
        };
        let dtype = dtype_of(&tensor.getattr(intern!(py, "dtype"))?)?;
        let shape: Vec<usize> = tensor.getattr(intern!(py, "shape"))?.extract()?;
        let strides: Vec<usize> = tensor.call_method0(intern!(py, "stride"))?.extract()?;
        let address: usize = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
        let layout = Layout::strided(dtype, &shape, &strides, 0).map_err(to_python)?;
        // A view of storage that was freed, as FSDP frees it, has its offset for an address.
        let offset: usize = tensor.call_method0(intern!(py, "storage_offset"))?.extract()?;
        if address <= offset.saturating_mul(dtype.size()) && layout.element_count() > 0 {
            return Err(PyValueError::new_err(
                "a tensor has no memory of its own; is it a wrapper, or sharded?",
            ));
        }
        // SAFETY: the caller holds the tensor until the call returns, torch reuses memory in the order of its stream, and
        // outputs are fresh tensors.
        Ok(Self(unsafe { Array::new(place, address, layout) }))
    }
}

/// Raises what an op would for a tensor that it cannot read.
#[pyfunction]
pub fn check(_tensor: Foreign) {}

/// The name that torch has for `dtype`.
pub fn torch_name(dtype: DType) -> &'static str {
    DTYPES.iter().find(|&&(_, own)| own == dtype).expect("torch has every dtype").0
}

pub fn dtype_of(dtype: &Bound<'_, PyAny>) -> PyResult<DType> {
    static KNOWN: PyOnceLock<Vec<Py<PyAny>>> = PyOnceLock::new();
    let known = KNOWN.get_or_try_init(dtype.py(), || {
        let torch = dtype.py().import("torch")?;
        DTYPES.iter().map(|(name, _)| torch.getattr(name).map(Bound::unbind)).collect()
    })?;
    match known.iter().position(|own| own.is(dtype)) {
        Some(index) => Ok(DTYPES[index].1),
        None => Err(PyValueError::new_err(format!("a tensor is {dtype}, which no op takes"))),
    }
}
