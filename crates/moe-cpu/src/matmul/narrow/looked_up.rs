//! The narrow product of packed weights and bf16 tokens, on AVX-512 BF16.
//!
//! Every format's codes are exact in bf16. One table lookup turns 32 of them into numbers and one dot product takes
//! those, so neither side is rounded. Scales multiply the sums afterwards. Codes stay in the order in which they come out
//! of their bytes, and the tokens are staged in that order instead.

use std::arch::x86_64::*;
use std::marker::PhantomData;

use moe_core::{DType, Packing};

use super::{Chains, LOOKAHEAD, Method, compute_by};
use crate::matmul::Product;
use crate::matmul::packed::{Block, PackedMatrix};
use crate::matmul::tile::Tile;
use crate::memory::CACHE_LINE;
use crate::simd::{Avx512, E2M1, Simd, apart, prefetch};
use crate::{Cpu, InstructionSet};

type Set = Avx512<true>;

/// The bf16 in a vector.
const SLOTS: usize = 32;
const MAX_STEP: usize = 256;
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
        bytemuck::cast::<_, __m512i>(table!($element; 64 / size_of::<$element>(), |$index| $value))
    };
}

/// Computes `tile` if this method suits it, and says whether it did.
///
/// # Safety
/// No other thread may use the tile's part of the output.
pub(super) unsafe fn try_compute(cpu: &Cpu, product: &Product<'_>, tile: &Tile, buffer: &mut [f32]) -> bool {
    let (x, Some(packed)) = (&product.x, &product.weights.packed) else { return false };
    if !matches!(cpu.instructions, InstructionSet::Avx512Bf16 | InstructionSet::Amx)
        || x.matrix.dtype != DType::BF16
    {
        return false;
    }
    // SAFETY: a `Cpu` holds only a set that the processor has.
    let simd = unsafe { Set::assume(cpu.instructions) };
    let mut largest = 0;
    apart!(
        simd,
        for row in product.rows.clone() {
            let magnitudes = &mut bytemuck::cast_slice_mut(buffer)[..x.inputs()];
            x.matrix.merge_raw(x.stored_line(row), 0, magnitudes, |_, bits: u16| bits & 0x7fff);
            largest = magnitudes.iter().fold(largest, |largest, &bits| bits.max(largest));
        }
    );
    macro_rules! compute {
        ($format:ty) => {{
            let method = LookedUp::<$format> { product, packed, format: PhantomData };
            // SAFETY: the caller's promise.
            apart!(simd, unsafe { compute_by(simd, method, product, tile, buffer) })
        }};
    }
    match packed.packing {
        _ if largest > LARGEST_TOKEN => return false,
        Packing::Fp8 => compute!(Fp8),
        Packing::Mxfp4 => compute!(Mxfp4),
        Packing::Q8_0 => compute!(Q8),
        Packing::Q4K => compute!(Q4K),
        Packing::Q6K => compute!(Q6K),
        _ => return false,
    }
    true
}

/// How a packing is taken, one *step* of a row at a time.
trait Format: Copy {
    const PACKING: Packing;
    /// The weights in a step: whole blocks.
    const STEP: usize = 128;
    /// The column of each bf16 of a staged step.
    const ORDER: [u8; MAX_STEP];
    /// Whether a staged step ends with one more vector: eight zeros, and minus the sum of each 32 inputs.
    const HAS_SUMS: bool = false;

    /// Adds the step that starts at `block`. It has `count` weights, and all of them if the step is one block.
    ///
    /// # Safety
    /// The blocks must have those weights, and the tokens of `sums` a staged step.
    unsafe fn add_step<const TOKENS: usize>(block: Block, count: usize, sums: &mut Sums<TOKENS>);
}

#[derive(Clone, Copy)]
struct LookedUp<'a, F> {
    product: &'a Product<'a>,
    packed: &'a PackedMatrix<'a>,
    format: PhantomData<F>,
}

