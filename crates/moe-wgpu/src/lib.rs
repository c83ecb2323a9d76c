//! The WGSL back end of moekit, for any GPU with Vulkan, Metal or DX12.
//!
//! Its shaders need only WebGPU's default limits. Faster ones are chosen where the adapter has subgroups or
//! cooperative matrices. Each is compiled at its first use, and kept.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `WGPU_ADAPTER_NAME` | part of the name of the adapter to open, instead of the best |
//! | `WGPU_BACKEND` | the APIs to try, such as `vulkan,dx12`; it is read once |
//! | `MOEKIT_WGSL_DIR` | a folder that gets a copy of each shader as it is compiled |

mod adapter;
mod launch;
mod ops;
mod runtime;
mod shader;
mod sparse;

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use moe_core::{Error, ErrorKind, Result};

use runtime::context::Context;
pub use runtime::memory::{WgpuBuffer, WgpuMemory};

/// One adapter's device and queue. Clones share both, and may be used from any thread.
///
/// An op is submitted before it returns, unless it is part of a [`batch`](moe_core::contract::Device::batch), and
/// does not wait. Tensors work only with the `Wgpu` that made them, or its clones.
#[derive(Clone)]
pub struct Wgpu {
    context: Arc<Context>,
    /// Whether shaders may trust the built-ins that pack and unpack f16.
    has_exact_f16: bool,
}

/// Settings for [`Wgpu::with_options`].
#[derive(Clone, Copy, Debug, Default)]
pub struct WgpuOptions {
    portable: bool,
    hardware_only: bool,
}

impl WgpuOptions {
    /// Asks for WebGPU's default limits and no optional feature. That is how one GPU tests what the least gets.
    #[must_use]
    pub fn portable(self) -> Self {
        Self { portable: true, ..self }
    }

    /// Refuses an adapter that runs on the CPU, where the CPU back end is many times faster.
    #[must_use]
    pub fn hardware_only(self) -> Self {
        Self { hardware_only: true, ..self }
    }
}

impl Wgpu {
    /// Opens the best adapter: a discrete GPU, else an integrated one, else one in software.
    pub fn new() -> Result<Self> {
        Self::with_options(WgpuOptions::default())
    }

    /// [`new`](Self::new) with other settings than the defaults.
    pub fn with_options(options: WgpuOptions) -> Result<Self> {
        let opened = adapter::open(options)?;
        let mut context = {
            let (adapter, device, queue) = opened.handles();
            Context::new(&adapter, &device, &queue)?
        };
        context.opened = Some(opened);
        let wgpu = Self::probed(context)?;
        Ok(Self { has_exact_f16: wgpu.has_exact_f16 && !options.portable, ..wgpu })
    }

    /// Runs on an application's `wgpu::Adapter`, `wgpu::Device` and `wgpu::Queue`, in order with its own submissions.
    ///
    /// They must be of wgpu 31. They are taken as `Any`, so that other versions can be accepted too. The device's
    /// error handlers are left alone, and its features and limits decide which shaders run.
    pub fn from_device(adapter: &dyn Any, device: &dyn Any, queue: &dyn Any) -> Result<Self> {
        const OP: &str = "from_device";
        Self::probed(Context::new(
            downcast(OP, "adapter", adapter)?,
            downcast(OP, "device", device)?,
            downcast(OP, "queue", queue)?,
        )?)
    }

    fn probed(context: Context) -> Result<Self> {
        let wgpu = Self { context: Arc::new(context), has_exact_f16: false };
        Ok(Self { has_exact_f16: adapter::probe(&wgpu)?, ..wgpu })
    }

    /// Whether the adapter runs on the CPU.
    pub fn is_software(&self) -> bool {
        self.context.device.adapter_info().device_type == wgpu::DeviceType::Cpu
    }

    /// How many pipelines have been compiled, for moekit's own tests.
    #[doc(hidden)]
    pub fn kernel_count(&self) -> usize {
        self.context.pipeline_count()
    }
}

fn downcast<'a, T: Any>(op: &'static str, name: &str, value: &'a dyn Any) -> Result<&'a T> {
    value.downcast_ref().ok_or_else(|| {
        let expected = std::any::type_name::<T>().rsplit("::").next().unwrap_or_default();
        Error::new(ErrorKind::InvalidArgument, op, format!("`{name}` is not a `wgpu::{expected}` of wgpu 31"))
    })
}

fn unsupported(op: &'static str, what: &str) -> Error {
    Error::new(ErrorKind::Unsupported, op, format!("the wgpu back end does not take {what}"))
}

impl fmt::Debug for Wgpu {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Wgpu({})", self.context.description)
    }
}
