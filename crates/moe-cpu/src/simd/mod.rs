//! The few vector operations that kernels need, on each instruction set.
//!
//! Kernels are written once, generic over [`Simd`] and marked `inline(always)`. [`with_simd`] compiles
//! each inside a function that enables the set's features, where the compiler also vectorises plain loops.

#[cfg(target_arch = "x86_64")]
pub(crate) mod amx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
pub(crate) mod byte_dot;
pub(crate) mod floats;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use std::fmt;

use floats::{LOWEST_EXPONENT, exp};
#[cfg(target_arch = "aarch64")]
pub(crate) use neon::Neon;
pub(crate) use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub(crate) use {avx2::Avx2, avx512::Avx512};

/// The most lanes of any set.
pub(crate) const MAX_LANES: usize = 16;

pub(crate) const E2M1: [f32; 16] =
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

/// Twice the value of each code, which is an integer.
pub(crate) const DOUBLED_E2M1: [i8; 16] = {
    let (mut values, mut code) = ([0; 16], 0);
    while code < 16 {
        values[code] = (2.0 * E2M1[code]) as i8;
        code += 1;
    }
    values
};

/// A family of CPU kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum InstructionSet {
    /// Plain Rust, for any processor.
    Portable,
    /// AVX2 with FMA and F16C. Int8 activations take AVX-VNNI if the processor has it.
    Avx2,
    /// AVX-512 F, BW, DQ and VL. Int8 activations take VNNI if the processor has it, and AVX2 if not.
    Avx512,
    /// AVX-512 with the BF16 dot product, which doubles the rate of bf16 matmuls on AMD's processors.
    Avx512Bf16,
    /// AVX-512 BF16 with Intel's matrix unit, on Linux.
    ///
    /// Looking for it asks Linux to let the whole process use it. From then on, a signal stack must have room for its
    /// registers, as `AT_MINSIGSTKSZ` says.
    Amx,
    /// NEON, on 64-bit Arm. Int8 activations take the dot product of bytes if the processor has it.
    Neon,
    /// NEON with the BF16 dot product.
    NeonBf16,
}

impl InstructionSet {
    pub(crate) fn best() -> Self {
        [Self::Amx, Self::Avx512Bf16, Self::Avx512, Self::Avx2, Self::NeonBf16, Self::Neon]
            .into_iter()
            .find(|set| set.is_available())
            .unwrap_or(Self::Portable)
    }

    pub(crate) fn is_available(self) -> bool {
        match self {
            Self::Portable => true,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => avx2::is_available(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => avx512::is_available(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16 => avx512::is_available() && is_x86_feature_detected!("avx512bf16"),
            #[cfg(target_arch = "x86_64")]
            Self::Amx => Self::Avx512Bf16.is_available() && amx::is_available(),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => neon::is_available(),
            #[cfg(target_arch = "aarch64")]
            Self::NeonBf16 => neon::is_available() && std::arch::is_aarch64_feature_detected!("bf16"),
            _ => false,
        }
    }
}

impl fmt::Display for InstructionSet {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Portable => "portable",
            Self::Avx2 => "AVX2",
            Self::Avx512 => "AVX-512",
            Self::Avx512Bf16 => "AVX-512 BF16",
            Self::Amx => "AMX",
            Self::Neon => "NEON",
            Self::NeonBf16 => "NEON BF16",
        })
    }
}

/// An instruction set. Holding a value proves that the processor has it.
pub(crate) trait Simd: Copy + Send + Sync {
    /// 32-bit lanes: f32 values, or pairs of bf16.
    type Vector: Copy;
    const LANES: usize;
    /// The lines that the GEMM micro-kernel broadcasts, as BLIS names them. Each has three vectors of accumulators, and
    /// together those nearly fill the registers. It divides `LANES`.
    const MR: usize;
    /// Whether [`dot_bf16`](Self::dot_bf16) exists.
    const HAS_BF16_DOT: bool = false;

    /// Whether AMX may be used. It is known only at run time, so that other kernels are not compiled again for it.
    #[inline(always)]
    fn has_amx(self) -> bool {
        false
    }

    /// The same set without the BF16 dot product. Code that has no use for that is compiled for this set alone.
    type Base: Simd;

