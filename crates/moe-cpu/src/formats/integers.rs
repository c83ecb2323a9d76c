//! Weights as bytes for the dot products of int8 activations, each `code * scale + offset`.

use super::{Blocks, Codes, Decoder, MAX_BLOCK, SCALE_GROUP, SUB_BLOCK, block_length};
use crate::simd::byte_dot::ByteDot;
use crate::simd::{Simd, outlined};

/// The weights that a kernel unpacks at a time. They are whole blocks of any format.
pub(crate) const SPAN: usize = MAX_BLOCK;

/// What the integer kernels must know of a format.
#[derive(Clone, Copy)]
pub(crate) struct Integers {
    pub lowest: i32,
    pub highest: i32,
    /// The weights that share a scale and an offset: a sub-block, or half of one.
    pub group: usize,
}

impl Integers {
    /// The range of [`Codes::to_integers`].
    pub const fn within(lowest: i32, highest: i32) -> Self {
        Self { lowest, highest, group: SUB_BLOCK }
    }

    /// The two halves of a sub-block differ in their scale.
    pub const fn by_sixteen(self) -> Self {
        Self { group: SCALE_GROUP, ..self }
    }

    /// The `bits` of [`ByteDot`].
    pub const fn bits(self) -> u32 {
        match self.highest - self.lowest {
            ..16 => 4,
            16..32 => 5,
            32..64 => 6,
            _ => 8,
        }
    }

    /// The integer that unpacks to a code of zero.
    #[inline(always)]
    pub const fn zero(self, takes_unsigned: bool) -> i32 {
        if self.bits() < 8 || takes_unsigned {
            self.lowest
        } else if self.highest > i8::MAX as i32 {
            self.lowest - i8::MIN as i32
        } else {
            0
        }
    }
}

/// Where weights are unpacked to: a byte for each, and a scale and an offset for each [group](Integers::group).
#[derive(Clone, Copy)]
pub(crate) struct Unpacked {
    pub codes: *mut u8,
    pub scales: *mut f32,
    pub offsets: *mut f32,
    /// See [`ByteDot::TAKES_UNSIGNED`].
    pub takes_unsigned: bool,
}

impl Unpacked {
    /// The codes are four to a word.
    #[inline(always)]
    pub fn new<B: ByteDot>(codes: &mut [f32], scales: &mut [f32], offsets: &mut [f32]) -> Self {
        let (scales, offsets) = (scales.as_mut_ptr(), offsets.as_mut_ptr());
        Self { codes: codes.as_mut_ptr().cast(), scales, offsets, takes_unsigned: B::TAKES_UNSIGNED }
    }

    /// The places after these many `weights`.
    #[inline(always)]
    pub fn skip(self, weights: usize, integers: Integers) -> Self {
        let groups = weights / integers.group;
        let (scales, offsets) = (self.scales.wrapping_add(groups), self.offsets.wrapping_add(groups));
        Self { codes: self.codes.wrapping_add(weights), scales, offsets, ..self }
    }
}

/// An instance of [`unpack`].
pub(super) type Unpacker<S> = unsafe fn(S, &Blocks, usize, &Unpacked);

/// Unpacks `count` whole blocks.
///
/// # Safety
/// The blocks must be readable, and `to` must have room for their weights.
pub(super) unsafe fn unpack<S: Simd, D: Decoder>(simd: S, blocks: &Blocks, count: usize, to: &Unpacked) {
    outlined!(simd, {
        // Copies are known to outlast the stores, so they stay in registers.
        let (blocks, to, length) = (*blocks, *to, const { block_length(D::FORMAT) });
        for index in 0..count {
            // SAFETY: the caller's promise.
            unsafe {
                let (blocks, to) = (blocks.skip(index), to.skip(index * length, D::INTEGERS));
                match const { block_length(D::FORMAT) == SPAN } {
                    true => unpack_span::<S, D>(simd, blocks, to),
                    false => unpack_block::<S, D>(simd, blocks, to, true),
                }
            }
        }
    });
}

