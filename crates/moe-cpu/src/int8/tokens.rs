//! Rows in int8. They lie in a matrix of f32 in their own shape, where each block starts with these words:
//!
//! | Words | Hold |
//! |---|---|
//! | 0..8 | the codes, four to a word |
//! | [`SCALE`] | the scale |
//! | [`SUM`] | the sum of the values that the codes stand for |
//! | [`HALF_SUMS`], and the next | that of each half of them |
//!
//! Every format's rows are a multiple of 16 long, so even a short last block has 16 words.

use moe_core::contract::INT8_BLOCK;

use super::QUAD;
use crate::Cpu;
use crate::formats::{SCALE_GROUP, SUB_BLOCK};
use crate::gemm::operand::Operand;
use crate::matrix::{Matrix, MatrixMut};
use crate::parallel::for_each_range;
use crate::simd::{MAX_LANES, Simd, outlined, with_simd};

const _: () = assert!(INT8_BLOCK == SUB_BLOCK);

pub(super) const SCALE: usize = INT8_BLOCK / QUAD;
pub(super) const SUM: usize = SCALE + 1;
pub(super) const HALF_SUMS: usize = SUM + 1;
pub(super) const WORDS: usize = HALF_SUMS + 2;

/// The blocks that are rounded at a time. Each step is a loop over all of them, which vectorises.
const BLOCKS: usize = 8;
/// Adding it leaves a small number's nearest integer in the low bits.
const ROUNDER: f32 = (3 << 22) as f32;

/// From a block's largest magnitude, its scale and what its values are multiplied by.
#[inline(always)]
fn scale_and_reciprocal(largest: f32) -> (f32, f32) {
    let scale = if largest.is_finite() { (largest / 127.0).max(f32::MIN_POSITIVE) } else { f32::NAN };
    // Zeros need no scale, and products with the smallest would be subnormal, which can be slow.
    (if largest == 0.0 { 0.0 } else { scale }, scale.recip())
}

/// Rounds a block in each lane of `vectors`, in place.
#[inline(never)]
pub(crate) fn round_lanes<S: Simd>(simd: S, vectors: &mut [f32]) {
    let start = vectors[..INT8_BLOCK * S::LANES].as_mut_ptr();
    let at = |index: usize| start.wrapping_add(index * S::LANES);
    // SAFETY: every index is within a block, which `vectors` was cut to, and each array holds a vector.
    outlined!(simd, unsafe {
        let [mut highest, mut lowest, mut poison] = [simd.splat(0.0); 3];
        for index in 0..INT8_BLOCK {
            let values = simd.load(at(index));
            highest = simd.maximum(values, highest);
            lowest = simd.maximum(simd.multiply(values, simd.splat(-1.0)), lowest);
            // It turns NaN unless all are finite.
            poison = simd.multiply_add(values, simd.splat(0.0), poison);
        }
        let (mut scales, mut reciprocals) =
            (simd.lanes(simd.add(simd.maximum(highest, lowest), poison)), [0.0; MAX_LANES]);
        for (scale, reciprocal) in scales.iter_mut().zip(&mut reciprocals).take(S::LANES) {
            (*scale, *reciprocal) = scale_and_reciprocal(*scale);
        }
        let (scales, reciprocals) = (simd.load(scales.as_ptr()), simd.load(reciprocals.as_ptr()));
        let mut sums = [simd.splat(0.0); 2];
        for (half, sum) in sums.iter_mut().enumerate() {
            for word in (0..SCALE / 2).map(|word| half * SCALE / 2 + word) {
                let mut codes = [0u32; MAX_LANES];
                for byte in 0..QUAD {
                    let rounded = simd.multiply_add(
                        simd.load(at(QUAD * word + byte)),
                        reciprocals,
                        simd.splat(ROUNDER),
                    );
                    *sum = simd.add(*sum, simd.add(rounded, simd.splat(-ROUNDER)));
                    for (codes, rounded) in codes.iter_mut().zip(simd.lanes(rounded)) {
                        *codes |= (rounded.to_bits() & 0xff) << (8 * byte);
                    }
                }
                simd.store(at(word), simd.load(codes.as_ptr().cast()));
            }
            *sum = simd.multiply(*sum, scales);
        }
        simd.store(at(SCALE), scales);
        simd.store(at(SUM), simd.add(sums[0], sums[1]));
        simd.store(at(HALF_SUMS), sums[0]);
        simd.store(at(HALF_SUMS + 1), sums[1]);
    });
}

