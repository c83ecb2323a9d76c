//! Copying a layer to another device.

use super::chain::Transform;
use super::{Layer, Router};
use crate::{ActivationFormat, Backend, Result, Tensor};

impl<B: Backend> Layer<B> {
    /// A copy of the whole layer on `device`, with its experts [`repacked`](Self::repacked) for it.
    ///
    /// See [`OwnedWeights::to_device`](crate::OwnedWeights::to_device) for the weights that cannot be copied.
    pub fn to_device<C: Backend>(&self, device: &C) -> Result<Layer<C>> {
        self.copied_to(device)?.with_activation_format(self.format)?.repacked()
    }

    /// With float activations.
    fn copied_to<C: Backend>(&self, device: &C) -> Result<Layer<C>> {
        let copy = |tensor: &Tensor<B>| tensor.to_device(device);
        let optional = |tensor: &Option<Tensor<B>>| tensor.as_ref().map(copy).transpose();
        Ok(Layer {
            device: device.clone(),
            router: match &self.router {
                Router::Weights(weights) => Router::Weights(copy(weights)?),
                Router::Zeros(zeros) => Router::Zeros(copy(zeros)?),
            },
            router_bias: optional(&self.router_bias)?,
            selection_bias: optional(&self.selection_bias)?,
            expert_scales: optional(&self.expert_scales)?,
            gate: self.gate,
            requires_ids: self.requires_ids,
            capacity_factor: self.capacity_factor,
            sequence_capacity: self.sequence_capacity,
            first_expert: self.first_expert,
            gate_up: self.gate_up.to_device(device)?,
            down: self.down.to_device(device)?,
            biases: match &self.biases {
                Some([gate_up, down]) => Some([copy(gate_up)?, copy(down)?]),
                None => None,
            },
            activation: self.activation,
            weighs_inputs: self.weighs_inputs,
            format: ActivationFormat::Float,
            copies: [None, None],
            is_stale: false,
            transforms: self.transforms.try_map(|&Transform { parameter, ref weight, kind, .. }| {
                Ok(Transform { device: device.clone(), parameter, weight: copy(weight)?, kind })
            })?,
            shared: self.shared.as_ref().map(|shared| shared.copied_to(device).map(Box::new)).transpose()?,
        })
    }
}
