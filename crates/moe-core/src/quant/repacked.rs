//! Quantised weights in a layout that their back end chose.

use crate::contract::{Device, MatmulOps, RepackRequest};
use crate::internal::check::{Check, is};
use crate::{DType, Packed, Packing, Result, View, ViewMut};

/// Borrowed weights from [`OwnedWeights::repacked`](crate::OwnedWeights::repacked).
///
/// They have the same values as the [`Packed`](crate::Packed) weights that they were made from, and every op takes them.
/// Their layout is the back end's own and may change in any release, so it is not for files.
#[derive(Debug)]
pub struct Repacked<'a, B: Device> {
    packing: Packing,
    shape: [usize; 3],
    bytes: View<'a, B>,
    is_transposed: bool,
}

impl<'a, B: Device> Repacked<'a, B> {
    pub(super) fn new(packing: Packing, shape: [usize; 3], bytes: View<'a, B>) -> Self {
        Self { packing, shape, bytes, is_transposed: false }
    }

    pub(super) fn transpose(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }

    /// Whether the stored rows are inputs rather than outputs.
    pub fn is_transposed(&self) -> bool {
        self.is_transposed
    }

    /// The format that they were made from.
    pub fn packing(&self) -> Packing {
        self.packing
    }

    /// What [`MatmulOps::repack`](crate::contract::MatmulOps::repack) wrote.
    pub fn bytes(&self) -> View<'a, B> {
        self.bytes
    }

    /// The matrices, their rows, and the weights in a row, whether or not they are transposed.
    pub fn stored_shape(&self) -> [usize; 3] {
        self.shape
    }
}

/// Matrix `index` of `weights`, as a stack of one.
pub fn repacked_matrix<B: Device>(weights: Repacked<'_, B>, index: usize) -> Result<Repacked<'_, B>> {
    let [_, rows, inputs] = weights.shape;
    Ok(Repacked { shape: [1, rows, inputs], bytes: weights.bytes.narrow(0, index, 1)?, ..weights })
}

/// Writes `weights` in the layout of `device` into `out`, for a caller that owns the memory.
pub fn repack_into<B: MatmulOps>(device: &B, out: ViewMut<'_, B>, weights: Packed<'_, B>) -> Result<()> {
    let check = Check("repack");
    let bytes = device.repacked_bytes(weights).filter(|_| !weights.is_transposed());
    let bytes = bytes.ok_or_else(|| check.error("this device runs `weights` as they are"))?;
    let shape = [is("matrices", weights.stored_shape()[0]), is("bytes", bytes)];
    check.tensor("out", out.layout(), &[DType::U8], shape)?;
    check.that(out.layout().is_contiguous(), || "`out` is not contiguous".into())?;
    device.repack(RepackRequest { out, weights })
}

/// The `bytes` that [`repack_into`] wrote on their device, for weights of this format and stored shape.
pub fn repacked_from_bytes<B: Device>(
    packing: Packing,
    shape: [usize; 3],
    bytes: View<'_, B>,
) -> Repacked<'_, B> {
    Repacked::new(packing, shape, bytes)
}

impl<B: Device> Clone for Repacked<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B: Device> Copy for Repacked<'_, B> {}
