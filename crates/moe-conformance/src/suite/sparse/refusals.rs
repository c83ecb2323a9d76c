//! Bad sparse input gives an error that names the argument, and the row if it is a pattern.

use moe_core::DType::{F32, I32};
use moe_core::Tensor;
use moe_sparse::*;

use crate::suite::refusals::{expect_refusal, refuses};
use crate::suite::{Outcome, Scenario};

pub fn all<B: SparseBackend>() -> Vec<Scenario<B>> {
    vec![("patterns", bad_patterns), ("builders", bad_builders), ("tensors", bad_tensors), ("ops", bad_ops)]
}

fn bad_patterns<B: SparseBackend>(device: &B) -> Outcome {
    let cases: [(&[i64], &[i64], &str); 10] = [
        (&[0, 1, 3], &[0, 2, 2], "`columns` has 2 after 2 in row 1"),
        (&[0, 2, 3], &[1, 0, 2], "`columns` has 0 after 1 in row 0"),
        (&[0, 1, 2], &[0, 3], "`columns` has 3 in row 1, but there are 3"),
        (&[0, 1, 2], &[-1, 0], "`columns` has -1 in row 0"),
        (&[0, 1, 2], &[0, 1 << 32], "4294967296 in row 1"),
        (&[0, 2, 1], &[0, 1], "`offsets` takes row 1 from 2 to 1"),
        (&[0, 3, 3], &[0, 1], "`offsets` takes row 0 from 0 to 3"),
        (&[1, 1, 2], &[0, 1], "`offsets` starts row 0 at 1"),
        (&[0, 1, 1], &[0, 1], "`offsets` ends the last row at 1"),
        (&[], &[], "`offsets` has shape [0]"),
    ];
    for (offsets, columns, words) in cases {
        expect_refusal(Pattern::new(device, Format::Csr, &[2, 3], offsets, columns), words)?;
    }
    let blocks =
        |block, shape: &[usize]| Pattern::new(device, Format::Blocks(block), shape, &[0, 0, 1], &[1]);
    expect_refusal(blocks(16, &[2, 16, 16]), "in block row 0 of head 1")?;
    expect_refusal(blocks(16, &[2, 16, 40]), "not whole blocks of 16")?;
    expect_refusal(blocks(16, &[32, 32]), "`shape` has shape [32, 32], expected [heads")?;
    expect_refusal(blocks(16, &[1 << 30, 1 << 30, 16]), "above the limit")?;
    expect_refusal(blocks(16, &[1, usize::MAX, 16]), "above the limit")?;
    [0, 1, 8, 48, 256]
        .into_iter()
        .try_for_each(|block| expect_refusal(blocks(block, &[2, 768, 768]), "`block` is"))?;
    expect_refusal(
        Pattern::from_coordinates(device, [2, 3], &[[1, 1], [0, 0], [1, 1]]),
        "row 1, column 1 twice",
    )?;
    expect_refusal(Pattern::from_coordinates(device, [2, 3], &[[2, 0]]), "row 2, column 0, outside")
}

fn bad_builders<B: SparseBackend>(device: &B) -> Outcome {
    let (matrix, bins) =
        (Tensor::zeros(device, F32, &[16, 16])?, |ends: &[i32]| Tensor::from_slice(device, ends, &[2]));
    expect_refusal(Pattern::from_mask(device, &matrix, Format::Blocks(16)), "`mask` has shape")?;
    expect_refusal(Pattern::from_layout(device, &matrix, 16), "`layout` has shape")?;
    for ends in [[32, 16], [16, 40], [16, 80], [0, -16]] {
        expect_refusal(Pattern::topology(device, &bins(&ends)?, 16, 4, 1), "`padded_bins` takes expert 1")?;
    }
    expect_refusal(Pattern::topology(device, &bins(&[0, 0])?, 16, 4, usize::MAX), "`columns`")?;
    expect_refusal(Pattern::topology(device, matrix.view().select(0)?, 16, 4, 1), "`padded_bins` is f32")?;
    expect_refusal(AttentionBuilder::new(8).global_tokens([8]).csr(device), "`global_tokens` has 8")?;
    expect_refusal(AttentionBuilder::new(40).blocks(device, 1, 16), "`tokens`")?;
    expect_refusal(AttentionBuilder::new(1 << 16).csr(device), "the number of entries")
}

