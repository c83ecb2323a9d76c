//! The single ops. `T`, `K`, `E` and `R` are the routing's tokens, choices, experts and rows, and `O` is one.

use moe_core::*;

use super::{ANY, F32, FLOAT, I32, INDEX, INTEGER, Trial, U8, WIDE};
use crate::suite::Outcome;

impl<B: Backend> Trial<'_, B> {
    /// Some of its pairs are dropped.
    pub(super) fn routing(&mut self) -> Result<Routing<B>> {
        let [tokens, top_k, experts] = self.sizes_of("TKE");
        let ids: Vec<i32> = (0..tokens * top_k).map(|_| self.random.below(experts + 1) as i32).collect();
        Routing::new(
            self.device,
            &Tensor::from_slice(self.device, &ids, &[tokens, top_k])?,
            RoutingSpec::new(experts),
        )
    }
}

pub fn routing<B: Backend>(trial: &mut Trial<'_, B>) -> Outcome {
    let (device, [top_k, experts, rows]) = (trial.device, trial.sizes_of("KER"));
    let (gate, spec) = (Gate::softmax(top_k), RoutingSpec::new(experts));
    trial.set('C', experts);
    trial.op("top_k", [], [(WIDE, "aC"), (F32, "C")], |[], [logits, bias]| {
        moe_core::top_k(device, logits, gate.with_selection_bias(bias)).map(drop)
    })?;
    trial.op("top_k_into", [(I32, "AK"), (F32, "AK")], [(WIDE, "Ac")], |[ids, weights], [logits]| {
        top_k_into(device, ids, weights, logits, gate)
    })?;
    trial.op(
        "top_k_backward",
        [],
        [(WIDE, "AK"), (WIDE, "Ac"), (I32, "AK")],
        |[], [gradient, logits, ids]| top_k_backward(device, gradient, logits, ids, gate).map(drop),
    )?;
    let inputs = [(WIDE, "AK"), (WIDE, "AC"), (I32, "AK")];
    trial.op("top_k_backward_into", [(WIDE, "AC")], inputs, |[out], [gradient, logits, ids]| {
        top_k_backward_into(device, out, gradient, logits, ids, gate)
    })?;

    // A plan of garbage must still be one that kernels can trust.
    let used = |routing: Routing<B>| {
        let x = Tensor::zeros(device, DType::F32, &[routing.tokens(), 4])?;
        scatter(device, &gather(device, &x, &routing)?, &routing).map(drop)
    };
    trial.op("Routing::new", [], [(INDEX, "ab")], |[], [ids]| used(Routing::new(device, ids, spec)?))?;
    trial.op("Routing::from_mask", [], [(U8, "aE")], |[], [mask]| {
        used(Routing::from_mask(device, mask, spec)?)
    })?;
    trial.op("Routing::from_indices", [], [(INDEX, "r"), (INDEX, "E")], |[], [indices, bins]| {
        used(Routing::from_indices(device, indices, bins, top_k, spec)?)
    })?;
    trial.op("Routing::from_chunks", [], [(INDEX, "A"), (INDEX, "A")], |[], [sizes, order]| {
        used(Routing::from_chunks(device, sizes, order, rows)?)
    })?;
    let mut routing = trial.routing()?;
    trial.op("replan", [], [(INDEX, "tk")], |[], [ids]| routing.replan(ids))?;
    trial.op("replan_from_mask", [], [(U8, "oE")], |[], [mask]| {
        Routing::from_mask(device, &Tensor::zeros(device, DType::U8, &[1, experts])?, spec)?
            .replan_from_mask(mask)
    })?;
    trial.op("replan_from_indices", [], [(INDEX, "r"), (INDEX, "E")], |[], [indices, bins]| {
        routing.replan_from_indices(indices, bins, top_k)
    })?;

    trial.op("Groups::from_device_sizes", [], [(INDEX, "a")], |[], [sizes]| {
        Groups::from_device_sizes(device, sizes, rows).map(drop)
    })?;
    trial.op("Groups::from_device_ends", [], [(INDEX, "a")], |[], [ends]| {
        Groups::from_device_ends(device, ends, rows).map(drop)
    })?;
    let mut groups = Groups::from_sizes(device, &vec![0; experts], rows)?;
    trial.op("set_sizes", [], [(INDEX, "E")], |[], [sizes]| groups.set_sizes(sizes))?;
    trial.op("set_ends", [], [(INDEX, "E")], |[], [ends]| groups.set_ends(ends))?;

    let mut losses = RouterLosses::new(device, experts, gate)?;
    let inputs = [(WIDE, "AE"), (INDEX, "Ab"), (U8, "A")];
    trial.op("measure", [], inputs, |[], [logits, ids, mask]| losses.measure(logits, ids, Some(mask)))?;
    trial.op("pool", [], inputs, |[], [logits, ids, mask]| losses.pool(logits, ids, Some(mask)))?;
    trial.op("gradient_into", [(WIDE, "AE")], [(WIDE, "AE"), (U8, "A")], |[out], [logits, mask]| {
        losses.gradient_into(out, logits, Some(mask), 1.0, 1.0)
    })
}

