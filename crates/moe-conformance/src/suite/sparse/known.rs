//! Small inputs whose answers were worked out without the reference.

use moe_core::DType::{BF16, F32};
use moe_core::{Activation, Experts, Routing, RoutingSpec, Tensor, activate, combine, experts, gather};
use moe_sparse::*;
use ndarray::{Array1, s};

use super::oracle::Expected;
use crate::random::Random;
use crate::suite::compare::{FUNCTION_ERROR, expect};
use crate::suite::placed::{Placement, download, run_twice, upload};
use crate::suite::{Outcome, Scenario};

const MINUS_INFINITY: f32 = f32::NEG_INFINITY;

pub fn all<B: SparseBackend>() -> Vec<Scenario<B>> {
    vec![
        ("empty_block_row", empty_block_row),
        ("no_entries", no_entries),
        ("one_long_row", one_long_row),
        ("odd_entry_count", odd_entry_count),
        ("masked_softmax", masked_softmax),
        ("nan_outside_the_pattern", nan_outside_the_pattern),
        ("a_batch_shares_its_pattern", a_batch_shares_its_pattern),
        ("a_million_rows_and_columns_slow", a_million_rows_and_columns),
        ("a_billion_unused_columns", a_billion_unused_columns),
        ("topology", topology),
        ("experts_through_blocks", experts_through_blocks),
    ]
}

fn expect_values<B: SparseBackend>(name: &str, tensor: &Tensor<B>, expected: &[f64]) -> Outcome {
    let values = Array1::from(expected.to_vec());
    Expected { slack: values.abs() * FUNCTION_ERROR, values }.check(
        name,
        F32,
        &download(tensor.device(), tensor)?,
    )
}

/// One row that stores all of `values`.
fn row<B: SparseBackend>(device: &B, values: &[f32]) -> Outcome<SparseTensor<B>> {
    let (length, columns) = (values.len(), Vec::from_iter(0..values.len()));
    let pattern = Pattern::new(device, Format::Csr, &[1, length], &[0, length], &columns)?;
    Ok(SparseTensor::new(&pattern, Tensor::from_slice(device, values, &[1, length])?)?)
}

fn empty_block_row<B: SparseBackend>(device: &B) -> Outcome {
    let pattern =
        Pattern::from_layout(device, &Tensor::from_slice(device, &[0u8, 0, 1, 0], &[1, 2, 2])?, 16)?;
    for dtype in [F32, BF16] {
        let matrix = SparseTensor::new(&pattern, upload(device, dtype, &[1.0; 256], &[1, 1, 16, 16])?)?;
        let ones = upload(device, dtype, &[1.0; 128], &[1, 1, 32, 4])?;
        let [out] = run_twice(device, [(dtype, ones.shape(), Placement::Packed)], |[out]| {
            sparse_dense_matmul_into(device, out, &matrix, &ones)
        })?;
        Expected::exactly(Array1::from([[0.0; 64], [16.0; 64]].concat())).check("out", dtype, &out)?;
    }
    Ok(())
}

fn no_entries<B: SparseBackend>(device: &B) -> Outcome {
    let matrix = SparseTensor::from_dense(
        device,
        &Tensor::from_slice(device, &[0f32, -0.0, 0.0, 0.0, 0.0, 0.0], &[1, 2, 3])?,
        Format::Csr,
    )?;
    expect(matrix.pattern().offsets() == [0, 0, 0], "all offsets are zero")?;
    let ones = Tensor::from_slice(device, &[1f32; 3], &[1, 3, 1])?;
    expect_values("product", &sparse_dense_matmul(device, &matrix, &ones)?, &[0.0; 2])
}

fn one_long_row<B: SparseBackend>(device: &B) -> Outcome {
    let shares = softmax(device, &row(device, &vec![0.0; 150_000])?, SoftmaxOptions::new())?;
    expect_values("softmax", shares.values(), &vec![1.0 / 150_000.0; 150_000])
}

fn odd_entry_count<B: SparseBackend>(device: &B) -> Outcome {
    let pattern = Pattern::from_mask(
        device,
        &Tensor::from_slice(device, &[1u8, 1, 0, 1, 1, 1], &[2, 3])?,
        Format::Csr,
    )?;
    let scores = SparseTensor::new(&pattern, Tensor::zeros(device, F32, &[1, 5])?)?;
    let values = Tensor::from_slice(device, &[1f32, 2.0, 6.0], &[1, 3, 1])?;
    let shares = softmax(device, &scores, SoftmaxOptions::new())?;
    expect_values("out", &sparse_dense_matmul(device, &shares, &values)?, &[1.5, 3.0])
}

fn masked_softmax<B: SparseBackend>(device: &B) -> Outcome {
    let options = SoftmaxOptions::new();
    let shares = softmax(device, &row(device, &[MINUS_INFINITY; 2])?, options)?;
    expect_values("hidden", shares.values(), &[0.0; 2])?;
    expect_values(
        "gradient",
        softmax_backward(device, &row(device, &[3.0, -1.0])?, &shares, options)?.values(),
        &[0.0; 2],
    )?;
    let shares = softmax(device, &row(device, &[&[MINUS_INFINITY; 1024][..], &[0.0; 2]].concat())?, options)?;
    expect_values("late", shares.values(), &[&[0.0; 1024][..], &[0.5; 2]].concat())
}

fn nan_outside_the_pattern<B: SparseBackend>(device: &B) -> Outcome {
    let matrix = SparseTensor::from_coordinates(
        device,
        [1, 3],
        &[[0, 1]],
        &Tensor::from_slice(device, &[2f32], &[1, 1])?,
    )?;
    let x = Tensor::from_slice(
        device,
        &[f32::NAN, f32::NAN, 5.0, f32::INFINITY, f32::NAN, f32::NAN],
        &[1, 3, 2],
    )?;
    expect_values("out", &sparse_dense_matmul(device, &matrix, &x)?, &[10.0, f64::INFINITY])
}

