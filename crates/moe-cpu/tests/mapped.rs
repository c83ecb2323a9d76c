//! Weights in mapped memory, as a file's are: they cost no budget, and nothing outside them is read.

#![cfg(target_os = "linux")]

use moe_cpu::InstructionSet::*;
use moe_cpu::internal::Format;
use moe_cpu::{
    Blocks, Cpu, DType, ErrorKind, Groups, Layout, Packed, Result, Tensor, View, Weights, convert,
    grouped_matmul,
};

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

/// A whole number of pages on any system.
const PAGE: usize = 1 << 16;

/// Zeros between two guards. A read outside them, or any write, ends the process.
fn guarded_zeros() -> &'static [u8] {
    let all = map(3 * PAGE);
    // SAFETY: these are whole pages of our own mapping. Only the middle one is used from here on, and only read.
    unsafe {
        assert_eq!(libc::mprotect(all.as_mut_ptr().cast(), 3 * PAGE, libc::PROT_NONE), 0);
        let middle = all.as_mut_ptr().add(PAGE);
        assert_eq!(libc::mprotect(middle.cast(), PAGE, libc::PROT_READ), 0);
        std::slice::from_raw_parts(middle, PAGE)
    }
}

/// Multiplies three rows of `columns` zeros, as stored and transposed, with every kernel.
fn multiply_zeros(stored: Weights<'_, Cpu>, columns: usize, format: Format) -> Result<()> {
    let sets = [Portable, Avx2, Avx512, Avx512Bf16, Amx, Neon, NeonBf16];
    for cpu in sets.into_iter().filter_map(|set| Cpu::with_instructions(set).ok()) {
        for rows in [1, 2, 5, 9] {
            let groups = Groups::from_sizes(&cpu, &[rows], rows)?;
            for (weights, inputs) in [(stored, columns), (stored.transpose()?, 3)] {
                let ones = Tensor::from_slice(&cpu, &vec![1.0f32; rows * inputs], &[rows, inputs])?;
                for dtype in [DType::F32, DType::BF16] {
                    let out = grouped_matmul(&cpu, &convert(&cpu, &ones, dtype)?, weights, &groups)?;
                    let values = convert(&cpu, &out, DType::F32)?.to_vec::<f32>()?;
                    assert!(values.iter().all(|&value| value == 0.0), "{format:?} on {cpu:?}");
                }
            }
        }
    }
    Ok(())
}

fn weights_may_start_and_end_where_the_mapping_does() -> Result<()> {
    let zeros = guarded_zeros();
    for (&format, is_at_end) in Format::ALL.iter().flat_map(|format| [(format, false), (format, true)]) {
        let three_rows = |dtype: DType, length: usize| {
            let bytes = 3 * length * dtype.size();
            let start = if is_at_end { PAGE - bytes } else { 0 };
            View::new(&zeros[start..][..bytes], Layout::contiguous(dtype, &[1, 3, length])?)
        };
        // FP8 alone may end in a short block.
        let short: &[usize] = if format == Format::Fp8 { &[1, 32, 165, 224] } else { &[] };
        for columns in [1, 2, 3, 4, 7].map(|count| count * format.block()).into_iter().chain(short.to_vec()) {
            let [(code_dtype, codes), (scale_dtype, _)] = format.packing().parts();
            let codes = three_rows(code_dtype, columns * codes / format.block())?;
            let scales = three_rows(scale_dtype, format.scale_row_length(columns))?;
            multiply_zeros(Packed::new(format.packing(), codes, scales)?.into(), columns, format)?;
            if format.row().gguf.is_some() {
                let bytes = three_rows(DType::U8, columns / format.block() * format.block_bytes())?;
                multiply_zeros(Blocks::new(format.packing(), bytes)?.into(), columns, format)?;
            }
        }
    }
    Ok(())
}

/// The two run in turn, since the first leaves no memory while it runs.
#[test]
fn mapped_weights() -> Result<()> {
    adopted_bytes_are_outside_the_budget()?;
    weights_may_start_and_end_where_the_mapping_does()
}
