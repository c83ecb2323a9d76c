//! Results that are known without the reference, through the forms that allocate.

use moe_core::DType::{F16, F32};
use moe_core::{DType, Tensor};
use moe_sparse::{Attention, AttentionBuilder, Format, Pattern, SparseBackend};
use ndarray::{Array, Array4, ArrayD, s};

use crate::suite::compare::{expect, expect_close, expect_equal};
use crate::suite::placed::{Placed, Placement, download, upload};
use crate::suite::{Outcome, Scenario};

pub fn all<B: SparseBackend>() -> Vec<Scenario<B>> {
    vec![
        ("running_mean_on_csr", |device| {
            running_mean(AttentionBuilder::new(TOKENS).causal().csr(device)?, F32, &[2], [40, 19])
        }),
        ("running_mean_on_blocks", |device| {
            running_mean(
                AttentionBuilder::new(TOKENS).causal().blocks(device, 1, 16)?,
                F16,
                &[1, 2],
                [24, 40],
            )
        }),
        ("nothing_to_see", nothing_to_see),
        ("scores_of_minus_infinity", scores_of_minus_infinity),
    ]
}

const TOKENS: usize = 32;

/// With equal scores, a causal query gives the mean of the values so far. All but those are broadcast, as the gradient
/// of a sum is.
fn running_mean<B: SparseBackend>(
    attention: Attention<B>,
    dtype: DType,
    leading: &[usize],
    widths: [usize; 2],
) -> Outcome {
    let device = attention.pattern().device();
    let [key_shape, value_shape] = widths.map(|width| [leading, &[TOKENS, width]].concat());
    let by_token = |shape: &[usize], value: fn(f64) -> f64| {
        ArrayD::from_shape_fn(shape, |index| value(index[leading.len()] as f64))
    };
    let (zero, one) = (upload(device, dtype, &[0.0], &[1])?, upload(device, dtype, &[1.0], &[1])?);
    let (zeros, ones) = (zero.view().broadcast(&key_shape)?, one.view().broadcast(&value_shape)?);
    let values = Placed::input(device, dtype, &by_token(&value_shape, |token| token), Placement::Transposed)?;

    let (out, log_sum_exp) = attention.fused(zeros, zeros, values.view())?;
    let gradients = attention.fused_backward(ones, zeros, zeros, values.view(), &out, &log_sum_exp)?;
    let check = |name, results: &Tensor<B>, shape: &[usize], value| {
        let expected = by_token(shape, value);
        let slack = expected.abs() * if results.dtype() == F32 { 1e-5 } else { 1e-3 };
        expect_close(name, results.dtype(), &download(device, results)?, &expected, &slack)
    };
    check("out", &out, &value_shape, |token| token / 2.0)?;
    check("log_sum_exp", &log_sum_exp, &value_shape[..=leading.len()], f64::ln_1p)?;
    check("grad_queries", &gradients.queries, &key_shape, |_| 0.0)?;
    check("grad_keys", &gradients.keys, &key_shape, |_| 0.0)?;
    let shares = |token| (token as usize..TOKENS).map(|query| 1.0 / (query + 1) as f64).sum();
    check("grad_values", &gradients.values, &value_shape, shares)
}

/// No entries, no keys, no queries, no batch, and no heads of queries.
fn nothing_to_see<B: SparseBackend>(device: &B) -> Outcome {
    for [batch, heads, rows, columns] in
        [[2, 2, 3, 4], [2, 2, 3, 0], [2, 2, 0, 4], [0, 2, 3, 4], [2, 0, 3, 4]]
    {
        let coordinates = if batch * heads == 0 { &[[1, 1]][..] } else { &[] };
        let attention = Attention::new(&Pattern::from_coordinates(device, [rows, columns], coordinates)?);
        let nan = |heads, tokens| Placed::output(device, F16, &[batch, heads, tokens, 5], Placement::Odd);
        let (queries, keys) = (nan(heads, rows)?, nan(1, columns)?);
        let (queries, keys) = (queries.view(), keys.view());
        let (out, log_sum_exp) = attention.fused(queries, keys, keys)?;
        expect_equal("out", &download(device, &out)?, &ArrayD::zeros(queries.shape()))?;
        let lowest = Array::from_elem((batch, heads, rows), f64::NEG_INFINITY);
        expect_equal("log_sum_exp", &download(device, &log_sum_exp)?, &lowest)?;

        let mut gradients = [nan(heads, rows)?, nan(1, columns)?, nan(1, columns)?];
        let (all, mut scratch) =
            (gradients.each_mut().map(Placed::view_mut), attention.training_scratch(queries, keys, keys)?);
        attention.fused_backward_into(all, queries, queries, keys, keys, &out, &log_sum_exp, &mut scratch)?;
        for gradient in gradients {
            expect(gradient.read()?.iter().all(|&value| value == 0.0), "the gradients are zero")?;
        }
    }
    Ok(())
}

/// Keys that score -inf count for nothing, even if they come first or are all that a query sees.
fn scores_of_minus_infinity<B: SparseBackend>(device: &B) -> Outcome {
    for (format, dtype, [key_width, value_width]) in
        [(Format::Csr, F32, [40, 19]), (Format::Blocks(16), F16, [24, 40])]
    {
        let builder = AttentionBuilder::new(TOKENS).causal();
        let attention =
            if format == Format::Csr { builder.csr(device)? } else { builder.blocks(device, 1, 16)? };
        let filled = |width, value| Array4::from_elem((1, 1, TOKENS, width), value);
        let (mut keys, mut expected) = (filled(key_width, 0.0), filled(value_width, 3.0));
        keys.slice_mut(s![.., .., ..20, 0]).fill(f64::NEG_INFINITY);
        let [queries, keys, values] =
            [&filled(key_width, 1.0), &keys, &expected].map(|own| upload(device, dtype, own, own.shape()));
        let (out, _) = attention.fused(&queries?, &keys?, &values?)?;
        expected.slice_mut(s![.., .., ..20, ..]).fill(0.0);
        expect_close("out", dtype, &download(device, &out)?, &expected, &(&expected * 1e-6))?;
    }
    Ok(())
}
