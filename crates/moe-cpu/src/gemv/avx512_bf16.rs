//! The hand-tuned GEMV of quantised weights and bf16 tokens on AVX-512 BF16. Formats supply a [`Step`].
//!
//! The codes must be exact in bf16. One table lookup turns 32 of them into numbers and one dot product takes those, so
//! neither side is rounded. Scales multiply the partial sums afterwards. Codes stay in the order in which they come out
//! of their bytes, and the tokens are staged in that order instead. FP8 tokens are staged as their codes, which are
//! exact in bf16 too, and each step then ends with their scale.

use std::arch::x86_64::*;
use std::marker::PhantomData;

use moe_core::DType;
use moe_core::contract::SCALE_BLOCK;
use moe_core::internal::Format;

use super::{Chains, Kernel, PREFETCH_DISTANCE, Task, compute_with, prefetch_step, transposed};
use crate::formats::{Blocks, Decoder, QuantizedMatrix};
use crate::gemm::Product;
use crate::simd::{Avx512, Simd, outlined};
use crate::{Cpu, InstructionSet};

type Set = Avx512<true>;
/// Decoding needs no BF16 instruction.
pub(crate) type Base = Avx512<false>;

/// The bf16 in a vector.
pub(crate) const SLOTS: usize = 32;
pub(crate) const MAX_STEP: usize = 256;
/// The bits of 2^100. A sum of larger tokens might overflow before its scale is applied.
const LARGEST_TOKEN: u16 = (127 + 100) << 7;

/// A constant array of `$length` elements.
macro_rules! table {
    ($element:ty; $length:expr, |$index:ident| $value:expr) => {
        const {
            let (mut values, mut $index) = ([0; $length], 0usize);
            while $index < $length {
                values[$index] = ($value) as $element;
                $index += 1;
            }
            values
        }
    };
}

/// A constant vector of integers.
macro_rules! vector {
    ($element:ty, |$index:ident| $value:expr) => {
        bytemuck::cast::<_, __m512i>($crate::gemv::avx512_bf16::table!($element; 64 / size_of::<$element>(), |$index| $value))
    };
}
pub(crate) use {table, vector};

/// A [`TunedGemv`](crate::formats::TunedGemv).
///
/// # Safety
/// No other thread may use the tile's part of the output.
pub(crate) unsafe fn try_compute<D: Step>(cpu: &Cpu, task: &Task<'_>, buffer: &mut [f32]) -> bool {
    let product = task.product;
    let has_set = matches!(cpu.instructions, InstructionSet::Avx512Bf16 | InstructionSet::Amx);
    if !has_set || (D::HAS_INPUT_SUMS && !task.may_sum_offsets_apart()) {
        return false;
    }
    // SAFETY: a `Cpu` holds only a set that the processor has.
    let simd = unsafe { Set::assume(cpu.instructions) };
    if task.is_transposed() {
        // SAFETY: the caller's promise.
        unsafe { transposed::avx512_bf16::compute::<D>(simd.base(), task, buffer) };
        return true;
    }
    let weights = super::quantized::weights_of::<D>(product, task.halves.start);
    // The first test spares the other formats a kernel that they never run.
    if const { matches!(D::FORMAT, Format::Fp8 | Format::Mxfp4) } && product.x.scales.is_some() {
        assert_eq!(D::STEP, SCALE_BLOCK);
        let kernel = Avx512Bf16Kernel::<D, true> { product, weights, decoder: PhantomData };
        // SAFETY: the caller's promise.
        unsafe { compute_with(simd, &kernel, task, buffer) };
        return true;
    }
    if product.x.matrix.dtype() != DType::BF16 || largest_token(simd, product, buffer) > LARGEST_TOKEN {
        return false;
    }
    let kernel = Avx512Bf16Kernel::<D, false> { product, weights, decoder: PhantomData };
    // SAFETY: the caller's promise.
    unsafe { compute_with(simd, &kernel, task, buffer) };
    true
}

/// The bits of the largest magnitude among the tokens. NaN is above all others.
fn largest_token(simd: Set, product: &Product<'_>, buffer: &mut [f32]) -> u16 {
    let (x, mut largest) = (&product.x, 0);
    outlined!(
        simd,
        for row in product.rows.clone() {
            let magnitudes = &mut bytemuck::cast_slice_mut(buffer)[..x.inputs()];
            x.matrix.merge_raw(x.stored_line(row), 0, magnitudes, |_, bits: u16| bits & 0x7fff);
            largest = magnitudes.iter().fold(largest, |largest, &bits| bits.max(largest));
        }
    );
    largest
}