    fn base(self) -> Self::Base;

    /// Calls `body` in a function with this set's features.
    fn with_features<R>(self, body: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Vector;

    /// # Safety
    /// `LANES` values must be readable, at any alignment.
    unsafe fn load(self, from: *const f32) -> Self::Vector;

    /// # Safety
    /// `LANES` values must be writable.
    unsafe fn store(self, to: *mut f32, vector: Self::Vector);

    /// Stores past the caches, which saves reading the line first. Call [`finish_streaming`] afterwards.
    ///
    /// # Safety
    /// `LANES` values must be writable, and aligned as a vector.
    #[inline(always)]
    unsafe fn stream(self, to: *mut f32, vector: Self::Vector) {
        // SAFETY: the caller's promise.
        unsafe { self.store(to, vector) }
    }

    /// Loads and widens. Safety as for [`load`](Self::load).
    unsafe fn load_f16(self, from: *const u16) -> Self::Vector;

    /// Rounds and stores. Safety as for [`store`](Self::store).
    unsafe fn store_f16(self, to: *mut u16, vector: Self::Vector);

    /// As [`load_f16`](Self::load_f16).
    unsafe fn load_bf16(self, from: *const u16) -> Self::Vector;

    /// As [`store_f16`](Self::store_f16), with the results of `encode_bf16`.
    unsafe fn store_bf16(self, to: *mut u16, vector: Self::Vector);

    /// Loads i8. Safety as for [`load`](Self::load).
    unsafe fn load_signed(self, from: *const u8) -> Self::Vector;

    /// Loads u8, and keeps the bits of `mask`. Safety as for [`load`](Self::load).
    unsafe fn load_masked(self, from: *const u8, mask: u8) -> Self::Vector;

    /// Loads E2M1, two to a byte and the low nibble first. Safety as for [`load`](Self::load).
    unsafe fn load_e2m1(self, from: *const u8) -> Self::Vector;

    /// Loads bytes as `2^(byte - 127)`. The smallest is subnormal. Safety as for [`load`](Self::load).
    #[inline(always)]
    unsafe fn load_e8m0(self, from: *const u8) -> Self::Vector {
        let mut halves = [0; MAX_LANES];
        // SAFETY: the caller's promise, and `halves` holds a vector.
        unsafe {
            for (lane, half) in halves[..Self::LANES].iter_mut().enumerate() {
                *half = (u16::from(from.add(lane).read()) << 7).max(1 << 6);
            }
            self.load_bf16(halves.as_ptr())
        }
    }

    /// Loads unsigned 4-bit integers, in the order of [`load_e2m1`](Self::load_e2m1) and with its safety rule.
    #[inline(always)]
    unsafe fn load_nibbles(self, from: *const u8) -> Self::Vector {
        let mut codes = [[0; 2]; MAX_LANES / 2];
        // SAFETY: the caller's promise, and `codes` holds a vector.
        unsafe {
            for (index, pair) in codes[..Self::LANES / 2].iter_mut().enumerate() {
                let byte = from.add(index).read();
                *pair = [byte & 15, byte >> 4];
            }
            self.load_signed(codes.as_ptr().cast())
        }
    }

    /// The entries of `table`, which are signed, for the low nibbles of `bytes` and then for the high ones.
    #[inline(always)]
    fn look_up_nibbles(self, bytes: &[u8; 16], table: &[u8; 16]) -> [i8; 32] {
        let mut values = [0; 32];
        for (index, &byte) in bytes.iter().enumerate() {
            values[index] = table[usize::from(byte & 15)] as i8;
            values[16 + index] = table[usize::from(byte >> 4)] as i8;
        }
        values
    }

    /// The low nibbles of `bytes` and then the high ones, or if `interleaved`, both of each byte in turn.
    #[inline(always)]
    fn widen_nibbles(self, bytes: &[u8; 16], interleaved: bool) -> [u8; 32] {
        let mut nibbles = [0; 32];
        for (index, &byte) in bytes.iter().enumerate() {
            let [low, high] = if interleaved { [2 * index, 2 * index + 1] } else { [index, 16 + index] };
            (nibbles[low], nibbles[high]) = (byte & 15, byte >> 4);
        }
        nibbles
    }

    /// The entries of `table` for `nibbles`.
    #[inline(always)]
    fn look_up_bytes(self, mut nibbles: [u8; 32], table: &[u8; 16]) -> [u8; 32] {
        nibbles.iter_mut().for_each(|nibble| *nibble = table[usize::from(*nibble & 15)]);
        nibbles
    }

    /// `bytes`, with `amount` added to each whose bit is set in `bits`. They wrap around.
    #[inline(always)]
    fn add_where(self, mut bytes: [u8; 32], bits: u32, amount: u8) -> [u8; 32] {
        for (index, byte) in bytes.iter_mut().enumerate() {
            *byte = byte.wrapping_add(if bits & 1 << index == 0 { 0 } else { amount });
        }
        bytes
    }

    /// `bytes`, with each whose bit is set in `bits` negated.
    #[inline(always)]
    fn negate_where(self, mut bytes: [u8; 32], bits: u32) -> [u8; 32] {
        for (index, byte) in bytes.iter_mut().enumerate() {
            *byte = if bits & 1 << index == 0 { *byte } else { byte.wrapping_neg() };
        }
        bytes
    }

    /// The bits of f16 values that are 2^8 times smaller than these codes.
    #[inline(always)]
    fn widen_e4m3(self, codes: &[u8; 32]) -> [u16; 32] {
        let mut halves = [0; 32];
        for (half, &code) in halves.iter_mut().zip(codes) {
            // Under f16's sign, the exponent's top bit is a copy of that, which only NaN's carry changes.
            let moved = (code as i8 as u16) << 7;
            *half = moved ^ (moved.wrapping_add(0x80) & 0x4000);
        }
        halves
    }

    fn splat_f16(self, bits: u16) -> Self::Vector;

    /// The sum of the lanes.
    fn sum(self, vector: Self::Vector) -> f32;

    /// Lane `i` gets the sum of the lanes of `square[i]`. It spoils them.
    #[inline(always)]
    fn sum_each(self, square: &mut [Self::Vector; MAX_LANES]) -> Self::Vector {
        self.transpose(square);
        for half in (0..Self::LANES.ilog2()).rev().map(|level| 1 << level) {
            for lane in 0..half {
                square[lane] = self.add(square[lane], square[lane + half]);
            }
        }
        square[0]
    }

    #[inline(always)]
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        self.multiply_add(a, self.splat(1.0), b)
    }

