//! The driver's objects for one GPU: its context, a memory pool and the loaded kernels.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::ffi::CStr;
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{PoisonError, RwLock};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use libloading::Library;
use moe_core::{Error, Result};

use crate::error::{check, unavailable};
use crate::jit::nvrtc::{Nvrtc, Target};

/// cudarc looks for these too.
const DRIVER_NAMES: &[&str] = if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so", "libcuda.so.1"] };
const OLDEST_ARCHITECTURE: u32 = 75;
const OLDEST_DRIVER: i32 = 12_000;
/// The pool keeps freed memory for reuse, up to one part in this many of the card's.
const POOL_SHARE: usize = 8;

pub(crate) struct Context {
    pub description: String,
    pub multiprocessors: usize,
    /// The most shared memory that a block may have.
    pub shared_bytes: usize,
    pub target: Target,
    pub nvrtc: Nvrtc,
    pub driver_version: i32,
    /// Null on a card without stream-ordered allocation.
    pub pool: sys::CUmemoryPool,
    /// For each type of kernel, a map from its values to what is loaded for them.
    pub kernels: RwLock<HashMap<TypeId, Box<dyn Any>>>,
    pub kernel_count: AtomicUsize,
    /// Whether kernels may be running on a stream that is not ours.
    pub has_lent_kernels: AtomicBool,
    pub ordinal: usize,
    device: sys::CUdevice,
    pub handle: sys::CUcontext,
}

// SAFETY: the driver's API is thread-safe, and its handles are tied to no thread.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub fn new(ordinal: usize, max_architecture: Option<u32>) -> Result<Self> {
        let driver_version = start_driver()?;
        let device = find_device(ordinal)?;
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: `device` exists, and `value` is writable.
            let status = unsafe { sys::cuDeviceGetAttribute(&mut value, attribute, device) };
            check(status, "reading an attribute")?;
            Ok::<_, Error>(value as u32)
        };
        let name = device_name(device)?;
        let card = 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let allowed = card.min(max_architecture.unwrap_or(card));
        if allowed < OLDEST_ARCHITECTURE {
            return Err(unavailable(format!(
                "the kernels need sm_75 or later, but {name} is used as sm_{allowed}"
            )));
        }
        let nvrtc = Nvrtc::find(Some(driver_version / 1000))?;
        let target = nvrtc.target(card, allowed)?;
        let has_pools = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0;
        // A card that is used as an older one gets that one's limit.
        let shared_bytes = match allowed {
            OLDEST_ARCHITECTURE => 64 << 10,
            86 | 89 => 99 << 10,
            80 if card == 90 => 163 << 10,
            _ => attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
        };
        let mut context = Self {
            description: format!("{name}, sm_{} kernels, NVRTC {}", target.features, nvrtc.version()),
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            shared_bytes,
            target,
            nvrtc,
            driver_version,
            has_lent_kernels: AtomicBool::new(false),
            ordinal,
            pool: null_mut(),
            kernels: RwLock::default(),
            kernel_count: AtomicUsize::new(0),
            device,
            handle: null_mut(),
        };
        // SAFETY: `device` exists, and the handles are writable. `drop` releases whichever are set.
        unsafe {
            check(sys::cuDevicePrimaryCtxRetain(&mut context.handle, device), "opening the GPU")?;
            let _current = context.enter()?;
            if has_pools {
                context.create_pool()?;
            }
        }
        Ok(context)
    }

    /// A pool of our own, because the default one belongs to the application and returns all memory at each wait.
    fn create_pool(&mut self) -> Result<()> {
        // SAFETY: `location` is two ints in every version of the bindings, whatever they call the second;
        // all other fields are plain data for which zero is the default. The other pointers are to locals.
        unsafe {
            let mut properties = std::mem::MaybeUninit::<sys::CUmemPoolProps>::zeroed();
            let fields = properties.as_mut_ptr();
            (&raw mut (*fields).allocType).write(sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED);
            let on_device = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32;
            (&raw mut (*fields).location).cast::<[i32; 2]>().write([on_device, self.device]);
            check(sys::cuMemPoolCreate(&mut self.pool, fields), "creating a memory pool")?;
            let mut total = 0;
            check(sys::cuDeviceTotalMem_v2(&mut total, self.device), "reading the memory size")?;
            let mut kept = (total / POOL_SHARE) as u64;
            let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
            check(
                sys::cuMemPoolSetAttribute(self.pool, threshold, (&raw mut kept).cast()),
                "setting up the pool",
            )
        }
    }

    /// Makes this GPU current on this thread until the guard drops, and then restores the caller's.
    pub fn enter(&self) -> Result<Current> {
        let mut current = null_mut();
        // SAFETY: `current` is writable.
        check(unsafe { sys::cuCtxGetCurrent(&mut current) }, "selecting the GPU")?;
        let is_pushed = current != self.handle;
        if is_pushed {
            // SAFETY: the context is retained for as long as `self` lives.
            check(unsafe { sys::cuCtxPushCurrent_v2(self.handle) }, "selecting the GPU")?;
        }
        Ok(Current { is_pushed, _thread: PhantomData })
    }
}