/// One 2 x 3 matrix with entries in these `columns` of its first row.
fn matrix<B: SparseBackend>(device: &B, columns: [usize; 2]) -> Outcome<SparseTensor<B>> {
    let pattern = Pattern::new(device, Format::Csr, &[2, 3], &[0, 2, 2], &columns)?;
    Ok(SparseTensor::new(&pattern, Tensor::zeros(device, F32, &[1, 2])?)?)
}

fn bad_tensors<B: SparseBackend>(device: &B) -> Outcome {
    let (mut a, zeros) =
        (matrix(device, [0, 1])?, |dtype, shape: &[usize]| Tensor::zeros(device, dtype, shape));
    expect_refusal(SparseTensor::new(a.pattern(), zeros(F32, &[1, 3])?), "expected [batch, entries = 2]")?;
    expect_refusal(SparseTensor::new(a.pattern(), zeros(I32, &[1, 2])?), "`values` is i32")?;
    expect_refusal(SparseTensor::from_dense(device, &zeros(F32, &[])?, Format::Csr), "`dense` has shape []")?;
    expect_refusal(SparseTensor::from_view(&a, I32), "i32")?;
    let turned = a.transpose()?;
    expect_refusal(a.assign(&turned), "`source` has shape [1, 3, 2]")
}

fn bad_ops<B: SparseBackend>(device: &B) -> Outcome {
    let (a, other, options) = (matrix(device, [0, 1])?, matrix(device, [0, 2])?, SoftmaxOptions::new());
    let [short, tall, two] =
        [[1, 2, 4], [1, 3, 4], [2, 3, 4]].map(|shape| Tensor::zeros(device, F32, &shape));
    let (short, tall, two, turned) = (short?, tall?, two?, a.view().transpose()?);
    let wide = tall.view().transpose(1, 2)?;
    refuses(device, &[1, 2, 4], "`b` has shape [1, 2, 4]", |out| {
        sparse_dense_matmul_into(device, out, &a, &short)
    })?;
    refuses(device, &[1, 2, 4], "batch = 1", |out| sparse_dense_matmul_into(device, out, &a, &two))?;
    refuses(device, &[1, 2, 5], "`out` has shape", |out| sparse_dense_matmul_into(device, out, &a, &tall))?;
    refuses(device, &[1, 4, 3], "`a` has shape", |out| dense_sparse_matmul_into(device, out, wide, &a))?;
    refuses(device, &[1, 2], "`b` has shape", |out| {
        masked_matmul_into(device, out, &short, &tall, a.pattern())
    })?;
    refuses(device, &[1, 3], "`out` has shape", |out| {
        masked_matmul_into(device, out, &short, wide, a.pattern())
    })?;
    refuses(device, &[1, 2], "in other places", |out| add_into(device, out, &a, &other))?;
    refuses(device, &[1, 2], "`b` has shape [1, 3, 2]", |out| mul_into(device, out, &a, &turned))?;
    refuses(device, &[1, 2], "transposed view", |out| softmax_into(device, out, &turned, options))?;
    refuses(device, &[1, 2], "`gradient`", |out| softmax_backward_into(device, out, &other, &a, options))?;
    for scale in [0.0, -1.0, f32::NAN, f32::INFINITY] {
        refuses(device, &[1, 2], "`scale` is", |out| softmax_into(device, out, &a, options.scale(scale)))?;
    }
    refuses(device, &[1, 3, 2], "`out` has shape", |out| to_dense_into(device, out, &a))?;
    refuses(device, &[1, 2], "`dense` has shape", |out| sample_into(device, out, &short, a.pattern()))?;
    expect_refusal(sparse_dense_matmul_backward(device, &tall, &a, &tall), "`gradient` has shape")?;
    expect_refusal(dense_masked_matmul(device, &short, wide, &tall), "`mask` has shape")?;
    expect_refusal(
        dense_masked_matmul(device, short.view().reshape(&[8])?, wide, &tall),
        "`a` has shape [8]",
    )?;
    let many = tall.view().narrow(1, 0, 1)?.broadcast(&[1 << 16, 1 << 16, 1, 4])?;
    expect_refusal(
        dense_masked_matmul(device, many, many.transpose(2, 3)?, many.narrow(3, 0, 1)?),
        "all matrices of `a`",
    )?;
    let attention = Attention::new(a.pattern());
    expect_refusal(attention.forward(&short, &short, &tall), "`keys` has shape")?;
    expect_refusal(attention.backward(&short, &short, &tall, &tall, &other), "`probabilities`")
}