impl<F: Format> LookedUp<'_, F> {
    /// Those of a staged step.
    const WORDS: usize = F::STEP / 2 + if F::HAS_SUMS { Set::LANES } else { 0 };
}

impl<F: Format> Method<Set> for LookedUp<'_, F> {
    #[inline(always)]
    fn stage(self, simd: Set, row: usize, staging: &mut [f32]) {
        let x = &self.product.x;
        for (start, words) in (0..x.inputs()).step_by(F::STEP).zip(staging.chunks_exact_mut(Self::WORDS)) {
            let (mut inputs, count) = ([0; MAX_STEP], F::STEP.min(x.inputs() - start));
            x.matrix.merge_raw(x.stored_line(row), start, &mut inputs[..count], |_, bits: u16| bits);
            let (pairs, sums) = words.split_at_mut(F::STEP / 2);
            for (slot, &column) in bytemuck::cast_slice_mut::<_, u16>(pairs).iter_mut().zip(&F::ORDER) {
                *slot = inputs[usize::from(column)];
            }
            if F::HAS_SUMS {
                let (mut square, minus_ones) = ([simd.splat(0.0); 16], bytemuck::cast([bf16(-1.0); SLOTS]));
                for (partial, &run) in square[8..].iter_mut().zip(inputs.as_chunks::<SLOTS>().0) {
                    *partial = simd.dot_pairs(bytemuck::cast(run), minus_ones, *partial);
                }
                sums.copy_from_slice(&bytemuck::cast::<_, [f32; 16]>(simd.sum_each(&mut square)));
            }
        }
    }

    #[inline(always)]
    unsafe fn multiply<const TOKENS: usize>(
        self,
        simd: Set,
        row: usize,
        tokens: [*const f32; TOKENS],
    ) -> [__m512; TOKENS] {
        let (mut block, columns) = (self.packed.first_block(row), self.packed.columns);
        let mut sums = Sums { simd, tokens, chains: [Chains::new(simd); TOKENS] };
        let (blocks, bytes) = const {
            let blocks = F::STEP / F::PACKING.block();
            (blocks, blocks * F::PACKING.parts()[0].1)
        };
        // SAFETY: the row has these weights, and the caller staged the tokens.
        unsafe {
            for _ in 0..columns / F::STEP {
                let upcoming = block.skip(F::PACKING, LOOKAHEAD / bytes * blocks);
                (0..bytes.div_ceil(CACHE_LINE))
                    .for_each(|line| prefetch(upcoming.codes.wrapping_add(line * CACHE_LINE)));
                prefetch(upcoming.scales);
                F::add_step(block, F::STEP, &mut sums);
                block = block.skip(F::PACKING, blocks);
                sums.tokens.iter_mut().for_each(|token| *token = token.add(Self::WORDS));
            }
            if F::STEP < MAX_STEP && !columns.is_multiple_of(F::STEP) {
                F::add_step(block, columns % F::STEP, &mut sums);
            }
        }
        Chains::totals(simd, sums.chains)
    }
}

/// Each token's current step, and its sums so far.
struct Sums<const TOKENS: usize> {
    simd: Set,
    tokens: [*const f32; TOKENS],
    chains: [Chains<Set>; TOKENS],
}

impl<const TOKENS: usize> Sums<TOKENS> {
    /// Adds `scales` times the dot products of `terms`: each is the index of a vector of the step, and its codes.
    ///
    /// # Safety
    /// The tokens must have those vectors.
    #[inline(always)]
    unsafe fn add<const TERMS: usize>(&mut self, terms: [(usize, __m512i); TERMS], scales: __m512) {
        for (chains, token) in self.chains.iter_mut().zip(self.tokens) {
            let mut sum = self.simd.splat(0.0);
            for (vector, codes) in terms {
                // SAFETY: the caller's promise.
                let inputs = unsafe { self.simd.load(token.add(vector * Set::LANES)) };
                sum = self.simd.dot_pairs(bytemuck::cast(codes), inputs, sum);
            }
            chains.push(self.simd.multiply_add(sum, scales, chains.next()));
        }
    }
}

