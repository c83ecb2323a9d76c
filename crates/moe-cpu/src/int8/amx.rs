//! The int8 micro-kernel on AMX: 16 rows of weights by one panel of tokens.
//!
//! Each group has scales of its own, so its integer products leave the unit one square at a time. Vectors scale them
//! into accumulators that stay in registers, while the unit works on the groups that follow. For groups of 16, VNNI
//! is faster.

use std::hint::black_box;
use std::mem::{MaybeUninit, offset_of};

use moe_core::contract::INT8_BLOCK;

use super::gemm::{Operands, PANEL_VECTORS};
use super::tokens::{SCALE, SUM, WORDS};
use super::weights::{COLUMNS, Row};
use super::{QUAD, add_group};
use crate::memory::CacheLine;
use crate::simd::amx::{Amx, LEFT, RIGHT, SIDE};
use crate::simd::byte_dot::ByteDot;
use crate::simd::{Simd, outlined};

/// The words of a block's codes, which is the depth of a product.
pub(super) const DEPTH: usize = INT8_BLOCK / QUAD;
/// The products by which the unit runs ahead. A load must wait until a tile's store has reached the cache.
const LEAD: usize = 2;
/// The squares on their way from the unit to the vectors.
const RING: usize = 2 * LEAD;

/// The unit's side of the work: the products of each group of each panel, in turn.
struct Producer<'a> {
    amx: &'a Amx,
    codes: *const f32,
    panel: *const f32,
    ring: *mut f32,
    /// The next group, and how many a panel has.
    group: usize,
    groups: usize,
    /// The next product, and how many there are.
    turn: usize,
    turns: usize,
}

impl Producer<'_> {
    /// Starts the next product, and stores the one before.
    ///
    /// # Safety
    /// The operands must have all the turns' groups, and the ring must be writable.
    #[inline(always)]
    unsafe fn advance(&mut self) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.turn % 2 {
                0 => self.advance_in::<0, 1, { LEFT[0] }, { RIGHT[0] }>(),
                _ => self.advance_in::<1, 0, { LEFT[1] }, { RIGHT[1] }>(),
            }
        }
        (self.turn, self.group) = (self.turn + 1, self.group + 1);
        if self.group == self.groups {
            (self.group, self.panel) = (0, self.panel.wrapping_add(PANEL_VECTORS * SIDE));
        }
    }

    /// [`advance`](Self::advance) with these registers. Safety as there.
    #[inline(always)]
    unsafe fn advance_in<const NEXT: u8, const LAST: u8, const WEIGHTS: u8, const TOKENS: u8>(&self) {
        let amx = self.amx;
        // SAFETY: the caller's promise.
        unsafe {
            if self.turn < self.turns {
                amx.clear::<NEXT>();
                amx.load::<WEIGHTS>(self.codes.add(self.group * DEPTH), size_of::<Row>() / size_of::<f32>());
                amx.load::<TOKENS>(self.panel.add(self.group * WORDS * SIDE), SIDE);
                amx.multiply_bytes::<NEXT, WEIGHTS, TOKENS>();
            }
            if (1..=self.turns).contains(&self.turn) {
                amx.store::<LAST>(self.ring.add((self.turn - 1) % RING * SIDE * SIDE), SIDE);
            }
        }
    }
}

/// Adds the product of each of `SIDE` rows with each panel to their accumulators. The groups must be whole blocks.
///
/// # Safety
/// `dot` must have AMX.
#[inline(never)]
pub(super) unsafe fn multiply<D: ByteDot>(dot: D, operands: Operands<'_>) {
    let Operands { rows, blocks, panels, accumulators, stride } = operands;
    let (simd, vectors) = (dot.simd(), panels.len() / (PANEL_VECTORS * SIDE));
    let rows: &[Row; SIDE] = rows.try_into().expect("the GEMM gives whole squares");
    assert!(D::Simd::LANES == SIDE && blocks * INT8_BLOCK <= COLUMNS);
    let mut ring = [MaybeUninit::<CacheLine>::uninit(); RING * SIDE];
    // SAFETY: the caller proves AMX. The panels and the rows have all the groups, and the accumulators are cut to a
    // square. A square of the ring is read after it was stored, and before the producer comes round to it again.
    outlined!(simd, unsafe {
        let (amx, ring, groups) = (&Amx::configure(DEPTH), ring.as_mut_ptr().cast::<f32>(), blocks);
        let (codes, panel, turns) = (rows.as_ptr().cast::<f32>(), panels.as_ptr(), vectors * groups);
        let mut producer = Producer { amx, codes, panel, ring, group: 0, groups, turn: 0, turns };
        for _ in 0..LEAD {
            producer.advance();
        }
        for vector in 0..vectors {
            let home = accumulators[vector * stride..][..SIDE * SIDE].as_mut_ptr();
            let mut registers = [simd.splat(0.0); SIDE];
            for (index, register) in registers.iter_mut().enumerate() {
                *register = simd.load(home.add(index * SIDE));
            }
            for group in 0..groups {
                producer.advance();
                // Hidden from the compiler, these stay one register each. An address of two costs an extra operation.
                let integers = black_box(ring.add((vector * groups + group) % RING * SIDE * SIDE));
                let factors = black_box(codes.add(group));
                let block = panel.add((vector * PANEL_VECTORS + group * WORDS) * SIDE);
                let (token_scales, token_sums) =
                    (simd.load(block.add(SCALE * SIDE)), simd.load(block.add(SUM * SIDE)));
                for (index, register) in registers.iter_mut().enumerate() {
                    let row = factors.byte_add(index * size_of::<Row>());
                    let scales = [simd.splat(*row.byte_add(offset_of!(Row, scales))), token_scales];
                    let offsets = [simd.splat(*row.byte_add(offset_of!(Row, offsets))), token_sums];
                    *register = dot.in_order(add_group(
                        dot,
                        simd.load(integers.add(index * SIDE)),
                        scales,
                        offsets,
                        *register,
                    ));
                }
            }
            for (index, &register) in registers.iter().enumerate() {
                simd.store(home.add(index * SIDE), register);
            }
        }
    });
}
