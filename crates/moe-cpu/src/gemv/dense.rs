//! The GEMV kernel for f32, f16 and bf16 weights.

use moe_core::DType;
use moe_core::internal::WideFloat;

use super::{Chains, Kernel, PREFETCH_DISTANCE, accumulate};
use crate::formats::SUB_BLOCK;
use crate::gemm::Product;
use crate::matrix::Matrix;
use crate::memory::CACHE_LINE;
use crate::simd::{Simd, prefetch};

#[derive(Clone, Copy)]
pub(super) struct Dense<'a> {
    product: &'a Product<'a>,
    weights: &'a Matrix<'a>,
    dtype: WideFloat,
    /// Whether both sides stay bf16, rather than being widened to f32.
    uses_bf16_dot: bool,
}

impl<'a> Dense<'a> {
    pub fn new<S: Simd>(_: S, product: &'a Product<'a>, half: usize) -> Self {
        let weights = &product.half(half).0.matrix;
        assert!(weights.has_contiguous_rows());
        let dtype = WideFloat::of(weights.dtype()).expect("the core checks the dtype of dense weights");
        let are_bf16 = [product.x.matrix.dtype(), weights.dtype()] == [DType::BF16; 2];
        Self { product, weights, dtype, uses_bf16_dot: S::HAS_BF16_DOT && are_bf16 }
    }
}

impl<S: Simd> Kernel<S> for Dense<'_> {
    #[inline(always)]
    fn for_half(self, simd: S, half: usize) -> Self {
        Self::new(simd, self.product, half)
    }

    #[inline(always)]
    fn stage(self, simd: S, row: usize, staging: &mut [f32]) {
        let x = &self.product.x;
        let (row, inputs) = (x.stored_line(row), x.inputs());
        if self.uses_bf16_dot {
            x.matrix.merge_raw(row, 0, &mut bytemuck::cast_slice_mut(staging)[..inputs], |_, bits: u16| bits);
        } else {
            x.matrix.read(simd, row, 0, &mut staging[..inputs]);
        }
    }

    #[inline(always)]
    unsafe fn dot<const TOKENS: usize>(
        self,
        simd: S,
        row: usize,
        tokens: [*const f32; TOKENS],
    ) -> [S::Vector; TOKENS] {
        let inputs = self.product.x.inputs();
        let from = self.weights.address(row, 0, inputs);
        let mut accumulators = [Chains::new(simd); TOKENS];
        macro_rules! each {
            ($element:ty, $load:ident, $bf16_dot:literal) => {{
                const WORDS: usize = if $bf16_dot { SUB_BLOCK / 2 } else { SUB_BLOCK };
                for start in (0..inputs / SUB_BLOCK).map(|step| step * WORDS) {
                    let from = from.cast::<$element>().wrapping_add(start);
                    for byte in (0..WORDS * size_of::<$element>()).step_by(CACHE_LINE) {
                        prefetch(from.wrapping_byte_add(PREFETCH_DISTANCE + byte).cast());
                    }
                    for word in (0..WORDS / S::LANES).map(|vector| vector * S::LANES) {
                        // SAFETY: the row is contiguous and of this dtype. It and each staged token have these words.
                        unsafe {
                            let weights = simd.$load(from.add(word));
                            if $bf16_dot {
                                for (chains, token) in accumulators.iter_mut().zip(tokens) {
                                    let inputs = simd.load(token.add(start + word));
                                    chains.push(simd.dot_bf16(inputs, weights, chains.next()));
                                }
                            } else {
                                accumulate(simd, &mut accumulators, tokens, start + word, weights);
                            }
                        }
                    }
                }
            }};
        }
        match self.dtype {
            WideFloat::BF16 if S::HAS_BF16_DOT && self.uses_bf16_dot => each!(f32, load, true),
            WideFloat::BF16 => each!(u16, load_bf16, false),
            WideFloat::F16 => each!(u16, load_f16, false),
            WideFloat::F32 => each!(f32, load, false),
        }
        Chains::totals(simd, accumulators)
    }
}