/// How a format is multiplied, one *step* of a row at a time.
pub(crate) trait Step: Decoder {
    /// The weights in a step: whole blocks.
    const STEP: usize = 128;
    /// The column of each bf16 of a staged step.
    const ORDER: [u8; MAX_STEP];
    /// Whether a staged step ends with one more vector: eight zeros, and minus the sum of each 32 inputs.
    const HAS_INPUT_SUMS: bool = false;

    /// Adds the step that starts at `blocks`. It has `count` weights, and all of them if the step is one block.
    ///
    /// # Safety
    /// The blocks must have those weights, and any tokens of `products` a staged step.
    unsafe fn add_step(simd: Base, blocks: Blocks, count: usize, products: &mut impl Products);
}

/// What multiplies the codes of a step by the tokens: the forward kernel, or the transposed one.
pub(crate) trait Products {
    /// Adds the products of `terms`, times `scales`. A term is the index of a vector of the step, and its codes.
    ///
    /// # Safety
    /// The step must have those vectors, and any tokens must be staged for it.
    unsafe fn add<const TERMS: usize>(&mut self, terms: [(usize, __m512i); TERMS], scales: __m512);

    /// Takes each of the last eight lanes of `minimums` off 32 weights of the step.
    ///
    /// # Safety
    /// `D` must be the step and have [input sums](Step::HAS_INPUT_SUMS), and any tokens must be staged for it.
    unsafe fn subtract<D: Step>(&mut self, minimums: __m512);
}

/// The tokens are FP8 if `SCALED`.
#[derive(Clone, Copy)]
struct Avx512Bf16Kernel<'a, D, const SCALED: bool> {
    product: &'a Product<'a>,
    weights: &'a QuantizedMatrix<'a>,
    decoder: PhantomData<D>,
}

impl<D: Step, const SCALED: bool> Avx512Bf16Kernel<'_, D, SCALED> {
    /// The words of a staged step.
    const WORDS: usize = D::STEP / 2 + if D::HAS_INPUT_SUMS || SCALED { Set::LANES } else { 0 };
}

impl<D: Step, const SCALED: bool> Kernel<Set> for Avx512Bf16Kernel<'_, D, SCALED> {
    #[inline(always)]
    fn for_half(self, _: Set, half: usize) -> Self {
        Self { weights: super::quantized::weights_of::<D>(self.product, half), ..self }
    }

    #[inline(always)]
    fn stage(self, simd: Set, row: usize, staging: &mut [f32]) {
        let x = &self.product.x;
        for (start, words) in (0..x.inputs()).step_by(D::STEP).zip(staging.chunks_exact_mut(Self::WORDS)) {
            let (mut inputs, count) = ([0; MAX_STEP], D::STEP.min(x.inputs() - start));
            let (slots, sums) = words.split_at_mut(D::STEP / 2);
            match x.scales.as_ref().filter(|_| SCALED) {
                Some(scales) => {
                    x.read_codes(row, start, &mut inputs[..count]);
                    sums.fill(scales.float(x.stored_line(row), start / SCALE_BLOCK));
                }
                None => {
                    x.matrix.merge_raw(x.stored_line(row), start, &mut inputs[..count], |_, bits: u16| bits)
                }
            }
            for (slot, &column) in bytemuck::cast_slice_mut::<_, u16>(slots).iter_mut().zip(&D::ORDER) {
                *slot = inputs[usize::from(column)];
            }
            if D::HAS_INPUT_SUMS {
                let (mut square, minus_ones) = ([simd.splat(0.0); 16], bytemuck::cast([bf16(-1.0); SLOTS]));
                for (partial, &vector) in square[8..].iter_mut().zip(inputs.as_chunks::<SLOTS>().0) {
                    *partial = simd.dot_bf16(bytemuck::cast(vector), minus_ones, *partial);
                }
                sums.copy_from_slice(&bytemuck::cast::<_, [f32; 16]>(simd.sum_each(&mut square)));
            }
        }
    }

    #[inline(always)]
    unsafe fn dot<const TOKENS: usize>(
        self,
        simd: Set,
        row: usize,
        tokens: [*const f32; TOKENS],
    ) -> [__m512; TOKENS] {
        let (mut blocks, columns) = (self.weights.blocks(row), self.weights.columns());
        let mut accumulators =
            Accumulators::<TOKENS, SCALED> { simd, tokens, chains: [Chains::new(simd); TOKENS] };
        let (step_blocks, bytes) = const {
            let count = D::STEP / D::FORMAT.block();
            (count, count * D::FORMAT.code_bytes())
        };
        // SAFETY: the row has these weights, and the caller staged the tokens.
        unsafe {
            for _ in 0..columns / D::STEP {
                prefetch_step::<D>(blocks.skip(PREFETCH_DISTANCE / bytes * step_blocks), D::STEP);
                D::add_step(simd.base(), blocks, D::STEP, &mut accumulators);
                blocks = blocks.skip(step_blocks);
                accumulators.tokens.iter_mut().for_each(|token| *token = token.add(Self::WORDS));
            }
            if D::STEP < MAX_STEP && !columns.is_multiple_of(D::STEP) {
                D::add_step(simd.base(), blocks, columns % D::STEP, &mut accumulators);
            }
        }
        Chains::totals(simd, accumulators.chains)
    }
}

