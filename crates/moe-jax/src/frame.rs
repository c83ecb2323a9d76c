//! One call from XLA: its buffers, its stream, and the error that it gets back.

use std::ffi::{CString, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;

use moe_core::{DType, Error, ErrorKind, Layout, Result};
use moe_foreign::{Array, Place, invalid};

use crate::abi::{self, Header};

/// A call that XLA is executing.
pub struct Frame<'a> {
    raw: &'a abi::CallFrame,
    api: &'a abi::Api,
}

/// Answers XLA's question about the handler if `raw` is one, and otherwise runs `work`.
///
/// # Safety
/// `raw` must be the frame that XLA has just passed to a handler.
pub unsafe fn handle(raw: *const abi::CallFrame, work: fn(&Frame<'_>) -> Result<()>) -> *mut abi::Error {
    // SAFETY: the frame and all that it points to outlive the call, and an extension's kind says which struct it starts.
    let frame = unsafe {
        let extension = (*raw).header.extension;
        if !extension.is_null() && (*extension).kind == abi::METADATA_EXTENSION {
            let metadata = (*extension.cast::<abi::MetadataExtension>()).metadata;
            (*metadata).version =
                abi::Version { header: Header::of::<abi::Version>(), numbers: abi::VERSION };
            // The handlers have no state. Nor may XLA record them into a CUDA graph, since a first call loads kernels.
            ((*metadata).traits, (*metadata).state_type) = (0, 0);
            return null_mut();
        }
        Frame { raw: &*raw, api: &*(*raw).api }
    };
    // A panic that reached XLA would abort the process.
    let panicked =
        |_| Err(Error::new(ErrorKind::Device, "moekit", "the op panicked; stderr has the message"));
    match catch_unwind(AssertUnwindSafe(|| work(&frame))).unwrap_or_else(panicked) {
        Ok(()) => null_mut(),
        Err(error) => frame.new_error(&error),
    }
}

impl Frame<'_> {
    /// The arguments and the results.
    ///
    /// # Safety
    /// `place` must be where the call runs, and the arrays must not outlive it. A result must not be borrowed together
    /// with an argument that it is an alias of.
    pub unsafe fn arrays(&self, place: Place) -> Result<[Vec<Array>; 2]> {
        // SAFETY: XLA's pointers are to as many elements as it says. It keeps the buffers for the call, reuses them in the
        // order of its stream, and lets a result overlap only the argument that it is an alias of.
        let read = |list: &abi::Buffers| unsafe {
            let array = |index| {
                let buffer = &**list.buffers.add(index);
                let shape: Vec<_> =
                    (0..buffer.rank as usize).map(|axis| *buffer.shape.add(axis) as usize).collect();
                let layout = Layout::contiguous(dtype_of(buffer.dtype)?, &shape)?;
                Ok(Array::new(place, buffer.data.expose_provenance(), layout))
            };
            (0..list.count as usize).map(array).collect::<Result<_>>()
        };
        Ok([read(&self.raw.arguments)?, read(&self.raw.results)?])
    }

    /// The `CUstream` of a call on a GPU.
    pub fn stream(&self) -> Result<*mut c_void> {
        self.ask("stream", self.api.stream, null_mut())
    }

    pub fn device_ordinal(&self) -> Result<usize> {
        Ok(self.ask("device", self.api.device_ordinal, 0)? as usize)
    }

    fn ask<T>(&self, subject: &str, getter: abi::Getter<T>, answer: T) -> Result<T> {
        let mut query =
            abi::Query { header: Header::of::<abi::Query<T>>(), context: self.raw.context, answer };
        // SAFETY: the context is this call's, and `query` is the struct that `getter` takes.
        let error = unsafe { getter(&mut query) };
        if error.is_null() {
            return Ok(query.answer);
        }
        // SAFETY: an error that XLA returns is ours to destroy.
        unsafe {
            (self.api.destroy_error)(&mut abi::DestroyError {
                header: Header::of::<abi::DestroyError>(),
                error,
            })
        };
        Err(Error::new(ErrorKind::Unavailable, "moekit", format!("XLA gave the call no {subject}")))
    }

    fn new_error(&self, error: &Error) -> *mut abi::Error {
        let code = match error.kind() {
            ErrorKind::InvalidArgument => abi::code::INVALID_ARGUMENT,
            ErrorKind::Unsupported => abi::code::UNIMPLEMENTED,
            ErrorKind::Unavailable => abi::code::UNAVAILABLE,
            ErrorKind::OutOfMemory => abi::code::RESOURCE_EXHAUSTED,
            _ => abi::code::INTERNAL,
        };
        let message = CString::new(error.to_string().replace('\0', "")).expect("it has no NUL");
        let header = Header::of::<abi::NewError>();
        // SAFETY: XLA copies the message before it returns.
        unsafe { (self.api.new_error)(&mut abi::NewError { header, message: message.as_ptr(), code }) }
    }
}

fn dtype_of(code: i32) -> Result<DType> {
    Ok(match code {
        abi::dtype::S32 => DType::I32,
        abi::dtype::S64 => DType::I64,
        abi::dtype::U8 => DType::U8,
        abi::dtype::F16 => DType::F16,
        abi::dtype::F32 => DType::F32,
        abi::dtype::BF16 => DType::BF16,
        _ => return Err(invalid(format!("an array has XLA's dtype number {code}, which no op takes"))),
    })
}