pub fn integers<B: Backend>(trial: &mut Trial<'_, B>) -> Outcome {
    let (device, routing, any) = (trial.device, trial.routing()?, [(INTEGER, "ab")]);
    trial.op("sort", [], [(INTEGER, "a")], |[], [keys]| sort(device, keys, None).map(drop))?;
    let mut scratch = Scratch::for_sort(device, 64, DType::I64)?;
    trial.op("sort_into", [(I32, "A"), (I32, "A")], [(I32, "A")], |[sorted, positions], [keys]| {
        sort_into(device, sorted, positions, keys, None, &mut scratch)
    })?;
    trial.op("histogram", [], any, |[], [x]| histogram(device, x, 3).map(drop))?;
    trial.op("histogram_into", [(I32, "Ac")], [(INTEGER, "Ab")], |[out], [x]| {
        histogram_into(device, out, x)
    })?;
    trial.op("inclusive_cumsum", [], any, |[], [x]| inclusive_cumsum(device, x).map(drop))?;
    trial.op("exclusive_cumsum", [], any, |[], [x]| exclusive_cumsum(device, x).map(drop))?;
    trial.op("round_up", [], any, |[], [x]| round_up(device, x, 3).map(drop))?;
    let same = [(I32, "AB")];
    trial.op("inclusive_cumsum_into", same, same, |[out], [x]| inclusive_cumsum_into(device, out, x))?;
    trial.op("exclusive_cumsum_into", same, same, |[out], [x]| exclusive_cumsum_into(device, out, x))?;
    trial.op("round_up_into", same, same, |[out], [x]| round_up_into(device, out, x, 3))?;

    let groups = routing.groups();
    trial.op("replicate", [], [(ANY, "aE")], |[], [x]| replicate(device, x, groups).map(drop))?;
    trial.op("replicate_into", [(F32, "AR")], [(F32, "AE")], |[out], [x]| {
        replicate_into(device, out, x, groups)
    })?;
    trial.op("replicate_backward", [], [(WIDE, "aR")], |[], [gradient]| {
        replicate_backward(device, gradient, groups).map(drop)
    })?;
    trial.op("replicate_backward_into", [(WIDE, "AE")], [(WIDE, "AR")], |[out], [gradient]| {
        replicate_backward_into(device, out, gradient, groups)
    })
}

