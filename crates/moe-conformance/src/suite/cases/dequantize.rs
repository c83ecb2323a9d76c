use moe_core::{Backend, DType, OwnedWeights, Packing, Weights, dequantize};
use ndarray::{Axis, concatenate};
use proptest::prelude::*;
use proptest::sample::select;

use crate::packed::{packings, whole_blocks};
use crate::suite::bounded::Bounded;
use crate::suite::data::{WIDE_FLOATS, extent};
use crate::suite::placed::download;
use crate::suite::quantized::Quantization;
use crate::suite::{Case, Outcome};

#[derive(Clone, Debug)]
pub struct Dequantize {
    packing: Packing,
    shape: [usize; 3],
    dtype: DType,
    /// Whether there are two halves, each with a column order.
    is_composite: bool,
    in_place: bool,
    is_repacked: bool,
    seed: u64,
}

impl Dequantize {
    fn new(packing: Packing, [experts, outputs, inputs]: [usize; 3], dtype: DType) -> Self {
        let shape = [experts, outputs, whole_blocks(packing, inputs)];
        Self { packing, shape, dtype, is_composite: false, in_place: false, is_repacked: false, seed: 1 }
    }

    pub fn check<B: Backend>(&self, device: &B) -> Outcome {
        let storage = Quantization {
            in_place: self.in_place,
            is_repacked: self.is_repacked,
            ..Quantization::plain(self.packing)
        };
        let draw = |seed| storage.draw(device, self.packing, self.shape, self.is_composite, seed);
        let (mut owned, mut values) = draw(self.seed >> 40)?;
        if self.is_composite {
            let up = draw((self.seed >> 40) + 1)?;
            owned = OwnedWeights::gate_and_up(owned, up.0)?;
            values = concatenate(Axis(1), &[values.view(), up.1.view()])?;
        }
        let mut weights = Weights::from(&owned);
        for name in ["the weights", "the transposed weights"] {
            // A scale can be a product of its own, which is rounded first.
            let expected = Bounded::exact(&values).rounded(DType::F32).rounded(DType::F32);
            expected.expect(
                name,
                self.dtype,
                &download(device, &dequantize(device, weights, self.dtype)?)?,
            )?;
            (weights, values) = (weights.transpose()?, values.permuted_axes([0, 2, 1]));
        }
        Ok(())
    }
}

impl Case for Dequantize {
    const OP: &'static str = "dequantize";

    fn examples() -> Vec<(&'static str, Self)> {
        vec![
            ("no_experts", Self::new(Packing::Q4K, [0, 3, 256], DType::BF16)),
            ("fp8_partial_blocks", Self::new(Packing::Fp8, [2, 131, 137], DType::F16)),
            ("act_order", Self { is_composite: true, ..Self::new(Packing::Int4, [3, 5, 256], DType::BF16) }),
        ]
    }

    fn grid() -> Vec<(String, Self)> {
        // Enough weights to reach nearly every entry of a codebook.
        let cases = |packing: Packing| {
            let repacked = Self { is_repacked: true, ..Self::new(packing, [2, 128, 704], DType::F32) };
            [
                (packing.to_string(), Self::new(packing, [2, 37, 760], DType::F32)),
                (format!("{packing}_repacked"), repacked),
            ]
        };
        packings().flat_map(cases).collect()
    }

    fn strategy() -> impl Strategy<Value = Self> {
        let (packing, shape) = (select(Vec::from_iter(packings())), (0..4usize, extent(20), extent(600)));
        (packing, shape, select(&WIDE_FLOATS), any::<[bool; 2]>(), any::<u64>()).prop_map(
            |(packing, shape, dtype, [is_composite, in_place], seed)| Self {
                is_composite,
                in_place,
                seed,
                ..Self::new(packing, shape.into(), dtype)
            },
        )
    }
}
