//! Whether a layer owns its weights or borrows them.

use std::fmt::Debug;
use std::marker::PhantomData;

use super::CHECK;
use crate::contract::{Device, MatmulOps};
use crate::{OwnedWeights, Result, Tensor, View, Weights};

/// How a [`Layer`](crate::Layer) holds its weights: [`Owned`] or [`Borrowed`]. Sealed.
pub trait Ownership<B: Device>: Debug + sealed::Sealed {
    /// A router, a bias or a norm's weight.
    type Tensor: Debug;
    /// A projection of the experts.
    type Weights: Debug;

    #[doc(hidden)]
    fn view(tensor: &Self::Tensor) -> View<'_, B>;

    #[doc(hidden)]
    fn weights(weights: &Self::Weights) -> Weights<'_, B>;

    /// The projection `name` in a layout that FP8 activations can be multiplied by.
    #[doc(hidden)]
    fn for_fp8(weights: Self::Weights, name: &str) -> Result<Self::Weights>
    where
        B: MatmulOps;
}

mod sealed {
    pub trait Sealed {}
}

/// A layer that has [`Tensor`]s and [`OwnedWeights`].
#[derive(Debug)]
pub enum Owned {}

/// A layer that has [`View`]s and [`Weights`], from [`Layer::borrowing`](crate::Layer::borrowing).
#[derive(Debug)]
pub struct Borrowed<'a>(PhantomData<&'a ()>);

impl sealed::Sealed for Owned {}
impl sealed::Sealed for Borrowed<'_> {}

impl<B: Device> Ownership<B> for Owned {
    type Tensor = Tensor<B>;
    type Weights = OwnedWeights<B>;

    fn view(tensor: &Tensor<B>) -> View<'_, B> {
        tensor.view()
    }

    fn weights(weights: &OwnedWeights<B>) -> Weights<'_, B> {
        weights.into()
    }

    fn for_fp8(weights: OwnedWeights<B>, _: &str) -> Result<OwnedWeights<B>>
    where
        B: MatmulOps,
    {
        weights.unpacked()
    }
}

impl<'a, B: Device> Ownership<B> for Borrowed<'a> {
    type Tensor = View<'a, B>;
    type Weights = Weights<'a, B>;

    fn view<'b>(tensor: &'b View<'a, B>) -> View<'b, B> {
        *tensor
    }

    fn weights<'b>(weights: &'b Weights<'a, B>) -> Weights<'b, B> {
        *weights
    }

    fn for_fp8(weights: Weights<'a, B>, name: &str) -> Result<Weights<'a, B>>
    where
        B: MatmulOps,
    {
        weights.dense().map_or_else(|| weights.check_for_fp8(CHECK, name), |_| Ok(())).map(|()| weights)
    }
}
