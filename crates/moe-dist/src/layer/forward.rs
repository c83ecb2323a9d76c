//! The forward pass: route, exchange counts, dispatch, run the experts, return, combine.

use moe_core::internal::LayerSteps;
use moe_core::{
    Backend, Error, ExpertsPass, Result, RoutingSpec, Scratch, Tensor, View, experts_into, gather, scatter,
};

use super::plan::read_counts;
use super::tape::ReceivedTokens;
use super::{ParallelLayer, ParallelTape};
use crate::agreement::{Statement, decode, encode, settle};

const STEP: &str = "a forward pass";

/// What the ranks' counts mean for this one.
struct Totals {
    tokens: usize,
    /// The rows from each rank.
    received: Vec<usize>,
    /// The pairs of each expert.
    load: Vec<usize>,
}

impl<B: Backend> ParallelLayer<B> {
    /// The block's output for this rank's tokens `x`, `[..., H]`, in the same shape and dtype.
    ///
    /// A sequence capacity applies to the sequences of `x`, and a capacity factor to the tokens of all ranks.
    pub fn forward<'x>(&self, x: impl Into<View<'x, B>>) -> Result<Tensor<B>> {
        Ok(self.run(x.into(), false)?.0)
    }

    /// [`forward`](Self::forward), with what [`backward`](Self::backward) needs.
    pub fn forward_taped<'x>(&self, x: impl Into<View<'x, B>>) -> Result<(Tensor<B>, ParallelTape<B>)> {
        self.run(x.into(), true)
    }

    fn run(&self, x: View<'_, B>, saves: bool) -> Result<(Tensor<B>, ParallelTape<B>)> {
        let (device, steps) = (self.shard.device(), LayerSteps(&self.shard));
        let copy = steps.evenly_spaced_copy("x", x);
        let route = || {
            let x = copy.as_ref().map_err(Error::clone)?.as_ref().map_or(x, Tensor::view);
            let (rows, own) = steps.route(x, saves)?;
            let dispatch = self.tables.dispatch(own.routing())?;
            let counts =
                [&rows.shape()[..1], &dispatch.sent[..], &read_counts(device, own.routing())?].concat();
            let terms =
                vec![("the layer", self.fingerprint.clone()), ("the dtype of `x`", x.dtype().to_string())];
            Ok(((rows, own, dispatch), Statement { terms, data: encode(counts) }))
        };
        let ((rows, mut own, dispatch), counts) = settle(&*self.collectives, STEP, route())?;
        self.forward_passes.update(|passes| passes + 1);
        let totals = self.totals(&counts)?;

        let pack = || {
            let ids = self.tables.ids(own.routing())?;
            let parts =
                [rows, ids.view(), own.routing_weights()].map(|part| gather(device, part, &dispatch.routing));
            Ok((parts.into_iter().collect::<Result<_>>()?, ()))
        };
        let (arrived, ()) = self.exchange(STEP, [&totals.received, &dispatch.sent], pack())?;
        let results = self
            .run_experts(arrived, &totals, saves)
            .map(|(sums, received_tokens)| (vec![sums], received_tokens));
        let (returned, received_tokens) = self.exchange(STEP, [&dispatch.sent, &totals.received], results)?;

        let combine = || {
            let mut out = scatter(device, &returned[0], &dispatch.routing)?;
            drop(returned);
            steps.add_shared_expert(out.view_mut(), rows, &mut own, saves)?;
            out.reshape(x.shape())
        };
        let out = self.agree(STEP, combine())?;
        let origin = (self.fingerprint.clone(), self.forward_passes.get());
        Ok((
            out,
            ParallelTape {
                origin,
                own,
                dispatch,
                received: totals.received,
                load: totals.load,
                received_tokens,
            },
        ))
    }

    /// Each rank has counted its tokens, its rows for each rank, and its pairs for each expert.
    fn totals(&self, data: &[Vec<u8>]) -> Result<Totals> {
        let (ranks, experts) = (self.collectives.size(), self.shard.router().shape()[0]);
        let counts = decode(data, 1 + ranks + experts)?;
        let column = |index: usize| counts.iter().map(move |own| own[index]);
        Ok(Totals {
            tokens: column(0).sum(),
            received: column(1 + self.collectives.rank()).collect(),
            load: (0..experts).map(|expert| column(1 + ranks + expert).sum()).collect(),
        })
    }

    /// From the tokens, ids and weights that `arrived`, each token's weighted sum over this rank's experts.
    fn run_experts(
        &self,
        arrived: Vec<Tensor<B>>,
        totals: &Totals,
        saves: bool,
    ) -> Result<(Tensor<B>, Option<ReceivedTokens<B>>)> {
        let [x, ids, weights] = arrived.try_into().unwrap_or_else(|_| unreachable!("three were sent"));
        let (device, experts, dtype) = (self.shard.device(), self.shard.experts(), x.dtype());
        let mut out = Tensor::empty(device, dtype, x.shape())?;
        if experts.count() == 0 {
            return Ok((out, None));
        }
        let routing = self.tables.local_routing(&ids, self.local_spec(totals)?)?;
        let (rows, projected) = (routing.rows(), experts.activation().operands() * experts.width());
        // A capacity may leave fewer rows than tokens, and FP8 activations need room for each token.
        let mut scratch = Scratch::for_experts(device, &experts, rows.max(routing.tokens()), dtype)?;
        let mut pre_activation = Tensor::empty(device, dtype, &[if saves { rows } else { 0 }, projected])?;
        if saves {
            let pass = ExpertsPass::new(device, &x, &experts, &weights, &routing)?;
            pass.forward_into(&mut out, &mut pre_activation, &mut scratch)?;
        } else {
            experts_into(device, &mut out, &x, &experts, &weights, &routing, &mut scratch)?;
        }
        Ok((out, saves.then_some(ReceivedTokens { x, weights, routing, pre_activation })))
    }

    /// Tokens arrive in the order of their ranks, so a capacity drops the same pairs as in one process.
    fn local_spec(&self, totals: &Totals) -> Result<RoutingSpec> {
        let load = &totals.load[self.shard.held_experts()];
        let spec = RoutingSpec::new(load.len());
        Ok(match LayerSteps(&self.shard).capacity(totals.tokens)? {
            Some(capacity) if load.iter().any(|&pairs| pairs > capacity) => spec.capacity(capacity),
            _ => spec.max_pairs(load.iter().sum()),
        })
    }
}
