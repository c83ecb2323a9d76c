//! The narrow product of integer codes, on the sets of eight lanes.
//!
//! A *run* of 32 codes fills a vector, four to a lane. Each is masked and converted where it lies in its lane, so none
//! crosses lanes and nothing is rounded. Tokens are staged in that order, divided by the value of the code's place.
//! Scales multiply the sums afterwards.

use std::marker::PhantomData;

use moe_core::{DType, Packing};

use super::{Chains, LOOKAHEAD, Method, compute_by};
use crate::matmul::Product;
use crate::matmul::packed::{Block, PackedMatrix, RUN};
use crate::matmul::tile::Tile;
use crate::memory::CACHE_LINE;
use crate::simd::{self, Bits, E2M1, apart, prefetch};
use crate::{Cpu, InstructionSet};

const LANES: usize = 8;
const MAX_STEP: usize = 256;
const LOW_NIBBLES: u32 = 0x0f0f_0f0f;
/// The bits of 2^-96 and 2^96. A smaller token might lose bits when staged, and a sum of larger ones might overflow
/// before its scale is applied.
const MODERATE: std::ops::Range<u32> = (127 - 96) << 23..(127 + 96) << 23;

/// Computes `tile` if this method suits it, and says whether it did.
///
/// # Safety
/// No other thread may use the tile's part of the output.
pub(super) unsafe fn try_compute(cpu: &Cpu, product: &Product<'_>, tile: &Tile, buffer: &mut [f32]) -> bool {
    // SAFETY: the caller's promise, and a `Cpu` holds only a set that the processor has.
    unsafe {
        match cpu.instructions {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2 => try_on(simd::Avx2::assume(), product, tile, buffer),
            #[cfg(target_arch = "aarch64")]
            InstructionSet::Neon | InstructionSet::NeonBf16 => {
                try_on(simd::Neon::<false>::assume(), product, tile, buffer)
            }
            _ => false,
        }
    }
}

/// As [`try_compute`].
unsafe fn try_on<S: Bits>(simd: S, product: &Product<'_>, tile: &Tile, buffer: &mut [f32]) -> bool {
    const { assert!(S::LANES == LANES) };
    let (x, Some(packed)) = (&product.x, &product.weights.packed) else { return false };
    macro_rules! compute {
        ($format:ty) => {{
            let suits =
                x.inputs().is_multiple_of(<$format>::STEP) && has_moderate_tokens(simd, product, buffer);
            if suits {
                let method = InPlace::<$format> { product, packed, format: PhantomData };
                // SAFETY: the caller's promise.
                apart!(simd, unsafe { compute_by(simd, method, product, tile, buffer) });
            }
            suits
        }};
    }
    match packed.packing {
        Packing::Mxfp4 => compute!(Mxfp4),
        Packing::Q8_0 => compute!(Q8),
        // Its minimums cancel part of the sums, which costs more bits than f32 tokens can spare.
        Packing::Q4K if x.matrix.dtype != DType::F32 => compute!(Q4K),
        Packing::Q6K => compute!(Q6K),
        _ => false,
    }
}

fn has_moderate_tokens(simd: impl Bits, product: &Product<'_>, buffer: &mut [f32]) -> bool {
    let (x, mut is_moderate) = (&product.x, true);
    let values = &mut buffer[..x.inputs()];
    apart!(
        simd,
        for row in product.rows.clone() {
            x.matrix.read(simd, x.stored_line(row), 0, values);
            for value in &*values {
                is_moderate &= (*value == 0.0) | MODERATE.contains(&value.abs().to_bits());
            }
        }
    );
    is_moderate
}

/// How a packing is taken, one *step* of a row at a time.
trait Format: Copy {
    const PACKING: Packing;
    /// The weights in a step: whole blocks, and whole runs.
    const STEP: usize;
    /// Signed codes are moved to the top of their lane first.
    const IS_SIGNED: bool = true;
    /// How many times larger a run's bytes are than the codes.
    const UNIT: f32 = 1.0;
    /// Whether a staged step ends with one more vector: minus the sum of each run's inputs.
    const HAS_SUMS: bool = false;

