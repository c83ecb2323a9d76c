//! The backward pass: the output's gradient follows the tokens, and theirs comes back as the output did.

use moe_core::internal::{Destinations, LayerSteps};
use moe_core::{
    Backend, DType, Error, ExpertsPass, Gradients, Groups, LayerGradients, MatmulOptions, OutputMode, Result,
    Scratch, Tensor, View, ViewMut, bias_gradient_into, combine_into, convert_into, gather, scatter,
};

use super::tape::ReceivedTokens;
use super::{ParallelLayer, ParallelTape};
use crate::agreement::{Statement, settle};
use crate::invalid;

const STEP: &str = "a backward pass";

impl<B: Backend> ParallelLayer<B> {
    /// Every gradient, from the `gradient` of this rank's output and the `x` and `tape` of
    /// [`forward_taped`](Self::forward_taped).
    ///
    /// That of the input is for this rank's tokens. Those of the parameters are sums over the tokens of all ranks:
    /// for this rank's experts, and for the router and the shared expert, where every rank gets the same.
    pub fn backward<'g, 'x>(
        &self,
        gradient: impl Into<View<'g, B>>,
        x: impl Into<View<'x, B>>,
        tape: &ParallelTape<B>,
    ) -> Result<LayerGradients<B>> {
        let x = x.into();
        let mut all = match LayerSteps(&self.shard).empty_gradients(x) {
            Ok(all) => all,
            // In place of the first agreement of `backward_into`, where the other ranks are.
            Err(error) => return self.agree(STEP, Err(error)),
        };
        self.backward_into((&mut all).into(), gradient, None, x, tape)?;
        Ok(all)
    }