/// The bits of a value that bf16 holds exactly.
const fn bf16(value: f32) -> u16 {
    (value.to_bits() >> 16) as u16
}

/// Up to 64 of `count` bytes from `offset` on, and then zeros.
///
/// # Safety
/// The set must be there, and `count` bytes readable.
#[inline(always)]
unsafe fn load_bytes(from: *const u8, offset: usize, count: usize) -> __m512i {
    let mask = !u64::MAX.unbounded_shl(count.saturating_sub(offset).min(64) as u32);
    // SAFETY: the caller's promise. Bytes outside the mask are not touched.
    unsafe { _mm512_maskz_loadu_epi8(mask, from.wrapping_add(offset).cast()) }
}

/// Each 16 bits' four nibbles, looked up. A lookup reads five bits, so the tables repeat.
///
/// # Safety
/// The set must be there.
#[inline(always)]
unsafe fn nibbles(codes: __m512i, [of_low, of_high]: [__m512i; 2]) -> [__m512i; 4] {
    // SAFETY: the caller's promise.
    unsafe {
        [
            _mm512_permutexvar_epi16(codes, of_low),
            _mm512_permutexvar_epi16(_mm512_srli_epi16::<4>(codes), of_high),
            _mm512_permutexvar_epi16(_mm512_srli_epi16::<8>(codes), of_low),
            _mm512_permutexvar_epi16(_mm512_srli_epi16::<12>(codes), of_high),
        ]
    }
}

/// The bits of `set` where `mask` has ones, and of `clear` elsewhere.
///
/// # Safety
/// The set must be there.
#[inline(always)]
unsafe fn select(mask: __m512i, set: __m512i, clear: __m512i) -> __m512i {
    // SAFETY: the caller's promise.
    unsafe { _mm512_ternarylogic_epi32::<0xca>(mask, set, clear) }
}

/// For codes that are taken a byte at a time: of each 64, the even ones and then the odd ones.
const BY_BYTES: [u8; MAX_STEP] =
    table!(u8; MAX_STEP, |slot| slot / 64 * 64 + slot % SLOTS * 2 + slot / SLOTS % 2);

#[derive(Clone, Copy)]
struct Fp8;

impl Format for Fp8 {
    const PACKING: Packing = Packing::Fp8;
    const ORDER: [u8; MAX_STEP] = BY_BYTES;

    #[inline(always)]
    unsafe fn add_step<const TOKENS: usize>(block: Block, count: usize, sums: &mut Sums<TOKENS>) {
        const MAGNITUDES: [u16; 128] = table!(u16; 128, |code| match code {
            0..8 => bf16(code as f32 / 512.0),
            0x7f => bf16(f32::NAN),
            _ => ((code as u16) << 4) + ((127 - 7) << 7),
        });
        let tables: [__m512i; 4] = bytemuck::cast(MAGNITUDES);
        // SAFETY: the caller's promise, and `sums` proves the set.
        unsafe {
            let mut terms = [(0, _mm512_setzero_si512()); 4];
            for (vector, term) in terms.iter_mut().enumerate() {
                let codes = load_bytes(block.codes, vector / 2 * 64, count);
                let (low, high) = match vector % 2 {
                    0 => (codes, _mm512_slli_epi16::<8>(codes)),
                    _ => (_mm512_srli_epi16::<8>(codes), codes),
                };
                let magnitudes = _mm512_mask_blend_epi16(
                    _mm512_test_epi16_mask(low, _mm512_set1_epi16(0x40)),
                    _mm512_permutex2var_epi16(tables[0], low, tables[1]),
                    _mm512_permutex2var_epi16(tables[2], low, tables[3]),
                );
                *term = (vector, select(_mm512_set1_epi16(0x7fff), magnitudes, high));
            }
            sums.add(terms, _mm512_set1_ps(block.scales.cast::<f32>().read()));
        }
    }
}