/// See [`Context::enter`]. It stays on its thread.
pub(crate) struct Current {
    is_pushed: bool,
    _thread: PhantomData<*const ()>,
}

impl Drop for Current {
    fn drop(&mut self) {
        if self.is_pushed {
            // SAFETY: this undoes the push that made the guard, on the same thread.
            unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) };
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.handle.is_null() {
            return;
        }
        // SAFETY: every buffer and stream holds the context, so none is left. Our streams ended with a wait.
        // Failures are ignored: there is no one to tell, and a lost device has freed everything anyway.
        unsafe {
            if let Ok(_current) = self.enter() {
                let kernels = std::mem::take(self.kernels.get_mut().unwrap_or_else(PoisonError::into_inner));
                if *self.has_lent_kernels.get_mut() {
                    // They may be running, or be in a caller's graph, so they stay for as long as the primary context.
                    // Waiting for the whole GPU instead would break any capture that another thread has under way.
                    std::mem::forget(kernels);
                }
                if !self.pool.is_null() {
                    sys::cuMemPoolDestroy(self.pool);
                }
            }
            sys::cuDevicePrimaryCtxRelease_v2(self.device);
        }
    }
}

/// Returns the driver's CUDA version. cudarc panics on a missing library or symbol, so this comes first.
pub(crate) fn start_driver() -> Result<i32> {
    let advice = "install NVIDIA's driver, version 525 or later";
    let mut version = 0;
    // cudarc's own test exists only if it loads the driver, and another crate may have made it link that instead.
    // SAFETY: loading the driver runs only its initialisers.
    let Some(_driver) = DRIVER_NAMES.iter().find_map(|&name| unsafe { Library::new(name) }.ok()) else {
        return Err(unavailable(format!("no NVIDIA driver was found; {advice}")));
    };
    // SAFETY: the driver is there, and the two functions exist in every version.
    unsafe {
        let status = sys::cuInit(0);
        if status != CUresult::CUDA_SUCCESS {
            return Err(unavailable(format!(
                "the driver found no usable GPU ({status:?}); check it with nvidia-smi"
            )));
        }
        check(sys::cuDriverGetVersion(&mut version), "reading the driver's version")?;
    }
    if version < OLDEST_DRIVER {
        return Err(unavailable(format!("the driver supports only CUDA {}; {advice}", version / 1000)));
    }
    Ok(version)
}

pub(crate) fn count_devices() -> Result<usize> {
    let mut count = 0;
    // SAFETY: the driver is started, and `count` is writable.
    check(unsafe { sys::cuDeviceGetCount(&mut count) }, "counting the GPUs")?;
    Ok(count as usize)
}

fn find_device(ordinal: usize) -> Result<sys::CUdevice> {
    let (count, mut device) = (count_devices()?, 0);
    if ordinal >= count {
        return Err(unavailable(format!("`ordinal` is {ordinal}, but there are {count} GPUs")));
    }
    // SAFETY: the driver is started, and `device` is writable.
    check(unsafe { sys::cuDeviceGet(&mut device, ordinal as i32) }, "finding the GPU")?;
    Ok(device)
}

fn device_name(device: sys::CUdevice) -> Result<String> {
    let mut name = [0u8; 256];
    // SAFETY: the driver writes at most the 255 bytes that it is told of.
    check(unsafe { sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, device) }, "reading the GPU's name")?;
    Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
}
