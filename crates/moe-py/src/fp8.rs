//! The FP8 copies of dense weights that one pass with FP8 activations multiplies by.

use moe_core::contract::SCALE_BLOCK;
use moe_core::{
    Backend, DType, Experts, Packed, Packing, Parameter, Result, Tensor, View, quantize_weights_into,
};

/// Codes and scales.
type Planes<B> = [Tensor<B>; 2];

pub struct Fp8Copy<B: Backend> {
    planes: Planes<B>,
    /// Only a backward pass needs them.
    transposed: Option<Planes<B>>,
}

impl<B: Backend> Fp8Copy<B> {
    /// `weights` have three axes.
    pub fn new(device: &B, weights: View<'_, B>, transposes: bool) -> Result<Self> {
        let [experts, outputs, inputs] = [0, 1, 2].map(|axis| weights.shape()[axis]);
        let empty = |rows: usize, columns: usize| -> Result<Planes<B>> {
            let blocks = [experts, rows.div_ceil(SCALE_BLOCK), columns.div_ceil(SCALE_BLOCK)];
            let codes = Tensor::empty(device, DType::F8E4M3, &[experts, rows, columns])?;
            Ok([codes, Tensor::empty(device, DType::F32, &blocks)?])
        };
        let mut planes = empty(outputs, inputs)?;
        let mut transposed = transposes.then(|| empty(inputs, outputs)).transpose()?;
        let second = transposed.as_mut().map(|planes| planes.each_mut().map(Tensor::view_mut));
        quantize_weights_into(device, planes.each_mut().map(Tensor::view_mut), second, weights)?;
        Ok(Self { planes, transposed })
    }

    /// `experts`, which have no biases yet, with the `copies` of their two projections.
    pub fn apply<'a>(copies: &'a [Option<Self>; 2], mut experts: Experts<'a, B>) -> Result<Experts<'a, B>> {
        let packed = |[codes, scales]: &'a Planes<B>| Packed::new(Packing::Fp8, codes, scales);
        let mut weights = [experts.gate_up(), experts.down()];
        for (weights, copy) in weights.iter_mut().zip(copies) {
            if let Some(Self { planes, transposed: None }) = copy {
                *weights = packed(planes)?.into();
            }
        }
        experts = Experts::new(weights[0], weights[1], experts.activation())?;
        for (projection, copy) in [Parameter::GateUp, Parameter::Down].into_iter().zip(copies) {
            if let Some(Self { planes, transposed: Some(transposed) }) = copy {
                experts = experts.with_fp8_copy(projection, packed(planes)?, packed(transposed)?)?;
            }
        }
        Ok(experts)
    }
}
