//! Bad input to the gradients and the losses.

use moe_core::DType::{BF16, F32, I32, U8};
use moe_core::*;

use super::{expect_refusal, refuses, small_routing};
use crate::suite::compare::expect;
use crate::suite::{Outcome, Scenario};

pub fn all<B: Backend>() -> Vec<Scenario<B>> {
    vec![
        ("single_gradients", bad_single_gradients),
        ("losses", bad_losses),
        ("experts_backward", bad_experts_backward),
        ("lora", bad_lora),
        ("layer_backward", bad_layer_backward),
    ]
}

fn bad_single_gradients<B: Backend>(device: &B) -> Outcome {
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(device, dtype, shape);
    let (x, pairs, ids) = (zeros(F32, &[3, 4])?, zeros(F32, &[3, 2])?, zeros(I32, &[3, 2])?);
    for (limit, alpha) in [(0.0, 1.0), (f32::NAN, 1.0), (7.0, f32::INFINITY)] {
        expect_refusal(
            activate(device, &x, Activation::ClampedSwiGlu { limit, alpha }),
            "`activation` has limit",
        )?;
    }
    expect_refusal(activate(device, &x, Activation::PreClampedSwiGlu { limit: 0.0 }), "has limit 0")?;
    expect_refusal(activate(device, &x, Activation::PostClampedSwiGlu { limit: -1.0 }), "has limit -1")?;
    for (gate_cap, up_cap) in [(0.0, 1.0), (1.0, f32::INFINITY), (f32::NAN, 1.0)] {
        expect_refusal(
            activate(device, &x, Activation::SoftCappedSwiGlu { gate_cap, up_cap }),
            "has the caps",
        )?;
    }
    refuses(device, &[3, 4], "`gradient` has shape [3, 2]", |out| {
        activate_backward_into(device, out, &pairs, &x, Activation::Relu)
    })?;
    refuses(device, &[3, 2], "`out` has shape [3, 2]", |out| {
        activate_backward_into(device, out, &pairs, &x, Activation::GeGlu)
    })?;
    let gate = Gate::softmax(2);
    refuses(device, &[3, 4], "`gradient` has shape [3, 4]", |out| {
        top_k_backward_into(device, out, &x, &x, &ids, gate)
    })?;
    refuses(device, &[3, 4], "`experts` is f32", |out| {
        top_k_backward_into(device, out, &pairs, &x, &pairs, gate)
    })?;
    refuses(device, &[3, 2], "`out` has shape [3, 2]", |out| {
        top_k_backward_into(device, out, &pairs, &x, &ids, gate)
    })?;
    let groups = Groups::from_sizes(device, &[1, 2], 3)?;
    refuses(device, &[2, 5], "`out` has shape [2, 5]", |out| {
        bias_gradient_into(device, out, &x, &groups, MatmulOptions::new())
    })?;
    refuses(device, &[3, 4], "`out` has 3 matrices", |out| {
        bias_gradient_into(device, out, &x, &groups, MatmulOptions::new())
    })
}

fn bad_losses<B: Backend>(device: &B) -> Outcome {
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(device, dtype, shape);
    let (logits, ids, gate) = (zeros(F32, &[3, 4])?, zeros(I32, &[3, 2])?, Gate::softmax(2));
    expect_refusal(RouterLosses::new(device, 0, gate), "chooses 2 of 0")?;
    expect_refusal(RouterLosses::new(device, usize::MAX, gate), "above the limit")?;
    let mut losses = RouterLosses::new(device, 4, gate)?;
    expect_refusal(losses.measure(&zeros(F32, &[3, 5])?, &ids, None), "`logits` has shape [3, 5]")?;
    expect_refusal(losses.pool(&logits, &zeros(I32, &[2, 2])?, None), "`ids` has shape [2, 2]")?;
    expect_refusal(losses.measure(&logits, &ids, Some(zeros(U8, &[4])?.view())), "`mask` has shape [4]")?;
    expect_refusal(losses.measure(&logits, &ids, Some(zeros(F32, &[3])?.view())), "`mask` is f32")?;
    refuses(device, &[3, 2], "`out` has shape [3, 2]", |out| {
        losses.gradient_into(out, &logits, None, 1.0, 1.0)
    })?;
    refuses(device, &[3, 4], "`z` is NaN", |out| losses.gradient_into(out, &logits, None, 1.0, f32::NAN))
}

fn bad_experts_backward<B: Backend>(device: &B) -> Outcome {
    let zeros = |shape: &[usize]| Tensor::zeros(device, F32, shape);
    let (gate_up, down, x, weights, kept) =
        (zeros(&[4, 6, 5])?, zeros(&[4, 5, 3])?, zeros(&[8, 5])?, zeros(&[8, 2])?, zeros(&[16, 6])?);
    let build = |activation| Experts::new(&gate_up, &down, activation);
    expect_refusal(build(Activation::Relu), "`gate_up` has shape [4, 6, 5]")?;
    expect_refusal(
        build(Activation::GeGlu)?.with_biases(&zeros(&[4, 6])?, &x),
        "`down_bias` has shape [8, 5]",
    )?;
    let (experts, routing) = (build(Activation::GeGlu)?, small_routing(device)?);
    let pass = ExpertsPass::new(device, &x, &experts, &weights, &routing)?;
    let mut scratch = Scratch::for_training(device, &experts, 16, F32)?;
    refuses(device, &[8, 5], "`pre_activation` is bf16", |out| {
        pass.forward_into(out, &mut Tensor::zeros(device, BF16, &[16, 6])?, &mut scratch)
    })?;
    for (gradient, kept, words) in
        [(&weights, &kept, "`gradient` has shape [8, 2]"), (&x, &x, "`pre_activation` has shape [8, 5]")]
    {
        refuses(device, &[8, 5], words, |out| {
            pass.backward_into(Gradients::new().input(out), gradient, kept, &mut scratch)
        })?;
    }
    for (parameter, words) in [
        (Parameter::Down, "`gradients.down` has shape [4, 5], expected [4, 5, 3]"),
        (Parameter::DownBias, "`gradients.down_bias` is set, but there is no such parameter"),
        (Parameter::Router, "`gradients.router` is set"),
    ] {
        refuses(device, &[8, 5], words, |out| {
            pass.backward_into(
                Gradients::new().input(out).parameter(parameter, &mut zeros(&[4, 5])?),
                &x,
                &kept,
                &mut scratch,
            )
        })?;
    }
    refuses(device, &[8, 5], "`scratch`", |out| {
        pass.backward_into(
            Gradients::new().input(out),
            &x,
            &kept,
            &mut Scratch::for_training(device, &experts, 1, F32)?,
        )
    })
}

