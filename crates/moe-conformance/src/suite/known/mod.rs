//! Small inputs that have broken other libraries, with answers worked out on paper rather than by the reference.

mod training;

use moe_core::DType::{BF16, F8E4M3, F16, F32, I32};
use moe_core::{
    Activation, Backend, DType, Experts, Gate, Granularity, GroupScore, Groups, MatmulOptions, OutputMode,
    Routing, RoutingSpec, Tensor, View,
};
use ndarray::{Array1, ArrayD};

use super::compare::expect_close;
use super::placed::{download, upload};
use super::{Outcome, Scenario};

const INFINITY: f64 = f64::INFINITY;
const NAN: f64 = f64::NAN;

pub fn all<B: Backend>() -> Vec<Scenario<B>> {
    let own: Vec<Scenario<B>> = vec![
        ("non_finite_logits", non_finite_logits),
        ("ties", ties),
        ("strided_logits", strided_logits),
        ("group_mask", group_mask),
        ("bias_is_not_in_the_weights", bias_is_not_in_the_weights),
        ("the_id_minus_one", the_id_minus_one),
        ("row_cap", row_cap),
        ("nan_in_unused_rows", nan_in_unused_rows),
        ("low_precision_sums", low_precision_sums),
        ("order_of_sums", order_of_sums),
        ("fp8_saturates", fp8_saturates),
        ("fp8_scales_are_finite", fp8_scales_are_finite),
        ("odd_row_bytes", odd_row_bytes),
        ("megablocks_by_hand", megablocks_by_hand),
        ("sorted_chunks", sorted_chunks),
        ("extreme_integers", extreme_integers),
        ("malformed_sizes", malformed_sizes),
        ("rows_larger_than_caches", rows_larger_than_caches),
        ("empty_expert", empty_expert),
        ("tail_rows", tail_rows),
        ("broadcast_operands", broadcast_operands),
        ("activation_overflow", activation_overflow),
        ("square_weights", square_weights),
        ("offsets_past_32_bits_slow", offsets_past_32_bits),
    ];
    [own, training::all()].concat()
}

/// `values` as a matrix of this many rows.
pub fn matrix<B: Backend>(device: &B, dtype: DType, rows: usize, values: &[f64]) -> Outcome<Tensor<B>> {
    upload(device, dtype, values, &[rows, values.len() / rows])
}

/// The elements of `view`, in order, must be `expected` to six digits.
pub fn expect<'a, B: Backend>(device: &B, view: impl Into<View<'a, B>>, expected: &[f64]) -> Outcome {
    let (values, expected) = (download(device, view)?, Array1::from(expected.to_vec()));
    let flat = ArrayD::from_shape_vec(&[values.len()][..], values.into_iter().collect())?;
    expect_close("result", F32, &flat, &expected, &(expected.abs() * 1e-6 + 1e-30))
}

fn non_finite_logits<B: Backend>(device: &B) -> Outcome {
    let rows = [
        [NAN; 4],
        [-INFINITY, -INFINITY, 5.0, -INFINITY],
        [NAN, 1.0, 2.0, NAN],
        [-INFINITY; 4],
        [0.0, INFINITY, 3.0, 3.0],
    ];
    let top = moe_core::top_k(
        device,
        &matrix(device, F32, 5, rows.as_flattened())?,
        Gate::softmax(2).renormalize(),
    )?;
    expect(device, &top.experts, &[0.0, 1.0, 2.0, 0.0, 2.0, 1.0, 0.0, 1.0, 1.0, 2.0])?;
    expect(device, &top.weights, &[NAN, NAN, 1.0, 0.0, 0.731_058_6, 0.268_941_4, 0.0, 0.0, 1.0, 0.0])
}

fn ties<B: Backend>(device: &B) -> Outcome {
    let choose = |logits: &[f64], gate| {
        Outcome::Ok(moe_core::top_k(device, &matrix(device, F32, 1, logits)?, gate)?.experts)
    };
    expect(device, &choose(&[0.0; 384], Gate::softmax(3))?, &[0.0, 1.0, 2.0])?;
    expect(
        device,
        &choose(&[0.0; 384], Gate::sigmoid(3).groups(192, 2, GroupScore::BestTwo))?,
        &[0.0, 1.0, 2.0],
    )?;
    expect(device, &choose(&[-0.0, 0.0], Gate::softmax(1))?, &[0.0])?;
    // Both sigmoids round to one, but the logits do not tie.
    expect(device, &choose(&[30.0, 40.0], Gate::sigmoid(1))?, &[1.0])?;
    expect(device, &choose(&(0..100).map(f64::from).collect::<Vec<_>>(), Gate::softmax(1))?, &[99.0])
}

