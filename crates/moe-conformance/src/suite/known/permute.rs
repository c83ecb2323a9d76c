//! Moving, summing and quantising rows.

use moe_core::DType::{BF16, F8E4M3, F16, F32, I32};
use moe_core::{Backend, Granularity, Groups, Routing, RoutingSpec, Tensor};

use super::{INFINITY, NAN, expect, matrix};
use crate::suite::placed::upload;
use crate::suite::{Outcome, Scenario};

pub fn all<B: Backend>() -> Vec<Scenario<B>> {
    vec![
        ("nan_in_unused_rows", nan_in_unused_rows),
        ("low_precision_sums", low_precision_sums),
        ("order_of_sums", order_of_sums),
        ("fp8_saturates", fp8_saturates),
        ("fp8_scales_are_finite", fp8_scales_are_finite),
        ("odd_row_bytes", odd_row_bytes),
        ("rows_larger_than_caches", rows_larger_than_caches),
        ("more_rows_than_a_grid_axis", more_rows_than_a_grid_axis),
        ("offsets_past_32_bits_slow", offsets_past_32_bits),
    ]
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
    let blocks = moe_core::quantize(device, &x, F8E4M3, Granularity::RowBlocks)?;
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

fn more_rows_than_a_grid_axis<B: Backend>(device: &B) -> Outcome {
    let ids: Vec<f64> = (0..8192 * 8).map(|pair| f64::from(pair % 11)).collect();
    let routing = Routing::new(device, &matrix(device, I32, 8192, &ids)?, RoutingSpec::new(11))?;
    let x: Vec<f64> = (0..8192).map(f64::from).collect();
    let rows = moe_core::gather(device, &matrix(device, F32, 8192, &x)?, &routing)?;
    let eighths = matrix(device, F32, 8192, &vec![0.125; ids.len()])?;
    expect(device, &moe_core::combine(device, &rows, &eighths, &routing)?, &x)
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
