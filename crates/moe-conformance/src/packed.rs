//! Random quantised weights. Every bit is drawn, so they try a decoder harder than a quantiser's output would.

use moe_core::contract::Device;
use moe_core::{OwnedWeights, Packing, Result, Tensor, f16};
use moe_cpu::Cpu;
use rayon::prelude::*;

use crate::random::Random;

pub(crate) const PACKINGS: [Packing; 5] =
    [Packing::Fp8, Packing::Mxfp4, Packing::Q8_0, Packing::Q4K, Packing::Q6K];

/// Bytes drawn from one generator. It is fixed, so that the values do not depend on the threads.
const CHUNK: usize = 1 << 16;

pub(crate) struct HostWeights {
    pub packing: Packing,
    pub codes: Tensor<Cpu>,
    pub scales: Tensor<Cpu>,
}

impl HostWeights {
    /// Weights of about this `spread`. In FP8, `rows_per_scale` is 1 or 128.
    pub fn random(
        packing: Packing,
        [experts, outputs, inputs]: [usize; 3],
        rows_per_scale: usize,
        spread: f32,
        seed: u64,
    ) -> Result<Self> {
        let ([(of_codes, codes), (of_scales, scales)], block) = (packing.parts(), packing.block());
        let rows = if packing == Packing::Fp8 { outputs.div_ceil(rows_per_scale) } else { outputs };
        let scale_bytes = scales * of_scales.size();
        let mut codes = Tensor::empty(&Cpu::new(), of_codes, &[experts, outputs, inputs * codes / block])?;
        let mut scales =
            Tensor::empty(&Cpu::new(), of_scales, &[experts, rows, inputs.div_ceil(block) * scales])?;
        draw(&mut codes, 2 * seed, |bytes, _| {
            // These two are FP8's NaN.
            bytes
                .iter_mut()
                .filter(|_| packing == Packing::Fp8)
                .for_each(|code| *code -= u8::from(*code & 0x7f == 0x7f));
        });
        draw(&mut scales, 2 * seed + 1, |bytes, random| {
            for scale in bytes.chunks_exact_mut(scale_bytes) {
                set_scale(packing, scale, spread * (0.5 + random.uniform()));
            }
        });
        Ok(Self { packing, codes, scales })
    }

    pub fn upload<B: Device>(&self, device: &B) -> Result<OwnedWeights<B>> {
        let copy =
            |part: &Tensor<Cpu>| Tensor::from_bytes(device, part.dtype(), part.view().memory(), part.shape());
        OwnedWeights::packed(self.packing, copy(&self.codes)?, copy(&self.scales)?)
    }

    #[cfg(feature = "suite")]
    pub fn unpack(&self) -> Result<ndarray::Array3<f64>> {
        moe_cpu::reference::unpack(moe_core::Packed::new(self.packing, &self.codes, &self.scales)?)
    }
}

fn draw(tensor: &mut Tensor<Cpu>, seed: u64, adjust: impl Fn(&mut [u8], &mut Random) + Sync) {
    tensor.view_mut().into_memory().par_chunks_mut(CHUNK).enumerate().for_each(|(index, bytes)| {
        let mut random = Random::new(seed << 32 | index as u64);
        random.fill(bytes);
        adjust(bytes, &mut random);
    });
}

/// Each divisor is about the spread of a format's random codes.
fn set_scale(packing: Packing, scale: &mut [u8], spread: f32) {
    let half = |value: f32| f16::from_f32(value).to_le_bytes();
    match packing {
        Packing::Fp8 => scale.copy_from_slice(&(spread / 100.0).to_le_bytes()),
        Packing::Mxfp4 => scale[0] = ((spread / 2.0).to_bits() >> 23) as u8,
        Packing::Q8_0 => scale.copy_from_slice(&half(spread / 74.0)),
        Packing::Q4K => {
            scale[..4].copy_from_slice([half(spread / 260.0), half(7.5 * spread / 260.0)].as_flattened())
        }
        _ => scale.copy_from_slice(&half(spread / 1370.0)),
    }
}
