//! The hand-tuned GEMV of integer codes on AVX2 and NEON, which both have eight lanes. Formats supply a [`Step`].
//!
//! 32 codes fill a vector, four to a lane. Each is masked and converted where it lies in its lane, so none crosses
//! lanes and nothing is rounded. Tokens are staged in that order, divided by the value of the code's place. Scales
//! multiply the partial sums afterwards.

use std::marker::PhantomData;

use super::{Chains, Kernel, PREFETCH_DISTANCE, Task, compute_with, prefetch_step, transposed};
use crate::formats::{Blocks, Decoder, QuantizedMatrix, SUB_BLOCK};
use crate::gemm::Product;
use crate::simd::{self, Bits, outlined};
use crate::{Cpu, InstructionSet};

pub(super) const LANES: usize = 8;
const MAX_STEP: usize = 256;
pub(crate) const LOW_NIBBLES: u32 = 0x0f0f_0f0f;
/// The bits of 2^-96 and 2^96. A smaller token might lose bits when staged, and a sum of larger ones might overflow
/// before its scale is applied.
const MODERATE: std::ops::Range<u32> = (127 - 96) << 23..(127 + 96) << 23;

/// A [`TunedGemv`](crate::formats::TunedGemv).
///
/// # Safety
/// No other thread may use the tile's part of the output.
pub(crate) unsafe fn try_compute<D: Step>(cpu: &Cpu, task: &Task<'_>, buffer: &mut [f32]) -> bool {
    // SAFETY: the caller's promise, and a `Cpu` holds only a set that the processor has.
    unsafe {
        match cpu.instructions {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2 => try_on::<_, D>(simd::Avx2::assume(), task, buffer),
            #[cfg(target_arch = "aarch64")]
            InstructionSet::Neon | InstructionSet::NeonBf16 => {
                try_on::<_, D>(simd::Neon::<false>::assume(), task, buffer)
            }
            _ => false,
        }
    }
}

/// As [`try_compute`].
unsafe fn try_on<S: Bits, D: Step>(simd: S, task: &Task<'_>, buffer: &mut [f32]) -> bool {
    const { assert!(S::LANES == LANES) };
    let product = task.product;
    if D::HAS_INPUT_SUMS && !task.may_sum_offsets_apart() {
        return false;
    }
    if task.is_transposed() {
        // SAFETY: the caller's promise.
        unsafe { transposed::avx2_neon::compute::<S, D>(simd, task, buffer) };
        return true;
    }
    let suits = product.x.inputs().is_multiple_of(D::STEP) && has_moderate_tokens(simd, product, buffer);
    if suits {
        let kernel = Avx2NeonKernel::<D> {
            product,
            weights: super::quantized::weights_of::<D>(product, task.halves.start),
            decoder: PhantomData,
        };
        // SAFETY: the caller's promise.
        unsafe { compute_with(simd, &kernel, task, buffer) };
    }
    suits
}

fn has_moderate_tokens(simd: impl Bits, product: &Product<'_>, buffer: &mut [f32]) -> bool {
    let (x, mut is_moderate) = (&product.x, true);
    let values = &mut buffer[..x.inputs()];
    outlined!(
        simd,
        for row in product.rows.clone() {
            x.read(simd, row, 0, values);
            for value in &*values {
                is_moderate &= (*value == 0.0) | MODERATE.contains(&value.abs().to_bits());
            }
        }
    );
    is_moderate
}

/// How a format is multiplied, one *step* of a row at a time.
pub(crate) trait Step: Decoder {
    /// The weights in a step: whole blocks, and whole vectors of codes.
    const STEP: usize;
    /// Signed codes are moved to the top of their lane first.
    const IS_SIGNED: bool = true;
    /// How many times larger a vector's bytes are than the codes.
    const UNIT: f32 = 1.0;
    /// Whether a staged step ends with one more vector: minus the sum of each vector's inputs.
    const HAS_INPUT_SUMS: bool = false;

    /// The column of this byte of this vector of a step.
    #[inline(always)]
    fn column(vector: usize, byte: usize) -> usize {
        vector * SUB_BLOCK + byte
    }

    /// Adds the step that starts at `blocks`.
    ///
    /// # Safety
    /// The blocks must have a step of weights, and any tokens of `products` a staged one.
    unsafe fn add_step<S: Bits>(simd: S, blocks: Blocks, products: &mut impl Products<S, Self>);
}

/// What multiplies the codes of a step by the tokens: the forward kernel, or the transposed one.
pub(crate) trait Products<S: Bits, D: Step> {
    /// Adds the products of the vectors `2 * couple` and `2 * couple + 1` of the step, each times its `scales`. Only
    /// the bits of `mask` count in each byte.
    ///
    /// # Safety
    /// The step must have those vectors, and any tokens must be staged for it.
    unsafe fn add(
        &mut self,
        simd: S,
        couple: usize,
        vectors: [S::Vector; 2],
        mask: u32,
        scales: [S::Vector; 2],
    );

    /// Takes each lane of `minimums` off the weights of that vector of the step.
    ///
    /// # Safety
    /// The step must have [input sums](Step::HAS_INPUT_SUMS), and any tokens must be staged for it.
    unsafe fn subtract(&mut self, simd: S, minimums: S::Vector);
}

/// The words of a staged step.
pub(super) const fn words<D: Step>() -> usize {
    D::STEP + if D::HAS_INPUT_SUMS { LANES } else { 0 }
}

