//! One rank's results against its part of a single process's.

use std::collections::BTreeSet;
use std::ops::Range;

use moe_core::{
    Backend, DType, Gradients, Layer, LayerGradients, Parameter, RouterLosses, Tensor, View, convert,
};
use moe_dist::{Collectives, ParallelLayer, agree_on, pool_losses};

use crate::layers::{copy, part};

/// The same layer, whole and in parallel.
pub struct Pair<'a, B: Backend> {
    pub name: String,
    pub whole: Layer<B>,
    pub parallel: ParallelLayer<B>,
    pub ranks: &'a dyn Collectives<B>,
}

impl<B: Backend> Pair<'_, B> {
    fn values(&self, view: View<'_, B>) -> Vec<f32> {
        convert(self.whole.device(), view, DType::F32).unwrap().to_vec().unwrap()
    }

    /// Sums are taken in another order, and a 16-bit sum over one rank's experts is rounded before it returns.
    #[track_caller]
    fn expect_close(&self, what: &str, result: View<'_, B>, whole: View<'_, B>, own: Option<&Range<usize>>) {
        let expected = own.map_or(whole, |own| part(whole, own));
        assert_eq!(
            (result.shape(), result.dtype()),
            (expected.shape(), expected.dtype()),
            "{}: {what}",
            self.name
        );
        let largest = self.values(whole).into_iter().fold(0.0, |largest, value| value.abs().max(largest));
        // Beside quantised experts, an f32 layer may have a shared expert in 16 bits, whose gradients are too.
        let is_f32 = [self.whole.dtype(), whole.dtype()] == [DType::F32; 2];
        let bound = largest * if is_f32 { 1e-5 } else { 1.0 / 64.0 };
        for (index, (result, expected)) in self.values(result).iter().zip(self.values(expected)).enumerate() {
            let rank = self.ranks.rank();
            assert!(
                (result - expected).abs() <= bound,
                "{}, rank {rank}: {what}[{index}] is {result}, not {expected}",
                self.name
            );
        }
    }

    fn expect_gradients(&self, result: &LayerGradients<B>, whole: &LayerGradients<B>, own: &Range<usize>) {
        use Parameter::{Down, DownBias, GateUp, GateUpBias};
        self.expect_close("dx", result.input.view(), whole.input.view(), Some(own));
        assert_eq!(result.parameters.len(), whole.parameters.len());
        for ((parameter, result), (expected, whole)) in result.parameters.iter().zip(&whole.parameters) {
            assert_eq!(parameter, expected);
            let is_split = matches!(parameter, GateUp | GateUpBias | Down | DownBias);
            let held = is_split.then(|| self.parallel.shard().held_experts());
            self.expect_close(&format!("{parameter:?}"), result.view(), whole.view(), held.as_ref());
            if !is_split {
                // Copies that got different updates would drift apart.
                agree_on(self.ranks, "a summed gradient", format!("{:?}", self.values(result.view())))
                    .unwrap();
            }
        }
    }

    /// Both passes, with this rank taking `own` of the first axis of `x` and `dy`. Returns the tokens that it got.
    pub fn check(&self, x: &Tensor<B>, dy: &Tensor<B>, own: Range<usize>) -> usize {
        let (device, layer) = (self.whole.device(), &self.parallel);
        let (y, tape) = self.whole.forward_taped(x).unwrap();
        let (own_x, own_dy, before) = (part(x, &own), part(dy, &own), layer.bytes_sent());
        let (own_y, own_tape) = layer.forward_taped(own_x).unwrap();
        let sent = layer.bytes_sent() - before;
        self.expect_close("y", own_y.view(), y.view(), Some(&own));
        self.expect_close("y without a tape", layer.forward(own_x).unwrap().view(), y.view(), Some(&own));

        let sequence: usize = x.shape()[1..x.shape().len() - 1].iter().product();
        let tokens = own.start * sequence..own.end * sequence;
        let ids = |view| copy(device, view).to_vec::<i32>().unwrap();
        assert_eq!(ids(own_tape.expert_ids()), ids(part(tape.expert_ids(), &tokens)), "{}", self.name);
        self.expect_close("weights", own_tape.routing_weights(), tape.routing_weights(), Some(&tokens));
        assert_eq!(own_tape.load(), tape.routing().statistics().unwrap().load, "{}", self.name);
        if self.whole.sequence_capacity().is_none() {
            assert_eq!(sent, self.fewest_bytes(&ids(tape.expert_ids()), &tokens, x), "{}", self.name);
        }

        let mut expected = self.whole.backward(dy, x, &tape).unwrap();
        let mut gradients = layer.backward(own_dy, own_x, &own_tape).unwrap();
        self.expect_gradients(&gradients, &expected, &own);

        // The same tokens as the `[:, 1:]` of a longer tensor, whose rows are not evenly spaced.
        if let [batch, length, hidden] = *own_x.shape() {
            let mut longer = Tensor::zeros(device, x.dtype(), &[batch, length + 1, hidden]).unwrap();
            moe_core::convert_into(device, longer.view_mut().narrow(1, 1, length).unwrap(), own_x).unwrap();
            let uneven = longer.view().narrow(1, 1, length).unwrap();
            let (uneven_y, uneven_tape) = layer.forward_taped(uneven).unwrap();
            self.expect_close("y of uneven rows", uneven_y.view(), y.view(), Some(&own));
            self.expect_gradients(&layer.backward(own_dy, uneven, &uneven_tape).unwrap(), &expected, &own);
        }

        // A second step, with the router's losses, is added to the first.
        let losses = |logits: View<'_, B>, ids, is_parallel| {
            let mut losses = RouterLosses::new(device, logits.shape()[1], self.whole.gate()).unwrap();
            losses.measure(logits, ids, None).unwrap();
            if is_parallel {
                pool_losses(self.ranks, &mut losses).unwrap();
            }
            let grad_logits = losses.gradient(logits, None, 3.0, 0.5).unwrap();
            (losses, grad_logits)
        };
        let (all, grad_logits) = losses(tape.logits(), tape.expert_ids(), false);
        let (pooled, grad_own_logits) = losses(own_tape.logits(), own_tape.expert_ids(), true);
        self.expect_close("the balance loss", pooled.balance_loss(), all.balance_loss(), None);
        self.expect_close("the z-loss", pooled.z_loss(), all.z_loss(), None);
        let [mut grad_weights, mut grad_own_weights] =
            [tape.routing_weights(), own_tape.routing_weights()].map(|like| copy(device, like));
        let mut scratch = self.whole.training_scratch(tape.routing().tokens(), x.dtype()).unwrap();
        let wanted = Gradients::from(&mut expected).routing_weights(&mut grad_weights).accumulate();
        self.whole.backward_into(wanted, dy, Some(grad_logits.view()), x, &tape, &mut scratch).unwrap();
        let wanted = Gradients::from(&mut gradients).routing_weights(&mut grad_own_weights).accumulate();
        layer.backward_into(wanted, own_dy, Some(grad_own_logits.view()), own_x, &own_tape).unwrap();
        self.expect_gradients(&gradients, &expected, &own);
        self.expect_close(
            "the weights' gradient",
            grad_own_weights.view(),
            grad_weights.view(),
            Some(&tokens),
        );

        // With all else frozen, no token's gradient travels.
        let [(_, grad_router), (_, grad_own_router)] =
            [&mut expected.parameters[0], &mut gradients.parameters[0]];
        let wanted = Gradients::new().parameter(Parameter::Router, &mut *grad_router);
        self.whole.backward_into(wanted, dy, None, x, &tape, &mut scratch).unwrap();
        let wanted = Gradients::new().parameter(Parameter::Router, &mut *grad_own_router);
        layer.backward_into(wanted, own_dy, None, own_x, &own_tape).unwrap();
        self.expect_close("the router's alone", grad_own_router.view(), grad_router.view(), None);
        own_tape.received().iter().sum()
    }

    /// What a forward pass sends if each token goes once to each other rank that it needs, and comes back once.
    fn fewest_bytes(&self, ids: &[i32], own: &Range<usize>, x: &Tensor<B>) -> u64 {
        let ends = self.ranks.all_gather(&[self.parallel.shard().held_experts().end as u8]).unwrap().concat();
        let (rank, top_k) = (self.ranks.rank(), self.whole.gate().top_k());
        let row = self.whole.experts().hidden() * x.dtype().size();
        let token_bytes = |(token, ids): (usize, &[i32])| {
            let owner = |&id: &i32| ends.iter().position(|&end| id < end.into()).unwrap();
            let mut needed: BTreeSet<_> = ids.iter().map(owner).collect();
            let needs_this_rank = needed.remove(&rank);
            if own.contains(&token) {
                needed.len() * (row + 8 * top_k)
            } else {
                usize::from(needs_this_rank) * row
            }
        };
        ids.chunks(top_k).enumerate().map(token_bytes).sum::<usize>() as u64
    }
}
