//! AMX: Intel's matrix unit, with eight tile registers of 16 rows by 16 words.
//!
//! Rust has no stable intrinsics for it. The compiler never uses these registers, so they keep their values from one
//! `asm!` to the next.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;
use std::marker::PhantomData;
use std::sync::LazyLock;

/// The rows of a register, and the words in each.
pub(crate) const SIDE: usize = 16;

/// Linux keeps the unit off until a process asks for it, which the first call does.
pub(super) fn is_available() -> bool {
    static IS_AVAILABLE: LazyLock<bool> = LazyLock::new(|| {
        const TILES_AND_BF16: u32 = 1 << 24 | 1 << 22;
        __cpuid_count(7, 0).edx & TILES_AND_BF16 == TILES_AND_BF16 && ask_for_permission()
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

/// This thread's unit, with every register at its full size. Dropping it leaves the unit clean for other libraries.
pub(crate) struct Amx(PhantomData<*const ()>);

impl Amx {
    /// # Safety
    /// [`is_available`] must hold, and this thread may have no other `Amx`.
    #[inline(always)]
    pub unsafe fn configure() -> Self {
        static SHAPES: [u8; 64] = {
            let (mut shapes, mut register) = ([0; 64], 0);
            shapes[0] = 1;
            while register < 8 {
                (shapes[16 + 2 * register], shapes[48 + register]) = (4 * SIDE as u8, SIDE as u8);
                register += 1;
            }
            shapes
        };
        // SAFETY: the caller proves the unit, and these are the 64 bytes of palette 1.
        unsafe {
            asm!("ldtilecfg [{}]", in(reg) SHAPES.as_ptr(), options(readonly, nostack, preserves_flags))
        };
        Self(PhantomData)
    }

    #[inline(always)]
    pub fn clear<const REGISTER: u8>(&self) {
        // SAFETY: `self` proves that the unit is configured.
        unsafe { asm!("tilezero tmm{}", const REGISTER, options(nomem, nostack, preserves_flags)) };
    }

    /// # Safety
    /// `SIDE` rows of `SIDE` words, `pitch` words apart, must be readable.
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
}

impl Drop for Amx {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: `self` proves the unit.
        unsafe { asm!("tilerelease", options(nomem, nostack, preserves_flags)) };
    }
}