fn a_batch_shares_its_pattern<B: SparseBackend>(device: &B) -> Outcome {
    let dense = Tensor::from_slice(device, &[1f32, 0.0, 0.0, 0.0, 0.0, 2.0], &[2, 1, 3])?;
    let matrix = SparseTensor::from_dense(device, &dense, Format::Csr)?;
    expect_values("values", matrix.values(), &[1.0, 0.0, 0.0, 2.0])?;
    let x = Tensor::from_slice(device, &[10f32, 20.0, 30.0], &[3, 1])?;
    expect_values(
        "out",
        &sparse_dense_matmul(device, &matrix, x.view().broadcast(&[2, 3, 1])?)?,
        &[10.0, 60.0],
    )
}

/// As a dense matrix it would not fit any memory.
fn a_million_rows_and_columns<B: SparseBackend>(device: &B) -> Outcome {
    const TOKENS: usize = 1 << 20;
    let attention = AttentionBuilder::new(TOKENS).causal().sliding_window(1).csr(device)?;
    let zeros = Tensor::zeros(device, F32, &[1, TOKENS, 1])?;
    let values = Tensor::from_slice(
        device,
        &Vec::from_iter((0..TOKENS).map(|token| (token % 2) as f32)),
        zeros.shape(),
    )?;
    let (output, shares) = attention.forward(&zeros, &zeros, &values)?;
    let mut expected = vec![0.5; TOKENS];
    expected[0] = 0.0;
    expect_values("output", &output, &expected)?;
    expected[0] = 0.5;
    expect_values(
        "gradient",
        &attention.backward(&values, &zeros, &zeros, &values, &shares)?.values,
        &expected,
    )
}

/// Neither time nor memory may follow the columns that hold nothing.
fn a_billion_unused_columns<B: SparseBackend>(device: &B) -> Outcome {
    const COLUMNS: usize = 1 << 30;
    let three = Tensor::from_slice(device, &[3f32], &[1, 1])?;
    let matrix = SparseTensor::from_coordinates(device, [1, COLUMNS], &[[0, COLUMNS - 1]], &three)?;
    let (own, all) = (three.view().broadcast(&[1, 1, 70])?, three.view().broadcast(&[1, COLUMNS, 70])?);
    expect_values("product", &sparse_dense_matmul(device, &matrix, all)?, &[9.0; 70])?;
    expect_values(
        "masked",
        masked_matmul(device, own, all.transpose(1, 2)?, matrix.pattern())?.values(),
        &[630.0],
    )?;
    let nothing =
        SparseTensor::from_dense(device, &Tensor::zeros(device, F32, &[0, 1024, COLUMNS])?, Format::Csr)?;
    expect(nothing.pattern().entries() == 0, "an empty batch has no entries")
}

fn topology<B: SparseBackend>(device: &B) -> Outcome {
    let pattern = Pattern::topology(device, &Tensor::from_slice(device, &[32, 32, 48], &[3])?, 16, 4, 2)?;
    expect(
        pattern.columns() == [0, 1, 0, 1, 4, 5] && pattern.offsets() == [0, 2, 4, 6, 6],
        "each expert has its columns",
    )?;
    expect(pattern.shape() == [1, 64, 96], "it is as wide as all experts")
}

/// MegaBlocks' way to an expert MLP gives what the grouped one does.
fn experts_through_blocks<B: SparseBackend>(device: &B) -> Outcome {
    let ([tokens, hidden, width, count, top_k, block], mut random) = ([70, 24, 32, 5, 2, 16], Random::new(3));
    let mut tensor = |shape: &[usize]| upload(device, F32, &random.array(F32, shape, 0.5), shape);
    let (x, weights) = (tensor(&[tokens, hidden])?, tensor(&[tokens, top_k])?);
    let (up, down) = (tensor(&[count, width, hidden])?, tensor(&[count, width, hidden])?);
    // The second expert gets nothing.
    let ids: Vec<i32> = (0..tokens * top_k).map(|_| [0, 2, 3, 4][random.below(4)]).collect();
    let ids = Tensor::from_slice(device, &ids, &[tokens, top_k])?;
    let routing = Routing::new(device, &ids, RoutingSpec::new(count).pad_to(block))?;
    let grouped = Experts::new(&up, down.view().transpose(1, 2)?, Activation::Gelu)?;
    let expected = download(device, &experts(device, &x, &grouped, &weights, &routing)?)?;

    let (bins, rows, stacked) =
        (routing.to_indices()?.padded_bins, routing.rows(), [1, 1, count * width, hidden]);
    let pattern = Pattern::topology(device, &bins, block, rows / block, width / block)?;
    let gathered = gather(device, &x, &routing)?.reshape(&[1, 1, rows, hidden])?;
    let before = masked_matmul(device, &gathered, up.view().reshape(&stacked)?.transpose(2, 3)?, &pattern)?
        .into_values();
    let after =
        activate(device, before.view().reshape(&[pattern.entries() * block, block])?, Activation::Gelu)?;
    let after = SparseTensor::new(&pattern, after.reshape(before.shape())?)?;
    let results =
        sparse_dense_matmul(device, &after, down.view().reshape(&stacked)?)?.reshape(&[rows, hidden])?;
    let y = download(device, &combine(device, &results, &weights, &routing)?)?;
    expect(expected.slice(s![0, ..]).iter().any(|value| value.abs() > 0.1), "the layer is not trivial")?;
    Expected { slack: expected.mapv(|_| 2e-5), values: expected }.check("y", F32, &y)
}
