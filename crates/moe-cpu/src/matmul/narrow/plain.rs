//! The narrow product of any weights, with the inputs in their own order.

use moe_core::DType;

use super::{Chains, LOOKAHEAD, Method};
use crate::matmul::Product;
use crate::matmul::packed::RUN;
use crate::memory::CACHE_LINE;
use crate::simd::{Simd, prefetch};

#[derive(Clone, Copy)]
pub(super) struct Plain<'a> {
    product: &'a Product<'a>,
    /// Whether both sides are taken as pairs of bf16, rather than as f32.
    has_pairs: bool,
}

impl<'a> Plain<'a> {
    pub fn new<S: Simd>(_: S, product: &'a Product<'a>) -> Self {
        let dtypes = [product.x.matrix.dtype, product.weights.matrix.dtype];
        Self { product, has_pairs: S::HAS_PAIRS && dtypes == [DType::BF16; 2] }
    }

    /// Calls `visit(word, weights, has_pairs)` for each vector of a row.
    #[inline(always)]
    fn for_each_vector<S: Simd>(self, simd: S, row: usize, mut visit: impl FnMut(usize, S::Vector, bool)) {
        let (matrix, inputs) = (&self.product.weights.matrix, self.product.x.inputs());
        let from = matrix.run(row, 0, matrix.columns);
        if let Some(packed) = &self.product.weights.packed {
            (0..matrix.columns)
                .step_by(CACHE_LINE)
                .for_each(|byte| prefetch(from.wrapping_add(byte + LOOKAHEAD)));
            return packed.for_each_vector(
                simd,
                row,
                0..inputs,
                #[inline(always)]
                |column, weights| visit(column, weights, false),
            );
        }
        macro_rules! each {
            ($element:ty, $load:ident, $has_pairs:literal) => {{
                const WORDS: usize = if $has_pairs { RUN / 2 } else { RUN };
                for start in (0..inputs / RUN).map(|run| run * WORDS) {
                    let from = from.cast::<$element>().wrapping_add(start);
                    for byte in (0..WORDS * size_of::<$element>()).step_by(CACHE_LINE) {
                        prefetch(from.wrapping_byte_add(LOOKAHEAD + byte).cast());
                    }
                    for word in (0..WORDS / S::LANES).map(|vector| vector * S::LANES) {
                        // SAFETY: the row is contiguous, and has whole runs of this dtype.
                        visit(start + word, unsafe { simd.$load(from.add(word)) }, $has_pairs);
                    }
                }
            }};
        }
        match matrix.dtype {
            DType::BF16 if S::HAS_PAIRS && self.has_pairs => each!(f32, load, true),
            DType::BF16 => each!(u16, load_bf16, false),
            DType::F16 => each!(u16, load_f16, false),
            _ => each!(f32, load, false),
        }
    }
}

impl<S: Simd> Method<S> for Plain<'_> {
    #[inline(always)]
    fn stage(self, simd: S, row: usize, staging: &mut [f32]) {
        let x = &self.product.x;
        let (row, inputs) = (x.stored_line(row), x.inputs());
        if self.has_pairs {
            x.matrix.merge_raw(row, 0, &mut bytemuck::cast_slice_mut(staging)[..inputs], |_, bits: u16| bits);
        } else {
            x.matrix.read(simd, row, 0, &mut staging[..inputs]);
        }
    }

    #[inline(always)]
    unsafe fn multiply<const TOKENS: usize>(
        self,
        simd: S,
        row: usize,
        tokens: [*const f32; TOKENS],
    ) -> [S::Vector; TOKENS] {
        let mut sums = [Chains::new(simd); TOKENS];
        self.for_each_vector(
            simd,
            row,
            #[inline(always)]
            |word, weights, has_pairs| {
                for (chains, token) in sums.iter_mut().zip(tokens) {
                    // SAFETY: a staged token has as many words as a row.
                    let inputs = unsafe { simd.load(token.add(word)) };
                    chains.push(match has_pairs {
                        true => simd.dot_pairs(inputs, weights, chains.next()),
                        false => simd.multiply_add(inputs, weights, chains.next()),
                    });
                }
            },
        );
        Chains::totals(simd, sums)
    }
}
