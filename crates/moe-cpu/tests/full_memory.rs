//! Tensors that each fit the machine, but not together, are an error. This is a process of its own, since it leaves
//! nothing for other tests.

#![cfg(target_os = "linux")]

use moe_cpu::{Cpu, DType, ErrorKind, Tensor};

#[test]
fn full_memory_is_an_error_until_some_is_freed() {
    // None of the pages is touched. Linux alone would grant all 16 TiB.
    let (allocate, mut held) = (|| Tensor::empty(&Cpu::new(), DType::U8, &[1 << 29]), Vec::new());
    let error = (0..1 << 15).find_map(|_| allocate().map(|tensor| held.push(tensor)).err()).unwrap();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
    held.pop().unwrap();
    allocate().unwrap();
}
