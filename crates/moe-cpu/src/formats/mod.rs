//! Quantised weights. Each format has one file, named after it, with its [`Decoder`] and any hand-tuned GEMV.
//!
//! The core's table lists the formats, so this crate keeps no list of its own. To keep builds short, only five small
//! loops are compiled for each format. Two decode blocks into a buffer, as floats and as integers. The others are the
//! GEMV and the transposed GEMV for a single token, and the int8 GEMV. Most 4-bit formats have a sixth, for their
//! [`interleaved`] layout.

mod block;
mod codebook;
mod codes;
mod integers;
pub(crate) mod interleaved;
mod matrix;
mod strip;

use moe_core::internal::{Format, GgufBlock, GgufOrder, for_each_format};

use crate::gemv::Task;
use crate::int8::across_rows::AcrossRowsKernel;
use crate::int8::{SpansKernel, multiply_spans};
use crate::simd::byte_dot::ByteDot;
use crate::simd::{Portable, Simd, outlined};
use crate::{Cpu, gemv};
pub(crate) use block::{Block, Blocks, block_bytes, block_length, unrolls};
use codes::Codes;
pub(crate) use codes::{SCALE_GROUP, SUB_BLOCK, SubBlock};
pub(crate) use integers::{Integers, SPAN, Unpacked, unpack_span};
use integers::{Unpacker, unpack};
pub(crate) use matrix::QuantizedMatrix;
use strip::Strip;

/// The most weights in a block of any format.
pub(crate) const MAX_BLOCK: usize = 256;
/// The most bytes of codes in a block of any format.
const MAX_CODE_BYTES: usize = 256;
/// The same for scales.
const MAX_SCALE_BYTES: usize = 16;

/// Computes a task of a GEMV if the kernel suits the processor and the tokens, and says whether it did.
///
/// # Safety
/// No other thread may use the tile's part of the output.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(crate) type TunedGemv = unsafe fn(&Cpu, &Task<'_>, &mut [f32]) -> bool;

/// The bit layout of one format. Only the first two constants and [`decode`](Self::decode) are required.
pub(crate) trait Decoder: Copy {
    const FORMAT: Format;
    const INTEGERS: Integers;

    /// Whether the GEMV decodes in registers for several tokens, as it always does for one. That compiles three more
    /// loops for each instruction set, and spares the weights a trip through a buffer.
    const FUSES_SEVERAL_TOKENS: bool = false;

    /// Whether the loop over a block's sub-blocks is written out, so that the decoder's shifts and masks are constants.
    /// That costs compile time, and gains little if the codes are looked up one by one.
    const UNROLLS: bool = true;

    /// Whether this decoder is for GGUF's blocks of a format whose planes have the nibbles in another order.
    const SPLITS_NIBBLES: bool = false;

    /// Whether [`span_factors`](Self::span_factors) exists.
    const HAS_SPAN_FACTORS: bool = false;

    /// A hand-tuned GEMV for bf16 tokens, and a transposed one for any.
    #[cfg(target_arch = "x86_64")]
    const AVX512_BF16_GEMV: Option<TunedGemv> = None;

    /// A hand-tuned GEMV, and a transposed one, for the instruction sets with eight lanes.
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    const AVX2_NEON_GEMV: Option<TunedGemv> = None;

    /// A hand-tuned GEMV for int8 activations.
    fn tuned_int8_gemv<B: ByteDot>() -> Option<AcrossRowsKernel<B>> {
        None
    }

    /// The same for [`interleaved`] weights. Only a format that has one is given that layout.
    fn interleaved_gemv<B: ByteDot>() -> Option<AcrossRowsKernel<B>> {
        None
    }

