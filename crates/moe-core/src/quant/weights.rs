//! One matrix for each expert, dense or quantised.

use super::composite::{Part, Source, check_halves};
use crate::contract::{Device, MatmulOps};
use crate::internal::check::{Axis, Check, WIDE_FLOATS};
use crate::{Blocks, Composite, Error, ErrorKind, Packed, Packing, Repacked, Result, Tensor, View};

/// One matrix for each expert, logically `[E, outputs, inputs]` as in checkpoints.
#[derive(Debug)]
#[non_exhaustive]
pub enum Weights<'a, B: Device> {
    /// f32, f16 or bf16, with any strides. For weights stored `[E, inputs, outputs]`, transpose the view.
    Dense(View<'a, B>),
    /// Quantised, with the codes and the scales apart.
    Packed(Packed<'a, B>),
    /// Quantised, in GGUF's blocks.
    Blocks(Blocks<'a, B>),
    /// A first projection of several parts.
    Composite(Composite<'a, B>),
    /// Quantised, in the back end's own layout.
    Repacked(Repacked<'a, B>),
}

impl<'a, B: Device> Weights<'a, B> {
    /// A first projection whose gate and up matrices, each `[E, I, H]`, lie apart and may differ in format.
    ///
    /// The CPU fuses their products with the activation, as it does for one stack. On a GPU each takes a launch.
    pub fn gate_and_up(halves: &'a [Self; 2]) -> Result<Self> {
        let is_nested = halves.iter().any(|half| matches!(half, Self::Composite(_)));
        Check("gate_and_up").that(!is_nested, || "one of `halves` is itself composite".into())?;
        check_halves(*halves)?;
        Ok(Self::Composite(Composite::new(Source::Lent(halves))))
    }

    /// With inputs and outputs swapped, to carry a gradient back.
    pub fn transpose(self) -> Result<Self> {
        Ok(match self {
            Self::Dense(view) => Self::Dense(view.transpose(1, 2)?),
            Self::Packed(packed) => Self::Packed(packed.transpose()),
            Self::Blocks(blocks) => Self::Blocks(blocks.transpose()),
            Self::Composite(composite) => Self::Composite(composite.transpose()),
            Self::Repacked(repacked) => Self::Repacked(repacked.transpose()),
        })
    }

    pub(crate) fn shape(&self, check: Check, name: &str, expected: [Axis; 3]) -> Result<[usize; 3]> {
        if let Self::Dense(view) = self {
            return check.tensor(name, view.layout(), WIDE_FLOATS, expected);
        }
        let mut shape = self.stored_shape();
        shape.swap(1, 1 + usize::from(self.is_quantized_and_transposed()));
        check.extents(name, &shape, expected)
    }

    /// Dense weights must have been checked to have three axes.
    pub(crate) fn stored_shape(&self) -> [usize; 3] {
        match self {
            Self::Dense(view) => [0, 1, 2].map(|axis| view.shape()[axis]),
            Self::Packed(packed) => packed.stored_shape(),
            Self::Blocks(blocks) => blocks.stored_shape(),
            Self::Composite(composite) => composite.stored_shape(),
            Self::Repacked(repacked) => repacked.stored_shape(),
        }
    }

    pub(crate) fn is_quantized_and_transposed(&self) -> bool {
        match self {
            Self::Dense(_) => false,
            Self::Packed(packed) => packed.is_transposed(),
            Self::Blocks(blocks) => blocks.is_transposed(),
            Self::Composite(composite) => composite.is_transposed(),
            Self::Repacked(repacked) => repacked.is_transposed(),
        }
    }

    pub(crate) fn dense(self) -> Option<View<'a, B>> {
        if let Self::Dense(view) = self { Some(view) } else { None }
    }

    /// The format of one stack of quantised matrices.
    pub(super) fn packing(self) -> Option<Packing> {
        match self {
            Self::Dense(_) | Self::Composite(_) => None,
            Self::Packed(packed) => Some(packed.packing()),
            Self::Blocks(blocks) => Some(blocks.packing()),
            Self::Repacked(repacked) => Some(repacked.packing()),
        }
    }

    pub(crate) fn has_column_order(self) -> bool {
        matches!(self, Self::Composite(composite) if composite.has_order())
    }

    pub(crate) fn parts(self) -> Vec<Part<'a, B>> {
        if let Self::Composite(composite) = self {
            composite.parts()
        } else {
            vec![Part { weights: self, order: None }]
        }
    }

    fn for_each_view(self, visit: &mut dyn FnMut(View<'a, B>) -> Result<()>) -> Result<()> {
        match self {
            Self::Dense(view) => visit(view),
            Self::Packed(packed) => visit(packed.codes()).and_then(|()| visit(packed.scales())),
            Self::Blocks(blocks) => visit(blocks.bytes()),
            Self::Repacked(repacked) => visit(repacked.bytes()),
            Self::Composite(composite) => {
                composite.parts().into_iter().try_for_each(|Part { weights, order }| {
                    weights.for_each_view(visit).and_then(|()| order.map_or(Ok(()), &mut *visit))
                })
            }
        }
    }

    fn has_blocks(self) -> bool {
        match self {
            Self::Dense(_) | Self::Packed(_) | Self::Repacked(_) => false,
            Self::Blocks(_) => true,
            Self::Composite(composite) => composite.parts().iter().any(|part| part.weights.has_blocks()),
        }
    }
}

impl<B: MatmulOps> Weights<'_, B> {
    /// Refuses weights that `device` cannot use, before an op of several steps has taken any.
    pub(crate) fn check_device(self, device: &B, op: &'static str, name: &str) -> Result<()> {
        if self.has_blocks() && !device.reads_blocks() {
            let message =
                format!("`{name}` is in GGUF's blocks, which this back end does not read; use `Packed`");
            return Err(Error::new(ErrorKind::Unsupported, op, message));
        }
        self.for_each_view(&mut |view| device.check_memory(op, name, view.memory()))
    }
}

/// Every tensor that `weights` are stored in.
pub fn stored_views<B: Device>(weights: Weights<'_, B>) -> Vec<View<'_, B>> {
    let mut views = Vec::new();
    let listed = weights.for_each_view(&mut |view| {
        views.push(view);
        Ok(())
    });
    listed.expect("listing cannot fail");
    views
}

/// The dtype or the format of `weights`, in words. Halves that differ give `q4_k + q5_k`.
pub fn format_name<B: Device>(weights: Weights<'_, B>) -> String {
    match weights {
        Weights::Dense(view) => view.dtype().to_string(),
        Weights::Packed(packed) => packed.packing().to_string(),
        Weights::Blocks(blocks) => blocks.packing().to_string(),
        Weights::Repacked(repacked) => repacked.packing().to_string(),
        Weights::Composite(composite) => {
            let mut names = Vec::from_iter(composite.parts().iter().map(|part| format_name(part.weights)));
            names.dedup();
            names.join(" + ")
        }
    }
}

impl<'a, B: Device> From<Blocks<'a, B>> for Weights<'a, B> {
    fn from(blocks: Blocks<'a, B>) -> Self {
        Self::Blocks(blocks)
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
