//! Weights that stay quantised in memory, and are decoded inside the kernels.

use crate::contract::{Device, SCALE_BLOCK};
use crate::internal::Format;
use crate::internal::check::{Check, any, is};
use crate::{Packing, Result, View};

const CHECK: Check = Check("packed");

/// Borrowed, quantised matrices. They have no gradient, but gradients pass through them.
///
/// A kernel decodes each weight to f32, and may then round it to the dtype of the rows that it multiplies. On
/// wgpu's cooperative matrices both go through f16, so values far below the largest of their row lose a little more.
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
    /// Both are contiguous. Except in FP8, the codes start a multiple of 16 bytes into their memory. The scales start
    /// on the largest power of two, up to 16, that divides the bytes of a block's scales, and those of NVFP4 on 4.
    pub fn new(
        packing: Packing,
        codes: impl Into<View<'a, B>>,
        scales: impl Into<View<'a, B>>,
    ) -> Result<Self> {
        let (codes, scales, is_fp8) = (codes.into(), scales.into(), packing == Packing::Fp8);
        let [(code_dtype, block_codes), (scale_dtype, _)] = packing.parts();
        let shape = [any("experts"), any("outputs"), any("codes")];
        let [experts, outputs, length] = CHECK.tensor("codes", codes.layout(), &[code_dtype], shape)?;
        CHECK.that(is_fp8 || length.is_multiple_of(block_codes), || {
            format!("`codes` has rows of {length} bytes, but a block of {packing} has {block_codes}")
        })?;
        let inputs = CHECK.extent(
            "the number of inputs in `codes`",
            length.saturating_mul(packing.block()) / block_codes,
        )?;
        let shares_rows = is_fp8 && scales.shape().get(1) == Some(&outputs.div_ceil(SCALE_BLOCK));
        let shape = [
            is("experts", experts),
            if shares_rows { any("blocks of outputs") } else { is("outputs", outputs) },
            is("scales", Format::of(packing).scale_row_length(inputs)),
        ];
        CHECK.tensor("scales", scales.layout(), &[scale_dtype], shape)?;
        let [code_alignment, scale_alignment] = Format::of(packing).alignment();
        for (name, view, alignment) in [("codes", codes, code_alignment), ("scales", scales, scale_alignment)]
        {
            let layout = view.layout();
            CHECK.that(layout.is_contiguous(), || {
                format!("`{name}` is {layout:?}, which is not contiguous")
            })?;
            CHECK.that(layout.byte_offset().is_multiple_of(alignment), || {
                format!(
                    "`{name}` starts at byte {}, expected a multiple of {alignment}",
                    layout.byte_offset()
                )
            })?;
        }
        Ok(Self { packing, codes, scales, is_transposed: false })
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