#[derive(Clone, Copy)]
struct Mxfp4;

impl Format for Mxfp4 {
    const PACKING: Packing = Packing::Mxfp4;
    const ORDER: [u8; MAX_STEP] = table!(u8; MAX_STEP, |slot| slot % SLOTS * 4 + slot / SLOTS);

    #[inline(always)]
    unsafe fn add_step<const TOKENS: usize>(block: Block, count: usize, sums: &mut Sums<TOKENS>) {
        // SAFETY: the caller's promise, and `sums` proves the set.
        unsafe {
            let values = vector!(u16, |code| bf16(E2M1[code % 16]));
            let [a, b, c, d] = nibbles(load_bytes(block.codes, 0, count / 2), [values; 2]);
            let mut exponents = [127; 4];
            block.scales.copy_to_nonoverlapping(exponents.as_mut_ptr(), count / 32);
            let all = _mm512_set1_epi32(i32::from_le_bytes(exponents));
            let own = _mm512_shuffle_epi8(all, vector!(u32, |lane| 0x8080_8000 | (lane / 4)));
            let scales = _mm512_max_epi32(_mm512_slli_epi32::<23>(own), _mm512_set1_epi32(1 << 22));
            sums.add([(0, a), (1, b), (2, c), (3, d)], _mm512_castsi512_ps(scales));
        }
    }
}

/// A code is the sum of its two nibbles.
#[derive(Clone, Copy)]
struct Q8;

impl Format for Q8 {
    const PACKING: Packing = Packing::Q8_0;
    const ORDER: [u8; MAX_STEP] = BY_BYTES;

    #[inline(always)]
    unsafe fn add_step<const TOKENS: usize>(block: Block, count: usize, sums: &mut Sums<TOKENS>) {
        let tables = [
            vector!(u16, |code| bf16((code % 16) as f32)),
            vector!(u16, |code| bf16((code << 4) as i8 as f32)),
        ];
        // SAFETY: the caller's promise, and `sums` proves the set.
        unsafe {
            let mut halves = [0; 8];
            block.scales.copy_to_nonoverlapping(halves.as_mut_ptr(), count / 32 * 2);
            let scales = _mm512_castps128_ps512(_mm_cvtph_ps(_mm_cvtsi64_si128(i64::from_le_bytes(halves))));
            for part in 0..2 {
                let ([a, b, c, d], even) =
                    (nibbles(load_bytes(block.codes, 64 * part, count), tables), 2 * part);
                let own = _mm512_add_epi32(vector!(u32, |lane| lane / 8), _mm512_set1_epi32(even as i32));
                sums.add(
                    [(even, a), (even, b), (even + 1, c), (even + 1, d)],
                    _mm512_permutexvar_ps(own, scales),
                );
            }
        }
    }
}

/// The minimums are multiplied by sums of the inputs.
#[derive(Clone, Copy)]
struct Q4K;

impl Format for Q4K {
    const PACKING: Packing = Packing::Q4K;
    const STEP: usize = 256;
    const ORDER: [u8; MAX_STEP] = table!(u8; MAX_STEP, |slot| {
        let (byte, nibble) = (slot / 128 * 64 + slot % SLOTS * 2 + slot / 64 % 2, slot / SLOTS % 2);
        byte / 32 * 64 + nibble * 32 + byte % 32
    });
    const HAS_SUMS: bool = true;

