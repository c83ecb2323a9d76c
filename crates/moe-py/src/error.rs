//! Errors as Python exceptions, and Python exceptions that pass through the back end.

use std::cell::Cell;

use moe_core::{Error, ErrorKind, Result};
pub use moe_foreign::invalid;
use pyo3::exceptions::{PyOSError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;

pyo3::import_exception!(torch, OutOfMemoryError);

thread_local! {
    /// What a callback raised during this thread's current op. An [`Error`] can carry only its text.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

pub fn to_python(error: Error) -> PyErr {
    match error.kind() {
        ErrorKind::InvalidArgument => PyValueError::new_err(error.to_string()),
        ErrorKind::OutOfMemory => OutOfMemoryError::new_err(error.to_string()),
        ErrorKind::File => PyOSError::new_err(error.to_string()),
        _ => PyRuntimeError::new_err(error.to_string()),
    }
}

/// An error that ends the op, after which [`finish`] raises `exception` itself.
pub fn from_allocator(exception: PyErr) -> Error {
    RAISED.set(Some(exception));
    Error::new(ErrorKind::OutOfMemory, "allocate", "torch's allocator raised an exception")
}

/// The outcome of an op that may have called back into Python. An interrupt counts even if the op recovered.
pub fn finish(result: Result<()>) -> PyResult<()> {
    RAISED.take().map_or_else(|| result.map_err(to_python), Err)
}
