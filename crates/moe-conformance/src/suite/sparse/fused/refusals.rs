//! Bad input gives an error that names the argument, and leaves the outputs untouched. No kernel runs.

use moe_core::DType::{self, F16, F32, I32};
use moe_core::{Scratch, Tensor};
use moe_sparse::{Attention, AttentionBuilder, SparseBackend};

use crate::suite::compare::expect;
use crate::suite::placed::{Placed, Placement, into_array};
use crate::suite::refusals::{expect_refusal, refuses};
use crate::suite::{Outcome, Scenario};

pub fn all<B: SparseBackend>() -> Vec<Scenario<B>> {
    vec![("each_argument", each_argument), ("limits", limits)]
}

/// The arguments of both passes, with their right shapes.
const ARGUMENTS: [(&str, &[usize]); 9] = [
    ("queries", &[2, 4, 32, 8]),
    ("keys", &[2, 2, 32, 8]),
    ("values", &[2, 2, 32, 6]),
    ("out", &[2, 4, 32, 6]),
    ("log_sum_exp", &[2, 4, 32]),
    ("gradient", &[2, 4, 32, 6]),
    ("gradients[0]", &[2, 4, 32, 8]),
    ("gradients[1]", &[2, 2, 32, 8]),
    ("gradients[2]", &[2, 2, 32, 6]),
];
/// How many of them the forward pass has.
const FORWARD: usize = 5;

fn each_argument<B: SparseBackend>(device: &B) -> Outcome {
    let attention = AttentionBuilder::new(32).blocks(device, 4, 16)?;
    let [queries, keys, values] = [0, 1, 2].map(|index| Tensor::zeros(device, F32, ARGUMENTS[index].1));
    let mut scratch = attention.training_scratch(&queries?, &keys?, &values?)?;
    for (index, (name, shape)) in ARGUMENTS.into_iter().enumerate() {
        let mut spoiled = vec![(I32, shape.to_vec()), (F32, shape[1..].to_vec())];
        spoiled.extend((name != "queries").then(|| (F16, shape.to_vec())));
        // The queries set the batch and their width, and the values theirs.
        let is_free = |axis| matches!((name, axis), ("queries", 0 | 3) | ("values", 3));
        for axis in (0..shape.len()).filter(|&axis| !is_free(axis)) {
            let mut longer = shape.to_vec();
            longer[axis] += 1;
            spoiled.push((F32, longer));
        }
        for (dtype, shape) in spoiled {
            let outcome = refuses_one(&attention, &mut scratch, index, (dtype, &shape));
            outcome.map_err(|error| format!("with `{name}` as {dtype} {shape:?}: {error}"))?;
        }
    }
    Ok(())
}

fn refuses_one<B: SparseBackend>(
    attention: &Attention<B>,
    scratch: &mut Scratch<B>,
    spoiled: usize,
    (dtype, shape): (DType, &[usize]),
) -> Outcome {
    let (device, words) = (attention.pattern().device(), format!("`{}`", ARGUMENTS[spoiled].0));
    let place = |index: usize| match index == spoiled {
        true => Placed::output(device, dtype, shape, Placement::Packed),
        false => Placed::output(device, F32, ARGUMENTS[index].1, Placement::Packed),
    };
    let mut all: [Placed<B>; 9] = into_array((0..ARGUMENTS.len()).map(place).collect::<Outcome<_>>()?);
    let [queries, keys, values, out, log_sum_exp, gradient, gradients @ ..] = &mut all;
    let [queries, keys, values, gradient] = [queries, keys, values, gradient].map(|own| Placed::view(own));
    if spoiled < FORWARD {
        let result =
            attention.fused_into(out.view_mut(), log_sum_exp.view_mut(), queries, keys, values, scratch);
        expect_refusal(result, &words)?;
    }
    let (gradients, out, log_sum_exp) =
        (gradients.each_mut().map(Placed::view_mut), out.view(), log_sum_exp.view());
    let result =
        attention.fused_backward_into(gradients, gradient, queries, keys, values, out, log_sum_exp, scratch);
    expect_refusal(result, &words)?;
    all.iter().try_for_each(|own| expect(own.is_untouched()?, "a refused call writes nothing"))
}

fn limits<B: SparseBackend>(device: &B) -> Outcome {
    let attention = AttentionBuilder::new(3).csr(device)?;
    let zeros = |width| Tensor::zeros(device, F32, &[2, 3, width]);
    let right = &zeros(4)?;
    for width in [0, 257] {
        let wrong = &zeros(width)?;
        expect_refusal(attention.fused(wrong, wrong, right), &format!("`queries` has a width of {width}"))?;
        expect_refusal(attention.scratch(right, right, wrong), &format!("`values` has a width of {width}"))?;
    }
    for scale in [0.0, -1.0, f32::NAN, f32::INFINITY] {
        expect_refusal(attention.clone().scale(scale).fused(right, right, right), "`scale` is")?;
    }
    let with_heads = |heads| Tensor::zeros(device, F32, &[2, heads, 3, 4]);
    let (one, none) = (&with_heads(1)?, &with_heads(0)?);
    expect_refusal(attention.fused(one, none, none), "`keys` has 0 heads")?;
    expect_refusal(attention.fused(right, one, one), "`keys` has shape")?;
    let (mut turned, mut scratch) =
        (Tensor::zeros(device, F32, &[3, 2])?, attention.scratch(right, right, right)?);
    refuses(device, right.shape(), "`log_sum_exp` has strides", |out| {
        attention.fused_into(out, turned.view_mut().transpose(0, 1)?, right, right, right, &mut scratch)
    })
}