    #[inline(always)]
    fn multiply(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        self.multiply_add(a, b, self.splat(-0.0))
    }

    /// The larger in each lane, or `old` if `new` is NaN.
    fn maximum(self, new: Self::Vector, old: Self::Vector) -> Self::Vector;

    /// The largest lane. None may be NaN.
    #[inline(always)]
    fn largest(self, vector: Self::Vector) -> f32 {
        self.lanes(vector)[..Self::LANES].iter().fold(f32::NEG_INFINITY, |largest, &lane| largest.max(lane))
    }

    /// `e^x` for `x` up to zero. A result too small for a normal f32 is zero.
    #[inline(always)]
    fn exp_nonpositive(self, x: Self::Vector) -> Self::Vector {
        let mut lanes = self.lanes(x);
        for lane in &mut lanes[..Self::LANES] {
            let power = exp(self, *lane);
            *lane = if *lane < LOWEST_EXPONENT { 0.0 } else { power };
        }
        // SAFETY: `lanes` holds a vector.
        unsafe { self.load(lanes.as_ptr()) }
    }

    /// The lanes, and then zeros.
    #[inline(always)]
    fn lanes(self, vector: Self::Vector) -> [f32; MAX_LANES] {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: `lanes` holds a vector.
        unsafe { self.store(lanes.as_mut_ptr(), vector) };
        lanes
    }

