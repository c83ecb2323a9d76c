//! Random weights in each form that FP8 activations take.

use moe_core::{
    ActivationFormat, Backend, DType, Experts, Granularity, OwnedWeights, Packed, Packing, Parameter, Tensor,
    View, quantize, quantize_weights_into,
};
use moe_cpu::Cpu;
use ndarray::{Array2, Array3, Axis, Ix2, concatenate};
use proptest::prelude::*;
use proptest::sample::select;

use super::Rounded;
use crate::packed::HostWeights;
use crate::random::Random;
use crate::suite::Outcome;
use crate::suite::data::scale_of_each;
use crate::suite::operands::Operands;
use crate::suite::placed::{download, upload};

const PROJECTIONS: [Parameter; 2] = [Parameter::GateUp, Parameter::Down];

/// How a projection is stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stored {
    /// With an FP8 copy.
    Dense,
    BlockScales,
    RowScales,
    Mxfp4,
    /// With exponents too far apart for E4M3 to hold the weights of a block of 128 under one scale.
    WideMxfp4,
    /// As a GGUF file gives it: gate and up apart, and in its blocks if the back end reads those.
    Mxfp4Halves,
}

impl Stored {
    /// Any but the halves, which only a gated first projection can be.
    pub fn strategy() -> impl Strategy<Value = Self> {
        select(&[Self::Dense, Self::Dense, Self::BlockScales, Self::RowScales, Self::Mxfp4, Self::WideMxfp4])
    }

    pub fn is_mxfp4(self) -> bool {
        matches!(self, Self::Mxfp4 | Self::WideMxfp4 | Self::Mxfp4Halves)
    }

    /// The first row length from `inputs` on that it can have.
    pub fn fit(self, inputs: usize) -> usize {
        inputs.next_multiple_of(if self.is_mxfp4() { Packing::Mxfp4.block() } else { 1 })
    }

    /// Quantised weights, and the values that they stand for. For `Dense`, they are like an FP8 copy.
    pub fn draw<B: Backend>(
        self,
        device: &B,
        [experts, outputs, inputs]: [usize; 3],
        seed: u64,
    ) -> Outcome<(OwnedWeights<B>, Array3<f64>)> {
        let packing = if self.is_mxfp4() { Packing::Mxfp4 } else { Packing::Fp8 };
        let (rows_per_scale, spread) =
            (if self == Self::RowScales { 1 } else { 128 }, (inputs.max(1) as f32).sqrt().recip());
        let stack = |outputs, seed| {
            let mut host =
                HostWeights::random(packing, [experts, outputs, inputs], rows_per_scale, spread, seed)?;
            if self == Self::WideMxfp4 {
                let mut random = Random::new(seed);
                let exponents = host.scales.view_mut().into_memory();
                exponents
                    .iter_mut()
                    .for_each(|exponent| *exponent -= (random.below(2) * random.below(24)) as u8);
            }
            let in_place = self == Self::Mxfp4Halves && device.reads_blocks();
            let blocks = if in_place { host.upload_blocks(device)? } else { None };
            Outcome::Ok((blocks.map_or_else(|| host.upload(device), Ok)?, host.unpack()?))
        };
        if self != Self::Mxfp4Halves {
            return stack(outputs, seed);
        }
        let (gate, up) = (stack(outputs / 2, seed)?, stack(outputs / 2, seed + 2)?);
        Ok((OwnedWeights::gate_and_up(gate.0, up.0)?, concatenate(Axis(1), &[gate.1.view(), up.1.view()])?))
    }
}

/// Both projections of experts with FP8 activations.
pub struct Fp8Weights<B: Backend> {
    stored: [Stored; 2],
    /// Those that are not dense.
    pub quantized: [Option<OwnedWeights<B>>; 2],
    /// For the others, the codes and the scales of the copy, and those of its transpose.
    copies: Vec<(Parameter, [[Tensor<B>; 2]; 2])>,
}

impl<B: Backend> Fp8Weights<B> {
    /// Replaces the projections of `operands` that are not to be dense.
    pub fn draw(device: &B, stored: [Stored; 2], operands: &mut Operands, seed: u64) -> Outcome<Self> {
        let mut quantized = [None, None];
        for (index, values) in [&mut operands.gate_up, &mut operands.down].into_iter().enumerate() {
            if stored[index] != Stored::Dense {
                let drawn = stored[index].draw(device, values.dim().into(), (seed >> 40) + index as u64)?;
                (quantized[index], *values) = (Some(drawn.0), drawn.1);
            }
        }
        Ok(Self { stored, quantized, copies: Vec::new() })
    }

