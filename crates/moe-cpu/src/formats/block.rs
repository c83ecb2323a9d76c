//! The bytes of blocks. Nothing here is assumed to be aligned.

use std::slice::from_raw_parts;

use moe_core::internal::Format;

use super::{Decoder, MAX_BLOCK, SUB_BLOCK};
use crate::simd::Simd;

/// The bytes of one block. Its two parts may lie in separate planes or side by side.
#[derive(Clone, Copy)]
pub(crate) struct Block<'a> {
    pub codes: &'a [u8],
    pub scales: &'a [u8],
}

impl<'a> Block<'a> {
    /// `N` bytes of the codes.
    #[inline(always)]
    pub fn codes_at<const N: usize>(self, offset: usize) -> &'a [u8; N] {
        self.codes[offset..].first_chunk().expect("a decoder stays within its block")
    }

    /// `N` bytes of the scales.
    #[inline(always)]
    pub fn scales_at<const N: usize>(self, offset: usize) -> [u8; N] {
        *self.scales[offset..].first_chunk().expect("a decoder stays within its block")
    }

    /// The f16 at this byte of the scales, in every lane.
    #[inline(always)]
    pub fn splat_f16<S: Simd>(self, simd: S, offset: usize) -> S::Vector {
        simd.splat_f16(u16::from_le_bytes(self.scales_at(offset)))
    }

    /// Calls `visit(column, weights)` for each vector of a whole block.
    #[inline(always)]
    pub fn for_each_vector<S: Simd, D: Decoder>(self, simd: S, mut visit: impl FnMut(usize, S::Vector)) {
        // Written out, so that the decoder's shifts and masks are constants.
        macro_rules! sub_blocks {
            ($($index:literal)*) => {$(
                if const { D::FORMAT.block() / SUB_BLOCK > $index } {
                    let sub_block = D::decode(simd, self, $index);
                    for vector in 0..SUB_BLOCK / S::LANES {
                        visit($index * SUB_BLOCK + vector * S::LANES, sub_block.weights(simd, vector));
                    }
                }
            )*};
        }
        const { assert!(MAX_BLOCK == 8 * SUB_BLOCK) };
        sub_blocks!(0 1 2 3 4 5 6 7);
    }
}

/// The bytes from one block's codes and scales to the next block's. Each of the two fills a plane of its own.
#[inline(always)]
const fn strides(format: Format) -> [usize; 2] {
    [format.code_bytes(), format.scale_bytes()]
}

/// Where the remaining blocks of a row start.
#[derive(Clone, Copy)]
pub(crate) struct Blocks {
    pub codes: *const u8,
    pub scales: *const u8,
}

impl Blocks {
    /// The blocks after the first `count`.
    #[inline(always)]
    pub fn skip<D: Decoder>(self, count: usize) -> Self {
        self.skip_by(const { strides(D::FORMAT) }, count)
    }

    /// [`skip`](Self::skip) for a format that is known only at run time.
    #[inline(always)]
    pub fn skip_in(self, format: Format, count: usize) -> Self {
        self.skip_by(strides(format), count)
    }

    #[inline(always)]
    fn skip_by(self, [codes, scales]: [usize; 2], count: usize) -> Self {
        Self {
            codes: self.codes.wrapping_add(count * codes),
            scales: self.scales.wrapping_add(count * scales),
        }
    }

    /// # Safety
    /// A whole block must be readable for `'a`.
    #[inline(always)]
    pub unsafe fn first<'a, D: Decoder>(self) -> Block<'a> {
        // SAFETY: the caller's promise.
        unsafe { self.first_with::<D>(const { D::FORMAT.code_bytes() }) }
    }

    /// The first block, which may be a row's short last one.
    ///
    /// # Safety
    /// Its scales and `code_bytes` of its codes must be readable for `'a`.
    #[inline(always)]
    pub unsafe fn first_with<'a, D: Decoder>(self, code_bytes: usize) -> Block<'a> {
        // SAFETY: the caller's promise.
        unsafe {
            Block {
                codes: from_raw_parts(self.codes, code_bytes),
                scales: from_raw_parts(self.scales, const { D::FORMAT.scale_bytes() }),
            }
        }
    }
}
