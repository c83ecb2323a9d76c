//! The GEMV kernels that work for any format, and the choice between them and a format's hand-tuned ones.

use std::cell::RefCell;
use std::marker::PhantomData;

use moe_core::internal::Format;

use super::{Chains, Kernel, PREFETCH_DISTANCE, Task, accumulate, compute_with};
use crate::Cpu;
use crate::formats::{Decoder, MAX_BLOCK, QuantizedMatrix, SUB_BLOCK, block_length};
use crate::gemm::Product;
use crate::memory::{CACHE_LINE, CacheLine};
use crate::simd::{Simd, prefetch, with_simd};

/// The weights that [`Buffered`] dequantises at a time. They are whole blocks of any format, and stay in L1.
const BUFFERED_WEIGHTS: usize = 1024;

/// [`compute`](super::compute) for weights in the format of `D`.
///
/// # Safety
/// As there.
pub(crate) unsafe fn compute<D: Decoder>(cpu: &Cpu, task: &Task<'_>, buffer: &mut [f32]) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the caller's promise.
    if D::AVX512_BF16_GEMV.is_some_and(|tuned| unsafe { tuned(cpu, task, buffer) }) {
        return;
    }
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: as above.
    if D::AVX2_NEON_GEMV.is_some_and(|tuned| unsafe { tuned(cpu, task, buffer) }) {
        return;
    }
    if task.is_transposed() {
        // SAFETY: as above.
        return unsafe { super::transposed::compute::<D>(cpu, task, buffer) };
    }
    if D::FUSES_SEVERAL_TOKENS || task.tile.rows.len() == 1 {
        let operands =
            Operands { product: task.product, weights: weights_of::<D>(task.product, task.halves.start) };
        let kernel = Fused::<D> { operands, decoder: PhantomData };
        // SAFETY: as above.
        with_simd!(cpu, |simd| unsafe { compute_with(simd.base(), &kernel, task, buffer) });
    } else {
        // SAFETY: as above.
        unsafe { compute_buffered(cpu, task, buffer) };
    }
}

/// [`compute`] through a buffer, for weights in any format and layout. Safety as there.
pub(super) unsafe fn compute_buffered(cpu: &Cpu, task: &Task<'_>, buffer: &mut [f32]) {
    if task.is_transposed() {
        // SAFETY: the caller's promise.
        return unsafe { super::transposed::compute_buffered(cpu, task, buffer) };
    }
    let dequantized = RefCell::new([CacheLine([0.0; 16]); BUFFERED_WEIGHTS / 16]);
    let kernel =
        Buffered { operands: Operands::of(task.product, task.halves.start), dequantized: &dequantized };
    // SAFETY: as above.
    with_simd!(cpu, |simd| unsafe { compute_with(simd.base(), &kernel, task, buffer) });
}

/// The weights of one half of `product`. Kernels rely on the checks: they read rows in the format of `D`, and as long
/// as a token.
#[inline]
pub(super) fn weights_of<'a, D: Decoder>(product: &'a Product<'a>, half: usize) -> &'a QuantizedMatrix<'a> {
    let weights = product.half(half).0.quantized.as_ref().expect("only quantised weights have a decoder");
    assert!(weights.is_for::<D>() && weights.columns() == product.x.inputs());
    weights
}

#[derive(Clone, Copy)]
struct Operands<'a> {
    product: &'a Product<'a>,
    weights: &'a QuantizedMatrix<'a>,
}

impl<'a> Operands<'a> {
    /// With the weights of one `half`. A kernel reads as many staged inputs as their rows have weights.
    #[inline(always)]
    fn of(product: &'a Product<'a>, half: usize) -> Self {
        let weights = product.half(half).0.quantized.as_ref().expect("the halves are quantised");
        assert!(weights.columns() == product.x.inputs());
        Self { product, weights }
    }

    #[inline(always)]
    fn stage_as_f32(self, simd: impl Simd, row: usize, staging: &mut [f32]) {
        let x = &self.product.x;
        x.read(simd, row, 0, &mut staging[..x.inputs()]);
    }

    /// Prefetches as many codes as `row` has, from further on.
    #[inline(always)]
    fn prefetch_after(self, row: usize) {
        let upcoming = self.weights.blocks(row).codes.wrapping_add(PREFETCH_DISTANCE);
        (0..self.weights.row_bytes())
            .step_by(CACHE_LINE)
            .for_each(|byte| prefetch(upcoming.wrapping_add(byte)));
    }
}

/// Decodes weights in registers, on their way to the accumulators. It is compiled for each format.
#[derive(Clone, Copy)]
struct Fused<'a, D> {
    operands: Operands<'a>,
    decoder: PhantomData<D>,
}

