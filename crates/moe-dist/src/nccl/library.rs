//! Finding NCCL, and its functions as cudarc declares them.
//!
//! The library is opened here because cudarc's own loader never tries `libnccl.so.2`, the only name that NVIDIA's
//! wheels and run-time packages have, and panics where a symbol is missing.

use std::env;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::OnceLock;

use cudarc::nccl::sys::{
    self, cudaStream_t, ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclResult_t, ncclUniqueId,
};
use moe_core::{Error, ErrorKind, Result};

const NAME: &str = "libnccl.so.2";

/// An `ncclResult_t` as it comes: a later NCCL may have values that the enum lacks.
pub(super) type Status = c_int;

macro_rules! functions {
    ($($field:ident = $symbol:ident($($argument:ty),*);)*) => {
        pub(super) struct Library {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> Status,)*
            describe: unsafe extern "C" fn(Status) -> *const c_char,
            last_error: unsafe extern "C" fn(ncclComm_t) -> *const c_char,
            _library: libloading::Library,
        }

        // Each signature must be cudarc's.
        $(const _: unsafe fn($($argument),*) -> ncclResult_t = sys::$symbol;)*

        impl Library {
            fn open(path: &Path) -> Result<Self, libloading::Error> {
                // SAFETY: this is NVIDIA's library by name and place, whose initialisers have no preconditions. The
                // types are those of nccl.h, and the functions are kept together with the library.
                unsafe {
                    let library = libloading::Library::new(path)?;
                    Ok(Self {
                        $($field: *library.get(stringify!($symbol))?,)*
                        describe: *library.get("ncclGetErrorString")?,
                        last_error: *library.get("ncclGetLastError")?,
                        _library: library,
                    })
                }
            }
        }
    };
}

functions! {
    unique_id = ncclGetUniqueId(*mut ncclUniqueId);
    create = ncclCommInitRank(*mut ncclComm_t, c_int, ncclUniqueId, c_int);
    destroy = ncclCommDestroy(ncclComm_t);
    abort = ncclCommAbort(ncclComm_t);
    late_error = ncclCommGetAsyncError(ncclComm_t, *mut ncclResult_t);
    start_group = ncclGroupStart();
    end_group = ncclGroupEnd();
    send = ncclSend(*const c_void, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t);
    receive = ncclRecv(*mut c_void, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t);
    all_reduce = ncclAllReduce(*const c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t);
}

impl Library {
    /// It is never unloaded, because its threads may outlive a communicator.
    pub fn get() -> Result<&'static Self> {
        static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();
        let chosen = || env::var_os("MOEKIT_NCCL").filter(|path| !path.is_empty()).map(PathBuf::from);
        LIBRARY.get_or_init(|| Self::find(chosen())).as_ref().map_err(Error::clone)
    }

    fn find(chosen: Option<PathBuf>) -> Result<Self> {
        let cause = match chosen {
            Some(path) => match Self::open(&if path.is_dir() { path.join(NAME) } else { path.clone() }) {
                Ok(library) => return Ok(library),
                Err(error) => {
                    format!("MOEKIT_NCCL is {}, which is no NCCL 2.13 or later ({error})", path.display())
                }
            },
            None => {
                let mut paths =
                    [NAME.into()].into_iter().chain(moe_cuda::internal::installed_libraries(NAME));
                match paths.find_map(|path| Self::open(&path).ok()) {
                    Some(library) => return Ok(library),
                    None => "NCCL 2.13 or later was not found".into(),
                }
            }
        };
        let advice =
            "install it with `pip install nvidia-nccl-cu13` (or -cu12), or set MOEKIT_NCCL to its path";
        Err(Error::new(ErrorKind::Unavailable, "nccl", format!("{cause}; {advice}")))
    }

    /// Turns a status into an error that names the step.
    pub fn check(&self, status: Status, step: &str) -> Result<()> {
        if status == ncclResult_t::ncclSuccess as Status {
            return Ok(());
        }
        // SAFETY: both take any status and no communicator, and return text that NCCL keeps.
        let [words, detail] = unsafe {
            [(self.describe)(status), (self.last_error)(null_mut())]
                .map(|text| if text.is_null() { "".into() } else { CStr::from_ptr(text).to_string_lossy() })
        };
        Err(Error::new(
            ErrorKind::Device,
            "nccl",
            format!("{step} failed: {words}. {}", detail.trim()).trim_end(),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_or_foreign_library_is_an_error() {
        for path in ["no/such/file", "libm.so.6"] {
            let error = Library::find(Some(path.into())).err().unwrap();
            assert_eq!(error.kind(), ErrorKind::Unavailable);
            assert!(error.to_string().contains(path) && error.to_string().contains("pip install"), "{error}");
        }
    }

    #[test]
    #[ignore = "needs NCCL"]
    fn the_library_is_found_and_explains_its_errors() {
        let error =
            Library::get().unwrap().check(ncclResult_t::ncclInvalidUsage as Status, "this").unwrap_err();
        assert!(error.to_string().starts_with("nccl: this failed: invalid usage"), "{error}");
    }
}
