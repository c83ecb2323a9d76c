//! Random quantised weights. Every bit is drawn, so they try a decoder harder than a quantiser's output would.

use moe_core::contract::Device;
use moe_core::internal::{FactorType, Format};
use moe_core::{F8E4M3, OwnedWeights, Packing, Result, Tensor, f16};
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
        let ([(code_dtype, codes), (scale_dtype, _)], block) = (packing.parts(), packing.block());
        let format = Format::of(packing);
        let rows = if packing == Packing::Fp8 { outputs.div_ceil(rows_per_scale) } else { outputs };
        let mut codes = Tensor::empty(&Cpu::new(), code_dtype, &[experts, outputs, inputs * codes / block])?;
        let mut scales =
            Tensor::empty(&Cpu::new(), scale_dtype, &[experts, rows, format.scale_row_length(inputs)])?;
        draw(&mut codes, 2 * seed, |bytes, _| {
            // These two are FP8's NaN.
            bytes
                .iter_mut()
                .filter(|_| packing == Packing::Fp8)
                .for_each(|code| *code -= u8::from(*code & 0x7f == 0x7f));
        });
        draw(&mut scales, 2 * seed + 1, |bytes, random| {
            for scale in bytes.chunks_exact_mut(format.scale_bytes()) {
                set_factors(format, scale, spread * (0.5 + random.uniform()));
            }
        });
        if let Some(unit) = format.row().row_factor {
            let (mut random, length) = (Random::new(seed), format.scale_row_length(inputs));
            for row in scales.view_mut().into_memory().chunks_exact_mut(length) {
                row[..4].copy_from_slice(&(unit * (0.5 + random.uniform())).to_le_bytes());
            }
        }
        Ok(Self { packing, codes, scales })
    }

    pub fn upload<B: Device>(&self, device: &B) -> Result<OwnedWeights<B>> {
        let copy =
            |part: &Tensor<Cpu>| Tensor::from_bytes(device, part.dtype(), part.view().memory(), part.shape());
        OwnedWeights::packed(self.packing, copy(&self.codes)?, copy(&self.scales)?)
    }

    /// The same weights in GGUF's blocks, if GGUF has the format.
    #[cfg(feature = "suite")]
    pub fn upload_blocks<B: Device>(&self, device: &B) -> Result<Option<OwnedWeights<B>>> {
        use moe_core::internal::{GgufBlock, GgufOrder};

        let format = Format::of(self.packing);
        let Some(GgufBlock { order, .. }) = format.row().gguf else { return Ok(None) };
        let (codes, scales, mut bytes) = (self.codes.to_bytes()?, self.scales.to_bytes()?, Vec::new());
        for (codes, scales) in codes.chunks(format.code_bytes()).zip(scales.chunks(format.scale_bytes())) {
            match order {
                GgufOrder::ScalesFirst => bytes.extend(scales.iter().chain(codes)),
                GgufOrder::ScalesLast => bytes.extend(codes.iter().chain(scales)),
                GgufOrder::SplitNibbles => {
                    let code = |index: usize| codes[index / 2] >> (index % 2 * 4) & 0x0f;
                    bytes.extend(scales);
                    bytes.extend((0..codes.len()).map(|index| code(index) | code(codes.len() + index) << 4));
                }
            }
        }
        let shape = self.codes.shape();
        let shape = [shape[0], shape[1], shape[2] / format.code_bytes() * format.block_bytes()];
        OwnedWeights::blocks(device, self.packing, bytes, &shape).map(Some)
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
        let (factor, drawn) = (spread * unit, scales[0]);
        let mut set = |bytes: &[u8]| scales[index * bytes.len()..][..bytes.len()].copy_from_slice(bytes);
        match row.factor_type {
            FactorType::F32 => set(&factor.to_le_bytes()),
            FactorType::F16 => set(&f16::from_f32(factor).to_le_bytes()),
            FactorType::E8M0 => set(&[(factor.to_bits() >> 23) as u8]),
            FactorType::E4M3 => set(&[F8E4M3::from_f32(factor.min(448.0)).to_bits()]),
            FactorType::F32WithZeroPoint(largest) => {
                set(&(factor.to_bits() & !0xff | (u32::from(drawn) % (u32::from(largest) + 1))).to_le_bytes());
            }
            FactorType::ScatteredF16 => {
                for (word, bytes) in scales.chunks_exact_mut(2).enumerate() {
                    bytes[1] = bytes[1] & 0x0f | ((f16::from_f32(factor).to_bits() >> (4 * word)) as u8) << 4;
                }
            }
        }
    }
}
