//! The matmul contract.

use std::ops::Range;

use super::{Device, Int8MatmulRequest, QuantizeWeightsRequest, ScaledMatmulRequest, UnpackRequest};
use crate::{Error, ErrorKind, Groups, OutputMode, Packed, Result, Routing, View, ViewMut, Weights};

/// Products and sums over groups of rows. All their tensors are f32, f16 or bf16, each as it likes.
pub trait MatmulOps: Device {
    /// See [`grouped_matmul_into`](crate::grouped_matmul_into).
    fn grouped_matmul(&self, request: MatmulRequest<'_, Self>) -> Result<()>;

    /// See [`weight_gradient_into`](crate::weight_gradient_into).
    fn weight_gradient(&self, request: WeightGradientRequest<'_, Self>) -> Result<()>;

    /// See [`bias_gradient_into`](crate::bias_gradient_into).
    fn bias_gradient(&self, request: BiasGradientRequest<'_, Self>) -> Result<()>;

    /// Whether this back end takes [`Weights::Blocks`]. If not, the core refuses them.
    fn reads_blocks(&self) -> bool {
        false
    }

    /// See [`dequantize`](crate::dequantize), which is unsupported without this.
    fn dequantize(&self, request: DequantizeRequest<'_, Self>) -> Result<()> {
        let _ = request;
        Err(Error::new(ErrorKind::Unsupported, "dequantize", "this back end does not have it"))
    }

    /// The bytes that each matrix of `weights` takes in this back end's own layout, or `None` if it runs them as they are.
    fn repacked_bytes(&self, _weights: Packed<'_, Self>) -> Option<usize> {
        None
    }

    /// Writes that layout. Only a back end that has this is ever given [`Weights::Repacked`].
    fn repack(&self, request: RepackRequest<'_, Self>) -> Result<()> {
        let _ = request;
        Err(Error::new(ErrorKind::Unsupported, "repack", "this back end does not have it"))
    }

    /// The inverse of [`repack`](Self::repack), for a layer that turns to FP8 activations.
    fn unpack(&self, request: UnpackRequest<'_, Self>) -> Result<()> {
        let _ = request;
        Err(Error::new(ErrorKind::Unsupported, "unpack", "this back end does not have it"))
    }

    /// Whether this device can multiply FP8 rows, and why not. The core asks before it writes anything.
    ///
    /// A back end that agrees has [`scaled_matmul`](Self::scaled_matmul), [`quantize_weights`](Self::quantize_weights)
    /// and [`quantize_rows`](super::ExpertsOps::quantize_rows).
    fn check_fp8(&self) -> Result<()> {
        Err(Error::new(ErrorKind::Unsupported, "fp8", "this back end does not have FP8 activations"))
    }

    /// See [`scaled_matmul_into`](crate::scaled_matmul_into).
    fn scaled_matmul(&self, request: ScaledMatmulRequest<'_, Self>) -> Result<()> {
        let _ = request;
        Err(Error::new(ErrorKind::Unsupported, "scaled_matmul", "this back end does not have it"))
    }

    /// See [`quantize_weights_into`](crate::quantize_weights_into).
    fn quantize_weights(&self, request: QuantizeWeightsRequest<'_, Self>) -> Result<()> {
        let _ = request;
        Err(Error::new(ErrorKind::Unsupported, "quantize_weights", "this back end does not have it"))
    }

    /// Whether this back end has [`int8_matmul`](Self::int8_matmul). The core asks before it writes anything.
    fn check_int8(&self) -> Result<()> {
        Err(Error::new(ErrorKind::Unsupported, "int8", "this back end does not have int8 activations"))
    }

    /// [`grouped_matmul`](Self::grouped_matmul) with the rows of `x` rounded to [int8](crate::ActivationFormat::Int8).
    fn int8_matmul(&self, request: Int8MatmulRequest<'_, Self>) -> Result<()> {
        let _ = request;
        Err(Error::new(ErrorKind::Unsupported, "int8_matmul", "this back end does not have it"))
    }

    /// `out[r, j] = x[r, order[g, j]]` for each row `r` of each group `g`. Other rows are left alone.
    ///
    /// Weights with a [column order](crate::OwnedWeights::with_column_order) are unsupported without this.
    fn reorder_columns(&self, request: ReorderRequest<'_, Self>) -> Result<()> {
        let _ = request;
        Err(Error::new(
            ErrorKind::Unsupported,
            "experts",
            "this back end does not take weights with a column order",
        ))
    }
}

/// The groups of a request's rows, and where its first input keeps those rows.
pub enum Runs<'a, B: Device> {
    /// The input has the groups' rows.
    Groups(&'a Groups<B>),
    /// The groups are the routing's. The input has a row for each token, and a row reads that of its pair.
    Gathered(&'a Routing<B>),
    /// The input's rows are cut into groups of `ceil(rows / count)`, so the last may be short or empty.
    Even {
        /// The input's height.
        rows: usize,
        /// The number of groups, at least one.
        count: usize,
    },
}

impl<B: Device> Runs<'_, B> {
    /// The number of groups.
    pub fn count(&self) -> usize {
        match self {
            Self::Groups(groups) => groups.count(),
            Self::Gathered(routing) => routing.groups().count(),
            Self::Even { count, .. } => *count,
        }
    }
}

impl<B: Device> Clone for Runs<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B: Device> Copy for Runs<'_, B> {}

/// The arguments of [`MatmulOps::grouped_matmul`].
#[non_exhaustive]
pub struct MatmulRequest<'a, B: Device> {
    /// Output: `[rows, outputs]`.
    pub out: ViewMut<'a, B>,
    /// `[rows, inputs]`, or `[T, inputs]` if it is gathered.
    pub x: View<'a, B>,
    /// `[matrices, outputs, inputs]`, and never composite.
    pub weights: Weights<'a, B>,
    /// The groups, and the rows of `x`.
    pub runs: Runs<'a, B>,
    /// The groups that take part, one for each matrix.
    pub local: Range<usize>,
    /// `[matrices, outputs]`.
    pub bias: Option<View<'a, B>>,
    /// What becomes of the output's old values.
    pub mode: OutputMode,
}

impl<'a, B: Device> MatmulRequest<'a, B> {
    /// A product of all the groups, which leaves other rows alone.
    pub(crate) fn new(
        out: ViewMut<'a, B>,
        x: View<'a, B>,
        weights: Weights<'a, B>,
        runs: Runs<'a, B>,
    ) -> Self {
        Self { out, x, weights, runs, local: 0..runs.count(), bias: None, mode: OutputMode::ReplaceLocal }
    }

    /// With one `weight`, `[outputs, inputs]`, for all rows.
    pub(crate) fn linear(out: ViewMut<'a, B>, x: View<'a, B>, weight: View<'a, B>) -> Result<Self> {
        let weights = Weights::Dense(weight.broadcast(&[1, weight.shape()[0], weight.shape()[1]])?);
        Ok(Self::new(out, x, weights, Runs::Even { rows: x.shape()[0], count: 1 }))
    }
}

/// The arguments of [`MatmulOps::weight_gradient`].
#[non_exhaustive]
pub struct WeightGradientRequest<'a, B: Device> {
    /// Output: `[matrices, outputs, inputs]`.
    pub out: ViewMut<'a, B>,
    /// `[rows, outputs]`, or `[T, outputs]` if it is gathered.
    pub gradient: View<'a, B>,
    /// `[rows, inputs]`.
    pub x: View<'a, B>,
    /// The groups that the matrices sum over, and the rows of `gradient`.
    pub runs: Runs<'a, B>,
    /// The groups that take part, one for each matrix.
    pub local: Range<usize>,
    /// Whether results are added to the output's old values.
    pub add: bool,
}

impl<'a, B: Device> WeightGradientRequest<'a, B> {
    pub(crate) fn new(
        out: ViewMut<'a, B>,
        [gradient, x]: [View<'a, B>; 2],
        runs: Runs<'a, B>,
        add: bool,
    ) -> Self {
        Self { out, gradient, x, runs, local: 0..runs.count(), add }
    }
}

/// The arguments of [`MatmulOps::bias_gradient`].
#[non_exhaustive]
pub struct BiasGradientRequest<'a, B: Device> {
    /// Output: `[matrices, outputs]`.
    pub out: ViewMut<'a, B>,
    /// `[rows, outputs]`, or `[T, outputs]` if it is gathered.
    pub gradient: View<'a, B>,
    /// `[T, K]`, only with gathered rows: each is multiplied by its pair's weight.
    pub weights: Option<View<'a, B>>,
    /// The groups to sum, and the rows of `gradient`.
    pub runs: Runs<'a, B>,
    /// The groups that take part, one for each row of the output.
    pub local: Range<usize>,
    /// Whether results are added to the output's old values.
    pub add: bool,
}

impl<'a, B: Device> BiasGradientRequest<'a, B> {
    pub(crate) fn new(out: ViewMut<'a, B>, gradient: View<'a, B>, runs: Runs<'a, B>, add: bool) -> Self {
        Self { out, gradient, weights: None, runs, local: 0..runs.count(), add }
    }
}

/// The arguments of [`MatmulOps::dequantize`].
#[non_exhaustive]
pub struct DequantizeRequest<'a, B: Device> {
    /// Output: `[matrices, outputs, inputs]`, not empty. Each matrix is contiguous.
    pub out: ViewMut<'a, B>,
    /// Quantised weights, which are neither composite nor transposed.
    pub weights: Weights<'a, B>,
}

/// The arguments of [`MatmulOps::repack`].
#[non_exhaustive]
pub struct RepackRequest<'a, B: Device> {
    /// Output: new, contiguous u8 `[matrices, bytes]`. A matrix must be usable without the others.
    pub out: ViewMut<'a, B>,
    /// They are not transposed.
    pub weights: Packed<'a, B>,
}

/// The arguments of [`MatmulOps::reorder_columns`].
#[non_exhaustive]
pub struct ReorderRequest<'a, B: Device> {
    /// Output: `[rows, columns]`, in the dtype of `x`.
    pub out: ViewMut<'a, B>,
    /// `[rows, columns]`, or `[T, columns]` if it is gathered.
    pub x: View<'a, B>,
    /// Contiguous i32 `[groups, columns]`. Each row is a permutation, and can be trusted.
    pub order: View<'a, B>,
    /// The groups, and the rows of `x`.
    pub runs: Runs<'a, B>,
    /// Whether results are added to the output's old values.
    pub add: bool,
}