fn strided_logits<B: Backend>(device: &B) -> Outcome {
    let logits = matrix(device, F32, 2, &[1.0, 2.0, 99.0, 4.0, 3.0, 99.0])?;
    expect(
        device,
        &moe_core::top_k(device, logits.view().narrow(1, 0, 2)?, Gate::softmax(1))?.experts,
        &[1.0, 0.0],
    )
}

fn group_mask<B: Backend>(device: &B) -> Outcome {
    let bias = upload(device, F32, &[-1.0, -1.1, -2.0, -2.0], &[4])?;
    let gate = Gate::sigmoid(2).groups(2, 1, GroupScore::BestTwo).with_bias(&bias);
    expect(device, &moe_core::top_k(device, &matrix(device, F32, 1, &[0.0; 4])?, gate)?.experts, &[0.0, 1.0])
}

fn bias_is_not_in_the_weights<B: Backend>(device: &B) -> Outcome {
    let bias = upload(device, F32, &[0.0, 1.0, 2.0], &[3])?;
    let top = moe_core::top_k(
        device,
        &matrix(device, F32, 1, &[0.0; 3])?,
        Gate::sigmoid(2).renormalize().with_bias(&bias),
    )?;
    expect(device, &top.experts, &[2.0, 1.0])?;
    expect(device, &top.weights, &[0.5, 0.5])
}

fn the_id_minus_one<B: Backend>(device: &B) -> Outcome {
    let routing = Routing::new(device, &matrix(device, I32, 3, &[1.0, -1.0, 0.0])?, RoutingSpec::new(2))?;
    expect(device, routing.counts(), &[1.0, 1.0])?;
    let rows = moe_core::gather(device, &matrix(device, F32, 3, &[10.0, 20.0, 30.0])?, &routing)?;
    expect(device, &moe_core::scatter(device, &rows, &routing)?, &[10.0, 0.0, 30.0])
}

fn row_cap<B: Backend>(device: &B) -> Outcome {
    let routing = Routing::new(
        device,
        &matrix(device, I32, 4, &[1.0, 0.0, 1.0, 0.0])?,
        RoutingSpec::new(2).max_pairs(3),
    )?;
    let rows = moe_core::gather(device, &matrix(device, F32, 4, &[1.0, 2.0, 3.0, 4.0])?, &routing)?;
    expect(device, &rows, &[2.0, 4.0, 1.0])?;
    expect(device, &moe_core::scatter(device, &rows, &routing)?, &[1.0, 2.0, 0.0, 4.0])
}

fn nan_in_unused_rows<B: Backend>(device: &B) -> Outcome {
    let routing = Routing::new(device, &matrix(device, I32, 1, &[0.0, -1.0])?, RoutingSpec::new(1))?;
    let (rows, weights) = (matrix(device, F32, 2, &[5.0, NAN])?, matrix(device, F32, 1, &[1.0, 0.0])?);
    expect(device, &moe_core::combine(device, &rows, &weights, &routing)?, &[5.0])?;
    let gradients =
        moe_core::combine_backward(device, &matrix(device, F32, 1, &[1.0])?, &rows, &weights, &routing)?;
    expect(device, &gradients.weights, &[5.0, 0.0])?;
    expect(device, &gradients.rows, &[1.0, 0.0])
}

fn low_precision_sums<B: Backend>(device: &B) -> Outcome {
    let routing = Routing::new(device, &matrix(device, I32, 1, &[0.0; 9])?, RoutingSpec::new(1))?;
    let values = [256.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0];
    expect(device, &moe_core::scatter(device, &matrix(device, BF16, 9, &values)?, &routing)?, &[264.0])?;
    let (x, ones) = (matrix(device, BF16, 1, &values)?, upload(device, BF16, &[1.0; 9], &[1, 1, 9])?);
    expect(
        device,
        &moe_core::grouped_matmul(device, &x, &ones, &Groups::from_sizes(device, &[1], 1)?)?,
        &[264.0],
    )
}

