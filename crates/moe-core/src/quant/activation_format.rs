//! The number format of the rows that the experts multiply.

use std::fmt;

use super::weights::format_name;
use crate::contract::{Device, MatmulOps};
use crate::internal::check::Check;
use crate::{Packing, Result, Weights};

/// The format of the rows that the experts multiply by their weights. Any but the default changes the results.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ActivationFormat {
    /// The dtype of the tokens.
    #[default]
    Float,
    /// E4M3, with an f32 scale for each row and 128 columns. The weights are FP8 or MXFP4, or dense with an FP8 copy.
    ///
    /// The tokens are quantised before the first product, and the activation straight from f32 before the second.
    /// Infinity becomes NaN. The results are about 4% from those of [`Float`](Self::Float) with the same weights.
    Fp8,
    /// Signed bytes, with an f32 scale for each row and 32 columns. The weights are in any quantised format but FP8.
    ///
    /// The rows are quantised where they are for [`Fp8`](Self::Fp8), and the results are 1 to 2% from those of
    /// [`Float`](Self::Float). It is for speed on the CPU; a GPU computes the same, but more slowly than with floats.
    Int8,
}

impl ActivationFormat {
    pub(crate) fn check_device(self, device: &impl MatmulOps) -> Result<()> {
        match self {
            Self::Float => Ok(()),
            Self::Fp8 => device.check_fp8(),
            Self::Int8 => device.check_int8(),
        }
    }
}

impl fmt::Display for ActivationFormat {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Float => "float",
            Self::Fp8 => "fp8",
            Self::Int8 => "int8",
        })
    }
}

impl<B: Device> Weights<'_, B> {
    /// Refuses weights whose format FP8 rows cannot be multiplied by, in any layout.
    pub(crate) fn check_fp8_format(self, check: Check, name: &str) -> Result<()> {
        let fits = |weights: Weights<'_, B>| matches!(weights.packing(), Some(Packing::Fp8 | Packing::Mxfp4));
        check.that(self.parts().iter().all(|part| fits(part.weights)), || {
            format!("`{name}` is {}, but FP8 activations need weights in fp8 or mxfp4", format_name(self))
        })?;
        self.check_blocks_align(check, name, "FP8")
    }

    /// Refuses weights that int8 rows cannot be multiplied by.
    pub(crate) fn check_for_int8(self, check: Check, name: &str) -> Result<()> {
        let fits = |weights: Weights<'_, B>| !matches!(weights.packing(), None | Some(Packing::Fp8));
        check.that(self.parts().iter().all(|part| fits(part.weights)), || {
            format!(
                "`{name}` is {}, but int8 activations need weights in an integer or 4-bit format",
                format_name(self)
            )
        })?;
        self.check_blocks_align(check, name, "int8")
    }

    /// A block of activations must meet adjacent weights of one stored row.
    fn check_blocks_align(self, check: Check, name: &str, activations: &str) -> Result<()> {
        check.that(!self.has_column_order(), || {
            format!("`{name}` has a column order, which {activations} activations do not support")
        })?;
        check.that(!self.is_quantized_and_transposed(), || {
            format!(
                "`{name}` is transposed, but {activations} activations need each output's weights in a row"
            )
        })
    }

    /// Refuses weights that FP8 rows cannot be multiplied by as they lie.
    pub(crate) fn check_for_fp8(self, check: Check, name: &str) -> Result<()> {
        self.check_fp8_format(check, name)?;
        check.that(!self.parts().iter().any(|part| matches!(part.weights, Weights::Repacked(_))), || {
            format!(
                "`{name}` is repacked for float activations; pass the weights without `repacked`, or call \
                 `Layer::with_activation_format`, which restores them"
            )
        })
    }
}
