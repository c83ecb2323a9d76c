//! Weights in mapped memory, as a file's are: they cost no budget, and nothing outside them is read.

#![cfg(target_os = "linux")]

use moe_cpu::InstructionSet::*;
use moe_cpu::internal::Format;
use moe_cpu::{Blocks, Cpu, DType, ErrorKind, Groups, Result, Tensor, View, convert, grouped_matmul};

/// Pages of zeros that take no memory until they are written. They stay until the process ends.
fn map(length: usize) -> &'static mut [u8] {
    let (access, flags) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE);
    // SAFETY: the mapping is new, is checked, and is never removed.
    unsafe {
        let start = libc::mmap(std::ptr::null_mut(), length, access, flags, -1, 0);
        assert_ne!(start, libc::MAP_FAILED);
        std::slice::from_raw_parts_mut(start.cast(), length)
    }
}

fn adopted_bytes_are_outside_the_budget() -> Result<()> {
    const LENGTH: usize = 1 << 29;
    let (cpu, mut held) = (Cpu::new(), Vec::new());
    let allocate = || Tensor::empty(&cpu, DType::U8, &[LENGTH]);
    let error = (0..1 << 15).find_map(|_| allocate().map(|tensor| held.push(tensor)).err()).unwrap();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
    let _adopted = Tensor::adopt(&cpu, DType::U8, map(LENGTH), &[LENGTH])?;
    held.pop();
    allocate().map(drop)
}

/// A read past the last block, or any write, ends the process.
fn blocks_may_end_where_the_mapping_does() -> Result<()> {
    // It is a whole number of pages on any system.
    const PAGE: usize = 1 << 16;
    let (pages, guard) = map(2 * PAGE).split_at_mut(PAGE);
    // SAFETY: both are whole pages of our own mapping. The first is only read from here on, and the second is not used.
    unsafe {
        assert_eq!(libc::mprotect(pages.as_mut_ptr().cast(), PAGE, libc::PROT_READ), 0);
        assert_eq!(libc::mprotect(guard.as_mut_ptr().cast(), PAGE, libc::PROT_NONE), 0);
    }
    let sets = [Portable, Avx2, Avx512, Avx512Bf16, Amx, Neon, NeonBf16];
    for cpu in sets.into_iter().filter_map(|set| Cpu::with_instructions(set).ok()) {
        for format in Format::ALL.iter().filter(|format| format.row().gguf.is_some()) {
            for (count, rows) in [(1, 1), (2, 1), (3, 2), (4, 1), (7, 9)] {
                let row_bytes = count * format.block_bytes();
                let bytes = View::from_slice(&pages[PAGE - 3 * row_bytes..], &[1, 3, row_bytes])?;
                let (blocks, groups) =
                    (Blocks::new(format.packing(), bytes)?, Groups::from_sizes(&cpu, &[rows], rows)?);
                for (weights, inputs) in [(blocks, count * format.block()), (blocks.transpose(), 3)] {
                    let ones = Tensor::from_slice(&cpu, &vec![1.0f32; rows * inputs], &[rows, inputs])?;
                    for dtype in [DType::F32, DType::BF16] {
                        let out = grouped_matmul(&cpu, &convert(&cpu, &ones, dtype)?, weights, &groups)?;
                        let values = convert(&cpu, &out, DType::F32)?.to_vec::<f32>()?;
                        assert!(values.iter().all(|&value| value == 0.0), "{format:?} on {cpu:?}");
                    }
                }
            }
        }
    }
    Ok(())
}

/// The two run in turn, since the first leaves no memory while it runs.
#[test]
fn mapped_weights() -> Result<()> {
    adopted_bytes_are_outside_the_budget()?;
    blocks_may_end_where_the_mapping_does()
}
