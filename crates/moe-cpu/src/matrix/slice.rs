//! Contiguous floats that are whole vectors, which is how nearly all data is read and written.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ptr::copy_nonoverlapping;

use moe_core::internal::WideFloat;

use crate::memory::{CACHE_LINE, CacheLine};
use crate::simd::{Simd, prefetch};

/// Floats whose number is a multiple of the lanes of any set that they are used with.
#[derive(Clone, Copy)]
pub(crate) struct VectorSlice<'a> {
    start: *const u8,
    dtype: WideFloat,
    length: usize,
    memory: PhantomData<&'a [u8]>,
}

impl<'a> VectorSlice<'a> {
    /// # Safety
    /// `length` elements of `dtype` must be readable for `'a`.
    #[inline(always)]
    pub unsafe fn new(start: *const u8, dtype: WideFloat, length: usize) -> Self {
        Self { start, dtype, length, memory: PhantomData }
    }

    #[inline(always)]
    pub fn of(floats: &'a [f32]) -> Self {
        // SAFETY: they are borrowed.
        unsafe { Self::new(floats.as_ptr().cast(), WideFloat::F32, floats.len()) }
    }

    #[inline(always)]
    pub fn length(&self) -> usize {
        self.length
    }

    /// Calls `visit(index, vector)` for each vector. It also prefetches as many bytes from `upcoming` on.
    #[inline(always)]
    pub fn for_each_vector<S: Simd>(
        self,
        simd: S,
        upcoming: Option<*const u8>,
        mut visit: impl FnMut(usize, S::Vector),
    ) {
        macro_rules! each {
            ($element:ty, $load:ident) => {{
                const LINE: usize = CACHE_LINE / size_of::<$element>();
                let (start, lines) =
                    (self.start.cast::<$element>(), upcoming.map_or(0, |_| self.length / LINE));
                for line in 0..lines {
                    prefetch(upcoming.unwrap_or_default().wrapping_add(line * CACHE_LINE));
                    for index in (0..LINE / S::LANES).map(|vector| line * LINE + vector * S::LANES) {
                        // SAFETY: the vector lies inside the slice.
                        visit(index, unsafe { simd.$load(start.add(index)) });
                    }
                }
                for index in (lines * LINE / S::LANES..self.length / S::LANES).map(|vector| vector * S::LANES)
                {
                    // SAFETY: as above.
                    visit(index, unsafe { simd.$load(start.add(index)) });
                }
            }};
        }
        match self.dtype {
            WideFloat::BF16 => each!(u16, load_bf16),
            WideFloat::F16 => each!(u16, load_f16),
            WideFloat::F32 => each!(f32, load),
        }
    }

    #[inline(always)]
    pub fn read<S: Simd>(self, simd: S, values: &mut [f32]) {
        let to = values[..self.length].as_mut_ptr();
        // SAFETY: `values` was cut to the slice's length.
        self.for_each_vector(
            simd,
            None,
            #[inline(always)]
            |index, vector| unsafe { simd.store(to.add(index), vector) },
        );
    }

    /// # Safety
    /// The slice must be writable, and no other thread may use it.
    #[inline(always)]
    pub unsafe fn write<S: Simd>(self, simd: S, values: &[f32]) {
        let (from, to) = (values[..self.length].as_ptr(), self.start.cast_mut());
        macro_rules! each {
            ($element:ty, $store:ident) => {
                for index in (0..self.length / S::LANES).map(|vector| vector * S::LANES) {
                    // SAFETY: the caller's promise, and `values` was cut to the slice's length.
                    unsafe { simd.$store(to.cast::<$element>().add(index), simd.load(from.add(index))) };
                }
            };
        }
        match self.dtype {
            WideFloat::BF16 => each!(u16, store_bf16),
            WideFloat::F16 => each!(u16, store_f16),
            WideFloat::F32 => each!(f32, store),
        }
    }

    /// [`write`](Self::write) past the caches, with the same safety rule. Call `finish_streaming` afterwards.
    #[inline(always)]
    pub unsafe fn stream<S: Simd>(self, simd: S, values: &[f32]) {
        const PIECE: usize = 512;
        let mut rounded = MaybeUninit::<[CacheLine; PIECE / 16]>::uninit();
        let size = match self.dtype {
            WideFloat::F32 => size_of::<f32>(),
            WideFloat::F16 | WideFloat::BF16 => size_of::<u16>(),
        };
        let start = rounded.as_mut_ptr().cast::<u8>();
        for (index, piece) in values[..self.length].chunks(PIECE).enumerate() {
            // SAFETY: the caller's promise. A piece fits `rounded`, and is written before it is copied.
            unsafe {
                Self::new(start, self.dtype, piece.len()).write(simd, piece);
                copy_streaming(
                    simd,
                    self.start.cast_mut().add(index * PIECE * size),
                    start,
                    piece.len() * size,
                );
            }
        }
    }
}

/// # Safety
/// Both must be valid for `bytes` bytes, and must not overlap.
#[inline(always)]
pub(crate) unsafe fn copy_streaming<S: Simd>(simd: S, to: *mut u8, from: *const u8, bytes: usize) {
    let head = (to.addr().wrapping_neg() % CACHE_LINE).min(bytes);
    let end = bytes - (bytes - head) % CACHE_LINE;
    // SAFETY: the three parts cover the bytes once, and the middle one is whole, aligned cache lines of `to`.
    unsafe {
        if head > 0 {
            copy_nonoverlapping(from, to, head);
        }
        for offset in (head..end).step_by(4 * S::LANES) {
            simd.stream(to.add(offset).cast(), simd.load(from.add(offset).cast()));
        }
        if end < bytes {
            copy_nonoverlapping(from.add(end), to.add(end), bytes - end);
        }
    }
}