fn bad_layer_backward<B: Backend>(device: &B) -> Outcome {
    let zeros = |shape: &[usize]| Tensor::zeros(device, F32, shape);
    let build = |top_k| {
        Layer::new(
            zeros(&[4, 5])?,
            Gate::softmax(top_k),
            zeros(&[4, 6, 5])?,
            zeros(&[4, 5, 3])?,
            Activation::SwiGlu,
        )
    };
    expect_refusal(build(2)?.with_capacity_factor(-1.0), "`factor` is -1")?;
    expect_refusal(build(2)?.with_router_bias(zeros(&[5])?), "`router_bias` has shape [5]")?;
    expect_refusal(
        build(2)?.with_biases(zeros(&[4, 3])?, zeros(&[4, 5])?),
        "`gate_up_bias` has shape [4, 3]",
    )?;
    let (layer, x, fewer) = (build(2)?, zeros(&[8, 5])?, zeros(&[7, 5])?);
    let (tape, mut scratch) = (layer.forward_taped(&x)?.1, layer.training_scratch(8, F32)?);
    let cases = [
        (&fewer, None, &tape, "`gradient` has shape [7, 5]"),
        (&x, Some(x.view()), &tape, "`logits_gradient` has shape [8, 5]"),
        (&x, None, &layer.tape(8, F32)?, "`tape` holds a forward pass of 0"),
        (&x, None, &build(1)?.forward_taped(&x)?.1, "top_k: 1"),
    ];
    for (gradient, grad_logits, tape, words) in cases {
        refuses(device, &[8, 5], words, |out| {
            layer.backward_into(Gradients::new().input(out), gradient, grad_logits, &x, tape, &mut scratch)
        })?;
    }
    refuses(device, &[8, 5], "`scratch`", |out| {
        layer.backward_into(
            Gradients::new().input(out),
            &x,
            None,
            &x,
            &tape,
            &mut layer.training_scratch(1, F32)?,
        )
    })?;
    refuses(device, &[8, 5], "`tape` is for 7", |out| {
        layer.forward_taped_into(out, &x, &mut layer.tape(7, F32)?, &mut scratch)
    })
}

fn bad_lora<B: Backend>(device: &B) -> Outcome {
    let zeros = |shape: &[usize]| Tensor::zeros(device, F32, shape);
    let (x, weights, routing) = (zeros(&[8, 6])?, zeros(&[8, 2])?, small_routing(device)?);
    let (up, down, a, b) = (zeros(&[4, 5, 6])?, zeros(&[4, 6, 5])?, zeros(&[4, 3, 6])?, zeros(&[4, 5, 3])?);
    let (experts, adapter) = (Experts::new(&up, &down, Activation::Relu)?, Some(Adapter::new(&a, &b)));
    let base = |experts| ExpertsPass::new(device, &x, experts, &weights, &routing);
    expect_refusal(base(&experts)?.with_lora(None, adapter), "`down_lora.a` has shape [4, 3, 6]")?;
    expect_refusal(
        base(&experts)?.with_lora(Some(Adapter::new(&a, &a)), None),
        "`gate_up_lora.b` has shape",
    )?;
    let weighing = Experts::new(&up, &down, Activation::Relu)?.weighing_inputs();
    let refusal = base(&weighing)?.with_lora(adapter, None).err().map(|error| error.kind());
    expect(refusal == Some(ErrorKind::Unsupported), "experts that weigh their inputs take no adapter")?;

    let pass = base(&experts)?.with_lora(adapter, None)?;
    let (mut saved, mut scratch) = ([zeros(&[16, 5])?, zeros(&[16, 4])?], Scratch::for_lora(&pass)?);
    refuses(device, &[8, 6], "`saved[1]` has shape [16, 4]", |out| {
        pass.forward_into(out, saved.each_mut().map(Tensor::view_mut), &mut scratch)
    })?;
    saved[1] = zeros(&[16, 3])?;
    let refusals = [
        (Parameter::GateUp, [4, 5, 6], "`gradients.gate_up` is set"),
        (Parameter::DownLoraA, [4, 3, 5], "`gradients.down_lora_a` is set"),
        (Parameter::GateUpLoraA, [4, 3, 6], "`scratch` has buffers"),
    ];
    refusals.into_iter().try_for_each(|(parameter, shape, words)| {
        refuses(device, &shape, words, |out| {
            let wanted = Gradients::new().parameter(parameter, out);
            pass.backward_into(wanted, &x, saved.each_ref().map(Tensor::view), &mut scratch)
        })
    })
}
