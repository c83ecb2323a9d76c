//! The checks that every transport makes, and where each rank's bytes lie.

use std::ops::Range;

use moe_core::contract::Device;
use moe_core::{DType, Result, Tensor};

use crate::invalid;

/// The bytes of one tensor for each rank.
pub(crate) type Parts = Vec<Range<usize>>;

/// Checks the arguments of an all-to-all, and returns the parts of each output and of its input.
pub(crate) fn check_all_to_all<B: Device>(
    [rank, size]: [usize; 2],
    (outputs, received): (&[Tensor<B>], &[usize]),
    (inputs, sent): (&[Tensor<B>], &[usize]),
) -> Result<Vec<[Parts; 2]>> {
    if received.len() != size || sent.len() != size || received[rank] != sent[rank] {
        return Err(invalid(format!(
            "`received` is {received:?} and `sent` is {sent:?}, expected {size} counts each that agree on rank {rank}"
        )));
    }
    if outputs.len() != inputs.len() {
        return Err(invalid(format!("there are {} `outputs` for {} `inputs`", outputs.len(), inputs.len())));
    }
    let check = |(out, x): (&Tensor<B>, &Tensor<B>)| {
        if out.dtype() != x.dtype() || out.shape().get(1..) != x.shape().get(1..) {
            return Err(invalid(format!("`outputs` has {out:?} where `inputs` has {x:?}, with other rows")));
        }
        Ok([parts(("outputs", out), ("received", received))?, parts(("inputs", x), ("sent", sent))?])
    };
    outputs.iter().zip(inputs).map(check).collect()
}

fn parts<B: Device>(
    (name, tensor): (&str, &Tensor<B>),
    (counted_by, rows): (&str, &[usize]),
) -> Result<Parts> {
    let total = rows.iter().fold(0usize, |total, &rows| total.saturating_add(rows));
    if tensor.shape().first() != Some(&total) {
        return Err(invalid(format!("`{name}` has {tensor:?}, but `{counted_by}` counts {total} rows")));
    }
    let (row_bytes, mut end) = (row_bytes(tensor), 0);
    let next = |rows: &usize| {
        let start = end;
        end += rows * row_bytes;
        start..end
    };
    Ok(rows.iter().map(next).collect())
}

pub(crate) fn row_bytes<B: Device>(tensor: &Tensor<B>) -> usize {
    tensor.shape()[1..].iter().product::<usize>() * tensor.dtype().size()
}

pub(crate) fn check_all_reduce<B: Device>(values: &Tensor<B>) -> Result<()> {
    match values.dtype() {
        DType::F32 => Ok(()),
        other => Err(invalid(format!("`values` is {other}, expected f32"))),
    }
}
