//! One matrix for each expert, dense or packed.

use crate::contract::Device;
use crate::internal::check::{Axis, Check, WIDE_FLOATS};
use crate::{Packed, Packing, Result, Tensor, View};

/// One matrix for each expert, logically `[E, outputs, inputs]` as in checkpoints.
#[derive(Debug)]
#[non_exhaustive]
pub enum Weights<'a, B: Device> {
    /// f32, f16 or bf16, with any strides. For weights stored `[E, inputs, outputs]`, transpose the view.
    Dense(View<'a, B>),
    /// Quantised.
    Packed(Packed<'a, B>),
}

impl<'a, B: Device> Weights<'a, B> {
    pub(crate) fn shape(&self, check: Check, name: &str, expected: [Axis; 3]) -> Result<[usize; 3]> {
        match self {
            Self::Dense(view) => check.tensor(name, view.layout(), WIDE_FLOATS, expected),
            Self::Packed(packed) => {
                let mut shape = packed.stored_shape();
                shape.swap(1, 1 + usize::from(packed.is_transposed()));
                check.extents(name, &shape, expected)
            }
        }
    }

    /// With inputs and outputs swapped, to carry a gradient back.
    pub fn transpose(self) -> Result<Self> {
        Ok(match self {
            Self::Dense(view) => Self::Dense(view.transpose(1, 2)?),
            Self::Packed(packed) => Self::Packed(packed.transpose()),
        })
    }

    pub(crate) fn dense(self) -> Option<View<'a, B>> {
        if let Self::Dense(view) = self { Some(view) } else { None }
    }

    pub(crate) fn check_memory(self, device: &B, op: &'static str, name: &str) -> Result<()> {
        let check = |view: View<'_, B>| device.check_memory(op, name, view.memory());
        match self {
            Self::Dense(view) => check(view),
            Self::Packed(packed) => check(packed.codes()).and_then(|()| check(packed.scales())),
        }
    }
}

/// [`Weights`] that own their memory, for a [`Layer`](crate::Layer). A tensor converts into dense ones.
#[derive(Debug)]
pub struct OwnedWeights<B: Device> {
    /// The weights, or their codes.
    values: Tensor<B>,
    scales: Option<(Packing, Tensor<B>)>,
}

impl<B: Device> OwnedWeights<B> {
    /// See [`Packed::new`].
    pub fn packed(packing: Packing, codes: Tensor<B>, scales: Tensor<B>) -> Result<Self> {
        Packed::new(packing, &codes, &scales)?;
        Ok(Self { values: codes, scales: Some((packing, scales)) })
    }

    pub(crate) fn dense_mut(&mut self) -> Option<&mut Tensor<B>> {
        self.scales.is_none().then_some(&mut self.values)
    }
}

impl<B: Device> From<Tensor<B>> for OwnedWeights<B> {
    fn from(values: Tensor<B>) -> Self {
        Self { values, scales: None }
    }
}

impl<'a, B: Device> From<&'a OwnedWeights<B>> for Weights<'a, B> {
    fn from(OwnedWeights { values, scales }: &'a OwnedWeights<B>) -> Self {
        match scales {
            Some((packing, scales)) => {
                Self::Packed(Packed::new(*packing, values, scales).expect("they were checked as they came"))
            }
            None => values.into(),
        }
    }
}

impl<'a, B: Device> From<Packed<'a, B>> for Weights<'a, B> {
    fn from(packed: Packed<'a, B>) -> Self {
        Self::Packed(packed)
    }
}

impl<B: Device> Clone for Weights<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B: Device> Copy for Weights<'_, B> {}

impl<'a, B: Device> From<View<'a, B>> for Weights<'a, B> {
    fn from(view: View<'a, B>) -> Self {
        Self::Dense(view)
    }
}

impl<'a, B: Device> From<&View<'a, B>> for Weights<'a, B> {
    fn from(view: &View<'a, B>) -> Self {
        Self::Dense(*view)
    }
}

impl<'a, B: Device> From<&'a Tensor<B>> for Weights<'a, B> {
    fn from(tensor: &'a Tensor<B>) -> Self {
        Self::Dense(tensor.view())
    }
}
