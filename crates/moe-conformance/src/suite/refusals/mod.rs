//! Bad input gives an error that names the argument, and leaves the output untouched.

mod block_parts;
mod packed;
mod training;

use moe_core::DType::{BF16, F32, I32};
use moe_core::*;

use super::placed::{Placed, Placement};
use super::{Outcome, Scenario};

pub fn all<B: Backend>() -> Vec<Scenario<B>> {
    let own: Vec<Scenario<B>> = vec![
        ("top_k", bad_top_k),
        ("routing", bad_routing),
        ("permute", bad_permute),
        ("maps", bad_maps),
        ("integers", bad_integers),
        ("gradients_and_fp8", bad_gradients_and_fp8),
        ("matmul", bad_matmul),
        ("experts", bad_experts),
        ("layer", bad_layer),
        ("memory", bad_memory),
    ];
    [own, block_parts::all(), packed::all(), training::all()].concat()
}

pub fn expect_refusal<T>(result: Result<T>, words: &str) -> Outcome {
    match result {
        Err(error) if error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(words) => {
            Ok(())
        }
        Err(error) => {
            Err(format!("expected a refusal with \"{words}\", got {:?}: {error}", error.kind()).into())
        }
        Ok(_) => Err(format!("expected a refusal with \"{words}\", but the call succeeded").into()),
    }
}

