//! Choosing a back end at run time.

use std::io::Write;

use moekit::contract::Device;
use moekit::{Cpu, Cuda, Wgpu, WgpuOptions};

use crate::Result;
use crate::options::BackendChoice;

pub enum AnyDevice {
    Cpu(Cpu),
    Cuda(Cuda),
    Wgpu(Wgpu),
}

/// Evaluates `$body` with `$device` bound to the concrete back end.
macro_rules! with_device {
    ($any:expr, |$device:ident| $body:expr) => {
        match $any {
            $crate::device::AnyDevice::Cpu($device) => $body,
            $crate::device::AnyDevice::Cuda($device) => $body,
            $crate::device::AnyDevice::Wgpu($device) => $body,
        }
    };
}
pub(crate) use with_device;

impl AnyDevice {
    /// The device, and why the automatic choice passed over the faster ones.
    pub fn open(choice: BackendChoice) -> Result<(Self, Vec<moekit::Error>)> {
        Self::open_for(choice, 0)
    }

    /// The same for one of several processes on a machine, which take its CUDA GPUs in turn.
    pub fn open_for(choice: BackendChoice, process: usize) -> Result<(Self, Vec<moekit::Error>)> {
        let mut passed_over = Vec::new();
        let cuda = || Cuda::new(process % Cuda::count()?.max(1)).map(Self::Cuda);
        let device = match choice {
            BackendChoice::Cpu => Self::Cpu(Cpu::new()),
            BackendChoice::Cuda => cuda()?,
            BackendChoice::Wgpu => Self::Wgpu(Wgpu::new()?),
            BackendChoice::Auto => {
                let gpus: [&dyn Fn() -> moekit::Result<Self>; 2] =
                    [&cuda, &|| Wgpu::with_options(WgpuOptions::default().hardware_only()).map(Self::Wgpu)];
                let gpu = gpus.iter().find_map(|open| open().map_err(|reason| passed_over.push(reason)).ok());
                gpu.unwrap_or_else(|| Self::Cpu(Cpu::new()))
            }
        };
        Ok((device, passed_over))
    }

    pub fn backend(&self) -> &'static str {
        match self {
            Self::Cpu(_) => "cpu",
            Self::Cuda(_) => "cuda",
            Self::Wgpu(_) => "wgpu",
        }
    }

    pub fn is_gpu(&self) -> bool {
        match self {
            Self::Cpu(_) => false,
            Self::Cuda(_) => true,
            Self::Wgpu(wgpu) => !wgpu.is_software(),
        }
    }

    pub fn description(&self) -> String {
        with_device!(self, |device| device.description())
    }

    /// The lines of a report on this device, and on those that were `passed_over`.
    pub fn heading(&self, passed_over: &[moekit::Error]) -> String {
        let skipped: String = passed_over.iter().map(|reason| format!("skipped  {reason}\n")).collect();
        format!("device   {}: {}\n{skipped}", self.backend(), self.description())
    }
}

pub fn list(out: &mut impl Write) -> Result {
    for (name, choice) in
        [("cpu", BackendChoice::Cpu), ("cuda", BackendChoice::Cuda), ("wgpu", BackendChoice::Wgpu)]
    {
        match AnyDevice::open(choice) {
            Ok((device, _)) => writeln!(out, "{name:<5} {}", device.description())?,
            Err(reason) => writeln!(
                out,
                "{name:<5} unavailable:{}",
                reason.to_string().trim_start_matches(&format!("{name}:"))
            )?,
        }
    }
    Ok(())
}