fn order_of_sums<B: Backend>(device: &B) -> Outcome {
    let routing = Routing::new(
        device,
        &matrix(device, I32, 4096, &[0.0, 1.0, 2.0].repeat(4096))?,
        RoutingSpec::new(3),
    )?;
    let rows = matrix(device, F32, 3 * 4096, &[1e8, 1.0, -1e8].map(|value| [value; 4096]).concat())?;
    // In the order of the choices, the one is lost.
    (0..100).try_for_each(|_| expect(device, &moe_core::scatter(device, &rows, &routing)?, &[0.0; 4096]))
}

fn fp8_saturates<B: Backend>(device: &B) -> Outcome {
    let x = matrix(device, F32, 1, &[500.0, -1e9, INFINITY, NAN])?;
    expect(device, &moe_core::convert(device, &x, F8E4M3)?, &[448.0, -448.0, 448.0, NAN])
}

fn fp8_scales_are_finite<B: Backend>(device: &B) -> Outcome {
    let x = matrix(device, F32, 3, &[0.0, 0.0, 1e-37, 0.0, INFINITY, -896.0])?;
    let blocks = moe_core::quantize(device, &x, F8E4M3, Granularity::Blocks)?;
    let scales = blocks.scales.to_vec::<f32>()?;
    if scales != [f32::MIN_POSITIVE, f32::MIN_POSITIVE, 2.0] {
        return Err(format!("the scales are {scales:?}").into());
    }
    expect(device, &blocks.values, &[0.0, 0.0, 9.0, 0.0, 448.0, -448.0])?;
    expect(
        device,
        &moe_core::quantize(device, x.view().narrow(0, 0, 1)?, F8E4M3, Granularity::Tensor)?.values,
        &[0.0; 2],
    )
}

fn odd_row_bytes<B: Backend>(device: &B) -> Outcome {
    let routing = Routing::new(device, &matrix(device, I32, 3, &[1.0, 2.0, 0.0])?, RoutingSpec::new(3))?;
    for dtype in [F16, BF16, F8E4M3] {
        let x = matrix(device, dtype, 3, &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 9.0])?;
        for _ in 0..100 {
            expect(
                device,
                &moe_core::gather(device, &x, &routing)?,
                &[7.0, 8.0, 9.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
            )?;
        }
    }
    Ok(())
}

/// Large outputs may take other stores. Rows of an odd length start at every alignment.
fn rows_larger_than_caches<B: Backend>(device: &B) -> Outcome {
    const WIDTH: usize = 4099;
    let ids = Tensor::from_slice(device, &[0i32; 8400], &[2, 4200])?;
    let x: Vec<u8> = (0..2 * WIDTH).map(|index| (index % 251) as u8).collect();
    let routing = Routing::new(device, &ids, RoutingSpec::new(1))?;
    let rows =
        moe_core::gather(device, &Tensor::from_slice(device, &x, &[2, WIDTH])?, &routing)?.to_bytes()?;
    let wrong =
        rows.chunks(WIDTH).enumerate().position(|(row, bytes)| bytes != &x[row / 4200 * WIDTH..][..WIDTH]);
    wrong.map_or(Ok(()), |row| Err(format!("row {row} is wrong").into()))
}

fn megablocks_by_hand<B: Backend>(device: &B) -> Outcome {
    let ids = upload(device, I32, &[2.0, 0.0, 0.0, 2.0, 2.0, 0.0], &[6])?;
    let (sorted, counts) = (moe_core::sort(device, &ids, Some(2))?, moe_core::histogram(device, &ids, 3)?);
    expect(device, &sorted.positions, &[1.0, 2.0, 5.0, 0.0, 3.0, 4.0])?;
    expect(device, &moe_core::exclusive_cumsum(device, &counts)?, &[0.0, 3.0, 3.0])?;
    expect(device, &moe_core::round_up(device, &counts, 2)?, &[4.0, 0.0, 4.0])?;
    let (bins, x) =
        (moe_core::inclusive_cumsum(device, &counts)?, matrix(device, F32, 3, &[10.0, 20.0, 30.0])?);
    let layouts: [(_, &[f64]); 2] = [
        (RoutingSpec::new(3).pad_to(2), &[10.0, 20.0, 30.0, 0.0, 10.0, 20.0, 30.0, 0.0]),
        (RoutingSpec::new(3).capacity_factor(1.25, 6)?, &[10.0, 20.0, 0.0, 0.0, 10.0, 20.0]),
    ];
    for (spec, expected) in layouts {
        let routing = Routing::from_indices(device, &sorted.positions, &bins, 2, spec)?;
        expect(device, &moe_core::gather(device, &x, &routing)?, expected)?;
    }
    Ok(())
}