    /// The column of this byte of this run of a step.
    #[inline(always)]
    fn column(run: usize, byte: usize) -> usize {
        run * RUN + byte
    }

    /// Adds the step that starts at `block`.
    ///
    /// # Safety
    /// The blocks must have a step of weights, and the tokens of `sums` a staged one.
    unsafe fn add_step<S: Bits, const TOKENS: usize>(simd: S, block: Block, sums: &mut Sums<S, Self, TOKENS>);
}

#[derive(Clone, Copy)]
struct InPlace<'a, F> {
    product: &'a Product<'a>,
    packed: &'a PackedMatrix<'a>,
    format: PhantomData<F>,
}

impl<F: Format> InPlace<'_, F> {
    /// Those of a staged step.
    const WORDS: usize = F::STEP + if F::HAS_SUMS { LANES } else { 0 };
}

impl<S: Bits, F: Format> Method<S> for InPlace<'_, F> {
    #[inline(always)]
    fn stage(self, simd: S, row: usize, staging: &mut [f32]) {
        let (x, mut inputs) = (&self.product.x, [0.0; MAX_STEP]);
        for (start, words) in (0..x.inputs()).step_by(F::STEP).zip(staging.chunks_exact_mut(Self::WORDS)) {
            x.matrix.read(simd, x.stored_line(row), start, &mut inputs[..F::STEP]);
            let (runs, sums) = words.split_at_mut(F::STEP);
            for (run, slots) in runs.as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
                let mut totals = [0.0; LANES];
                for (byte, slots) in slots.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
                    let place = F::UNIT * (1 << if F::IS_SIGNED { 24 } else { 8 * byte }) as f32;
                    for lane in 0..LANES {
                        let input = inputs[F::column(run, 4 * lane + byte)];
                        (slots[lane], totals[lane]) = (input * place.recip(), totals[lane] - input);
                    }
                }
                if F::HAS_SUMS {
                    sums[run] = totals.iter().sum();
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn multiply<const TOKENS: usize>(
        self,
        simd: S,
        row: usize,
        tokens: [*const f32; TOKENS],
    ) -> [S::Vector; TOKENS] {
        let mut block = self.packed.first_block(row);
        let mut sums = Sums { tokens, chains: [Chains::new(simd); TOKENS], format: PhantomData };
        let (blocks, bytes) = const {
            let blocks = F::STEP / F::PACKING.block();
            (blocks, blocks * F::PACKING.parts()[0].1)
        };
        for _ in 0..self.packed.columns / F::STEP {
            let upcoming = block.skip(F::PACKING, LOOKAHEAD / bytes * blocks);
            (0..bytes.div_ceil(CACHE_LINE))
                .for_each(|line| prefetch(upcoming.codes.wrapping_add(line * CACHE_LINE)));
            prefetch(upcoming.scales);
            // SAFETY: the row has whole steps, and the caller staged the tokens.
            unsafe { F::add_step(simd, block, &mut sums) };
            block = block.skip(F::PACKING, blocks);
            sums.tokens.iter_mut().for_each(|token| *token = token.wrapping_add(Self::WORDS));
        }
        Chains::totals(simd, sums.chains)
    }
}

/// Each token's current step, and its sums so far.
struct Sums<S: Bits, F, const TOKENS: usize> {
    tokens: [*const f32; TOKENS],
    chains: [Chains<S>; TOKENS],
    format: PhantomData<F>,
}

impl<S: Bits, F: Format, const TOKENS: usize> Sums<S, F, TOKENS> {
    /// Adds the products of this `pair` of runs of the step, each times its `scales`. Only the bits of `mask` count in
    /// each byte. The two take turns, to hide the latency of an addition.
    ///
    /// # Safety
    /// The tokens must have those runs.
    #[inline(always)]
    unsafe fn add(&mut self, simd: S, pair: usize, runs: [S::Vector; 2], mask: u32, scales: [S::Vector; 2]) {
        let mut sums = [[simd.splat(-0.0); 2]; TOKENS];
        for byte in 0..4 {
            for (run, &bytes) in runs.iter().enumerate() {
                let codes = simd.to_floats(match F::IS_SIGNED {
                    true => simd.field(bytes, 24 - 8 * byte as i32, mask << 24),
                    false => simd.field(bytes, 0, mask << (8 * byte)),
                });
                for (sums, token) in sums.iter_mut().zip(self.tokens) {
                    // SAFETY: the caller's promise.
                    let inputs = unsafe { simd.load(token.add((2 * pair + run) * RUN + byte * LANES)) };
                    sums[run] = simd.multiply_add(codes, inputs, sums[run]);
                }
            }
        }
        for (chains, sums) in self.chains.iter_mut().zip(sums) {
            for run in 0..2 {
                chains.push(simd.multiply_add_in_order(sums[run], scales[run], chains.next()));
            }
        }
    }
}

/// A block's scales, kept in memory: a broadcast from there takes no turn of the arithmetic units.
struct Scales([f32; 2 * LANES]);

impl Scales {
    #[inline(always)]
    fn new<S: Bits>(simd: S, low: S::Vector, high: S::Vector) -> Self {
        let mut all = [0.0; 2 * LANES];
        // SAFETY: `all` holds two vectors.
        unsafe {
            simd.store(all.as_mut_ptr(), low);
            simd.store(all.as_mut_ptr().add(LANES), high);
        }
        Self(all)
    }

    #[inline(always)]
    fn get(&self, index: usize) -> f32 {
        // SAFETY: it is a reference.
        unsafe { std::ptr::read_volatile(&self.0[index]) }
    }
}

/// Two blocks: their low nibbles are one run, and their high ones the next.
#[derive(Clone, Copy)]
struct Mxfp4;

impl Format for Mxfp4 {
    const PACKING: Packing = Packing::Mxfp4;
    const STEP: usize = 2 * RUN;
    const UNIT: f32 = 2.0;

    #[inline(always)]
    fn column(run: usize, byte: usize) -> usize {
        2 * byte + run
    }

    #[inline(always)]
    unsafe fn add_step<S: Bits, const TOKENS: usize>(
        simd: S,
        block: Block,
        sums: &mut Sums<S, Self, TOKENS>,
    ) {
        static POWERS: [f32; 256] = {
            let (mut powers, mut exponent) = ([f32::MIN_POSITIVE / 2.0; 256], 1);
            while exponent < 256 {
                (powers[exponent], exponent) = (f32::from_bits((exponent as u32) << 23), exponent + 1);
            }
            powers
        };
        let values = E2M1.map(|value| (Self::UNIT * value) as i8);
        // SAFETY: the caller's promise.
        unsafe {
            let (bytes, [first, second]) =
                (simd.load(block.codes.cast()), block.scales.cast::<[u8; 2]>().read());
            let low = simd.look_up(simd.field(bytes, 0, LOW_NIBBLES), values);
            let high = simd.look_up(simd.field(bytes, -4, LOW_NIBBLES), values);
            let scales = simd.splat_halves(POWERS[usize::from(first)], POWERS[usize::from(second)]);
            sums.add(simd, 0, [low, high], 0xff, [scales; 2]);
        }
    }
}

#[derive(Clone, Copy)]
struct Q8;

impl Format for Q8 {
    const PACKING: Packing = Packing::Q8_0;
    const STEP: usize = 2 * RUN;

    #[inline(always)]
    unsafe fn add_step<S: Bits, const TOKENS: usize>(
        simd: S,
        block: Block,
        sums: &mut Sums<S, Self, TOKENS>,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            let runs = [simd.load(block.codes.cast()), simd.load(block.codes.add(RUN).cast())];
            let scales = block.scales.cast::<u16>();
            sums.add(
                simd,
                0,
                runs,
                0xff,
                [simd.splat_f16(scales.read()), simd.splat_f16(scales.add(1).read())],
            );
        }
    }
}