/// [`unpack`] for the blocks of one [`SPAN`], within a kernel. Safety as there.
#[inline(always)]
pub(crate) unsafe fn unpack_span<S: Simd, D: Decoder>(simd: S, blocks: Blocks, to: Unpacked) {
    let (zero, length) = (D::INTEGERS.zero(to.takes_unsigned), const { block_length(D::FORMAT) });
    // SAFETY: the caller's promise, and a span has these groups.
    unsafe {
        if D::HAS_SPAN_FACTORS {
            const { assert!(S::LANES <= SPAN / SUB_BLOCK) };
            for group in (0..SPAN / D::INTEGERS.group / S::LANES).map(|vector| vector * S::LANES) {
                let [scales, offsets] = D::span_factors(simd, blocks, group);
                simd.store(to.scales.add(group), scales);
                simd.store(to.offsets.add(group), shifted(simd, offsets, scales, zero));
            }
        }
        for index in 0..SPAN / length {
            unpack_block::<S, D>(
                simd,
                blocks.skip(index),
                to.skip(index * length, D::INTEGERS),
                !D::HAS_SPAN_FACTORS,
            );
        }
    }
}

/// [`unpack`] for one block: its codes, and perhaps its scales and offsets too. Safety as there.
#[inline(always)]
unsafe fn unpack_block<S: Simd, D: Decoder>(simd: S, blocks: Blocks, to: Unpacked, with_factors: bool) {
    let (zero, groups) = (D::INTEGERS.zero(to.takes_unsigned), const { SUB_BLOCK / D::INTEGERS.group });
    // SAFETY: the caller's promise.
    unsafe { blocks.first::<D>() }.for_each_sub_block::<S, D>(
        #[inline(always)]
        |block, index| {
            let sub_block = D::decode(simd, block, index);
            let (codes, units) = sub_block.codes.to_integers(simd, zero as u8);
            // SAFETY: the sub-block lies inside the block.
            unsafe { to.codes.cast::<[u8; SUB_BLOCK]>().add(index).write(codes) };
            for (group, &unit) in units[..if with_factors { groups } else { 0 }].iter().enumerate() {
                let scale = simd.multiply(sub_block.scales[group], simd.splat(unit));
                let offset = shifted(simd, sub_block.offsets[group], scale, zero);
                // SAFETY: as above.
                unsafe {
                    to.scales.add(index * groups + group).write(simd.lanes(scale)[0]);
                    to.offsets.add(index * groups + group).write(simd.lanes(offset)[0]);
                }
            }
        },
    );
}

/// The offset of codes that count from `zero`.
#[inline(always)]
fn shifted<S: Simd>(simd: S, offset: S::Vector, scale: S::Vector, zero: i32) -> S::Vector {
    if zero == 0 { offset } else { simd.multiply_add(scale, simd.splat(zero as f32), offset) }
}

/// `unit` times a vector of signed `factors`, from this `group` on.
#[inline(always)]
pub(super) fn times_bytes<S: Simd>(simd: S, unit: S::Vector, factors: &[u8], group: usize) -> S::Vector {
    // SAFETY: the bytes were cut to a vector.
    simd.multiply(unit, unsafe { simd.load_signed(factors[group..][..S::LANES].as_ptr()) })
}

/// The f16 at this `byte` of the scales of each block of a span, from this `group` on.
///
/// # Safety
/// The span must be readable, and its blocks must be sub-blocks.
#[inline(always)]
pub(super) unsafe fn f16_of_blocks<S: Simd>(simd: S, blocks: Blocks, byte: usize, group: usize) -> S::Vector {
    // SAFETY: the caller's promise, and the values were cut to a vector.
    unsafe { simd.load_f16(blocks.span_scales::<u16>(byte)[group..][..S::LANES].as_ptr()) }
}
