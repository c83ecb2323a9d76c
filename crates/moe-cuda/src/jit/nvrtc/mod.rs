//! NVIDIA's run-time compiler. It is bound here because cudarc can load it neither by path nor across versions.

mod search;

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;

use libloading::Library;
use moe_core::{Error, ErrorKind, Result};

use crate::error::unavailable;
pub use search::installed_libraries;

const OLDEST_VERSION: c_int = 12;

type Program = *mut c_void;
type Strings = *const *const c_char;
type SizeGetter = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type BytesGetter = unsafe extern "C" fn(Program, *mut u8) -> c_int;

/// What to compile for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    /// The architecture that NVRTC is given, 90 for sm_90.
    pub architecture: u32,
    /// The newest architecture whose instructions the kernels may use.
    pub features: u32,
    /// False if NVRTC is older than the card, so that the driver has to finish the job from PTX.
    pub machine_code: bool,
}

impl Target {
    /// wgmma exists on this one architecture; later ones take the `mma.sync` kernel.
    pub fn has_wgmma(&self) -> bool {
        self.features == 90 && self.architecture == 90 && self.machine_code
    }

    pub fn options(&self) -> Vec<String> {
        let kind = if self.machine_code { "sm" } else { "compute" };
        let suffix = if self.has_wgmma() { "a" } else { "" };
        vec![
            format!("--gpu-architecture={kind}_{}{suffix}", self.architecture),
            format!("-DARCH={}0", self.features),
            format!("-DHAS_WGMMA={}", u8::from(self.has_wgmma())),
            "--std=c++17".into(),
            "--device-as-default-execution-space".into(),
        ]
    }
}

pub(crate) struct Nvrtc {
    version: [c_int; 2],
    library: Library,
}

impl Nvrtc {
    /// The first NVRTC whose code a driver for CUDA `driver_major` can load.
    pub fn find(driver_major: Option<i32>) -> Result<Self> {
        let usable = OLDEST_VERSION..=driver_major.unwrap_or(i32::MAX);
        let mut cause = "NVRTC was not found".to_string();
        for path in search::candidates() {
            match Self::open(&path) {
                Ok(nvrtc) if usable.contains(&nvrtc.version[0]) => return Ok(nvrtc),
                Ok(nvrtc) => {
                    cause =
                        format!("NVRTC {} in {} does not suit the driver", nvrtc.version(), path.display())
                }
                Err(_) => {}
            }
        }
        if let Some(path) = search::chosen_by_user() {
            cause += &format!(" (MOEKIT_NVRTC is {})", path.display());
        }
        let wheel = if driver_major == Some(12) { "nvidia-cuda-nvrtc-cu12" } else { "nvidia-cuda-nvrtc" };
        Err(unavailable(format!(
            "{cause}; install it with `pip install {wheel}` or the CUDA toolkit, or set MOEKIT_NVRTC to its path"
        )))
    }

    fn open(path: &Path) -> Result<Self> {
        // SAFETY: these are NVIDIA's libraries by name and place, whose initialisers have no preconditions.
        let load = |path: &Path| unsafe { Library::new(path) };
        // They are never unloaded. A later search finds this NVRTC by its bare name, with no folder to load them from.
        search::builtins_beside(path).iter().filter_map(|path| load(path).ok()).for_each(std::mem::forget);
        let library = load(path).map_err(|error| unavailable(error.to_string()))?;
        let mut nvrtc = Self { version: [0; 2], library };
        let [mut major, mut minor] = [0; 2];
        // SAFETY: the type is that of nvrtc.h, and both ints are writable.
        unsafe {
            nvrtc.function::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>("nvrtcVersion")?(
                &mut major, &mut minor,
            )
        };
        nvrtc.version = [major, minor];
        Ok(nvrtc)
    }

