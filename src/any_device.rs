//! Choosing a back end at run time.

use crate::{Error, ErrorKind, Result};

/// A device of any back end whose feature is on. [`with_device!`](crate::with_device) runs generic code on it.
///
/// ```
/// use moekit::{AnyDevice, Backend, Tensor, with_device};
///
/// fn round_trip<B: Backend>(device: &B) -> moekit::Result<Vec<f32>> {
///     Tensor::from_slice(device, &[1.5f32], &[1])?.to_vec()
/// }
/// # #[cfg(feature = "cpu")] {
/// let device = AnyDevice::open("cpu")?; // or `AnyDevice::fastest()?.0`
/// assert_eq!(with_device!(&device, |device| round_trip(device))?, [1.5]);
/// # }
/// # Ok::<(), moekit::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum AnyDevice {
    /// The host's processor.
    #[cfg(feature = "cpu")]
    Cpu(crate::Cpu),
    /// An NVIDIA GPU.
    #[cfg(feature = "cuda")]
    Cuda(crate::Cuda),
    /// An adapter of wgpu.
    #[cfg(feature = "wgpu")]
    Wgpu(crate::Wgpu),
}

impl AnyDevice {
    /// Opens `cpu`, `wgpu`, `cuda`, or `cuda:N` for GPU number `N`.
    pub fn open(name: &str) -> Result<Self> {
        let unknown = || {
            let message = format!("`name` is `{name}`, expected cpu, wgpu, cuda, or cuda:N for GPU number N");
            Error::new(ErrorKind::InvalidArgument, "open", message)
        };
        let (backend, ordinal): (_, usize) = match name.split_once(':') {
            Some((backend @ "cuda", ordinal)) => (backend, ordinal.parse().map_err(|_| unknown())?),
            _ => (name, 0),
        };
        match (backend, ordinal) {
            #[cfg(feature = "cpu")]
            ("cpu", _) => Ok(Self::Cpu(crate::Cpu::new())),
            #[cfg(feature = "cuda")]
            ("cuda", ordinal) => crate::Cuda::new(ordinal).map(Self::Cuda),
            #[cfg(feature = "wgpu")]
            ("wgpu", _) => crate::Wgpu::new().map(Self::Wgpu),
            _ if ["cpu", "cuda", "wgpu"].contains(&backend) => {
                let message = format!("moekit was built without its feature `{backend}`");
                Err(Error::new(ErrorKind::Unavailable, "open", message))
            }
            _ => Err(unknown()),
        }
    }

    /// The first CUDA GPU, or else a GPU of wgpu's that is not emulated, or else the CPU. Also returns why each faster
    /// one could not be opened.
    pub fn fastest() -> Result<(Self, Vec<Error>)> {
        let gpus: &[fn() -> Result<Self>] = &[
            #[cfg(feature = "cuda")]
            || Self::open("cuda"),
            #[cfg(feature = "wgpu")]
            || crate::Wgpu::with_options(crate::WgpuOptions::default().hardware_only()).map(Self::Wgpu),
        ];
        let mut passed_over = Vec::new();
        let gpu = gpus.iter().find_map(|open| open().map_err(|reason| passed_over.push(reason)).ok());
        match gpu.map_or_else(|| Self::open("cpu"), Ok) {
            Ok(device) => Ok((device, passed_over)),
            Err(error) => Err(passed_over.into_iter().next().unwrap_or(error)),
        }
    }

    /// `cpu`, `cuda` or `wgpu`.
    pub fn backend(&self) -> &'static str {
        match *self {
            #[cfg(feature = "cpu")]
            Self::Cpu(_) => "cpu",
            #[cfg(feature = "cuda")]
            Self::Cuda(_) => "cuda",
            #[cfg(feature = "wgpu")]
            Self::Wgpu(_) => "wgpu",
        }
    }

    /// The hardware and the kernels chosen for it, in words.
    pub fn description(&self) -> String {
        match *self {
            #[cfg(feature = "cpu")]
            Self::Cpu(ref cpu) => crate::contract::Device::description(cpu),
            #[cfg(feature = "cuda")]
            Self::Cuda(ref cuda) => crate::contract::Device::description(cuda),
            #[cfg(feature = "wgpu")]
            Self::Wgpu(ref wgpu) => crate::contract::Device::description(wgpu),
        }
    }
}

/// Evaluates an expression with a name bound to the back end inside an [`AnyDevice`]. It is compiled once for each.
#[macro_export]
macro_rules! with_device {
    ($any:expr, |$device:ident| $body:expr) => {{
        let any: &$crate::AnyDevice = $any;
        $crate::__on_cpu!(
            any,
            $device,
            $body,
            $crate::__on_cuda!(any, $device, $body, $crate::__on_wgpu!(any, $device, $body, unreachable!()))
        )
    }};
}

/// Defines the part of `with_device!` for one back end. A `cfg` inside that would test the caller's features.
macro_rules! arm {
    ($d:tt $name:ident, $variant:ident, $feature:literal) => {
        #[cfg(feature = $feature)]
        #[doc(hidden)]
        #[macro_export]
        macro_rules! $name {
                                    ($d any:ident, $d device:ident, $d body:expr, $d otherwise:expr) => {
                                        match $d any {
                                            $crate::AnyDevice::$variant($d device) => $d body,
                                            #[allow(unreachable_patterns)]
                                            _ => $d otherwise,
                                        }
                                    };
                                }

        #[cfg(not(feature = $feature))]
        #[doc(hidden)]
        #[macro_export]
        macro_rules! $name {
                                    ($d any:ident, $d device:ident, $d body:expr, $d otherwise:expr) => {
                                        $d otherwise
                                    };
                                }
    };
}

arm!($ __on_cpu, Cpu, "cpu");
arm!($ __on_cuda, Cuda, "cuda");
arm!($ __on_wgpu, Wgpu, "wgpu");
