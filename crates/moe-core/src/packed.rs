//! Weights that stay quantised in memory, and are decoded inside the kernels.

use std::fmt;

use crate::check::{Check, any, is};
use crate::contract::{Device, SCALE_BLOCK};
use crate::{DType, Result, View};

const CHECK: Check = Check("packed");

/// A format of quantised weights. Each row of a matrix is cut into blocks, which have *codes* and *scales*.
///
/// | Packing | Inputs in a block | Its codes | Its scales |
/// |---|---|---|---|
/// | `Fp8` | 128; the last may be short | 128 f8e4m3 | one f32 |
/// | `Mxfp4` | 32 | 16 u8 | one u8 |
/// | `Q8_0` | 32 | 32 u8 | one f16 |
/// | `Q4K` | 256 | 128 u8 | 16 u8 |
/// | `Q6K` | 256 | 208 u8 | one f16 |
///
/// GGUF keeps both in one block. Here they are apart, so that the codes are aligned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Packing {
    /// `code * scale`. The scales may also have one row for each 128 rows of codes.
    Fp8,
    /// `code * 2^(scale - 127)`, with E2M1 codes in order, low nibble first. A scale above 240 may give no finite value.
    Mxfp4,
    /// GGUF's `Q8_0`: the codes are a block's `qs`, and the scale is its `d`.
    Q8_0,
    /// GGUF's `Q4_K`: the codes are a block's `qs`, and the scales are the 16 bytes before them.
    Q4K,
    /// GGUF's `Q6_K`: the codes are a block's `ql`, `qh` and `scales`, and the scale is its `d`.
    Q6K,
}

impl Packing {
    /// The inputs in a block.
    #[inline]
    pub const fn block(self) -> usize {
        match self {
            Self::Fp8 => SCALE_BLOCK,
            Self::Mxfp4 | Self::Q8_0 => 32,
            Self::Q4K | Self::Q6K => 256,
        }
    }

    /// The dtype of the codes and how many a block has, and the same for the scales.
    #[inline]
    pub const fn parts(self) -> [(DType, usize); 2] {
        match self {
            Self::Fp8 => [(DType::F8E4M3, SCALE_BLOCK), (DType::F32, 1)],
            Self::Mxfp4 => [(DType::U8, 16), (DType::U8, 1)],
            Self::Q8_0 => [(DType::U8, 32), (DType::F16, 1)],
            Self::Q4K => [(DType::U8, 128), (DType::U8, 16)],
            Self::Q6K => [(DType::U8, 208), (DType::F16, 1)],
        }
    }
}

impl fmt::Display for Packing {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Fp8 => "fp8",
            Self::Mxfp4 => "mxfp4",
            Self::Q8_0 => "q8_0",
            Self::Q4K => "q4_k",
            Self::Q6K => "q6_k",
        })
    }
}

/// Borrowed, quantised matrices. They have no gradient, but gradients pass through them.
///
/// A kernel decodes each weight to f32, and may then round it to the dtype of the rows that it multiplies.
///
/// ```
/// # use moe_cpu as moekit;
/// use moekit::{Cpu, Groups, Packed, Packing, Tensor, f16};
///
/// let device = Cpu::new();
/// let codes = Tensor::from_slice(&device, &[3u8; 32], &[1, 1, 32])?;
/// let scales = Tensor::from_slice(&device, &[f16::from_f32(0.5)], &[1, 1, 1])?;
/// let weights = Packed::new(Packing::Q8_0, &codes, &scales)?;
/// let x = Tensor::from_slice(&device, &[1.0f32; 32], &[1, 32])?;
/// let y = moekit::grouped_matmul(&device, &x, weights, &Groups::from_sizes(&device, &[1], 1)?)?;
/// assert_eq!(y.to_vec::<f32>()?, [48.0]);
/// # Ok::<(), moekit::Error>(())
/// ```
#[derive(Debug)]
pub struct Packed<'a, B: Device> {
    packing: Packing,
    codes: View<'a, B>,
    scales: View<'a, B>,
    is_transposed: bool,
}

impl<'a, B: Device> Packed<'a, B> {
    /// `codes` is `[E, outputs, codes of a row]` and `scales` is `[E, outputs, scales of a row]`: see [`Packing`].
    ///
    /// Both are contiguous. Except in FP8, the codes start a multiple of 16 bytes into their memory, and so do the
    /// scales of `Q4K`.
    pub fn new(
        packing: Packing,
        codes: impl Into<View<'a, B>>,
        scales: impl Into<View<'a, B>>,
    ) -> Result<Self> {
        let (codes, scales, is_fp8) = (codes.into(), scales.into(), packing == Packing::Fp8);
        let [(of_codes, block_codes), (of_scales, block_scales)] = packing.parts();
        let shape = [any("experts"), any("outputs"), any("codes")];
        let [experts, outputs, length] = CHECK.tensor("codes", codes.layout(), &[of_codes], shape)?;
        CHECK.that(is_fp8 || length.is_multiple_of(block_codes), || {
            format!("`codes` has rows of {length} bytes, but a block of {packing} has {block_codes}")
        })?;
        let shares_rows = is_fp8 && scales.shape().get(1) == Some(&outputs.div_ceil(SCALE_BLOCK));
        let shape = [
            is("experts", experts),
            if shares_rows { any("blocks of outputs") } else { is("outputs", outputs) },
            is("scales", length.div_ceil(block_codes) * block_scales),
        ];
        CHECK.tensor("scales", scales.layout(), &[of_scales], shape)?;
        for (name, view, is_aligned) in
            [("codes", codes, !is_fp8), ("scales", scales, packing == Packing::Q4K)]
        {
            let layout = view.layout();
            CHECK.that(layout.is_contiguous(), || {
                format!("`{name}` is {layout:?}, which is not contiguous")
            })?;
            CHECK.that(!is_aligned || layout.byte_offset().is_multiple_of(16), || {
                format!("`{name}` starts at byte {}, expected a multiple of 16", layout.byte_offset())
            })?;
        }
        let packed = Self { packing, codes, scales, is_transposed: false };
        CHECK.extent("the number of inputs in `codes`", packed.stored_shape()[2])?;
        Ok(packed)
    }

    /// The same matrices with inputs and outputs swapped, to carry a gradient back.
    #[must_use]
    pub fn transpose(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }

    /// Whether the stored rows are inputs rather than outputs.
    pub fn is_transposed(&self) -> bool {
        self.is_transposed
    }

    /// The format.
    pub fn packing(&self) -> Packing {
        self.packing
    }

    /// The codes, as they were given.
    pub fn codes(&self) -> View<'a, B> {
        self.codes
    }

    /// The scales, as they were given.
    pub fn scales(&self) -> View<'a, B> {
        self.scales
    }

    /// The rows of codes that share a row of scales: 1 or 128.
    pub fn rows_per_scale(&self) -> usize {
        if self.scales.shape()[1] == self.codes.shape()[1] { 1 } else { SCALE_BLOCK }
    }

    /// The matrices, their rows, and the weights in a row, whether or not they are transposed.
    pub fn stored_shape(&self) -> [usize; 3] {
        let (shape, [(_, block_codes), _]) = (self.codes.shape(), self.packing.parts());
        [shape[0], shape[1], shape[2].saturating_mul(self.packing.block()) / block_codes]
    }
}

impl<B: Device> Clone for Packed<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B: Device> Copy for Packed<'_, B> {}