    /// `a * b + sum` in each lane.
    fn multiply_add(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector;

    /// [`multiply_add`](Self::multiply_add) for a loop that needs every register, where the compiler must keep the order.
    #[inline(always)]
    fn multiply_add_in_order(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector {
        self.multiply_add(a, b, sum)
    }

    /// The same for one value, fused if the hardware can.
    #[inline(always)]
    fn multiply_add_one(self, a: f32, b: f32, sum: f32) -> f32 {
        a.mul_add(b, sum)
    }

    /// `sum` plus, in each lane, the dot product of two pairs of bf16.
    fn dot_bf16(self, _a: Self::Vector, _b: Self::Vector, _sum: Self::Vector) -> Self::Vector {
        unreachable!("callers check `HAS_BF16_DOT`")
    }

    /// Lane `i` gets the pair of `low[i]` and `high[i]`. Only with `HAS_BF16_DOT`; safety as for [`load`](Self::load).
    unsafe fn interleave_bf16(self, _low: *const u16, _high: *const u16) -> Self::Vector {
        unreachable!("callers check `HAS_BF16_DOT`")
    }

    /// Rounds both to bf16, and pairs their lanes. Subnormals may become zero. Only with `HAS_BF16_DOT`.
    #[inline(always)]
    fn pair_bf16(self, low: Self::Vector, high: Self::Vector) -> Self::Vector {
        let [mut lows, mut highs] = [[0; MAX_LANES]; 2];
        // SAFETY: each array holds a vector.
        unsafe {
            self.store_bf16(lows.as_mut_ptr(), low);
            self.store_bf16(highs.as_mut_ptr(), high);
            self.interleave_bf16(lows.as_ptr(), highs.as_ptr())
        }
    }

    /// Transposes the square of the first `LANES` vectors.
    fn transpose(self, square: &mut [Self::Vector; MAX_LANES]);
}

/// A set of eight lanes that can also work on their bits, which it keeps in its own vectors.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(crate) trait Bits: Simd {
    /// Each lane moved `left` places, or to the right if that is negative, and then masked.
    fn field(self, bits: Self::Vector, left: i32, mask: u32) -> Self::Vector;

    fn xor(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    /// Replaces each byte, which is below 16, by that entry of `table`.
    fn look_up(self, bytes: Self::Vector, table: [i8; 16]) -> Self::Vector;

    /// Converts from i32.
    fn to_floats(self, integers: Self::Vector) -> Self::Vector;

    /// Four lanes of each value.
    fn splat_halves(self, low: f32, high: f32) -> Self::Vector;
}

/// Evaluates `$body` with `$simd` bound to the instruction set of `$cpu`.
macro_rules! with_simd {
    ($cpu:expr, |$simd:ident| $body:expr) => {
        match $cpu.instructions {
            // SAFETY: a `Cpu` holds only a set that the processor has.
            #[cfg(target_arch = "x86_64")]
            set @ ($crate::InstructionSet::Avx512Bf16 | $crate::InstructionSet::Amx) => with_simd!(@run unsafe { $crate::simd::Avx512::<true>::assume(set) }, $simd, $body),
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            set @ $crate::InstructionSet::Avx512 => with_simd!(@run unsafe { $crate::simd::Avx512::<false>::assume(set) }, $simd, $body),
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            $crate::InstructionSet::Avx2 => with_simd!(@run unsafe { $crate::simd::Avx2::assume() }, $simd, $body),
            // SAFETY: as above.
            #[cfg(target_arch = "aarch64")]
            $crate::InstructionSet::NeonBf16 => with_simd!(@run unsafe { $crate::simd::Neon::<true>::assume() }, $simd, $body),
            // SAFETY: as above.
            #[cfg(target_arch = "aarch64")]
            $crate::InstructionSet::Neon => with_simd!(@run unsafe { $crate::simd::Neon::<false>::assume() }, $simd, $body),
            _ => with_simd!(@run $crate::simd::Portable, $simd, $body),
        }
    };
    (@run $token:expr, $simd:ident, $body:expr) => {{
        let $simd = $token;
        $crate::simd::Simd::with_features($simd, #[inline(always)] || $body)
    }};
}
pub(crate) use with_simd;

/// Evaluates `$body` in a function of its own, with the features of `$simd`. It has all the registers to itself, and
/// is compiled once however many kernels call it.
macro_rules! outlined {
    ($simd:expr, $body:expr) => {
        $crate::simd::Simd::with_features(
            $simd,
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use outlined;

/// Orders this thread's [`Simd::stream`]s before whatever it does next.
pub(crate) fn finish_streaming() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instruction.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

/// Asks for the cache line at `address`, which need not be valid, to be brought to L2.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 has the instruction.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and changes nothing that a program can see.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}
