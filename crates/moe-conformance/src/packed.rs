//! Random quantised weights. Every bit is drawn, so they try a decoder harder than a quantiser's output would.

use moe_core::contract::Device;
use moe_core::internal::{FactorType, Format};
use moe_core::{OwnedWeights, Packing, Result, Tensor, f16};
use moe_cpu::Cpu;
use rayon::prelude::*;

use crate::random::Random;

/// Every format of the core's table.
pub(crate) fn packings() -> impl Iterator<Item = Packing> + Clone {
    Format::ALL.iter().map(|format| format.packing())
}

/// The first row length from `inputs` on that `packing` can have.
#[cfg(feature = "suite")]
pub(crate) fn whole_blocks(packing: Packing, inputs: usize) -> usize {
    if packing == Packing::Fp8 { inputs } else { inputs.next_multiple_of(packing.block()) }
}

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
        let ([(code_dtype, codes), (scale_dtype, scales)], block) = (packing.parts(), packing.block());
        let rows = if packing == Packing::Fp8 { outputs.div_ceil(rows_per_scale) } else { outputs };
        let scale_bytes = scales * scale_dtype.size();
        let mut codes = Tensor::empty(&Cpu::new(), code_dtype, &[experts, outputs, inputs * codes / block])?;
        let mut scales =
            Tensor::empty(&Cpu::new(), scale_dtype, &[experts, rows, inputs.div_ceil(block) * scales])?;
        draw(&mut codes, 2 * seed, |bytes, _| {
            // These two are FP8's NaN.
            bytes
                .iter_mut()
                .filter(|_| packing == Packing::Fp8)
                .for_each(|code| *code -= u8::from(*code & 0x7f == 0x7f));
        });
        draw(&mut scales, 2 * seed + 1, |bytes, random| {
            for scale in bytes.chunks_exact_mut(scale_bytes) {
                set_factors(Format::of(packing), scale, spread * (0.5 + random.uniform()));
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

/// Sets the floating-point factors among a block's `scales`, whose other bits stay random.
fn set_factors(format: Format, scales: &mut [u8], spread: f32) {
    let row = format.row();
    for (index, unit) in row.unit_factors.iter().enumerate() {
        let mut set = |bytes: &[u8]| scales[index * bytes.len()..][..bytes.len()].copy_from_slice(bytes);
        match row.factor_type {
            FactorType::F32 => set(&(spread * unit).to_le_bytes()),
            FactorType::F16 => set(&f16::from_f32(spread * unit).to_le_bytes()),
            FactorType::E8M0 => set(&[((spread * unit).to_bits() >> 23) as u8]),
        }
    }
}