    /// # Safety
    /// `F` must be the type of the function, and the result must not outlive `self`.
    unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller's promise.
        let symbol = unsafe { self.library.get::<F>(name) };
        Ok(*symbol
            .map_err(|_| unavailable(format!("this NVRTC lacks {name}; install version 12 or later")))?)
    }

    pub fn version(&self) -> String {
        format!("{}.{}", self.version[0], self.version[1])
    }

    pub fn is_at_least(&self, version: [c_int; 2]) -> bool {
        self.version >= version
    }

    /// The best target for a `card`, using no instruction newer than `allowed`.
    pub fn target(&self, card: u32, allowed: u32) -> Result<Target> {
        type Getter = unsafe extern "C" fn(*mut c_int) -> c_int;
        let mut count = 0;
        // SAFETY: the types are those of nvrtc.h, and the list has the length that NVRTC asks for.
        let known = unsafe {
            self.function::<Getter>("nvrtcGetNumSupportedArchs")?(&mut count);
            let mut known = vec![0; count as usize];
            self.function::<Getter>("nvrtcGetSupportedArchs")?(known.as_mut_ptr());
            known
        };
        let architecture = known.into_iter().map(|known| known as u32).filter(|&known| known <= card).max();
        let architecture = architecture.ok_or_else(|| {
            unavailable(format!("NVRTC {} cannot compile for sm_{card}; install version 12", self.version()))
        })?;
        Ok(Target { architecture, features: allowed.min(architecture), machine_code: architecture == card })
    }

    /// Compiles `file`, a name and a text, to a cubin or to PTX, as `target` says. The compiler's log comes too.
    pub fn compile(
        &self,
        file: (&str, &str),
        headers: &[(&str, &str)],
        options: &[String],
        target: Target,
    ) -> Result<(Vec<u8>, String)> {
        let (names, texts) = (
            CStrings::new(headers.iter().map(|header| header.0)),
            CStrings::new(headers.iter().map(|header| header.1)),
        );
        let (source, arguments) =
            (CStrings::new([file.1, file.0]), CStrings::new(options.iter().map(String::as_str)));
        // SAFETY: the types are those of nvrtc.h. Every string and list outlives the program, each count is
        // its list's length, and each output has the size that NVRTC gave for it.
        unsafe {
            type Create = unsafe extern "C" fn(
                *mut Program,
                *const c_char,
                *const c_char,
                c_int,
                Strings,
                Strings,
            ) -> c_int;
            let create = self.function::<Create>("nvrtcCreateProgram")?;
            let compile = self
                .function::<unsafe extern "C" fn(Program, c_int, Strings) -> c_int>("nvrtcCompileProgram")?;
            let destroy =
                self.function::<unsafe extern "C" fn(*mut Program) -> c_int>("nvrtcDestroyProgram")?;
            let mut program = null_mut();
            let [text, name] = [source.pointers[0], source.pointers[1]];
            create(
                &mut program,
                text,
                name,
                headers.len() as c_int,
                texts.pointers.as_ptr(),
                names.pointers.as_ptr(),
            );
            let status = compile(program, options.len() as c_int, arguments.pointers.as_ptr());
            let fetch = |what: &str| {
                let mut size = 0;
                self.function::<SizeGetter>(&format!("nvrtcGet{what}Size"))?(program, &mut size);
                let mut bytes = vec![0; size];
                self.function::<BytesGetter>(&format!("nvrtcGet{what}"))?(program, bytes.as_mut_ptr());
                Ok(bytes)
            };
            let result = fetch("ProgramLog").and_then(|log| {
                let log = String::from_utf8_lossy(&log).trim_end_matches('\0').to_string();
                if status != 0 {
                    let message =
                        format!("NVRTC failed on {} {options:?} with status {status}: {log}", file.0);
                    return Err(Error::new(ErrorKind::Device, "cuda", message));
                }
                Ok((fetch(if target.machine_code { "CUBIN" } else { "PTX" })?, log))
            });
            destroy(&mut program);
            result
        }
    }
}

/// A list of strings as C takes it.
struct CStrings {
    pointers: Vec<*const c_char>,
    _owned: Vec<CString>,
}

impl CStrings {
    fn new<'a>(strings: impl IntoIterator<Item = &'a str>) -> Self {
        let owned: Vec<_> =
            strings.into_iter().map(|text| CString::new(text).expect("our own text has no NUL")).collect();
        Self { pointers: owned.iter().map(|text| text.as_ptr()).collect(), _owned: owned }
    }
}
