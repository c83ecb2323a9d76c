//! A device and its tensors, shared among threads and dropped in any order.

use std::sync::mpsc;
use std::thread;

use moe_core::{Backend, DType, Tensor};

use super::{Outcome, Scenario};

pub fn all<B: Backend>() -> Vec<Scenario<B>> {
    vec![("upload_on_one_thread_run_on_another", across_threads)]
}

fn across_threads<B: Backend>(device: &B) -> Outcome {
    let (sender, receiver) = mpsc::sync_channel(4);
    let uploader = device.clone();
    thread::spawn(move || {
        (0..1000u16).try_for_each(|round| {
            sender.send((round, Tensor::from_slice(&uploader, &[f32::from(round); 64], &[64]))).ok()
        })
    });
    for (round, x) in receiver {
        // The input is dropped as soon as the op is queued.
        let narrow = moe_core::convert(device, &x?, DType::F16)?;
        if narrow.to_vec::<moe_core::f16>()?.iter().any(|value| value.to_f32() != f32::from(round)) {
            return Err(format!("round {round} read another round's memory").into());
        }
    }
    Ok(())
}
