//! Any bytes as a sparse tensor's file. One that loads must be safe to compute with.

#![no_main]

use moekit::sparse::{self, SoftmaxOptions, SparseTensor};
use moekit::{Cpu, Tensor};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let cpu = Cpu::new();
    let Ok(tensor) = SparseTensor::load(&cpu, moekit_fuzz::write("tensor", bytes)) else { return };
    // A short file may describe a batch of a billion empty matrices, whose product is rightly as large.
    let mut shape = tensor.shape();
    let last = shape.len() - 1;
    sparse::softmax(&cpu, &tensor, SoftmaxOptions::new()).unwrap();
    if shape
        .iter()
        .try_fold(1usize, |count, &extent| count.checked_mul(extent.max(1)))
        .is_some_and(|count| count < 1 << 16)
    {
        sparse::to_dense(&cpu, &tensor.transpose().unwrap()).unwrap();
        (shape[last - 1], shape[last]) = (shape[last], 3);
        sparse::sparse_dense_matmul(&cpu, &tensor, &Tensor::zeros(&cpu, tensor.dtype(), &shape).unwrap())
            .unwrap();
    }
});