/// Each token's current step, and its accumulators so far.
struct Accumulators<const TOKENS: usize, const SCALED: bool> {
    simd: Set,
    tokens: [*const f32; TOKENS],
    chains: [Chains<Set>; TOKENS],
}

impl<const TOKENS: usize, const SCALED: bool> Products for Accumulators<TOKENS, SCALED> {
    #[inline(always)]
    unsafe fn add<const TERMS: usize>(&mut self, terms: [(usize, __m512i); TERMS], scales: __m512) {
        for (chains, token) in self.chains.iter_mut().zip(self.tokens) {
            let mut sum = self.simd.splat(0.0);
            for (vector, codes) in terms {
                // SAFETY: the caller's promise.
                let inputs = unsafe { self.simd.load(token.add(vector * Set::LANES)) };
                sum = self.simd.dot_bf16(bytemuck::cast(codes), inputs, sum);
            }
            let mut factors = scales;
            if SCALED {
                // SAFETY: a staged step of FP8 ends with this vector.
                (sum, factors) =
                    (self.simd.multiply(sum, scales), unsafe { self.simd.load(token.add(SCALE_BLOCK / 2)) });
            }
            chains.push(self.simd.multiply_add(sum, factors, chains.next()));
        }
    }

    #[inline(always)]
    unsafe fn subtract<D: Step>(&mut self, minimums: __m512) {
        for (chains, token) in self.chains.iter_mut().zip(self.tokens) {
            // SAFETY: the caller's promise.
            let sums = unsafe { self.simd.load(token.add(D::STEP / 2)) };
            chains.push(self.simd.multiply_add(minimums, sums, chains.next()));
        }
    }
}

/// The bits of a value that bf16 holds exactly.
pub(crate) const fn bf16(value: f32) -> u16 {
    (value.to_bits() >> 16) as u16
}

/// Up to 64 of `count` bytes from `offset` on, and then zeros.
///
/// # Safety
/// The set must be there, and `count` bytes readable.
#[inline(always)]
pub(crate) unsafe fn load_bytes(from: *const u8, offset: usize, count: usize) -> __m512i {
    let mask = !u64::MAX.unbounded_shl(count.saturating_sub(offset).min(64) as u32);
    // SAFETY: the caller's promise. Bytes outside the mask are not touched.
    unsafe { _mm512_maskz_loadu_epi8(mask, from.wrapping_add(offset).cast()) }
}

/// Each 16 bits' four nibbles, looked up. A lookup reads five bits, so the tables repeat.
///
/// # Safety
/// The set must be there.
#[inline(always)]
pub(crate) unsafe fn nibbles(codes: __m512i, [low_table, high_table]: [__m512i; 2]) -> [__m512i; 4] {
    // SAFETY: the caller's promise.
    unsafe {
        [
            _mm512_permutexvar_epi16(codes, low_table),
            _mm512_permutexvar_epi16(_mm512_srli_epi16::<4>(codes), high_table),
            _mm512_permutexvar_epi16(_mm512_srli_epi16::<8>(codes), low_table),
            _mm512_permutexvar_epi16(_mm512_srli_epi16::<12>(codes), high_table),
        ]
    }
}

/// The bits of `set` where `mask` has ones, and of `clear` elsewhere.
///
/// # Safety
/// The set must be there.
#[inline(always)]
pub(crate) unsafe fn select(mask: __m512i, set: __m512i, clear: __m512i) -> __m512i {
    // SAFETY: the caller's promise.
    unsafe { _mm512_ternarylogic_epi32::<0xca>(mask, set, clear) }
}

/// For codes that are taken a byte at a time: of each 64, the even ones and then the odd ones.
pub(crate) const BY_BYTES: [u8; MAX_STEP] =
    table!(u8; MAX_STEP, |slot| slot / 64 * 64 + slot % SLOTS * 2 + slot / SLOTS % 2);
