//! Dot products of bytes, on each instruction set. A lane holds four adjacent bytes, and gets the sum of their products.

#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
#[cfg(target_arch = "x86_64")]
pub(crate) mod x86;

use super::{MAX_LANES, Portable, Simd};

/// The vectors of the set behind `D`, which here hold bytes or integers too.
pub(crate) type Vector<D> = <<D as ByteDot>::Simd as Simd>::Vector;

/// A way to multiply weights' codes by tokens' codes, which are signed and never -128. Holding a value proves that the
/// processor has it.
///
/// `bits` is 4, 5 or 6 for weights' codes that are unsigned and fit in as many, and otherwise 8. Kernels
/// pass it as a constant.
pub(crate) trait ByteDot: Copy {
    type Simd: Simd;
    /// The set that unpacks weights. Wider vectors would not help with 32 codes, and each set costs compile time.
    type Unpacking: Simd;

    /// Whether codes of 8 bits are unsigned.
    const TAKES_UNSIGNED: bool = false;
    /// Whether partial sums have 16 bits. If not, `bits` may always be 8.
    const HAS_SHORT_SUMS: bool = false;

    fn simd(self) -> Self::Simd;

    fn unpacking(self) -> Self::Unpacking;

    /// Whether AMX may be used, which takes unsigned codes. See [`Simd::has_amx`].
    #[inline(always)]
    fn has_amx(self) -> bool {
        false
    }

    /// Adds the products to a `partial` sum, which starts from zero and has room for [`terms`] of these calls.
    fn add_products(
        self,
        bits: u32,
        weights: Vector<Self>,
        tokens: Vector<Self>,
        partial: Vector<Self>,
    ) -> Vector<Self>;

    /// `vector`, which the compiler must compute here. In a loop that needs every register, it would otherwise reorder
    /// the work, and spill.
    #[inline(always)]
    fn in_order(self, vector: Vector<Self>) -> Vector<Self> {
        vector
    }

    /// Adds a `partial` sum to a `total` in i32.
    fn add_partial(self, bits: u32, partial: Vector<Self>, total: Vector<Self>) -> Vector<Self>;

    /// Converts from i32.
    fn to_floats(self, integers: Vector<Self>) -> Vector<Self>;

    /// Loads each 16 bytes of a vector `pitch` bytes after the last.
    ///
    /// # Safety
    /// All of those must be readable.
    #[inline(always)]
    unsafe fn load_pieces(self, from: *const u8, pitch: usize) -> Vector<Self> {
        let mut pieces = [[0u32; 4]; MAX_LANES / 4];
        // SAFETY: the caller's promise, and `pieces` holds a vector.
        unsafe {
            for (index, piece) in pieces[..Self::Simd::LANES / 4].iter_mut().enumerate() {
                *piece = from.add(index * pitch).cast::<[u32; 4]>().read_unaligned();
            }
            self.simd().load(pieces.as_ptr().cast())
        }
    }

    /// Each lane moved `right` places, and then masked.
    #[inline(always)]
    fn field(self, words: Vector<Self>, right: u32, mask: u32) -> Vector<Self> {
        let fields = self.simd().lanes(words).map(|word| word.to_bits() >> right & mask);
        // SAFETY: `fields` holds a vector.
        unsafe { self.simd().load(fields.as_ptr().cast()) }
    }

    /// Replaces each byte, which is below 16, by that entry of `table`.
    #[inline(always)]
    fn look_up(self, bytes: Vector<Self>, table: [u8; 16]) -> Vector<Self> {
        let mut lanes = self.simd().lanes(bytes);
        for byte in bytemuck::cast_slice_mut::<_, u8>(&mut lanes[..Self::Simd::LANES]) {
            *byte = table[usize::from(*byte & 15)];
        }
        // SAFETY: `lanes` holds a vector.
        unsafe { self.simd().load(lanes.as_ptr()) }
    }

    /// Transposes the square of four lanes by four vectors, in each 16 bytes.
    fn transpose_fours(self, vectors: [Vector<Self>; 4]) -> [Vector<Self>; 4];

    /// Loads a value for each 16 bytes of four vectors, or with `in_pairs` for each 32. Each goes to the lanes that
    /// [`transpose_fours`](Self::transpose_fours) gives its bytes.
    ///
    /// # Safety
    /// A whole vector must be readable.
    unsafe fn load_transposed(self, from: *const f32, in_pairs: bool) -> Vector<Self>;
}

/// See [`ByteDot::add_products`]. No kernel takes more than eight.
pub(crate) const fn terms<D: ByteDot>(bits: u32) -> usize {
    // A call adds two products to each i16.
    if D::HAS_SHORT_SUMS && bits < 8 { 1 << (7 - bits) } else { 8 }
}

/// Evaluates `$body` with `$dot` bound to the best [`ByteDot`] of `$cpu`.
macro_rules! with_byte_dot {
    ($cpu:expr, |$dot:ident| $body:expr) => {
        'chosen: {
            #[cfg(target_arch = "x86_64")]
            if let Some($dot) = $crate::simd::byte_dot::x86::Vnni::of($cpu.instructions) {
                break 'chosen $body;
            } else if let Some($dot) = $crate::simd::byte_dot::x86::AvxVnni::of($cpu.instructions) {
                break 'chosen $body;
            } else if let Some($dot) = $crate::simd::byte_dot::x86::avx2_of($cpu.instructions) {
                break 'chosen $body;
            }
            #[cfg(target_arch = "aarch64")]
            if let Some($dot) = $crate::simd::byte_dot::neon::NeonDot::of($cpu.instructions) {
                break 'chosen $body;
            }
            let ($dot, _) = ($crate::simd::Portable, $cpu);
            break 'chosen $body;
        }
    };
}
pub(crate) use with_byte_dot;

impl ByteDot for Portable {
    type Simd = Self;
    type Unpacking = Self;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    #[inline(always)]
    fn unpacking(self) -> Self {
        self
    }

    #[inline(always)]
    fn add_products(self, _: u32, weights: [f32; 4], tokens: [f32; 4], partial: [f32; 4]) -> [f32; 4] {
        let ([weights, tokens], mut sums): ([[i8; 16]; 2], [i32; 4]) =
            (bytemuck::cast([weights, tokens]), bytemuck::cast(partial));
        for byte in 0..16 {
            sums[byte / 4] += i32::from(weights[byte]) * i32::from(tokens[byte]);
        }
        bytemuck::cast(sums)
    }

    #[inline(always)]
    fn add_partial(self, _: u32, partial: [f32; 4], total: [f32; 4]) -> [f32; 4] {
        let [partial, total]: [[i32; 4]; 2] = bytemuck::cast([partial, total]);
        bytemuck::cast::<[i32; 4], _>(std::array::from_fn(|lane| partial[lane] + total[lane]))
    }

    #[inline(always)]
    fn to_floats(self, integers: [f32; 4]) -> [f32; 4] {
        integers.map(|lane| lane.to_bits() as i32 as f32)
    }

    #[inline(always)]
    fn transpose_fours(self, vectors: [[f32; 4]; 4]) -> [[f32; 4]; 4] {
        let mut square = [[0.0; 4]; MAX_LANES];
        square[..4].copy_from_slice(&vectors);
        self.transpose(&mut square);
        [square[0], square[1], square[2], square[3]]
    }

    #[inline(always)]
    unsafe fn load_transposed(self, from: *const f32, in_pairs: bool) -> [f32; 4] {
        // SAFETY: the caller's promise.
        let values @ [first, second, ..] = unsafe { self.load(from) };
        if in_pairs { [first, first, second, second] } else { values }
    }
}