    /// Makes the copies of those `dense` projections that are used, as a caller without a layer does.
    pub fn copy(&mut self, device: &B, dense: [View<'_, B>; 2]) -> Outcome {
        for index in (0..2).filter(|&index| self.stored[index] == Stored::Dense) {
            let &[experts, outputs, inputs] = dense[index].shape() else {
                unreachable!("weights have three axes")
            };
            let empty = |[rows, columns]: [usize; 2]| {
                let scales =
                    Tensor::empty(device, DType::F32, &[experts, rows.div_ceil(128), columns.div_ceil(128)])?;
                Outcome::Ok([Tensor::empty(device, DType::F8E4M3, &[experts, rows, columns])?, scales])
            };
            let mut copies = [empty([outputs, inputs])?, empty([inputs, outputs])?];
            let [out, transposed] = copies.each_mut().map(|planes| planes.each_mut().map(Tensor::view_mut));
            quantize_weights_into(device, out, Some(transposed), dense[index])?;
            self.copies.push((PROJECTIONS[index], copies));
        }
        Ok(())
    }

    /// `experts` with those copies, and FP8 activations.
    pub fn lend_to<'a>(&'a self, mut experts: Experts<'a, B>) -> Outcome<Experts<'a, B>> {
        for (projection, copies) in &self.copies {
            let [copy, transposed] =
                copies.each_ref().map(|[codes, scales]| Packed::new(Packing::Fp8, codes, scales));
            experts = experts.with_fp8_copy(*projection, copy?, transposed?)?;
        }
        Ok(experts.with_activation_format(ActivationFormat::Fp8)?)
    }
}

impl Operands {
    /// Takes the FP8 copies of `experts` in place of the dense projections, and the device's quantised tokens.
    pub fn use_fp8<B: Backend>(
        &mut self,
        device: &B,
        experts: &Experts<'_, B>,
        stored: [Stored; 2],
    ) -> Outcome {
        let mut projections = [self.gate_up.clone(), self.down.clone()];
        for (projection, values) in PROJECTIONS.into_iter().zip(&mut projections) {
            let Some([copy, _]) = experts.fp8_copy(projection) else { continue };
            let [codes, scales] = [copy.codes(), copy.scales()].map(|plane| {
                let values = download(device, plane)?;
                upload(&Cpu::new(), plane.dtype(), &values, values.shape())
            });
            *values = HostWeights { packing: Packing::Fp8, codes: codes?, scales: scales? }.unpack()?;
        }
        self.replace_with_decoded(projections, if stored[0] == Stored::Mxfp4Halves { 2 } else { 1 });
        self.fp8 = Some(Rounded {
            x: quantized_rows(device, &self.x)?,
            gradient: Array2::zeros(self.x.dim()),
            is_mxfp4: stored.map(Stored::is_mxfp4),
            has_copy: stored.map(|own| own == Stored::Dense),
        });
        Ok(())
    }

    /// With FP8 activations, takes the device's quantised form of the result's `gradient`.
    pub fn note_gradient<B: Backend>(&mut self, device: &B, gradient: &Array2<f64>) -> Outcome {
        if let Some(fp8) = &mut self.fp8 {
            fp8.gradient = quantized_rows(device, gradient)?;
        }
        Ok(())
    }
}

/// What the device's `quantize` makes of `rows`. It may break a tie otherwise than the reference, and has its own tests.
fn quantized_rows<B: Backend>(device: &B, rows: &Array2<f64>) -> Outcome<Array2<f64>> {
    let floats = upload(device, DType::F32, rows, rows.shape())?;
    let fp8 = quantize(device, &floats, DType::F8E4M3, Granularity::RowBlocks)?;
    let [codes, scales] = [&fp8.values, &fp8.scales]
        .map(|plane| Outcome::Ok(download(device, plane)?.into_dimensionality::<Ix2>()?));
    Ok(codes? * scale_of_each(Some(&scales?), rows.dim()))
}