fn sorted_chunks<B: Backend>(device: &B) -> Outcome {
    let (sizes, order) = (
        upload(device, I32, &[1.0, 0.0, 2.0, 2.0], &[4])?,
        upload(device, I32, &[2.0, 3.0, 1.0, 0.0], &[4])?,
    );
    let (routing, x) = (Routing::from_chunks(device, &sizes, &order, 5)?, [1.0, 2.0, 3.0, 4.0, 5.0]);
    let rows = moe_core::gather(device, &matrix(device, F32, 5, &x)?, &routing)?;
    expect(device, &rows, &[2.0, 3.0, 4.0, 5.0, 1.0])?;
    expect(device, &moe_core::scatter(device, &rows, &routing)?, &x)
}

/// The cases' f64 values cannot hold these.
fn extreme_integers<B: Backend>(device: &B) -> Outcome {
    let x = Tensor::from_slice(device, &[i64::MAX, 1, i64::MIN, -1, i64::MAX - 1], &[5])?;
    let results = [
        (moe_core::sort(device, &x, None)?.keys, [i64::MIN, -1, 1, i64::MAX - 1, i64::MAX]),
        (moe_core::sort(device, &x, Some(63))?.keys, [i64::MIN, 1, i64::MAX - 1, i64::MAX, -1]),
        (moe_core::inclusive_cumsum(device, &x)?, [i64::MAX, i64::MIN, 0, -1, i64::MAX - 2]),
        (moe_core::round_up(device, &x, 2)?, [i64::MIN, 2, i64::MIN, 0, i64::MAX - 1]),
    ];
    for (result, expected) in results {
        if result.to_vec::<i64>()? != expected {
            return Err(format!("got {:?}, expected {expected:?}", result.to_vec::<i64>()?).into());
        }
    }
    expect(device, &moe_core::histogram(device, &x, 2)?, &[0.0, 1.0])?;
    expect(
        device,
        Groups::from_device_sizes(device, x.view().narrow(0, 1, 4)?, 7)?.lengths(),
        &[1.0, 0.0, 0.0, 6.0],
    )
}

fn malformed_sizes<B: Backend>(device: &B) -> Outcome {
    let (x, weights) =
        (matrix(device, F32, 4, &[1.0, 2.0, 3.0, 4.0])?, upload(device, F32, &[10.0, 100.0], &[2, 1, 1])?);
    let mut groups = Groups::from_device_sizes(device, &upload(device, I32, &[3.0, 3.0], &[2])?, 4)?;
    expect(device, &moe_core::grouped_matmul(device, &x, &weights, &groups)?, &[10.0, 20.0, 30.0, 400.0])?;
    groups.set_sizes(&upload(device, I32, &[-1.0, 3.0], &[2])?)?;
    expect(device, &moe_core::grouped_matmul(device, &x, &weights, &groups)?, &[100.0, 200.0, 300.0, 0.0])?;
    groups.set_ends(&upload(device, I32, &[2.0, 1.0], &[2])?)?;
    expect(device, &moe_core::grouped_matmul(device, &x, &weights, &groups)?, &[10.0, 20.0, 0.0, 0.0])
}

fn tail_rows<B: Backend>(device: &B) -> Outcome {
    let (x, weights) =
        (matrix(device, F32, 4, &[1.0, 2.0, 3.0, 4.0])?, upload(device, F32, &[10.0, 100.0], &[2, 1, 1])?);
    let groups = Groups::from_sizes(device, &[1, 1], 4)?;
    expect(device, &moe_core::grouped_matmul(device, &x, &weights, &groups)?, &[10.0, 200.0, 0.0, 0.0])
}

fn empty_expert<B: Backend>(device: &B) -> Outcome {
    let (x, ones) = (matrix(device, F32, 4, &[1.0, 2.0, 3.0, 4.0])?, matrix(device, F32, 4, &[1.0; 4])?);
    let groups = Groups::from_sizes(device, &[2, 0, 1], 4)?;
    for (mode, old, expected) in
        [(OutputMode::Replace, NAN, [3.0, 0.0, 3.0]), (OutputMode::Add, 7.0, [10.0, 7.0, 10.0])]
    {
        let mut out = upload(device, F32, &[old; 3], &[3, 1, 1])?;
        moe_core::weight_gradient_into(
            device,
            &mut out,
            &ones,
            &x,
            &groups,
            MatmulOptions::new().mode(mode),
        )?;
        expect(device, &out, &expected)?;
    }
    Ok(())
}

