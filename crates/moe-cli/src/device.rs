//! Opening the back end that the user chose, and reporting on it.

use std::io::Write;

use moekit::{AnyDevice, Cpu, Cuda};

use crate::Result;
use crate::options::BackendChoice;

/// The device, and why the automatic choice passed over the faster ones.
pub fn open(choice: BackendChoice, interleave: bool) -> Result<(AnyDevice, Vec<moekit::Error>)> {
    open_for(choice, interleave, 0)
}

/// The same for one of several processes on a machine, which take its CUDA GPUs in turn.
pub fn open_for(
    choice: BackendChoice,
    interleave: bool,
    process: usize,
) -> Result<(AnyDevice, Vec<moekit::Error>)> {
    let cuda = || Cuda::new(process % Cuda::count()?.max(1)).map(AnyDevice::Cuda);
    let device = match choice {
        BackendChoice::Auto | BackendChoice::Cpu if interleave => {
            AnyDevice::Cpu(Cpu::new().with_interleaving())
        }
        _ if interleave => return Err("--interleave needs --backend cpu".into()),
        BackendChoice::Cpu => AnyDevice::open("cpu")?,
        BackendChoice::Cuda => cuda()?,
        BackendChoice::Wgpu => AnyDevice::open("wgpu")?,
        BackendChoice::Auto => match (process > 0).then(cuda) {
            Some(Ok(own)) => own,
            _ => return Ok(AnyDevice::fastest()?),
        },
    };
    Ok((device, Vec::new()))
}

pub fn is_gpu(device: &AnyDevice) -> bool {
    match device {
        AnyDevice::Cpu(_) => false,
        AnyDevice::Wgpu(wgpu) => !wgpu.is_software(),
        _ => true,
    }
}

/// The lines of a report on `device`, and on those that were `passed_over`.
pub fn heading(device: &AnyDevice, passed_over: &[moekit::Error]) -> String {
    let skipped: String = passed_over.iter().map(|reason| format!("skipped  {reason}\n")).collect();
    format!("device   {}: {}\n{skipped}", device.backend(), device.description())
}

pub fn list(out: &mut impl Write) -> Result {
    for (name, choice) in
        [("cpu", BackendChoice::Cpu), ("cuda", BackendChoice::Cuda), ("wgpu", BackendChoice::Wgpu)]
    {
        match open(choice, false) {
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