impl<S: Simd, D: Decoder> Kernel<S> for Fused<'_, D> {
    const TAKES_SEVERAL_TOKENS: bool = D::FUSES_SEVERAL_TOKENS;

    #[inline(always)]
    fn for_half(self, _: S, half: usize) -> Self {
        Self {
            operands: Operands { weights: weights_of::<D>(self.operands.product, half), ..self.operands },
            ..self
        }
    }

    #[inline(always)]
    fn stage(self, simd: S, row: usize, staging: &mut [f32]) {
        self.operands.stage_as_f32(simd, row, staging);
    }

    #[inline(always)]
    unsafe fn dot<const TOKENS: usize>(
        self,
        simd: S,
        row: usize,
        tokens: [*const f32; TOKENS],
    ) -> [S::Vector; TOKENS] {
        let (weights, block) = (self.operands.weights, const { block_length(D::FORMAT) });
        let (blocks, whole) = (weights.blocks(row), weights.columns() / block);
        let mut accumulators = [Chains::new(simd); TOKENS];
        self.operands.prefetch_after(row);
        for index in 0..whole {
            // SAFETY: the row has this block.
            unsafe { blocks.skip(index).first::<D>() }.for_each_vector::<S, D>(
                simd,
                #[inline(always)]
                |within, weights| {
                    for (chains, token) in accumulators.iter_mut().zip(tokens) {
                        // SAFETY: a staged token is as long as a row.
                        let inputs = unsafe { simd.load(token.add(index * block + within)) };
                        // Left alone, the compiler decodes all of the longest blocks first, and spills their weights.
                        chains.push(match const { block_length(D::FORMAT) == MAX_BLOCK && D::UNROLLS } {
                            true => simd.multiply_add_in_order(inputs, weights, chains.next()),
                            false => simd.multiply_add(inputs, weights, chains.next()),
                        });
                    }
                },
            );
        }
        if const { matches!(D::FORMAT, Format::Fp8) } {
            // No other format has a short last block of whole sub-blocks.
            for index in 0..weights.columns() % block / SUB_BLOCK {
                let code_bytes = weights.row_bytes() - whole * const { D::FORMAT.code_bytes() };
                // SAFETY: those are the rest of the row's codes, and they have a block's scales.
                let last = unsafe { blocks.skip(whole).first_with::<D>(code_bytes) };
                let sub_block = D::decode(simd, last, index);
                for vector in 0..SUB_BLOCK / S::LANES {
                    let column = whole * block + index * SUB_BLOCK + vector * S::LANES;
                    // SAFETY: a staged token is as long as a row.
                    unsafe {
                        accumulate(simd, &mut accumulators, tokens, column, sub_block.weights(simd, vector))
                    };
                }
            }
        }
        Chains::totals(simd, accumulators)
    }
}

/// Dequantises weights into a buffer first, so that all formats share its loops.
#[derive(Clone, Copy)]
struct Buffered<'a> {
    operands: Operands<'a>,
    dequantized: &'a RefCell<[CacheLine; BUFFERED_WEIGHTS / 16]>,
}

impl<S: Simd> Kernel<S> for Buffered<'_> {
    #[inline(always)]
    fn for_half(self, _: S, half: usize) -> Self {
        Self { operands: Operands::of(self.operands.product, half), ..self }
    }

    #[inline(always)]
    fn stage(self, simd: S, row: usize, staging: &mut [f32]) {
        self.operands.stage_as_f32(simd, row, staging);
    }

    #[inline(always)]
    unsafe fn dot<const TOKENS: usize>(
        self,
        simd: S,
        row: usize,
        tokens: [*const f32; TOKENS],
    ) -> [S::Vector; TOKENS] {
        let (weights, mut lines) = (self.operands.weights, self.dequantized.borrow_mut());
        let floats = bytemuck::cast_slice_mut::<_, f32>(&mut lines[..]);
        let mut accumulators = [Chains::new(simd); TOKENS];
        self.operands.prefetch_after(row);
        for start in (0..weights.columns()).step_by(BUFFERED_WEIGHTS) {
            let count = BUFFERED_WEIGHTS.min(weights.columns() - start);
            weights.read::<S, false>(simd, row, start..start + count, floats);
            for (index, sub_block) in floats[..count].as_chunks::<SUB_BLOCK>().0.iter().enumerate() {
                for within in (0..SUB_BLOCK / S::LANES).map(|vector| vector * S::LANES) {
                    // SAFETY: the vector lies inside the sub-block, and a staged token is as long as a row.
                    unsafe {
                        let weights = simd.load(sub_block.as_ptr().add(within));
                        accumulate(
                            simd,
                            &mut accumulators,
                            tokens,
                            start + index * SUB_BLOCK + within,
                            weights,
                        );
                    }
                }
            }
        }
        Chains::totals(simd, accumulators)
    }
}
