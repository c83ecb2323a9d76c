//! The part of XLA's FFI that the handlers use, as `xla/ffi/api/c_api.h` lays it out.
//!
//! XLA only appends fields within a major version, so a struct that it passes to us may end early here.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;

/// The major and the minor version that these declarations follow.
pub const VERSION: [c_int; 2] = [0, 4];
pub const METADATA_EXTENSION: c_int = 1;

/// Values of `XLA_FFI_Error_Code`.
pub mod code {
    use std::ffi::c_int;

    pub const INVALID_ARGUMENT: c_int = 3;
    pub const RESOURCE_EXHAUSTED: c_int = 8;
    pub const UNIMPLEMENTED: c_int = 12;
    pub const INTERNAL: c_int = 13;
    pub const UNAVAILABLE: c_int = 14;
}

/// Values of `XLA_FFI_DataType`.
pub mod dtype {
    use std::ffi::c_int;

    pub const S32: c_int = 4;
    pub const S64: c_int = 5;
    pub const U8: c_int = 6;
    pub const F16: c_int = 10;
    pub const F32: c_int = 11;
    pub const BF16: c_int = 16;
}

/// Opaque. A null pointer to one means success.
pub type Error = c_void;
pub type Handler = unsafe extern "C" fn(*const CallFrame) -> *mut Error;

/// The start of nearly every struct.
#[repr(C)]
pub struct Header {
    struct_size: usize,
    pub extension: *mut Extension,
}

impl Header {
    pub fn of<T>() -> Self {
        Self { struct_size: size_of::<T>(), extension: null_mut() }
    }
}

#[repr(C)]
pub struct Extension {
    struct_size: usize,
    pub kind: c_int,
    next: *mut Extension,
}

#[repr(C)]
pub struct MetadataExtension {
    base: Extension,
    pub metadata: *mut Metadata,
}

#[repr(C)]
pub struct Metadata {
    struct_size: usize,
    pub version: Version,
    pub traits: u32,
    pub state_type: i64,
}

#[repr(C)]
pub struct Version {
    pub header: Header,
    pub numbers: [c_int; 2],
}

#[repr(C)]
pub struct CallFrame {
    pub header: Header,
    pub api: *const Api,
    pub context: *mut c_void,
    stage: c_int,
    pub arguments: Buffers,
    pub results: Buffers,
}

/// A call's arguments, or its results. Buffers are the only kind that there is.
#[repr(C)]
pub struct Buffers {
    header: Header,
    pub count: i64,
    kinds: *const c_int,
    pub buffers: *const *const Buffer,
}

#[repr(C)]
pub struct Buffer {
    header: Header,
    pub dtype: c_int,
    pub data: *mut c_void,
    pub rank: i64,
    pub shape: *const i64,
}

#[repr(C)]
pub struct NewError {
    pub header: Header,
    pub message: *const c_char,
    pub code: c_int,
}

#[repr(C)]
pub struct DestroyError {
    pub header: Header,
    pub error: *mut Error,
}

/// A question about a call's context, which XLA answers in place.
#[repr(C)]
pub struct Query<T> {
    pub header: Header,
    pub context: *mut c_void,
    pub answer: T,
}

pub type Getter<T> = unsafe extern "C" fn(*mut Query<T>) -> *mut Error;

#[repr(C)]
pub struct Api {
    header: Header,
    version: Version,
    internal: *const c_void,
    pub new_error: unsafe extern "C" fn(*mut NewError) -> *mut Error,
    error_details: *const c_void,
    pub destroy_error: unsafe extern "C" fn(*mut DestroyError),
    register_handler: *const c_void,
    pub stream: Getter<*mut c_void>,
    /// Types, state, memory, threads, futures and the run's id.
    unused: [*const c_void; 12],
    pub device_ordinal: Getter<i32>,
}
