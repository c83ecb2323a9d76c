//! Errors of the driver and of NVRTC.

use std::ffi::CStr;

use cudarc::driver::DriverError;
use cudarc::driver::sys::CUresult;
use moe_core::{Error, ErrorKind, Result};

/// Turns a driver status into an error that names the step.
pub(crate) fn check(status: CUresult, step: &str) -> Result<()> {
    let kind = match status {
        CUresult::CUDA_SUCCESS => return Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => ErrorKind::OutOfMemory,
        _ => ErrorKind::Device,
    };
    let error = DriverError(status);
    let words = error.error_string().map(CStr::to_string_lossy).unwrap_or_default();
    Err(Error::new(kind, "cuda", format!("{step} failed: {words} ({status:?})")))
}

pub(crate) fn unavailable(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unavailable, "cuda", message)
}