    /// The codes, scales and offsets of the weights of `block` from `index * SUB_BLOCK` on.
    ///
    /// Mark it `inline(always)`. Then the range of `index` and the lengths of the block's bytes are known, so bounds
    /// checks cost nothing, and loops over the 32 codes vectorise.
    fn decode<S: Simd>(simd: S, block: Block<'_>, index: usize) -> SubBlock<S, impl Codes>;

    /// The scales and the offsets of the [integers](Codes::to_integers) of a [`SPAN`], with a group in each lane from
    /// `group` on. That is faster than taking them from each sub-block.
    ///
    /// # Safety
    /// The span must be readable.
    unsafe fn span_factors<S: Simd>(_simd: S, _blocks: Blocks, _group: usize) -> [S::Vector; 2] {
        unreachable!("callers check `HAS_SPAN_FACTORS`")
    }
}

/// An instance of [`dequantize`].
type Dequantizer<S> = unsafe fn(S, Blocks, usize, *mut u8);

macro_rules! decoders {
    ($($variant:ident $name:ident),*) => {
        $(
            mod $name;

            const _: () = {
                let format = <$name::$variant as Decoder>::FORMAT;
                let ([codes, scales], block) = (block_bytes(format), block_length(format));
                assert!(matches!(format, Format::$variant) && block.is_power_of_two() && block <= MAX_BLOCK);
                assert!(codes <= MAX_CODE_BYTES && scales <= MAX_SCALE_BYTES);
                // The scales of a short last block are read whole, so padding must make up for any that are missing.
                assert!(format.block() == block || format.scale_header_bytes() >= scales);
                // Only MXFP4 has a second decoder.
                let is_split = matches!(format.row().gguf, Some(GgufBlock { order: GgufOrder::SplitNibbles, .. }));
                assert!(is_split == matches!(format, Format::Mxfp4));
            };
        )*

        fn dequantizer<S: Simd, const BF16: bool>(weights: &QuantizedMatrix<'_>) -> Dequantizer<S> {
            match weights.format() {
                Format::Mxfp4 if weights.splits_nibbles() => dequantize::<S, mxfp4::GgufMxfp4, BF16>,
                $(Format::$variant => dequantize::<S, $name::$variant, BF16>,)*
            }
        }

        fn unpacker<S: Simd>(weights: &QuantizedMatrix<'_>) -> Unpacker<S> {
            match weights.format() {
                Format::Mxfp4 if weights.splits_nibbles() => unpack::<S, mxfp4::GgufMxfp4>,
                $(Format::$variant => unpack::<S, $name::$variant>,)*
            }
        }

        /// The int8 GEMV for whole spans of these weights.
        pub(crate) fn int8_gemv<B: ByteDot>(weights: &QuantizedMatrix<'_>) -> SpansKernel<B> {
            match weights.format() {
                Format::Mxfp4 if weights.splits_nibbles() => multiply_spans::<B, mxfp4::GgufMxfp4>,
                $(Format::$variant => multiply_spans::<B, $name::$variant>,)*
            }
        }

        fn interleaved_gemv<B: ByteDot>(format: Format) -> Option<AcrossRowsKernel<B>> {
            match format {
                $(Format::$variant => <$name::$variant as Decoder>::interleaved_gemv(),)*
            }
        }

        /// The hand-tuned int8 GEMV for the format and the layout of these weights.
        pub(crate) fn tuned_int8_gemv<B: ByteDot>(weights: &QuantizedMatrix<'_>) -> Option<AcrossRowsKernel<B>> {
            match weights.format() {
                format if weights.is_interleaved() => interleaved_gemv(format),
                $(Format::$variant => <$name::$variant as Decoder>::tuned_int8_gemv(),)*
            }
        }

        const fn integers(format: Format) -> Integers {
            match format {
                $(Format::$variant => <$name::$variant as Decoder>::INTEGERS,)*
            }
        }

        /// Computes a `task` of a GEMV whose weights are stored as `weights` are.
        ///
        /// # Safety
        /// No other thread may use the tile's part of the output.
        pub(crate) unsafe fn compute_gemv(
            weights: &QuantizedMatrix<'_>,
            cpu: &Cpu,
            task: &Task<'_>,
            buffer: &mut [f32],
        ) {
            match weights.format() {
                // SAFETY: the caller's promise.
                Format::Mxfp4 if weights.splits_nibbles() => unsafe {
                    gemv::quantized::compute::<mxfp4::GgufMxfp4>(cpu, task, buffer)
                },
                // SAFETY: the caller's promise.
                $(Format::$variant => unsafe {
                    gemv::quantized::compute::<$name::$variant>(cpu, task, buffer)
                },)*
            }
        }
    };
}

for_each_format!(decoders);

fn can_interleave(format: Format) -> bool {
    interleaved_gemv::<Portable>(format).is_some()
}

/// Stores the weights of `count` whole blocks as f32, or with `BF16` rounded to that.
///
/// # Safety
/// The blocks must be readable, and `to` must have room for their weights.
unsafe fn dequantize<S: Simd, D: Decoder, const BF16: bool>(
    simd: S,
    blocks: Blocks,
    count: usize,
    to: *mut u8,
) {
    outlined!(
        simd,
        for index in 0..count {
            // SAFETY: the caller's promise.
            let block = unsafe { blocks.skip(index).first::<D>() };
            block.for_each_vector::<S, D>(
                simd,
                #[inline(always)]
                |within, weights| {
                    let column = index * const { block_length(D::FORMAT) } + within;
                    // SAFETY: the caller's promise, and the vector lies inside the block.
                    unsafe {
                        match BF16 {
                            true => simd.store_bf16(to.cast::<u16>().add(column), weights),
                            false => simd.store(to.cast::<f32>().add(column), weights),
                        }
                    }
                },
            );
        }
    );
}
