//! How to load a layer.

use std::ops::Range;

use moe_core::{DType, Packing};

/// The options of [`Checkpoint::load_with`](crate::Checkpoint::load_with). By default, all is loaded as it is stored.
///
/// ```
/// # mod moekit { pub use {moe_cpu::*, moe_models as models}; }
/// # let path = "../../tests/fixtures/checkpoints/mixtral";
/// use moekit::models::{Checkpoint, LoadOptions};
/// use moekit::{Cpu, Packing, Weights};
///
/// let options = LoadOptions::new().quantize(Packing::Fp8);
/// let layer = Checkpoint::open(path)?.load_with(&Cpu::new(), 0, &options)?;
/// assert!(matches!(layer.experts().down(), Weights::Packed(_)));
/// # Ok::<(), moekit::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct LoadOptions {
    pub(super) dtype: Option<DType>,
    pub(super) experts: Option<Range<usize>>,
    pub(super) conversion: Conversion,
}

/// What becomes of the routed and the shared experts' weights.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Conversion {
    #[default]
    Keep,
    Quantize(Packing),
    Dequantize,
}

impl LoadOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The dtype of all that is not quantised: f32, f16 or bf16. An f32 router beside quantised experts stays f32.
    pub fn dtype(self, dtype: impl Into<Option<DType>>) -> Self {
        Self { dtype: dtype.into(), ..self }
    }

    /// Loads only these routed experts, as a [`Layer::shard`](moe_core::Layer::shard).
    pub fn experts(self, experts: Range<usize>) -> Self {
        Self { experts: Some(experts), ..self }
    }

    /// Quantises the routed and the shared experts, by rounding to nearest. It replaces [`dequantize`](Self::dequantize).
    ///
    /// `packing` is `Fp8`, `Q8_0`, `Int4`, `Int4G32` or `Mxfp4`. `Int4` gives `Int4G32` where 128 does not divide a
    /// row. Weights that have the format already are kept, and those of another are decoded and rounded again.
    pub fn quantize(self, packing: Packing) -> Self {
        Self { conversion: Conversion::Quantize(packing), ..self }
    }

    /// Decodes quantised experts to the [`dtype`](Self::dtype), or else the router's, so that they can be trained. It
    /// replaces [`quantize`](Self::quantize).
    pub fn dequantize(self) -> Self {
        Self { conversion: Conversion::Dequantize, ..self }
    }
}
