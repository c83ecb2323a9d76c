//! Random quantised experts, in each way that they can be stored.

use moe_core::{Backend, OwnedWeights, Packing};
use ndarray::{Array3, Axis, concatenate};

use super::Outcome;
use super::operands::Operands;
use crate::packed::{HostWeights, whole_blocks};
use crate::random::Random;

#[derive(Clone, Copy, Debug)]
pub struct Quantization {
    /// Of the first projection, or of its gate if `up` is set.
    pub first: Packing,
    pub up: Option<Packing>,
    pub down: Packing,
    /// Whether each stack of the first projection has a column order.
    pub is_ordered: bool,
    /// Whether GGUF's formats stay in their blocks on a back end that reads those, as a loader would leave them.
    pub in_place: bool,
    /// Whether the back end may move them into its own layout.
    pub is_repacked: bool,
}

impl Quantization {
    pub fn plain(packing: Packing) -> Self {
        Self {
            first: packing,
            up: None,
            down: packing,
            is_ordered: false,
            in_place: false,
            is_repacked: false,
        }
    }

    /// The first hidden size and width from these on that the formats can have.
    pub fn fit(self, [hidden, width]: [usize; 2]) -> [usize; 2] {
        let hidden =
            [self.first].into_iter().chain(self.up).fold(hidden, |size, packing| whole_blocks(packing, size));
        [hidden, whole_blocks(self.down, width)]
    }

    /// Replaces both projections of `operands` with quantised ones, and returns those on the device.
    pub fn apply<B: Backend>(
        self,
        device: &B,
        operands: &mut Operands,
        seed: u64,
    ) -> Outcome<[OwnedWeights<B>; 2]> {
        let (seed, (experts, outputs, hidden)) = (seed >> 40, operands.gate_up.dim());
        let (first, gate_up) = match self.up {
            None => self.draw(device, self.first, [experts, outputs, hidden], self.is_ordered, seed)?,
            Some(packing) => {
                let half = |packing, seed| {
                    self.draw(device, packing, [experts, outputs / 2, hidden], self.is_ordered, seed)
                };
                let (gate, up) = (half(self.first, seed)?, half(packing, seed + 2)?);
                (
                    OwnedWeights::gate_and_up(gate.0, up.0)?,
                    concatenate(Axis(1), &[gate.1.view(), up.1.view()])?,
                )
            }
        };
        let (second, down) = self.draw(device, self.down, operands.down.dim().into(), false, seed + 1)?;
        operands.replace_with_decoded([gate_up, down], if self.up.is_some() { 2 } else { 1 });
        Ok([first, second])
    }

    /// One stack, and the values that it stands for.
    pub fn draw<B: Backend>(
        self,
        device: &B,
        packing: Packing,
        shape @ [experts, _, inputs]: [usize; 3],
        is_ordered: bool,
        seed: u64,
    ) -> Outcome<(OwnedWeights<B>, Array3<f64>)> {
        let host = HostWeights::random(packing, shape, 128, (inputs.max(1) as f32).sqrt().recip(), seed)?;
        let blocks = if self.in_place && device.reads_blocks() { host.upload_blocks(device)? } else { None };
        let (weights, stored) = (blocks.map_or_else(|| host.upload(device), Ok)?, host.unpack()?);
        let weights = if self.is_repacked { weights.repacked()? } else { weights };
        if !is_ordered {
            return Ok((weights, stored));
        }
        let mut random = Random::new(seed);
        let order =
            Vec::from_iter((0..experts).flat_map(|_| random.permutation(inputs)).map(|input| input as usize));
        let mut values = stored.clone();
        for ((expert, row, column), &weight) in stored.indexed_iter() {
            values[[expert, row, order[expert * inputs + column]]] = weight;
        }
        Ok((weights.with_column_order(&order)?, values))
    }
}