/// Rounds the first `count` of `values` in place. The last block has room to be whole.
#[inline(never)]
pub(crate) fn round_blocks<S: Simd>(simd: S, values: &mut [f32], count: usize) {
    let values = &mut values[..count.next_multiple_of(INT8_BLOCK)];
    values[count..].fill(0.0);
    outlined!(
        simd,
        for blocks in values.as_chunks_mut::<INT8_BLOCK>().0.chunks_mut(BLOCKS) {
            let (mut codes, mut scales, mut reciprocals) =
                ([[0; INT8_BLOCK]; BLOCKS], [0.0; BLOCKS], [0.0; BLOCKS]);
            for (largest, block) in scales[..blocks.len()].iter_mut().zip(&*blocks) {
                // Magnitudes have the order of their bits, with NaN last.
                *largest =
                    f32::from_bits(block.iter().fold(0, |largest, value| largest.max(value.abs().to_bits())));
            }
            for (scale, reciprocal) in scales.iter_mut().zip(&mut reciprocals).take(blocks.len()) {
                (*scale, *reciprocal) = scale_and_reciprocal(*scale);
            }
            for (block, reciprocal) in blocks.iter_mut().zip(reciprocals) {
                for vector in block.chunks_exact_mut(S::LANES).map(<[f32]>::as_mut_ptr) {
                    // SAFETY: the chunk is a vector.
                    unsafe {
                        simd.store(
                            vector,
                            simd.multiply_add(simd.load(vector), simd.splat(reciprocal), simd.splat(ROUNDER)),
                        )
                    };
                }
            }
            for (code, value) in codes.as_flattened_mut().iter_mut().zip(blocks.as_flattened()) {
                *code = value.to_bits() as u8;
            }
            for ((block, codes), scale) in blocks.iter_mut().zip(&codes).zip(scales) {
                bytemuck::cast_slice_mut(&mut block[..SCALE]).copy_from_slice(codes);
                for (sum, half) in block[HALF_SUMS..].iter_mut().zip(codes.as_chunks::<SCALE_GROUP>().0) {
                    // Unsigned bytes add up in one instruction.
                    let biased: u32 = half.iter().map(|&code| u32::from(code ^ 0x80)).sum();
                    *sum = (biased as i32 - 0x80 * SCALE_GROUP as i32) as f32 * scale;
                }
                (block[SCALE], block[SUM]) = (scale, block[HALF_SUMS] + block[HALF_SUMS + 1]);
            }
        }
    );
}

/// Rounds each row of `x` into `out`, which is f32.
pub(crate) fn round_rows(cpu: &Cpu, out: MatrixMut<'_>, x: Matrix<'_>) {
    for_each_range(x.rows(), x.columns() * size_of::<f32>(), |rows| {
        let mut buffer = [0.0; BLOCKS * INT8_BLOCK];
        with_simd!(cpu, |simd| for row in rows {
            for column in (0..x.columns()).step_by(buffer.len()) {
                let count = buffer.len().min(x.columns() - column);
                x.read(simd, row, column, &mut buffer[..count]);
                round_blocks(simd.base(), &mut buffer, count);
                // SAFETY: each row is in one range, and so has one thread.
                unsafe { out.write(simd, row, column, &buffer[..count]) };
            }
        });
    });
}

/// This `row` of a product's rounded tokens.
#[inline(always)]
pub(super) fn rounded_row<'a>(x: &'a Operand<'a>, row: usize) -> &'a [f32] {
    let (matrix, row) = (&x.matrix, x.stored_line(row));
    assert!(matrix.dtype() == moe_core::DType::F32 && matrix.has_contiguous_rows() && row < matrix.rows());
    match matrix.columns() {
        0 => &[],
        // SAFETY: the matrix has this row of floats, and whatever wrote it has finished.
        columns => unsafe { std::slice::from_raw_parts(matrix.address(row, 0, 0).cast(), columns) },
    }
}