/// The minimums are multiplied by sums of the inputs.
#[derive(Clone, Copy)]
struct Q4K;

impl Format for Q4K {
    const PACKING: Packing = Packing::Q4K;
    const STEP: usize = 8 * RUN;
    const IS_SIGNED: bool = false;
    const HAS_SUMS: bool = true;

    #[inline(always)]
    unsafe fn add_step<S: Bits, const TOKENS: usize>(
        simd: S,
        block: Block,
        sums: &mut Sums<S, Self, TOKENS>,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            let [units, factors, minimums, rest] = block.scales.cast::<[u32; 4]>().read_unaligned();
            // The first four fields of a kind are in `own`. The others have their high bits there, and a nibble in `rest`.
            macro_rules! fields {
                ($own:expr, $nibbles:expr, $unit:expr) => {{
                    let last = $nibbles & LOW_NIBBLES | $own >> 2 & 0x3030_3030;
                    let bytes = (u64::from(last) << 32 | u64::from($own & 0x3f3f_3f3f)).to_le_bytes();
                    simd.multiply(simd.load_signed(bytes.as_ptr()), simd.splat_f16($unit as u16))
                }};
            }
            let (factors, minimums) =
                (fields!(factors, rest, units), fields!(minimums, rest >> 4, units >> 16));
            let scales = Scales::new(simd, factors, factors);
            for pair in 0..4 {
                let low = simd.load(block.codes.add(pair * RUN).cast());
                let own = [simd.splat(scales.get(2 * pair)), simd.splat(scales.get(2 * pair + 1))];
                sums.add(simd, pair, [low, simd.field(low, -4, u32::MAX)], 15, own);
            }
            for (chains, token) in sums.chains.iter_mut().zip(sums.tokens) {
                chains.push(simd.multiply_add(minimums, simd.load(token.add(Self::STEP)), chains.next()));
            }
        }
    }
}