/// Gives `op` an f32 output of this shape, which it must refuse to touch.
pub fn refuses<B: Backend>(
    device: &B,
    shape: &[usize],
    words: &str,
    op: impl FnOnce(ViewMut<'_, B>) -> Result<()>,
) -> Outcome {
    let mut out = Placed::output(device, F32, shape, Placement::Packed)?;
    expect_refusal(op(out.view_mut()), words)?;
    if out.is_untouched()? {
        Ok(())
    } else {
        Err(format!("the call refused with \"{words}\" wrote its output").into())
    }
}

/// 8 tokens with 2 choices each, all of the first of 4 experts.
pub fn small_routing<B: Backend>(device: &B) -> Result<Routing<B>> {
    Routing::new(device, &Tensor::zeros(device, I32, &[8, 2])?, RoutingSpec::new(4))
}

fn bad_top_k<B: Backend>(device: &B) -> Outcome {
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(device, dtype, shape);
    let logits = zeros(F32, &[3, 6])?;
    let gates = [
        (Gate::softmax(0), "chooses 0 of 6"),
        (Gate::softmax(usize::MAX), "of 6 experts"),
        (Gate::softmax(2).scale(f32::NAN), "scale NaN"),
        (Gate::softmax(2).groups(0, 1, GroupScore::Best), "0 groups"),
        (Gate::softmax(2).groups(4, 1, GroupScore::Best), "do not divide"),
        (Gate::softmax(3).groups(3, 1, GroupScore::Best), "keeps 1 of 3"),
        (Gate::softmax(2).groups(3, usize::MAX, GroupScore::Best), "of 3 groups"),
        (Gate::softmax(2).groups(6, 2, GroupScore::BestTwo), "each group has one"),
    ];
    gates.into_iter().try_for_each(|(gate, words)| expect_refusal(top_k(device, &logits, gate), words))?;
    let gate = Gate::softmax(2);
    expect_refusal(top_k(device, &zeros(I32, &[3, 6])?, gate), "`logits` is i32")?;
    expect_refusal(top_k(device, &zeros(F32, &[6])?, gate), "`logits` has shape [6]")?;
    expect_refusal(
        top_k(device, &logits, gate.with_selection_bias(&zeros(F32, &[5])?)),
        "`bias` has shape [5]",
    )?;
    refuses(device, &[3, 2], "`experts` is f32", |out| {
        top_k_into(device, &mut zeros(F32, &[3, 2])?, out, &logits, gate)
    })
}

fn bad_routing<B: Backend>(device: &B) -> Outcome {
    let (ids, spec) = (Tensor::zeros(device, I32, &[8, 2])?, RoutingSpec::new(4));
    let specs = [
        (RoutingSpec::new(0), "no experts"),
        (RoutingSpec::new(usize::MAX), "above the limit"),
        (spec.pad_to(0), "multiple of 0"),
        (spec.pad_to(1 << 30), "above the limit"),
        (spec.capacity(usize::MAX), "above the limit"),
        (spec.capacity(2).pad_to(2), "cannot be combined"),
    ];
    specs
        .into_iter()
        .try_for_each(|(spec, words)| expect_refusal(Routing::new(device, &ids, spec), words))?;
    expect_refusal(Routing::new(device, &Tensor::zeros(device, F32, &[8, 2])?, spec), "`ids` is f32")?;
    let mut padded = Routing::new(device, &ids, spec.pad_to(10))?;
    expect_refusal(padded.truncate(19), "`rows` is 19, expected from 20 to 50")?;
    padded.truncate(20)?;
    expect_refusal(padded.truncate(21), "expected from 20 to 20")?;
    let huge = ids.view().narrow(0, 0, 1)?.broadcast(&[1 << 30, 2])?;
    expect_refusal(Routing::new(device, huge, spec), "the number of pairs")?;
    expect_refusal(small_routing(device)?.replan(&Tensor::zeros(device, I32, &[9, 2])?), "made for 16")?;
    expect_refusal(Groups::from_sizes(device, &[3, 3], 4), "`sizes` add up to 6")?;
    expect_refusal(Groups::from_sizes(device, &[usize::MAX, 2], 4), "`sizes` add up to")
}

fn bad_permute<B: Backend>(device: &B) -> Outcome {
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(device, dtype, shape);
    let (routing, x, rows, weights) =
        (small_routing(device)?, zeros(F32, &[8, 4])?, zeros(F32, &[16, 4])?, zeros(F32, &[8, 3])?);
    let message = "combine: `weights` has shape [8, 3], expected [tokens = 8, top_k = 2]";
    refuses(device, &[8, 4], message, |out| {
        combine_into(device, out, &rows, Some(weights.view()), &routing)
    })?;
    refuses(device, &[8, 4], "`rows` has shape [8, 4]", |out| combine_into(device, out, &x, None, &routing))?;
    refuses(device, &[8, 5], "`out` has shape [8, 5]", |out| {
        combine_into(device, out, &rows, None, &routing)
    })?;
    refuses(device, &[16, 4], "`x` has shape [16, 4]", |out| {
        gather_into(device, out, &rows, None, &routing)
    })?;
    refuses(device, &[15, 4], "`out` has shape [15, 4]", |out| gather_into(device, out, &x, None, &routing))?;
    refuses(device, &[16, 4], "`x` is i32", |out| {
        gather_into(device, out, &zeros(I32, &[8, 4])?, None, &routing)
    })?;
    refuses(device, &[8, 4], "`x.scales` has shape [8, 3]", |out| {
        convert_into(device, out, x.view().scaled_by(&weights))
    })?;
    refuses(device, &[4, 8], "`out` has shape [4, 8]", |out| convert_into(device, out, &x))?;
    expect_refusal(convert(device, &x, I32), "`out` is i32")
}

fn bad_maps<B: Backend>(device: &B) -> Outcome {
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(device, dtype, shape);
    let (spec, four, six) = (RoutingSpec::new(4), zeros(I32, &[4])?, zeros(I32, &[6])?);
    expect_refusal(Routing::from_mask(device, &zeros(DType::U8, &[8, 5])?, spec), "`mask` has shape [8, 5]")?;
    expect_refusal(Routing::from_mask(device, &zeros(F32, &[8, 4])?, spec), "`mask` is f32")?;
    expect_refusal(Routing::from_indices(device, &six, &four, 4, spec), "`top_k` is 4")?;
    expect_refusal(Routing::from_indices(device, &six, &four, 0, spec), "`top_k` is 0")?;
    expect_refusal(Routing::from_indices(device, &six, &six, 2, spec), "`bins` has shape [6]")?;
    expect_refusal(Routing::from_chunks(device, &six, &four, 9), "`order` has shape [4]")?;
    expect_refusal(Routing::from_chunks(device, &six, &six, usize::MAX), "`tokens` is")?;
    expect_refusal(spec.capacity_factor(f64::NAN, 8), "`factor` is NaN")?;
    expect_refusal(Groups::from_device_ends(device, &zeros(F32, &[4])?, 9), "`ends` is f32")?;
    expect_refusal(Groups::from_device_ends(device, &four, 9)?.set_sizes(&six), "`sizes` has shape [6]")?;
    let routing = small_routing(device)?;
    refuses(device, &[16], "`weights` has shape [2, 8]", |out| {
        gather_weights_into(device, out, &zeros(F32, &[2, 8])?, &routing)
    })?;
    refuses(device, &[8, 2], "`out` is f32", |out| {
        scatter_weights_into(device, out, &zeros(BF16, &[16])?, &routing)
    })
}

fn bad_integers<B: Backend>(device: &B) -> Outcome {
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(device, dtype, shape);
    let (keys, floats) = (zeros(DType::I16, &[6])?, zeros(F32, &[2, 4])?);
    expect_refusal(sort(device, &keys, Some(17)), "`end_bit` is 17")?;
    expect_refusal(sort(device, &floats, None), "`keys` is f32")?;
    let mut small = Scratch::for_sort(device, 2, keys.dtype())?;
    // A back end need not ask for any.
    if small.byte_count() < Scratch::for_sort(device, 6, keys.dtype())?.byte_count() {
        expect_refusal(
            sort_into(device, &mut zeros(DType::I16, &[6])?, &mut zeros(I32, &[6])?, &keys, None, &mut small),
            "`scratch`",
        )?;
    }
    expect_refusal(histogram(device, &floats, 3), "`x` is f32")?;
    expect_refusal(histogram(device, &keys, usize::MAX), "`bins` is")?;
    expect_refusal(histogram_into(device, &mut zeros(I32, &[2, 3])?, &keys), "`out` has shape [2, 3]")?;
    expect_refusal(inclusive_cumsum(device, &floats), "`x` is f32")?;
    refuses(device, &[6], "`out` is f32", |out| exclusive_cumsum_into(device, out, &keys))?;
    expect_refusal(round_up(device, &keys, 0), "`multiple` is 0")?;
    expect_refusal(round_up(device, &keys, 32768), "expected 1 to 32767")?;
    let groups = Groups::from_sizes(device, &[1, 2], 4)?;
    refuses(device, &[2, 4], "`x` has shape [2, 4]", |out| replicate_into(device, out, &floats, &groups))?;
    refuses(device, &[2, 3], "`out` has shape [2, 3]", |out| {
        replicate_backward_into(device, out, &floats, &groups)
    })
}

fn bad_gradients_and_fp8<B: Backend>(device: &B) -> Outcome {
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(device, dtype, shape);
    let (routing, x, rows, weights) =
        (small_routing(device)?, zeros(F32, &[8, 4])?, zeros(F32, &[16, 4])?, zeros(F32, &[8, 2])?);
    refuses(device, &[8, 2], "`tokens` has shape [8, 2]", |out| {
        pair_dot_into(device, out, &rows, &weights, &routing)
    })?;
    refuses(device, &[16, 4], "`weights_gradient` has shape [8, 3]", |out| {
        combine_backward_into(device, out, &mut zeros(F32, &[8, 3])?, &x, &rows, &weights, &routing)
    })?;
    refuses(device, &[8, 2], "`rows_gradient` has shape [8, 4]", |out| {
        combine_backward_into(device, &mut zeros(F32, &[8, 4])?, out, &x, &rows, &weights, &routing)
    })?;
    expect_refusal(
        combine_backward(device, &rows, &rows, &weights, &routing),
        "`gradient` has shape [16, 4]",
    )?;
    expect_refusal(quantize(device, &x, BF16, Granularity::Tensor), "`dtype` is bf16")?;
    refuses(device, &[8, 2], "`scales` has shape [8, 2]", |out| {
        quantize_into(device, &mut zeros(DType::F8E4M3, &[8, 4])?, out, &x)
    })?;
    refuses(device, &[1], "`values` is f32", |out| quantize_into(device, &mut zeros(F32, &[8, 4])?, out, &x))
}

fn bad_matmul<B: Backend>(device: &B) -> Outcome {
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(device, dtype, shape);
    let groups = Groups::from_sizes(device, &[1, 2], 3)?;
    type Shape = &'static [usize];
    let cases: [(Shape, Shape, Shape, &str); 5] = [
        (&[3, 5], &[4, 4], &[2, 5, 4], "`x` has shape [4, 4]"),
        (&[3, 5], &[3, 4], &[3, 5, 4], "`weights` has 3 matrices, but there are 2 groups"),
        (&[3, 5], &[3, 4], &[2, 4, 5], "inputs = 4"),
        (&[3, 5], &[3, 4], &[5, 4], "`weights` has shape [5, 4]"),
        (&[3, 4], &[3, 4], &[2, 5, 4], "`out` has shape [3, 4]"),
    ];
    for (out, x, weights, words) in cases {
        refuses(device, out, words, |out| {
            grouped_matmul_into(
                device,
                out,
                &zeros(F32, x)?,
                &zeros(F32, weights)?,
                &groups,
                MatmulOptions::new(),
            )
        })?;
    }
    let x = zeros(F32, &[3, 5])?;
    let (one, options) = (zeros(F32, &[1, 2, 5])?, MatmulOptions::new());
    for (options, words) in [
        (options.group_offset(usize::MAX), "from `group_offset`"),
        (options.group_offset(1).bias(&x), "`bias` has shape [3, 5]"),
    ] {
        refuses(device, &[3, 2], words, |out| grouped_matmul_into(device, out, &x, &one, &groups, options))?;
    }
    for (shape, options, words) in [
        ([2, 5, 4], options, "`out` has shape [2, 5, 4]"),
        ([1, 5, 5], options, "needs `group_offset`"),
        ([2, 5, 5], options.bias(&x), "has a bias"),
    ] {
        refuses(device, &shape, words, |out| weight_gradient_into(device, out, &x, &x, &groups, options))?;
    }
    expect_refusal(grouped_matmul(device, &x, &zeros(I32, &[2, 1, 5])?, &groups), "`weights` is i32")?;
    refuses(device, &[3, 2], "`weight` has shape [2, 4]", |out| {
        linear_into(device, out, &x, &zeros(F32, &[2, 4])?)
    })?;
    refuses(device, &[3, 2], "5 columns", |out| activate_into(device, out, &x, Activation::SwiGlu))
}

fn bad_experts<B: Backend>(device: &B) -> Outcome {
    let zeros = |shape: &[usize]| Tensor::zeros(device, F32, shape);
    let (gate_up, down, x, weights) =
        (zeros(&[4, 6, 5])?, zeros(&[4, 5, 3])?, zeros(&[8, 5])?, zeros(&[8, 2])?);
    expect_refusal(
        Experts::new(gate_up.view().transpose(1, 2)?, &down, Activation::SwiGlu),
        "`gate_up` has shape [4, 5, 6]",
    )?;
    let four = Experts::new(&gate_up, &down, Activation::SwiGlu)?;
    let three =
        Experts::new(gate_up.view().narrow(0, 0, 3)?, down.view().narrow(0, 0, 3)?, Activation::SwiGlu)?;
    let routing = small_routing(device)?;
    let cases = [
        (&three, &x, 16, "`routing` is for 4 experts"),
        (&four, &weights, 16, "`x` has shape [8, 2]"),
        (&four, &x, 1, "`scratch`"),
    ];
    for (experts, x, rows, words) in cases {
        let mut scratch = Scratch::for_experts(device, experts, rows, F32)?;
        refuses(device, &[8, 5], words, |out| {
            experts_into(device, out, x, experts, &weights, &routing, &mut scratch)
        })?;
    }
    Ok(())
}

fn bad_layer<B: Backend>(device: &B) -> Outcome {
    let zeros = |shape: &[usize]| Tensor::zeros(device, F32, shape);
    let layer = |router: &[usize], top_k| {
        Layer::new(
            zeros(router)?,
            Gate::softmax(top_k),
            zeros(&[4, 6, 5])?,
            zeros(&[4, 5, 3])?,
            Activation::SwiGlu,
        )
    };
    expect_refusal(layer(&[5, 4], 2), "`router` has shape [5, 4]")?;
    expect_refusal(layer(&[4, 5], 5), "chooses 5 of 4")?;
    let (layer, other, x) = (layer(&[4, 5], 2)?, layer(&[4, 5], 1)?, zeros(&[2, 4, 5])?);
    expect_refusal(layer.forward(&zeros(&[8, 4])?), "expected [..., hidden = 5]")?;
    let (uneven, mut workspace) = (x.view().narrow(1, 0, 3)?, layer.workspace(6, F32)?);
    expect_refusal(layer.forward_into(&mut zeros(&[2, 3, 5])?, uneven, &mut workspace), "not evenly spaced")?;
    expect_refusal(layer.workspace(usize::MAX, F32), "above the limit")?;
    let workspaces = [
        (layer.workspace(7, F32)?, "is for 7"),
        (layer.workspace(8, BF16)?, "of bf16"),
        (other.workspace(8, F32)?, "top_k: 1"),
    ];
    for (mut workspace, words) in workspaces {
        refuses(device, x.shape(), words, |out| layer.forward_into(out, &x, &mut workspace))?;
    }
    refuses(device, &[8, 5], "`out` has shape [8, 5]", |out| {
        layer.forward_into(out, &x, &mut layer.workspace(8, F32)?)
    })
}

fn bad_memory<B: Backend>(device: &B) -> Outcome {
    let mut tensor = Tensor::zeros(device, F32, &[4])?;
    let layout = |shape: &[usize], strides: &[usize], offset| Layout::strided(F32, shape, strides, offset);
    expect_refusal(View::<B>::new(tensor.view().memory(), layout(&[5], &[1], 0)?), "needs 20 bytes")?;
    expect_refusal(View::<B>::new(tensor.view().memory(), layout(&[2], &[1], 2)?), "not aligned")?;
    expect_refusal(ViewMut::<B>::new(tensor.view_mut().into_memory(), layout(&[2], &[0], 0)?), "overlaps")?;
    expect_refusal(device.write(tensor.view_mut().into_memory(), 9, &[0; 8]), "pass the end")?;
    expect_refusal(device.read(tensor.view().memory(), usize::MAX, &mut [0; 8]), "pass the end")?;
    expect_refusal(tensor.to_vec::<i32>(), "f32, not i32")?;
    expect_refusal(Tensor::from_slice(device, &[0f32; 3], &[2, 2]), "12 bytes")?;
    match Tensor::empty(device, F32, &[1 << 50]) {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(device.synchronize()?),
        other => Err(format!("expected four petabytes to be out of memory, got {other:?}").into()),
    }
}
