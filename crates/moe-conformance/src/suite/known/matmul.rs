//! Products, and the experts.

use moe_core::DType::{BF16, F16, F32, I32};
use moe_core::{
    Activation, Backend, Experts, Gate, Groups, Layer, MatmulOptions, OutputMode, Routing, RoutingSpec,
    Tensor,
};

use super::{NAN, expect, matrix};
use crate::suite::placed::upload;
use crate::suite::{Outcome, Scenario};

pub fn all<B: Backend>() -> Vec<Scenario<B>> {
    vec![
        ("malformed_sizes", malformed_sizes),
        ("empty_expert", empty_expert),
        ("tail_rows", tail_rows),
        ("partial_tiles", partial_tiles),
        ("group_edge_in_a_tile", group_edge_in_a_tile),
        ("broadcast_operands", broadcast_operands),
        ("weights_larger_than_a_binding", weights_larger_than_a_binding),
        ("activation_overflow", activation_overflow),
        ("square_weights", square_weights),
        ("the_scale_spares_the_shared_expert", the_scale_spares_the_shared_expert),
    ]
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

fn tail_rows<B: Backend>(device: &B) -> Outcome {
    let (x, weights) =
        (matrix(device, F32, 4, &[1.0, 2.0, 3.0, 4.0])?, upload(device, F32, &[10.0, 100.0], &[2, 1, 1])?);
    let groups = Groups::from_sizes(device, &[1, 1], 4)?;
    expect(device, &moe_core::grouped_matmul(device, &x, &weights, &groups)?, &[10.0, 200.0, 0.0, 0.0])
}

fn partial_tiles<B: Backend>(device: &B) -> Outcome {
    let groups = Groups::from_sizes(device, &[1, 2], 3)?;
    for (inputs, outputs) in
        [1, 33, 257].into_iter().flat_map(|inputs| [1, 43, 130].map(|outputs| (inputs, outputs)))
    {
        let ones = |shape: &[usize]| upload(device, F16, &vec![1.0; shape.iter().product()], shape);
        let y =
            moe_core::grouped_matmul(device, &ones(&[3, inputs])?, &ones(&[2, outputs, inputs])?, &groups)?;
        expect(device, &y, &vec![inputs as f64; 3 * outputs])?;
    }
    Ok(())
}

fn group_edge_in_a_tile<B: Backend>(device: &B) -> Outcome {
    let groups = Groups::from_sizes(device, &[1, 0, 130, 63], 194)?;
    let weights =
        upload(device, F16, &[1.0, 2.0, 3.0, 4.0].map(|value| [value; 8 * 16]).concat(), &[4, 8, 16])?;
    let y =
        moe_core::grouped_matmul(device, &matrix(device, F16, 194, &[1.0; 194 * 16])?, &weights, &groups)?;
    expect(device, &y, &[&[16.0; 8][..], &[48.0; 130 * 8], &[64.0; 63 * 8]].concat())
}

fn broadcast_operands<B: Backend>(device: &B) -> Outcome {
    let (row, groups) = (matrix(device, F16, 1, &[2.0; 64])?, Groups::from_sizes(device, &[70, 130], 200)?);
    let (x, weights) = (row.view().broadcast(&[200, 64])?, row.view().broadcast(&[2, 8, 64])?);
    expect(device, &moe_core::grouped_matmul(device, x, weights, &groups)?, &[256.0; 1600])
}

/// 144 MiB, where WebGPU's default limit is 128.
fn weights_larger_than_a_binding<B: Backend>(device: &B) -> Outcome {
    const SIDE: usize = 2048;
    let mut weights = Tensor::empty(device, F32, &[9, SIDE, SIDE])?;
    for expert in 0..9 {
        let bytes = (expert as f32).to_le_bytes().repeat(SIDE * SIDE);
        device.write(weights.view_mut().into_memory(), expert * bytes.len(), &bytes)?;
    }
    let groups = Groups::from_sizes(device, &[0, 0, 0, 0, 0, 0, 0, 0, 1], 1)?;
    let y = moe_core::grouped_matmul(device, &matrix(device, F32, 1, &[1.0; SIDE])?, &weights, &groups)?;
    expect(device, &y, &[16384.0; SIDE])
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

fn the_scale_spares_the_shared_expert<B: Backend>(device: &B) -> Outcome {
    let one = || upload(device, F32, &[1.0], &[1, 1, 1]);
    let layer = Layer::new(
        matrix(device, F32, 1, &[0.0])?,
        Gate::softmax(1).scale(2.5),
        one()?,
        one()?,
        Activation::Relu,
    )?;
    expect(device, &layer.with_shared_expert(one()?, one()?, None)?.forward(&one()?)?, &[3.5])
}
