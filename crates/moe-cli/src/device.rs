//! Choosing a back end at run time.

use std::io::Write;

use moekit::contract::Device;
use moekit::{Cpu, Cuda};

use crate::Result;
use crate::options::BackendChoice;

const NO_WGPU: &str = "wgpu: this version has no wgpu back end";

pub enum AnyDevice {
    Cpu(Cpu),
    Cuda(Cuda),
}

/// Evaluates `$body` with `$device` bound to the concrete back end.
macro_rules! with_device {
    ($any:expr, |$device:ident| $body:expr) => {
        match $any {
            $crate::device::AnyDevice::Cpu($device) => $body,
            $crate::device::AnyDevice::Cuda($device) => $body,
        }
    };
}
pub(crate) use with_device;

impl AnyDevice {
    /// The device, and why the automatic choice passed over a faster one.
    pub fn open(choice: BackendChoice) -> Result<(Self, Option<moekit::Error>)> {
        match choice {
            BackendChoice::Cpu => Ok((Self::Cpu(Cpu::new()), None)),
            BackendChoice::Cuda => Ok((Self::Cuda(Cuda::new(0)?), None)),
            BackendChoice::Wgpu => Err(NO_WGPU.into()),
            BackendChoice::Auto => Ok(match Cuda::new(0) {
                Ok(cuda) => (Self::Cuda(cuda), None),
                Err(reason) => (Self::Cpu(Cpu::new()), Some(reason)),
            }),
        }
    }

    pub fn backend(&self) -> &'static str {
        match self {
            Self::Cpu(_) => "cpu",
            Self::Cuda(_) => "cuda",
        }
    }

    pub fn description(&self) -> String {
        with_device!(self, |device| device.description())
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