/// The codes in this `byte` of each lane, [`place`] times too large.
#[inline(always)]
pub(super) fn codes_at<S: Bits, D: Step>(simd: S, bytes: S::Vector, byte: usize, mask: u32) -> S::Vector {
    simd.to_floats(match D::IS_SIGNED {
        true => simd.field(bytes, 24 - 8 * byte as i32, mask << 24),
        false => simd.field(bytes, 0, mask << (8 * byte)),
    })
}

/// The value of a code's place, which is a power of two.
#[inline(always)]
pub(super) fn place<D: Step>(byte: usize) -> f32 {
    D::UNIT * (1 << if D::IS_SIGNED { 24 } else { 8 * byte }) as f32
}

#[derive(Clone, Copy)]
struct Avx2NeonKernel<'a, D> {
    product: &'a Product<'a>,
    weights: &'a QuantizedMatrix<'a>,
    decoder: PhantomData<D>,
}

impl<S: Bits, D: Step> Kernel<S> for Avx2NeonKernel<'_, D> {
    #[inline(always)]
    fn for_half(self, _: S, half: usize) -> Self {
        Self { weights: super::quantized::weights_of::<D>(self.product, half), ..self }
    }

    #[inline(always)]
    fn stage(self, simd: S, row: usize, staging: &mut [f32]) {
        let (x, mut inputs) = (&self.product.x, [0.0; MAX_STEP]);
        for (start, staged) in (0..x.inputs()).step_by(D::STEP).zip(staging.chunks_exact_mut(words::<D>())) {
            x.read(simd, row, start, &mut inputs[..D::STEP]);
            let (vectors, sums) = staged.split_at_mut(D::STEP);
            for (vector, slots) in vectors.as_chunks_mut::<SUB_BLOCK>().0.iter_mut().enumerate() {
                let mut totals = [0.0; LANES];
                for (byte, slots) in slots.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
                    for lane in 0..LANES {
                        let input = inputs[D::column(vector, 4 * lane + byte)];
                        (slots[lane], totals[lane]) =
                            (input * place::<D>(byte).recip(), totals[lane] - input);
                    }
                }
                if D::HAS_INPUT_SUMS {
                    sums[vector] = totals.iter().sum();
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn dot<const TOKENS: usize>(
        self,
        simd: S,
        row: usize,
        tokens: [*const f32; TOKENS],
    ) -> [S::Vector; TOKENS] {
        let mut blocks = self.weights.blocks(row);
        let mut accumulators = Accumulators { tokens, chains: [Chains::new(simd); TOKENS] };
        let (step_blocks, bytes) = const {
            let count = D::STEP / D::FORMAT.block();
            (count, count * D::FORMAT.code_bytes())
        };
        for _ in 0..self.weights.columns() / D::STEP {
            prefetch_step::<D>(blocks.skip(PREFETCH_DISTANCE / bytes * step_blocks), D::STEP);
            // SAFETY: the row has whole steps, and the caller staged the tokens.
            unsafe { D::add_step(simd, blocks, &mut accumulators) };
            blocks = blocks.skip(step_blocks);
            accumulators.tokens.iter_mut().for_each(|token| *token = token.wrapping_add(words::<D>()));
        }
        Chains::totals(simd, accumulators.chains)
    }
}

/// Each token's current step, and its accumulators so far.
struct Accumulators<S: Bits, const TOKENS: usize> {
    tokens: [*const f32; TOKENS],
    chains: [Chains<S>; TOKENS],
}

impl<S: Bits, D: Step, const TOKENS: usize> Products<S, D> for Accumulators<S, TOKENS> {
    /// The two vectors take turns, to hide the latency of an addition.
    #[inline(always)]
    unsafe fn add(
        &mut self,
        simd: S,
        couple: usize,
        vectors: [S::Vector; 2],
        mask: u32,
        scales: [S::Vector; 2],
    ) {
        let mut partial = [[simd.splat(-0.0); 2]; TOKENS];
        for byte in 0..4 {
            for (vector, &bytes) in vectors.iter().enumerate() {
                let codes = codes_at::<S, D>(simd, bytes, byte, mask);
                for (sums, token) in partial.iter_mut().zip(self.tokens) {
                    // SAFETY: the caller's promise.
                    let inputs =
                        unsafe { simd.load(token.add((2 * couple + vector) * SUB_BLOCK + byte * LANES)) };
                    sums[vector] = simd.multiply_add(codes, inputs, sums[vector]);
                }
            }
        }
        for (chains, sums) in self.chains.iter_mut().zip(partial) {
            for vector in 0..2 {
                chains.push(simd.multiply_add_in_order(sums[vector], scales[vector], chains.next()));
            }
        }
    }

    #[inline(always)]
    unsafe fn subtract(&mut self, simd: S, minimums: S::Vector) {
        for (chains, token) in self.chains.iter_mut().zip(self.tokens) {
            // SAFETY: the caller's promise.
            chains.push(simd.multiply_add(minimums, unsafe { simd.load(token.add(D::STEP)) }, chains.next()));
        }
    }
}

/// A block's scales, kept in memory: a broadcast from there takes no turn of the arithmetic units.
pub(crate) struct Scales([f32; 2 * LANES]);

impl Scales {
    #[inline(always)]
    pub fn new<S: Bits>(simd: S, low: S::Vector, high: S::Vector) -> Self {
        let mut all = [0.0; 2 * LANES];
        // SAFETY: `all` holds two vectors.
        unsafe {
            simd.store(all.as_mut_ptr(), low);
            simd.store(all.as_mut_ptr().add(LANES), high);
        }
        Self(all)
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> f32 {
        // SAFETY: it is a reference.
        unsafe { std::ptr::read_volatile(&self.0[index]) }
    }
}
