//! Giving a layer norms and latent projections.

use super::chain::{Kind, Transform};
use super::{CHECK, Layer, Ownership, Router};
use crate::internal::check::{WIDE_FLOATS, any, is};
use crate::ops::norm::check_epsilon;
use crate::{Activation, Backend, Gate, OwnedWeights, Parameter, Result, Tensor};

/// Where [`Layer::with_norm`] puts a norm. A shared expert always reads the layer's own input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NormPlace {
    /// On what the router reads (Gemma 4).
    Router,
    /// On what the routed experts read, before any latent projection (Gemma 4).
    ExpertsInput,
    /// On the weighted sum of the routed experts, before any latent projection (Gemma 4, Kimi-K3).
    ExpertsOutput,
    /// On the layer's output, with the shared expert's in it (A.X K1).
    Output,
}

impl<B: Backend> Layer<B> {
    /// [`new`](Self::new) for routed experts that work on tokens of a latent size `L`, as those of Nemotron-3 do.
    ///
    /// `to_latent`, `[L, H]`, projects their input, and `from_latent`, `[H, L]`, their weighted sum. `gate_up` and `down`
    /// have `L` in place of `H`. The router and a shared expert read the whole token.
    pub fn latent(
        router: Tensor<B>,
        gate: Gate,
        [to_latent, from_latent]: [Tensor<B>; 2],
        gate_up: impl Into<OwnedWeights<B>>,
        down: impl Into<OwnedWeights<B>>,
        activation: Activation,
    ) -> Result<Self> {
        let [_, hidden] = CHECK.shape("router", router.view().layout(), [any("experts"), any("hidden")])?;
        let mut layer = Self::build(
            router.device().clone(),
            Router::Weights(router),
            gate,
            [gate_up.into(), down.into()],
            activation,
            None,
            Some(hidden),
        )?;
        let [hidden, latent] = [is("hidden", hidden), is("latent", layer.experts().hidden())];
        layer.check_router_part("to_latent", &to_latent, WIDE_FLOATS, [latent, hidden])?;
        layer.check_router_part("from_latent", &from_latent, WIDE_FLOATS, [hidden, latent])?;
        let linear = |parameter, weight: Tensor<B>| {
            vec![Transform { device: weight.device().clone(), parameter, weight, kind: Kind::Linear }]
        };
        layer.transforms.before_experts = linear(Parameter::ToLatent, to_latent);
        layer.transforms.after_experts = linear(Parameter::FromLatent, from_latent);
        Ok(layer)
    }
}

impl<B: Backend, O: Ownership<B>> Layer<B, O> {
    /// Puts the RMS norm `weight * x / sqrt(mean(x^2) + epsilon)` at `place`, instead of any that is there.
    ///
    /// `weight` is `[H]`, or `[L]` on the output of [`latent`](Layer::latent) experts.
    pub fn with_norm(mut self, place: NormPlace, weight: O::Tensor, epsilon: f32) -> Result<Self> {
        let length = if place == NormPlace::ExpertsOutput { self.experts().hidden() } else { self.hidden() };
        self.check_router_part("weight", &weight, WIDE_FLOATS, [is("hidden", length)])?;
        check_epsilon(CHECK, epsilon)?;
        let (chain, parameter) = match place {
            NormPlace::Router => (&mut self.transforms.before_router, Parameter::RouterNorm),
            NormPlace::ExpertsInput => (&mut self.transforms.before_experts, Parameter::ExpertsInputNorm),
            NormPlace::ExpertsOutput => (&mut self.transforms.after_experts, Parameter::ExpertsOutputNorm),
            NormPlace::Output => (&mut self.transforms.after_all, Parameter::OutputNorm),
        };
        chain.retain(|transform| transform.parameter != parameter);
        chain.insert(
            0,
            Transform { device: self.device.clone(), parameter, weight, kind: Kind::Norm { epsilon } },
        );
        Ok(self)
    }
}

/// The epsilon of the norm of `layer` whose weight is `parameter`, if there is one.
pub fn norm_epsilon<B: Backend>(layer: &Layer<B>, parameter: Parameter) -> Option<f32> {
    layer.transforms.iter().find_map(|transform| match transform.kind {
        Kind::Norm { epsilon } if transform.parameter == parameter => Some(epsilon),
        _ => None,
    })
}
