//! Test data on the host: f64 arrays whose values some dtype holds exactly.

use moe_core::internal::{self, ElementType};
use moe_core::{Activation, DType, F8E4M3, F8E5M2, Gate, bf16, f16};
use ndarray::{Array, Array2, Dimension, ShapeBuilder};
use proptest::prelude::*;
use proptest::sample::select;

use crate::random::Random;

pub const WIDE_FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];
pub const FLOATS: [DType; 5] = [DType::F32, DType::F16, DType::BF16, DType::F8E4M3, DType::F8E5M2];

/// Its limit is low enough for values near one to reach.
pub const CLAMPED: Activation = Activation::ClampedSwiGlu { limit: 1.5, alpha: 1.702 };
pub const PRE_CLAMPED: Activation = Activation::PreClampedSwiGlu { limit: 1.5 };
pub const POST_CLAMPED: Activation = Activation::PostClampedSwiGlu { limit: 1.5 };
pub const SOFT_CAPPED: Activation = Activation::SoftCappedSwiGlu { gate_cap: 1.25, up_cap: 2.5 };
/// The core's list of every activation, with such limits.
pub const ACTIVATIONS: [Activation; internal::ACTIVATIONS.len()] = {
    let (mut all, mut index) = (internal::ACTIVATIONS, 0);
    while index < all.len() {
        all[index] = match all[index] {
            Activation::ClampedSwiGlu { .. } => CLAMPED,
            Activation::PreClampedSwiGlu { .. } => PRE_CLAMPED,
            Activation::PostClampedSwiGlu { .. } => POST_CLAMPED,
            Activation::SoftCappedSwiGlu { .. } => SOFT_CAPPED,
            other => other,
        };
        index += 1;
    }
    all
};

/// A gate of each score, from the number of its choices.
pub const GATES: [fn(usize) -> Gate; 3] = [Gate::softmax, Gate::sigmoid, Gate::sqrt_softplus];

/// `N` dtypes: half the time all the same, which is what fast kernels take.
pub fn dtypes<const N: usize>(from: &'static [DType]) -> impl Strategy<Value = [DType; N]> {
    prop_oneof![select(from).prop_map(|dtype| [dtype; N]), std::array::from_fn(|_| select(from))]
}

/// An extent up to `largest`: any, tiny, or a multiple of 8 as fast kernels like.
pub fn extent(largest: usize) -> impl Strategy<Value = usize> {
    prop_oneof![3 => 1..=largest, 1 => 0..4usize, 3 => (1..=largest / 8).prop_map(|eighths| 8 * eighths)]
}

/// The little-endian bytes of `value` in `dtype`, and zeros after them.
pub fn encode(dtype: DType, value: f64) -> [u8; 8] {
    let bits: u64 = match ElementType::of(dtype) {
        ElementType::F32 => (value as f32).to_bits().into(),
        ElementType::F16 => f16::from_f32(value as f32).to_bits().into(),
        ElementType::BF16 => bf16::from_f32(value as f32).to_bits().into(),
        ElementType::F8E4M3 => F8E4M3::from_f32(value as f32).to_bits().into(),
        ElementType::F8E5M2 => F8E5M2::from_f32(value as f32).to_bits().into(),
        ElementType::U8 | ElementType::I16 | ElementType::I32 | ElementType::I64 => value as i64 as u64,
    };
    bits.to_le_bytes()
}

pub fn encode_all(dtype: DType, values: &mut dyn Iterator<Item = &f64>) -> Vec<u8> {
    values.flat_map(|&value| encode(dtype, value).into_iter().take(dtype.size())).collect()
}

pub fn decode(dtype: DType, bytes: &[u8]) -> f64 {
    let bits = bytes[..dtype.size()].iter().rev().fold(0u64, |bits, &byte| bits << 8 | u64::from(byte));
    match ElementType::of(dtype) {
        ElementType::F32 => f32::from_bits(bits as u32).into(),
        ElementType::F16 => f16::from_bits(bits as u16).into(),
        ElementType::BF16 => bf16::from_bits(bits as u16).into(),
        ElementType::F8E4M3 => F8E4M3::from_bits(bits as u8).to_f64(),
        ElementType::F8E5M2 => F8E5M2::from_bits(bits as u8).to_f64(),
        ElementType::U8 => bits as f64,
        ElementType::I16 => (bits as i16).into(),
        ElementType::I32 => (bits as i32).into(),
        ElementType::I64 => bits as i64 as f64,
    }
}

pub fn round(dtype: DType, value: f64) -> f64 {
    decode(dtype, &encode(dtype, value))
}

impl Random {
    /// Normal values of both signs with this `spread`, using all the digits of `dtype`.
    pub fn array<D: Dimension>(
        &mut self,
        dtype: DType,
        shape: impl ShapeBuilder<Dim = D>,
        spread: f64,
    ) -> Array<f64, D> {
        let spread = if dtype.is_float() { spread } else { 1e4 };
        Array::from_shape_simple_fn(shape, || round(dtype, f64::from(self.normal()) * spread))
    }

    /// Positive scales that are not powers of two, for a matrix of this shape.
    pub fn scales(&mut self, scaling: Scaling, (rows, columns): (usize, usize)) -> Option<Array2<f64>> {
        let shape = match scaling {
            Scaling::None => return None,
            Scaling::Tensor => (1, 1),
            Scaling::Blocks => (rows, columns.div_ceil(128)),
        };
        Some(Array2::from_shape_simple_fn(shape, || round(DType::F32, 0.37 * f64::from(self.normal()).exp())))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scaling {
    None,
    Tensor,
    Blocks,
}

impl Scaling {
    pub fn strategy() -> impl Strategy<Value = Self> {
        select(&[Self::None, Self::None, Self::None, Self::Tensor, Self::Blocks])
    }
}

/// The scale of each element of a matrix.
pub fn scale_of_each(scales: Option<&Array2<f64>>, shape: (usize, usize)) -> Array2<f64> {
    Array2::from_shape_fn(shape, |(row, column)| match scales {
        None => 1.0,
        Some(scales) if scales.len() == 1 => scales[[0, 0]],
        Some(scales) => scales[[row, column / 128]],
    })
}