    #[inline(always)]
    unsafe fn add_step<const TOKENS: usize>(block: Block, _: usize, sums: &mut Sums<TOKENS>) {
        // SAFETY: the caller's promise, and `sums` proves the set.
        unsafe {
            // Lanes get the eight factors and then the eight minimums. Each starts from the byte with its low bits and
            // that with its high ones, which differ only for the last four of each kind.
            let header = _mm512_broadcast_i32x4(_mm_loadu_si128(block.scales.cast()));
            let sources = vector!(u32, |lane| {
                let high = 4 + lane / 8 * 4 + lane % 4;
                0x8080_0000 | high << 8 | if lane % 8 < 4 { high } else { 12 + lane % 4 }
            });
            let bytes = _mm512_shuffle_epi8(header, sources);
            let fields = select(
                vector!(u32, |lane| if lane % 8 < 4 { 63 } else { 15 }),
                _mm512_srlv_epi32(bytes, vector!(u32, |lane| if lane < 12 { 0 } else { 4 })),
                _mm512_srli_epi32::<10>(bytes),
            );
            let units = vector!(u16, |lane| if lane < 8 { 0x0100 } else { 0x0302 });
            let units = _mm256_shuffle_epi8(_mm512_castsi512_si256(header), _mm512_castsi512_si256(units));
            let scales = _mm512_mul_ps(_mm512_cvtepi32_ps(fields), _mm512_cvtph_ps(units));

            let values = vector!(u16, |code| bf16((code % 16) as f32));
            for part in 0..2 {
                let (codes, first) =
                    (nibbles(load_bytes(block.codes, 64 * part, 128), [values; 2]), 4 * part);
                for nibble in 0..2 {
                    let own = vector!(u32, |lane| lane / 8 * 2);
                    let own = _mm512_add_epi32(own, _mm512_set1_epi32((first + nibble) as i32));
                    let terms = [(first + nibble, codes[nibble]), (first + nibble + 2, codes[nibble + 2])];
                    sums.add(terms, _mm512_permutexvar_ps(own, scales));
                }
            }
            for (chains, token) in sums.chains.iter_mut().zip(sums.tokens) {
                chains.push(_mm512_fmadd_ps(
                    scales,
                    _mm512_loadu_ps(token.add(Self::STEP / 2)),
                    chains.next(),
                ));
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Q6K;

impl Format for Q6K {
    const PACKING: Packing = Packing::Q6K;
    const STEP: usize = 256;
    const ORDER: [u8; MAX_STEP] = BY_BYTES;

    #[inline(always)]
    unsafe fn add_step<const TOKENS: usize>(block: Block, _: usize, sums: &mut Sums<TOKENS>) {
        let (below, above) =
            (vector!(u16, |code| bf16(code as f32 - 32.0)), vector!(u16, |code| bf16(code as f32)));
        // SAFETY: the caller's promise, and `sums` proves the set.
        unsafe {
            let unit = sums.simd.splat_f16(block.scales.cast::<u16>().read());
            let scales = _mm512_mul_ps(sums.simd.load_signed(block.codes.add(192)), unit);
            for quarter in 0..4 {
                let low = load_bytes(block.codes, quarter / 2 * 64, 128);
                let high = _mm256_loadu_si256(block.codes.add(128 + quarter / 2 * 32).cast());
                // Rotated, each byte's two high bits lie above its four low ones.
                let (low, turns) = match quarter % 2 {
                    0 => (low, vector!(u32, |lane| 4 - lane / 8 * 2)),
                    _ => (_mm512_srli_epi16::<4>(low), vector!(u32, |lane| 32 - lane / 8 * 2)),
                };
                let even =
                    select(_mm512_set1_epi8(15), low, _mm512_rolv_epi32(_mm512_broadcast_i64x4(high), turns));
                let terms = [
                    (2 * quarter, _mm512_permutex2var_epi16(below, even, above)),
                    (2 * quarter + 1, _mm512_permutex2var_epi16(below, _mm512_srli_epi16::<8>(even), above)),
                ];
                let own =
                    _mm512_add_epi32(vector!(u32, |lane| lane / 4), _mm512_set1_epi32(4 * quarter as i32));
                sums.add(terms, _mm512_permutexvar_ps(own, scales));
            }
        }
    }
}
