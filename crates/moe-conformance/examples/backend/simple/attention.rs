//! Fused attention, a head at a time.

use moe_core::*;
use moe_cpu::reference;
use moe_sparse::contract::*;
use ndarray::{Array4, ArrayView2, s};

use super::host::*;
use super::sparse::{read, write};

/// Calls `task` with each `[batch, head, key head]`, its queries, keys and values, and the keys that each query sees.
fn for_each_head<B: Host>(
    inputs: &AttentionInputs<'_, B>,
    mut task: impl FnMut([usize; 3], [ArrayView2<'_, f32>; 3], &[Vec<usize>]) -> Result<()>,
) -> Result<()> {
    let (index, [queries, keys, values]) =
        (inputs.lines.index, [inputs.queries, inputs.keys, inputs.values].map(read));
    let (offsets, columns, (batches, heads, rows, _)) =
        (integers(index.offsets), integers(index.columns), queries.dim());
    for (batch, head) in ndarray::indices((batches, heads)) {
        let keys_of = |query: usize| {
            let line = head % index.heads * index.rows + query / index.block;
            let firsts = columns[offsets[line] as usize..offsets[line + 1] as usize].iter();
            let all =
                firsts.flat_map(|&column| column as usize * index.block..(column as usize + 1) * index.block);
            all.filter(|&key| !inputs.causal || key <= query).collect()
        };
        let key_head = head / (heads / keys.dim().1);
        let own = [(&queries, head), (&keys, key_head), (&values, key_head)]
            .map(|(all, head)| all.slice(s![batch, head, .., ..]));
        task([batch, head, key_head], own, &Vec::from_iter((0..rows).map(keys_of)))?;
    }
    Ok(())
}

fn zeros_like<B: Host>(view: &ViewMut<'_, B>) -> Array4<f32> {
    Array4::zeros([0, 1, 2, 3].map(|axis| view.shape()[axis]))
}

/// The log-sum-exp's shape with a fourth axis.
fn as_columns(shape: &[usize]) -> [usize; 4] {
    [shape[0], shape[1], shape[2], 1]
}

pub fn attention<B: Host>(request: &mut AttentionRequest<'_, B>) -> Result<()> {
    let mut log_sum_exp = request.log_sum_exp.view_mut().reshape(&as_columns(request.out.shape()))?;
    let (mut outputs, mut logarithms) = (zeros_like(&request.out), zeros_like(&log_sum_exp));
    for_each_head(&request.inputs, |[batch, head, _], inputs, seen| {
        let (output, logarithm) = reference::sparse::attention(inputs, seen, request.inputs.scale)?;
        outputs.slice_mut(s![batch, head, .., ..]).assign(&output);
        logarithms.slice_mut(s![batch, head, .., 0]).assign(&logarithm);
        Ok(())
    })?;
    write(&mut request.out, |out| *out = outputs)?;
    write(&mut log_sum_exp, |out| *out = logarithms)
}

pub fn attention_backward<B: Host>(request: &mut AttentionBackwardRequest<'_, B>) -> Result<()> {
    let log_sum_exp = request.log_sum_exp.reshape(&as_columns(request.out.shape()))?;
    let [gradient, out, log_sum_exp] = [request.grad_out, request.out, log_sum_exp].map(read);
    let outputs = [&mut request.grad_queries, &mut request.grad_keys, &mut request.grad_values];
    let mut sums = outputs.each_ref().map(|output| zeros_like(output));
    for_each_head(&request.inputs, |[batch, head, key_head], inputs, seen| {
        let own = s![batch, head, .., ..];
        let saved = (out.slice(own), log_sum_exp.slice(s![batch, head, .., 0]));
        let parts = reference::sparse::attention_backward(
            gradient.slice(own),
            inputs,
            saved,
            seen,
            request.inputs.scale,
        )?;
        for ((sum, part), head) in sums.iter_mut().zip(parts).zip([head, key_head, key_head]) {
            sum.slice_mut(s![batch, head, .., ..]).scaled_add(1.0, &part);
        }
        Ok(())
    })?;
    outputs.into_iter().zip(sums).try_for_each(|(output, sum)| write(output, |out| *out = sum))
}
