//! The router's choice, and the plan that sorts pairs by expert.

use moe_core::Result;
use moe_core::contract::*;
use moe_cpu::reference;

use super::host::*;

pub fn top_k<B: Host>(request: &mut TopKRequest<'_, B>) -> Result<()> {
    let logits = floats(request.logits).mapv(f64::from);
    let bias = request.bias.map(|bias| bias.broadcast(&[1, logits.ncols()])).transpose()?;
    let bias = bias.map(|bias| floats(bias).mapv(f64::from));
    let (ids, weights) =
        reference::top_k(logits.view(), request.rule.into(), bias.as_ref().map(|bias| bias.row(0)))?;
    store_integers(&mut request.experts, ids)?;
    store(&mut request.weights, &weights.mapv(|weight| weight as f32))
}

pub fn top_k_backward<B: Host>(request: &mut TopKBackwardRequest<'_, B>) -> Result<()> {
    let (gradient, logits, ids) =
        (floats(request.gradient), floats(request.logits), integer_matrix(request.experts));
    let mut out = reference::top_k_backward(gradient.view(), logits.view(), ids.view(), request.rule.into())?;
    if let Some(base) = request.base {
        out += &floats(base);
    }
    store(&mut request.out, &out)
}

pub fn plan<B: Host>(request: &mut PlanRequest<'_, B>) -> Result<()> {
    let spec = request.rule.into();
    let plan = match request.choices {
        Choices::Ids(ids) => reference::plan(integer_matrix(ids).view(), spec),
        Choices::Mask(mask) => {
            let mut ids = integer_matrix(mask);
            ids.indexed_iter_mut()
                .for_each(|((_, expert), id)| *id = if *id == 0 { -1 } else { expert as i64 });
            reference::plan(ids.view(), spec)
        }
        Choices::Sorted { indices, bins } => {
            reference::plan_from_indices(&integers(indices), &integers(bins), 1, spec)
        }
        _ => Err(unsupported("plan", "these choices")),
    }?;
    let (out, index) = (&mut request.out, |index: &Option<usize>| index.map_or(-1, |index| index as i64));
    store_integers(&mut out.row_of_pair, plan.row_of_pair().iter().map(index))?;
    store_integers(&mut out.pair_of_row, plan.pair_of_row().iter().map(index))?;
    store_integers(&mut out.starts, plan.groups().iter().map(|rows| rows.start as i64))?;
    store_integers(&mut out.lengths, plan.groups().iter().map(|rows| rows.len() as i64))?;
    store_integers(&mut out.counts, plan.counts().iter().map(|&count| count as i64))
}

pub fn limit_sequences<B: Host>(request: &mut SequencesRequest<'_, B>) -> Result<()> {
    let (ids, capacity) = (integer_matrix(request.ids), request.capacity);
    let kept = ids.indexed_iter().map(|((sequence, pair), &id)| {
        let earlier = ids.row(sequence).iter().take(pair).filter(|&&other| other == id).count();
        if earlier < capacity { id } else { -1 }
    });
    store_integers(&mut request.out, kept)
}

pub fn groups<B: Host>(request: &mut GroupsRequest<'_, B>) -> Result<()> {
    let mut ends = vec![0i64];
    for bound in integers(request.bounds) {
        let last = ends[ends.len() - 1];
        let end = match request.kind {
            Bounds::Sizes => last.saturating_add(bound),
            Bounds::Ends => bound,
        };
        ends.push(end.clamp(last, request.rows as i64));
    }
    store_integers(&mut request.lengths, ends.windows(2).map(|pair| pair[1] - pair[0]))?;
    store_integers(&mut request.starts, ends)
}