pub fn permute<B: Backend>(trial: &mut Trial<'_, B>) -> Outcome {
    let (device, routing) = (trial.device, &trial.routing()?);
    let (tokens, rows, weights) = ((FLOAT, "TH"), (FLOAT, "RH"), (WIDE, "TK"));
    trial.op("convert", [], [(FLOAT, "ab")], |[], [x]| convert(device, x, DType::F32).map(drop))?;
    trial.op("convert_into", [(FLOAT, "AB")], [(FLOAT, "AB"), (F32, "AO")], |[out], [x, scales]| {
        convert_into(device, out, x.scaled_by(scales))
    })?;
    trial.op("quantize", [], [(WIDE, "ab")], |[], [x]| {
        quantize(device, x, DType::F8E4M3, Granularity::RowBlocks).map(drop)
    })?;
    let outputs = [(&[DType::F8E4M3, DType::F8E5M2][..], "AB"), (F32, "AO")];
    trial.op("quantize_into", outputs, [(WIDE, "AB")], |[values, scales], [x]| {
        quantize_into(device, values, scales, x)
    })?;

    trial.op("gather", [], [(ANY, "Th")], |[], [x]| gather(device, x, routing).map(drop))?;
    trial.op("gather_into", [rows], [tokens, weights, (F32, "RO")], |[out], [x, weights, scales]| {
        gather_into(device, out.scaled_by(scales), x, Some(weights), routing)
    })?;
    trial.op("combine", [], [(FLOAT, "Rh"), weights], |[], [rows, weights]| {
        combine(device, rows, weights, routing).map(drop)
    })?;
    trial.op("combine_into", [tokens], [rows, weights], |[out], [rows, weights]| {
        combine_into(device, out, rows, Some(weights), routing)
    })?;
    trial.op("scatter", [], [(FLOAT, "Rh")], |[], [rows]| scatter(device, rows, routing).map(drop))?;
    trial.op("scatter_into", [tokens], [rows], |[out], [rows]| scatter_into(device, out, rows, routing))?;
    trial.op("pair_dot", [], [rows, tokens], |[], [rows, tokens]| {
        pair_dot(device, rows, tokens, routing).map(drop)
    })?;
    trial.op("pair_dot_into", [weights], [rows, tokens], |[out], [rows, tokens]| {
        pair_dot_into(device, out, rows, tokens, routing)
    })?;
    let inputs = [tokens, rows, weights];
    trial.op("combine_backward", [], inputs, |[], [gradient, rows, weights]| {
        combine_backward(device, gradient, rows, weights, routing).map(drop)
    })?;
    trial.op(
        "combine_backward_into",
        [rows, weights],
        inputs,
        |[grad_rows, grad_weights], [gradient, rows, weights]| {
            combine_backward_into(device, grad_rows, grad_weights, gradient, rows, weights, routing)
        },
    )?;

    trial.op("gather_weights", [], [(ANY, "TK")], |[], [x]| gather_weights(device, x, routing).map(drop))?;
    trial.op("gather_weights_into", [(F32, "R")], [(F32, "TK")], |[out], [x]| {
        gather_weights_into(device, out, x, routing)
    })?;
    trial.op("scatter_weights", [], [(ANY, "R")], |[], [x]| scatter_weights(device, x, routing).map(drop))?;
    trial.op("scatter_weights_into", [(F32, "TK")], [(F32, "R")], |[out], [x]| {
        scatter_weights_into(device, out, x, routing)
    })
}

pub fn matmul<B: Backend>(trial: &mut Trial<'_, B>) -> Outcome {
    let (device, routing, gated) = (trial.device, trial.routing()?, Activation::SwiGlu);
    let (groups, x, y, weights, bias) =
        (routing.groups(), (WIDE, "RA"), (WIDE, "RB"), (WIDE, "EBA"), (WIDE, "EB"));
    trial.op("grouped_matmul", [], [x, (WIDE, "EbA")], |[], [x, weights]| {
        grouped_matmul(device, x, weights, groups).map(drop)
    })?;
    trial.op("grouped_matmul_into", [y], [x, weights, bias], |[out], [x, weights, bias]| {
        grouped_matmul_into(device, out, x, weights, groups, MatmulOptions::new().bias(bias))
    })?;
    trial.op("weight_gradient", [], [(WIDE, "Rb"), (WIDE, "Ra")], |[], [gradient, x]| {
        weight_gradient(device, gradient, x, groups).map(drop)
    })?;
    trial.op("weight_gradient_into", [weights], [y, x], |[out], [gradient, x]| {
        weight_gradient_into(device, out, gradient, x, groups, MatmulOptions::new())
    })?;
    trial.op("bias_gradient", [], [(WIDE, "Rb")], |[], [gradient]| {
        bias_gradient(device, gradient, groups).map(drop)
    })?;
    trial.op("bias_gradient_into", [bias], [y], |[out], [gradient]| {
        bias_gradient_into(device, out, gradient, groups, MatmulOptions::new())
    })?;
    trial.op("linear", [], [(WIDE, "cA"), (WIDE, "bA")], |[], [x, weight]| {
        linear(device, x, weight).map(drop)
    })?;
    trial.op("linear_into", [(WIDE, "CB")], [(WIDE, "CA"), (WIDE, "BA")], |[out], [x, weight]| {
        linear_into(device, out, x, weight)
    })?;

    let (before, after) = ((WIDE, "AJ"), (WIDE, "AI"));
    trial.op("activate", [], [(WIDE, "aj")], |[], [x]| activate(device, x, gated).map(drop))?;
    trial.op("activate_into", [after], [before], |[out], [x]| activate_into(device, out, x, gated))?;
    trial.op("activate_backward", [], [after, before], |[], [gradient, x]| {
        activate_backward(device, gradient, x, gated).map(drop)
    })?;
    trial.op("activate_backward_into", [before], [after, before], |[out], [gradient, x]| {
        activate_backward_into(device, out, gradient, x, gated)
    })
}
