//! The bytes of blocks. Nothing here is assumed to be aligned.

use std::slice::from_raw_parts;

use moe_core::internal::Format;

use super::{Decoder, MAX_BLOCK, MAX_SCALE_BYTES, SUB_BLOCK};
use crate::simd::Simd;

/// The bytes of one block. Its two parts may lie in separate planes or side by side.
#[derive(Clone, Copy)]
pub(crate) struct Block<'a> {
    pub codes: &'a [u8],
    pub scales: &'a [u8],
    /// The factor of the whole row, if the format has one.
    pub row_factor: f32,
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
        self.for_each_sub_block::<S, D>(
            #[inline(always)]
            |block, index| {
                let sub_block = D::decode(simd, block, index);
                for vector in 0..SUB_BLOCK / S::LANES {
                    visit(index * SUB_BLOCK + vector * S::LANES, sub_block.weights(simd, vector));
                }
            },
        );
    }

    /// Calls `visit` with the arguments of [`Decoder::decode`] for each sub-block of a whole block.
    #[inline(always)]
    pub fn for_each_sub_block<S: Simd, D: Decoder>(self, mut visit: impl FnMut(Block<'_>, usize)) {
        // The compiler knows that `visit` cannot change a copy, so it unpacks the scales once for the block.
        let mut copy = [0; MAX_SCALE_BYTES];
        let scales = &mut copy[..self.scales.len()];
        scales.copy_from_slice(self.scales);
        let block = Block { scales, ..self };
        macro_rules! unrolled {
            ($($index:literal)*) => {$(
                if const { block_length(D::FORMAT) / SUB_BLOCK > $index } {
                    visit(block, $index);
                }
            )*};
        }
        if const { unrolls::<S, D>() } {
            const { assert!(MAX_BLOCK == 8 * SUB_BLOCK) };
            unrolled!(0 1 2 3 4 5 6 7);
        } else {
            for index in 0..const { block_length(D::FORMAT) / SUB_BLOCK } {
                visit(block, index);
            }
        }
    }
}

/// Whether [`Block::for_each_sub_block`] is written out. With four lanes a block is up to 64 vectors, which would take long
/// to compile.
pub(crate) const fn unrolls<S: Simd, D: Decoder>() -> bool {
    D::UNROLLS && S::LANES > 4
}

/// The weights in a block as a decoder gets it. Blocks that are shorter than a sub-block are taken together as one, so
/// a row may end in a short block.
pub(crate) const fn block_length(format: Format) -> usize {
    format.block().next_multiple_of(SUB_BLOCK)
}

/// The bytes of the codes and of the scales of such a block.
pub(crate) const fn block_bytes(format: Format) -> [usize; 2] {
    let count = block_length(format) / format.block();
    [count * format.code_bytes(), count * format.scale_bytes()]
}

/// Where the remaining blocks of a row start.
#[derive(Clone, Copy)]
pub(crate) struct Blocks {
    pub codes: *const u8,
    pub scales: *const u8,
    /// The bytes from one block's codes and scales to the next block's. They are not constants, so that one compiled
    /// loop reads both separate planes and GGUF's blocks.
    pub strides: [usize; 2],
    pub row_factor: f32,
}

impl Blocks {
    /// The blocks after the first `count`.
    #[inline(always)]
    pub fn skip(self, count: usize) -> Self {
        Self {
            codes: self.codes.wrapping_add(count * self.strides[0]),
            scales: self.scales.wrapping_add(count * self.strides[1]),
            ..self
        }
    }

    /// Their addresses this many `rows` further down, if the rows' codes and scales lie `pitches` apart.
    #[inline(always)]
    pub fn below(self, pitches: [usize; 2], rows: usize) -> Self {
        Self { strides: self.strides, ..Self { strides: pitches, ..self }.skip(rows) }
    }

    /// # Safety
    /// A whole block must be readable for `'a`.
    #[inline(always)]
    pub unsafe fn first<'a, D: Decoder>(self) -> Block<'a> {
        // SAFETY: the caller's promise.
        unsafe { self.first_with::<D>(const { block_bytes(D::FORMAT)[0] }) }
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
                scales: from_raw_parts(self.scales, const { block_bytes(D::FORMAT)[1] }),
                row_factor: self.row_factor,
            }
        }
    }

    /// The `T` at this `byte` of the scales of each of eight blocks.
    ///
    /// # Safety
    /// Those blocks must be readable, and their scales must have such a value.
    #[inline(always)]
    pub unsafe fn span_scales<T: bytemuck::Pod>(self, byte: usize) -> [T; 8] {
        let mut values = [T::zeroed(); 8];
        // SAFETY: the caller's promise.
        unsafe {
            if self.strides[1] == size_of::<T>() {
                return self.scales.cast::<[T; 8]>().read_unaligned();
            }
            for (index, value) in values.iter_mut().enumerate() {
                *value = self.skip(index).scales.add(byte).cast::<T>().read_unaligned();
            }
        }
        values
    }

    /// The codes and the scales of the first `count` blocks, each side by side as in a plane, and then zeros.
    ///
    /// # Safety
    /// Those blocks must be readable, and have codes as large as a `C` and scales as large as an `S`.
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    #[inline(always)]
    pub unsafe fn gather<C: bytemuck::Pod, S: bytemuck::Pod, const N: usize>(
        self,
        count: usize,
    ) -> ([C; N], [S; N]) {
        let (mut codes, mut scales) = ([C::zeroed(); N], [S::zeroed(); N]);
        for index in 0..N {
            if index < count {
                let block = self.skip(index);
                // SAFETY: the caller's promise.
                unsafe {
                    codes[index] = block.codes.cast::<C>().read_unaligned();
                    scales[index] = block.scales.cast::<S>().read_unaligned();
                }
            }
        }
        (codes, scales)
    }
}
