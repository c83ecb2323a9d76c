//! Large random tensors, and small samples read back from them.

use moe_core::{
    Backend, DType, Error, ErrorKind, Layout, Result, Tensor, View, ViewMut, convert, convert_into,
};
use moe_cpu::Cpu;
use ndarray::Array2;
use rayon::prelude::*;

use crate::random::Random;

/// Elements drawn from one generator. It is fixed, so that the values do not depend on the threads.
const CHUNK: usize = 1 << 14;

/// Normal values with standard deviation `spread`, the same for a `seed` on every machine.
pub fn random_tensor<B: Backend>(
    device: &B,
    dtype: DType,
    shape: &[usize],
    spread: f32,
    seed: u64,
) -> Result<Tensor<B>> {
    let cpu = Cpu::new();
    let mut host = Tensor::empty(&cpu, dtype, shape)?;
    let chunks = host.view_mut().into_memory().par_chunks_mut(CHUNK * dtype.size());
    chunks.enumerate().try_for_each(|(index, bytes)| {
        let mut random = Random::new(seed << 32 | index as u64);
        let values: Vec<f32> = (0..bytes.len() / dtype.size()).map(|_| random.normal() * spread).collect();
        let out = ViewMut::<Cpu>::new(bytes, Layout::contiguous(dtype, &[values.len()])?)?;
        convert_into(&cpu, out, View::from_slice(&values, &[values.len()])?)
    })?;
    Tensor::from_bytes(device, dtype, host.view().memory(), shape)
}

/// Each token's distinct experts, as top-k of random logits would choose them: i32 `[tokens, top_k]`.
pub(super) fn random_ids(tokens: usize, top_k: usize, experts: usize) -> Vec<i32> {
    let mut random = Random::new(7);
    (0..tokens).flat_map(|_| random.distinct(top_k, experts)).map(|expert| expert as i32).collect()
}

/// Up to `count` indices below `bound`, evenly spaced, with the first and the last.
pub(super) fn sample(count: usize, bound: usize) -> Vec<usize> {
    let count = count.min(bound);
    (0..count).map(|index| index * (bound - 1) / (count - 1).max(1)).collect()
}

/// A matrix on the host, as f32.
pub(super) fn download<B: Backend>(device: &B, matrix: View<'_, B>) -> Result<Array2<f32>> {
    let shape = (matrix.shape()[0], matrix.shape()[1]);
    Array2::from_shape_vec(shape, convert(device, matrix, DType::F32)?.to_vec()?)
        .map_err(|error| Error::new(ErrorKind::InvalidArgument, "check", error.to_string()))
}

/// Some rows of a matrix on the host, as f32.
pub(super) fn download_rows<B: Backend>(
    device: &B,
    matrix: View<'_, B>,
    rows: &[usize],
) -> Result<Array2<f32>> {
    let mut sample = Array2::zeros((rows.len(), matrix.shape()[1]));
    for (mut line, &row) in sample.rows_mut().into_iter().zip(rows) {
        line.assign(&download(device, matrix.narrow(0, row, 1)?)?.row(0));
    }
    Ok(sample)
}