fn broadcast_operands<B: Backend>(device: &B) -> Outcome {
    let (row, groups) = (matrix(device, F16, 1, &[2.0; 64])?, Groups::from_sizes(device, &[70, 130], 200)?);
    let (x, weights) = (row.view().broadcast(&[200, 64])?, row.view().broadcast(&[2, 8, 64])?);
    expect(device, &moe_core::grouped_matmul(device, x, weights, &groups)?, &[256.0; 1600])
}

fn activation_overflow<B: Backend>(device: &B) -> Outcome {
    let x = matrix(device, F32, 1, &[-100.0, 100.0, 1.0, 1.0])?;
    expect(device, &moe_core::activate(device, &x, Activation::SwiGlu)?, &[0.0, 100.0])?;
    // The same through the fused kernels: each gate is the sum of a token, and each up an eighth of it.
    for dtype in [F32, F16, BF16] {
        let gate_up = upload(device, dtype, &[[1.0; 64], [0.125; 64]].concat(), &[1, 16, 8])?;
        let down = upload(device, dtype, &[0.125; 64], &[1, 8, 8])?;
        let routing = Routing::new(device, &matrix(device, I32, 2, &[0.0; 2])?, RoutingSpec::new(1))?;
        let (x, weights) = (
            matrix(device, dtype, 2, &[[-16.0; 8], [16.0; 8]].concat())?,
            matrix(device, F32, 2, &[1.0; 2])?,
        );
        let out = moe_core::experts(
            device,
            &x,
            &Experts::new(&gate_up, &down, Activation::SwiGlu)?,
            &weights,
            &routing,
        )?;
        expect(device, &out, &[[0.0; 8], [2048.0; 8]].concat())?;
    }
    Ok(())
}

fn square_weights<B: Backend>(device: &B) -> Outcome {
    let (gate_up, down) = (
        upload(device, F32, &[1.0, 2.0, 3.0, 4.0], &[1, 2, 2])?,
        upload(device, F32, &[1.0; 2], &[1, 2, 1])?,
    );
    let routing = Routing::new(device, &matrix(device, I32, 1, &[0.0])?, RoutingSpec::new(1))?;
    let (x, weights) = (matrix(device, F32, 1, &[1.0, 0.0])?, matrix(device, F32, 1, &[1.0])?);
    for (gate_up, expected) in [(gate_up.view(), 2.193_176), (gate_up.view().transpose(1, 2)?, 1.462_117)] {
        let experts = Experts::new(gate_up, &down, Activation::SwiGlu)?;
        expect(device, &moe_core::experts(device, &x, &experts, &weights, &routing)?, &[expected; 2])?;
    }
    Ok(())
}

/// Padding puts the last expert's rows past 2^31 elements and 2^32 bytes.
fn offsets_past_32_bits<B: Backend>(device: &B) -> Outcome {
    const HIDDEN: usize = 4096;
    let routing = Routing::new(
        device,
        &matrix(device, I32, 3, &[2.0, 0.0, 1.0])?,
        RoutingSpec::new(3).pad_to(270_000),
    )?;
    let values = [[1.0; HIDDEN], [2.0; HIDDEN], [3.0; HIDDEN]].concat();
    let rows = moe_core::gather(device, &matrix(device, BF16, 3, &values)?, &routing)?;
    let tail = moe_core::convert(device, rows.view().narrow(0, 540_000, 2)?, F32)?;
    expect(device, &tail, &[[1.0; HIDDEN], [0.0; HIDDEN]].concat())?;
    expect(device, &moe_core::scatter(device, &rows, &routing)?, &values)?;
    let ones = upload(device, BF16, &vec![1.0; 3 * 8 * HIDDEN], &[3, 8, HIDDEN])?;
    let sums = moe_core::grouped_matmul(device, &rows, &ones, routing.groups())?;
    expect(
        device,
        &moe_core::scatter(device, &sums, &routing)?,
        &[[4096.0; 8], [8192.0; 8], [12288.0; 8]].concat(),
    )
}