/// A code's six bits go to the top of its byte, where flipping the highest subtracts 32.
#[derive(Clone, Copy)]
struct Q6K;

impl Format for Q6K {
    const PACKING: Packing = Packing::Q6K;
    const STEP: usize = 8 * RUN;
    const UNIT: f32 = 4.0;

    #[inline(always)]
    unsafe fn add_step<S: Bits, const TOKENS: usize>(
        simd: S,
        block: Block,
        sums: &mut Sums<S, Self, TOKENS>,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            let unit = simd.splat_f16(block.scales.cast::<u16>().read());
            let (first, last) =
                (simd.load_signed(block.codes.add(192)), simd.load_signed(block.codes.add(200)));
            let scales = Scales::new(simd, simd.multiply(first, unit), simd.multiply(last, unit));
            for pair in 0..4 {
                let high = simd.load(block.codes.add(128 + pair / 2 * RUN).cast());
                let high = simd.xor(high, simd.splat(f32::from_bits(0xaaaa_aaaa)));
                let (mut runs, mut own) = ([high; 2], [high; 2]);
                for side in 0..2 {
                    let (low, run) =
                        (simd.load(block.codes.add((pair / 2 * 2 + side) * RUN).cast()), 2 * pair + side);
                    runs[side] = simd.xor(
                        simd.field(low, if pair % 2 == 0 { 2 } else { -2 }, 0x3c3c_3c3c),
                        simd.field(high, 6 - 2 * (run % 4) as i32, 0xc0c0_c0c0),
                    );
                    own[side] = simd.splat_halves(scales.get(2 * run), scales.get(2 * run + 1));
                }
                sums.add(simd, pair, runs, 0xff, own);
            }
        }
    }
}