    /// [`backward`](Self::backward) into the `gradients` that are wanted, as
    /// [`Layer::backward_into`](moe_core::Layer::backward_into) but with scratch of its own.
    ///
    /// The ranks must agree on which they want of the input's, the router's and the shared expert's.
    pub fn backward_into<'g, 'x>(
        &self,
        gradients: Gradients<'_, B>,
        gradient: impl Into<View<'g, B>>,
        logits_gradient: Option<View<'_, B>>,
        x: impl Into<View<'x, B>>,
        tape: &ParallelTape<B>,
    ) -> Result<()> {
        let (device, steps) = (self.shard.device(), LayerSteps(&self.shard));
        let (gradient, x) = (gradient.into(), x.into());
        let copies =
            [("gradient", gradient), ("x", x)].map(|(name, view)| steps.evenly_spaced_copy(name, view));
        let check = || {
            let [gradient_copy, x_copy] = copies.each_ref().map(|copy| copy.as_ref().map_err(Error::clone));
            let inputs = [
                gradient_copy?.as_ref().map_or(gradient, Tensor::view),
                x_copy?.as_ref().map_or(x, Tensor::view),
            ];
            if tape.origin.0 != self.fingerprint {
                return Err(invalid("`tape` is of another layer"));
            }
            let checked = steps.check_backward(gradients, inputs, logits_gradient, &tape.own)?;
            let (Destinations { input, replicated, .. }, [gradient, _]) = &checked;
            let wanted = replicated.iter().map(|(parameter, _)| format!("{parameter:?}"));
            let wanted: Vec<_> = input.iter().map(|_| "Input".into()).chain(wanted).collect();
            let terms = vec![
                ("the layer", self.fingerprint.clone()),
                ("`tape`", format!("that of forward pass {}", tape.origin.1)),
                ("its counts", format!("{:?}", tape.load)),
                ("the dtype of `gradient`", gradient.dtype().to_string()),
                ("`gradients`", format!("[{}]", wanted.join(", "))),
            ];
            Ok((checked, Statement { terms, data: Vec::new() }))
        };
        let (destinations, inputs @ [gradient, x]) = settle(&*self.collectives, STEP, check())?.0;
        let Destinations { mut input, routing_weights, experts, mut replicated, accumulate } = destinations;
        let (by_rank, sent, received) = (&tape.dispatch.routing, &tape.dispatch.sent, &tape.received);

        let packed = gather(device, gradient, by_rank).map(|rows| (vec![rows], ()));
        let (arrived, ()) = self.exchange(STEP, [received, sent], packed)?;
        let x_dtype = input.is_some().then_some(x.dtype());
        let results = self.experts_backward(experts, x_dtype, arrived, tape.received_tokens.as_ref());
        let (returned, ()) = self.exchange(STEP, [sent, received], results.map(|rows| (rows, ())))?;

        let finish = || {
            let grad_weights = scatter(device, &returned[0], by_rank)?;
            if let Some(out) = &mut input {
                combine_into(device, out.view_mut(), &returned[1], None, by_rank)?;
            }
            drop(returned);
            // Each rank's share stays f32 until it is summed, so that it is rounded only once.
            let room = |(_, out): &(_, ViewMut<'_, B>)| Tensor::empty(device, DType::F32, out.shape());
            let mut shares = replicated.iter().map(room).collect::<Result<Vec<_>>>()?;
            let mut wanted = input.into_iter().fold(Gradients::new(), Gradients::input);
            wanted = routing_weights.into_iter().fold(wanted, Gradients::routing_weights);
            for ((parameter, _), share) in replicated.iter().zip(&mut shares) {
                wanted = wanted.parameter(*parameter, share);
            }
            steps.replicated_backward(wanted, grad_weights.view(), inputs, logits_gradient, &tape.own)?;
            Ok(shares)
        };
        let mut sums = self.agree(STEP, finish())?;
        sums.iter_mut().try_for_each(|sum| self.or_abort(self.collectives.all_reduce(sum)))?;
        let mut both = replicated.iter_mut().zip(&sums);
        self.agree(STEP, both.try_for_each(|((_, out), sum)| store(out.view_mut(), sum, accumulate)))
    }

    /// From the output's gradient that `arrived`, those of the received tokens' routing weights and, in the dtype `x_dtype`, of
    /// their tokens. The experts' own go to `gradients`.
    fn experts_backward(
        &self,
        gradients: Gradients<'_, B>,
        x_dtype: Option<DType>,
        arrived: Vec<Tensor<B>>,
        received_tokens: Option<&ReceivedTokens<B>>,
    ) -> Result<Vec<Tensor<B>>> {
        let (device, experts, gradient) = (self.shard.device(), self.shard.experts(), &arrived[0]);
        let mut grad_weights =
            Tensor::empty(device, DType::F32, &[gradient.shape()[0], self.shard.gate().top_k()])?;
        let mut grad_x = x_dtype.map(|dtype| Tensor::empty(device, dtype, gradient.shape())).transpose()?;
        if let Some(ReceivedTokens { x, weights, routing, pre_activation }) = received_tokens {
            let mut scratch =
                Scratch::for_training(device, &experts, routing.rows().max(routing.tokens()), x.dtype())?;
            let gradients =
                grad_x.iter_mut().fold(gradients.routing_weights(&mut grad_weights), Gradients::input);
            let pass = ExpertsPass::new(device, x, &experts, weights, routing)?;
            pass.backward_into(gradients, gradient, pre_activation, &mut scratch)?;
        }
        Ok([grad_weights].into_iter().chain(grad_x).collect())
    }
}

/// `out = sum`, or `out += sum`, for a vector, a matrix, or a stack of one matrix.
fn store<B: Backend>(out: ViewMut<'_, B>, sum: &Tensor<B>, add: bool) -> Result<()> {
    if !add {
        return convert_into(sum.device(), out, sum);
    }
    let shape @ [rows, _] = match *sum.shape() {
        [.., rows, columns] => [rows, columns],
        _ => [1, sum.shape()[0]],
    };
    // The sum over a group of one row is that row.
    let groups = Groups::from_sizes(sum.device(), &vec![1; rows], rows)?;
    let options = MatmulOptions::new().mode(OutputMode::Add);
    bias_gradient_into(sum.device(), out.reshape(&shape)?, sum.view().reshape(&shape)?, &groups, options)
}
