//! Quantised weights. Each format has one file, named after it, with its [`Decoder`] and any hand-tuned GEMV.
//!
//! The core's table lists the formats, so this crate keeps no list of its own. To keep builds short, only two small
//! loops are compiled for each format: one dequantises blocks into a buffer, and one is the GEMV for a single token.

mod block;
mod codes;
mod matrix;

use moe_core::internal::{Format, for_each_format};

use crate::gemm::{Product, Tile};
use crate::simd::{Simd, outlined};
use crate::{Cpu, gemv};
pub(crate) use block::{Block, Blocks};
use codes::Codes;
pub(crate) use codes::{SUB_BLOCK, SubBlock};
pub(crate) use matrix::QuantizedMatrix;

/// The most weights in a block of any format.
const MAX_BLOCK: usize = 256;
/// The most bytes of codes in a block of any format.
const MAX_CODE_BYTES: usize = 256;

/// Computes a tile of a GEMV if the kernel suits the processor and the tokens, and says whether it did.
///
/// No other thread may use the tile's part of the output.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(crate) type TunedGemv = unsafe fn(&Cpu, &Product<'_>, &Tile, &mut [f32]) -> bool;

/// The bit layout of one format. Only [`FORMAT`](Self::FORMAT) and [`decode`](Self::decode) are required.
pub(crate) trait Decoder: Copy {
    const FORMAT: Format;

    /// Whether the GEMV decodes in registers for several tokens, as it always does for one. That compiles three more
    /// loops for each instruction set, and spares the weights a trip through a buffer.
    const FUSES_SEVERAL_TOKENS: bool = false;

    /// A hand-tuned GEMV for bf16 tokens.
    #[cfg(target_arch = "x86_64")]
    const AVX512_BF16_GEMV: Option<TunedGemv> = None;

    /// A hand-tuned GEMV for the instruction sets with eight lanes.
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    const AVX2_NEON_GEMV: Option<TunedGemv> = None;

    /// The codes, scales and offsets of the weights of `block` from `index * SUB_BLOCK` on.
    ///
    /// Mark it `inline(always)`. Then `index` and the lengths of the block's bytes are constants, so shifts and bounds
    /// checks cost nothing, and loops over the 32 codes vectorise.
    fn decode<S: Simd>(simd: S, block: Block<'_>, index: usize) -> SubBlock<S, impl Codes>;
}

/// An instance of [`dequantize`].
type Dequantizer<S> = unsafe fn(S, Blocks, usize, *mut u8);

macro_rules! decoders {
    ($($variant:ident $name:ident),*) => {
        $(
            mod $name;

            const _: () = {
                let format = <$name::$variant as Decoder>::FORMAT;
                assert!(matches!(format, Format::$variant) && format.code_bytes() <= MAX_CODE_BYTES);
                let block = format.block();
                assert!(block.is_power_of_two() && block >= SUB_BLOCK && block <= MAX_BLOCK);
            };
        )*

        fn dequantizer<S: Simd, const BF16: bool>(format: Format) -> Dequantizer<S> {
            match format {
                $(Format::$variant => dequantize::<S, $name::$variant, BF16>,)*
            }
        }

        /// Computes `tile` of a GEMV whose weights are in `format`.
        ///
        /// # Safety
        /// No other thread may use the tile's part of the output.
        pub(crate) unsafe fn compute_gemv(
            format: Format,
            cpu: &Cpu,
            product: &Product<'_>,
            tile: &Tile,
            buffer: &mut [f32],
        ) {
            match format {
                // SAFETY: the caller's promise.
                $(Format::$variant => unsafe {
                    gemv::quantized::compute::<$name::$variant>(cpu, product, tile, buffer)
                },)*
            }
        }
    };
}

for_each_format!(decoders);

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
            let block = unsafe { blocks.skip::<D>(index).first::<D>() };
            block.for_each_vector::<S, D>(
                simd,
                #[inline(always)]
                |within, weights| {
                    let column = index * const { D::FORMAT.block() } + within;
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
