//! Quantised weights as GGUF stores them, for a back end that can use them where they lie.

use crate::contract::Device;
use crate::internal::check::{Check, any};
use crate::internal::{Format, GgufOrder};
use crate::{DType, Packing, Result, View};

const CHECK: Check = Check("blocks");

/// Borrowed matrices of GGUF's blocks, each with its codes and scales together, at any alignment.
///
/// The CPU runs them without a copy, so they can lie in a read-only mapping of a file that is larger than memory. The
/// GPU back ends refuse them, and take [`Packed`](crate::Packed) weights instead.
///
/// ```
/// # use moe_cpu as moekit;
/// use moekit::{Blocks, Cpu, Groups, Packing, Tensor, View, f16};
///
/// let block = [&f16::from_f32(0.5).to_le_bytes()[..], &[3; 32]].concat();
/// let weights = Blocks::new(Packing::Q8_0, View::from_slice(&block, &[1, 1, 34])?)?;
/// let device = Cpu::new();
/// let x = Tensor::from_slice(&device, &[1.0f32; 32], &[1, 32])?;
/// let y = moekit::grouped_matmul(&device, &x, weights, &Groups::from_sizes(&device, &[1], 1)?)?;
/// assert_eq!(y.to_vec::<f32>()?, [48.0]);
/// # Ok::<(), moekit::Error>(())
/// ```
#[derive(Debug)]
pub struct Blocks<'a, B: Device> {
    packing: Packing,
    bytes: View<'a, B>,
    is_transposed: bool,
}

impl<'a, B: Device> Blocks<'a, B> {
    /// `bytes` is contiguous u8 `[E, outputs, bytes of a row]`, and `packing` is a format that GGUF has.
    pub fn new(packing: Packing, bytes: impl Into<View<'a, B>>) -> Result<Self> {
        let (bytes, format) = (bytes.into(), Format::of(packing));
        CHECK.that(format.row().gguf.is_some(), || {
            format!("`packing` is {packing}, which GGUF does not have")
        })?;
        let shape = [any("experts"), any("outputs"), any("bytes")];
        let [_, _, length] = CHECK.tensor("bytes", bytes.layout(), &[DType::U8], shape)?;
        CHECK.that(length.is_multiple_of(format.block_bytes()), || {
            format!(
                "`bytes` has rows of {length} bytes, but a block of {packing} has {}",
                format.block_bytes()
            )
        })?;
        CHECK.that(bytes.layout().is_contiguous(), || {
            format!("`bytes` is {:?}, which is not contiguous", bytes.layout())
        })?;
        let blocks = Self { packing, bytes, is_transposed: false };
        CHECK.extent("the number of inputs in `bytes`", blocks.stored_shape()[2])?;
        Ok(blocks)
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

    /// The blocks, as they were given.
    pub fn bytes(&self) -> View<'a, B> {
        self.bytes
    }

    /// The matrices, their rows, and the weights in a row, whether or not they are transposed.
    pub fn stored_shape(&self) -> [usize; 3] {
        let (shape, format) = (self.bytes.shape(), Format::of(self.packing));
        [shape[0], shape[1], (shape[2] / format.block_bytes()).saturating_mul(format.block())]
    }
}

impl<B: Device> Clone for Blocks<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B: Device> Copy for Blocks<'_, B> {}

/// The codes and the scales of `blocks`, which are of a format that GGUF has.
pub fn gguf_planes(format: Format, blocks: &[u8]) -> [Vec<u8>; 2] {
    let order = format.row().gguf.expect("only GGUF's formats come in blocks").order;
    let (code_bytes, scale_bytes) = (format.code_bytes(), format.scale_bytes());
    let (mut codes, mut scales) = (Vec::with_capacity(blocks.len()), Vec::new());
    for block in blocks.chunks_exact(code_bytes + scale_bytes) {
        match order {
            GgufOrder::ScalesFirst => {
                scales.extend(&block[..scale_bytes]);
                codes.extend(&block[scale_bytes..]);
            }
            GgufOrder::ScalesLast => {
                codes.extend(&block[..code_bytes]);
                scales.extend(&block[code_bytes..]);
            }
            GgufOrder::SplitNibbles => {
                scales.extend(&block[..scale_bytes]);
                codes.extend(block[scale_bytes..].chunks(2).map(|two| two[0] & 0x0f | two[1] << 4));
                codes.extend(block[scale_bytes..].chunks(2).map(|two| two[0] >> 4 | two[1] & 0xf0));
            }
        }
    }
    [codes, scales]
}
