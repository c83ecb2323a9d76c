//! AMX: Intel's matrix unit, with eight tile registers of 16 rows by 16 words.
//!
//! Rust has no stable intrinsics for it. The compiler never uses these registers, so they keep their values from one
//! `asm!` to the next.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;
use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::LazyLock;

/// The rows of a register, and the words in each.
pub(crate) const SIDE: usize = 16;
/// The registers of the operands. A left one has *depth* words in a row, and a right one as many rows. The four
/// before them are accumulators, and whole squares.
pub(crate) const LEFT: [u8; 2] = [4, 5];
pub(crate) const RIGHT: [u8; 2] = [6, 7];

/// Linux keeps the unit off until a process asks for it, which the first call does.
pub(super) fn is_available() -> bool {
    static IS_AVAILABLE: LazyLock<bool> = LazyLock::new(|| {
        const INT8_TILES_AND_BF16: u32 = 1 << 25 | 1 << 24 | 1 << 22;
        __cpuid_count(7, 0).edx & INT8_TILES_AND_BF16 == INT8_TILES_AND_BF16 && ask_for_permission()
    });
    *IS_AVAILABLE
}

#[cfg(target_os = "linux")]
fn ask_for_permission() -> bool {
    const REQUEST_PERMISSION: libc::c_long = 0x1023;
    const TILE_DATA: libc::c_long = 18;
    // SAFETY: the call takes no pointer. It fails if some signal stack is too small for the registers.
    unsafe { libc::syscall(libc::SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0 }
}

#[cfg(not(target_os = "linux"))]
fn ask_for_permission() -> bool {
    false
}

thread_local! {
    /// The depth that this thread's unit is configured for, or zero while it is released.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

/// This thread's unit. Dropping the last one leaves the unit clean for other libraries.
pub(crate) struct Amx {
    /// The depth to go back to.
    outer: usize,
    thread: PhantomData<*const ()>,
}

/// Configures the unit for products of `depth` words, or with zero releases it. Returns the depth before.
///
/// # Safety
/// [`is_available`] must hold, and `depth` may be `SIDE` at most.
#[inline]
unsafe fn set_depth(depth: usize) -> usize {
    let before = DEPTH.replace(depth);
    if depth != before {
        // SAFETY: the caller's promise.
        unsafe { load_shapes(depth) };
    }
    before
}

/// See [`set_depth`], also for safety.
#[inline(never)]
unsafe fn load_shapes(depth: usize) {
    if depth == 0 {
        // SAFETY: the caller proves the unit.
        return unsafe { asm!("tilerelease", options(nomem, nostack, preserves_flags)) };
    }
    let mut shapes = [0u8; 64];
    shapes[0] = 1;
    for register in 0..8 {
        let [words, rows] = [LEFT, RIGHT].map(|side| if side.contains(&register) { depth } else { SIDE });
        (shapes[16 + 2 * usize::from(register)], shapes[48 + usize::from(register)]) =
            (4 * words as u8, rows as u8);
    }
    // SAFETY: the caller proves the unit, and these are the 64 bytes of palette 1.
    unsafe { asm!("ldtilecfg [{}]", in(reg) shapes.as_ptr(), options(readonly, nostack, preserves_flags)) };
}

impl Amx {
    /// Shapes the registers for products of `depth` words. That takes as long as a small product, unless an outer `Amx`
    /// has the same depth, so a task holds one around its kernels.
    ///
    /// # Safety
    /// [`is_available`] must hold, and `depth` must be from 1 to `SIDE`. Any other `Amx` of this thread must outlive
    /// this one, and may not be used meanwhile.
    #[inline(always)]
    pub unsafe fn configure(depth: usize) -> Self {
        // SAFETY: the caller's promise.
        Self { outer: unsafe { set_depth(depth) }, thread: PhantomData }
    }

    #[inline(always)]
    pub fn clear<const REGISTER: u8>(&self) {
        // SAFETY: `self` proves that the unit is configured.
        unsafe { asm!("tilezero tmm{}", const REGISTER, options(nomem, nostack, preserves_flags)) };
    }

    /// # Safety
    /// The register's rows, `pitch` words apart, must be readable.
    #[inline(always)]
    pub unsafe fn load<const REGISTER: u8>(&self, from: *const f32, pitch: usize) {
        // SAFETY: `self` proves that the unit is configured, and the caller the memory.
        unsafe {
            asm!("tileloadd tmm{}, [{} + {} * 4]", const REGISTER, in(reg) from, in(reg) pitch,
                options(readonly, nostack, preserves_flags));
        }
    }

    /// [`load`](Self::load) for words that should not displace others from L1. Safety as there.
    #[inline(always)]
    pub unsafe fn load_passing<const REGISTER: u8>(&self, from: *const f32, pitch: usize) {
        // SAFETY: as in `load`.
        unsafe {
            asm!("tileloaddt1 tmm{}, [{} + {} * 4]", const REGISTER, in(reg) from, in(reg) pitch,
                options(readonly, nostack, preserves_flags));
        }
    }

    /// # Safety
    /// `SIDE` rows of `SIDE` words, `pitch` words apart, must be writable.
    #[inline(always)]
    pub unsafe fn store<const REGISTER: u8>(&self, to: *mut f32, pitch: usize) {
        // SAFETY: as in `load`.
        unsafe {
            asm!("tilestored [{} + {} * 4], tmm{}", in(reg) to, in(reg) pitch, const REGISTER,
                options(nostack, preserves_flags));
        }
    }

    /// `ACCUMULATOR[i][j]` gains the dot products of the bf16 pairs `LEFT[i][k]` and `RIGHT[k][j]`.
    #[inline(always)]
    pub fn multiply<const ACCUMULATOR: u8, const LEFT: u8, const RIGHT: u8>(&self) {
        // SAFETY: `self` proves that the unit is configured, and the assembler refuses a register named twice.
        unsafe {
            asm!("tdpbf16ps tmm{}, tmm{}, tmm{}", const ACCUMULATOR, const LEFT, const RIGHT,
                options(nomem, nostack, preserves_flags));
        }
    }

    /// [`multiply`](Self::multiply) in i32, for fours of unsigned bytes on the left and of signed ones on the right.
    #[inline(always)]
    pub fn multiply_bytes<const ACCUMULATOR: u8, const LEFT: u8, const RIGHT: u8>(&self) {
        // SAFETY: as in `multiply`.
        unsafe {
            asm!("tdpbusd tmm{}, tmm{}, tmm{}", const ACCUMULATOR, const LEFT, const RIGHT,
                options(nomem, nostack, preserves_flags));
        }
    }
}

impl Drop for Amx {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: `self` proves the unit, which had this depth before.
        unsafe { set_depth(self.outer) };
    }
}
