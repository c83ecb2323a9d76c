//! A layer's passes without its routed experts, which `moe-dist` runs on other ranks.

use super::{CHECK, Layer, LayerGradients, Tape};
use crate::internal::{format_name, stored_views};
use crate::{
    Backend, Gradients, Parameter, Result, RoutingSpec, Scratch, Tensor, View, ViewMut, Weights, convert_into,
};

/// The steps that every rank takes on its own tokens.
pub struct LayerSteps<'a, B: Backend>(pub &'a Layer<B>);

/// What a [`Gradients`] holds.
pub struct Destinations<'a, B: Backend> {
    /// `[T, H]`.
    pub input: Option<ViewMut<'a, B>>,
    /// `[T, K]`.
    pub routing_weights: Option<ViewMut<'a, B>>,
    /// Those of the routed experts, as a request of their own.
    pub experts: Gradients<'a, B>,
    /// Those of the router and the shared expert.
    pub replicated: Vec<(Parameter, ViewMut<'a, B>)>,
    /// Whether the parameters' are added to.
    pub accumulate: bool,
}

impl<'a, B: Backend> LayerSteps<'a, B> {
    /// A part of the layer that these steps would leave out, if it has one.
    pub fn missing_part(&self) -> Option<&'static str> {
        let layer = self.0;
        let parts = [
            (layer.transforms.iter().next().is_some(), "a norm or latent projections"),
            (layer.expert_scales.is_some(), "a scale for each expert"),
            (layer.requires_ids, "routing by token id"),
        ];
        parts.into_iter().find_map(|(is_present, name)| is_present.then_some(name))
    }

    /// All that decides a result, but for the weights' values, in words.
    pub fn settings(&self) -> Vec<(&'static str, String)> {
        let (layer, experts) = (self.0, self.0.experts());
        let optional = |value: Option<String>| value.unwrap_or("none".into());
        let biases = layer.biases.as_ref().map(|biases| biases.each_ref().map(Tensor::dtype));
        vec![
            ("the hidden size", experts.hidden().to_string()),
            ("the number of experts", layer.router().shape()[0].to_string()),
            ("the experts' width", experts.width().to_string()),
            ("the experts' format", [experts.gate_up(), experts.down()].map(format_name).join(" and ")),
            ("the activations' format", layer.format.to_string()),
            ("the experts' biases", optional(biases.map(|[first, second]| format!("{first} and {second}")))),
            (
                "the shared expert's width",
                optional(layer.shared_expert().map(|shared| shared.width().to_string())),
            ),
            (
                "the shared expert's activation",
                optional(layer.shared_expert().map(|shared| format!("{:?}", shared.activation()))),
            ),
            ("the gate", format!("{:?}", layer.gate.0)),
            ("the activation", format!("{:?}", layer.activation)),
            ("what the routing weights scale", if layer.weighs_inputs { "inputs" } else { "outputs" }.into()),
            ("the capacity factor", optional(layer.capacity_factor.map(|factor| factor.to_string()))),
            ("the sequence capacity", optional(layer.sequence_capacity.map(|pairs| pairs.to_string()))),
        ]
    }

    /// The tensors of the router, and those of the shared expert. Each is contiguous from the start of its memory.
    pub fn replicated(&self) -> [Vec<View<'a, B>>; 2] {
        let Layer { router_bias, selection_bias, shared, .. } = self.0;
        let router =
            [self.0.router()].into_iter().chain(router_bias.iter().chain(selection_bias).map(Tensor::view));
        let parts = |weights| stored_views(Weights::from(weights));
        let shared_parts = |shared: &'a Layer<B>| {
            [vec![shared.router()], parts(&shared.gate_up), parts(&shared.down)].concat()
        };
        [router.collect(), shared.as_deref().map(shared_parts).unwrap_or_default()]
    }

    /// The pairs that an expert keeps of a call with this many tokens on all ranks together, if there is a limit.
    pub fn capacity(&self, tokens: usize) -> Result<Option<usize>> {
        Ok(self.0.spec(tokens)?.0.capacity)
    }

    /// Checks and routes `x`, and returns it as `[T, H]`. The routing has no padding, and ignores any capacity factor.
    pub fn route<'x>(&self, x: View<'x, B>, saves: bool) -> Result<(View<'x, B>, Tape<B>)> {
        let (layer, spec) = (self.0, RoutingSpec::new(self.0.router().shape()[0]));
        layer.refuse_stale()?;
        let rows = layer.token_rows("x", x)?;
        let mut tape = layer.tape_with(rows.shape()[0], x.dtype(), spec, 0, saves)?;
        layer.with_ids(None).route_into(x, spec, &mut tape)?;
        Ok((rows, tape))
    }

    /// Adds the shared expert's output, if there is one, to `out`. Both are `[T, H]`, and the rest is `route`'s.
    pub fn add_shared_expert(
        &self,
        out: ViewMut<'_, B>,
        x: View<'_, B>,
        tape: &mut Tape<B>,
        saves: bool,
    ) -> Result<()> {
        let (Some(shared), Some(tape)) = (&self.0.shared, &mut tape.shared) else { return Ok(()) };
        let mut scratch =
            Scratch::allocate(shared.device(), &shared.forward_scratch(x.shape()[0], x.dtype())?)?;
        shared.with_ids(None).run_checked((out, true), x, tape, &mut scratch, saves)
    }

    /// A copy of the argument `name`, `[..., H]`, if its rows are not evenly spaced, as the steps need them to be.
    pub fn evenly_spaced_copy(&self, name: &str, x: View<'_, B>) -> Result<Option<Tensor<B>>> {
        self.0.evenly_spaced_copy(name, x)
    }

    /// Room for every gradient.
    pub fn empty_gradients(&self, x: View<'_, B>) -> Result<LayerGradients<B>> {
        self.0.check_tokens("x", x)?;
        self.0.empty_gradients(x)
    }

    /// Checks the arguments of a backward pass, and returns `gradient` and `x` as `[T, H]`.
    pub fn check_backward<'g, 'x>(
        &self,
        mut gradients: Gradients<'g, B>,
        [gradient, x]: [View<'x, B>; 2],
        logits_gradient: Option<View<'_, B>>,
        tape: &Tape<B>,
    ) -> Result<(Destinations<'g, B>, [View<'x, B>; 2])> {
        use Parameter::{Router, RouterBias, SharedDown, SharedGate, SharedGateUp};
        let rows = self.0.check_backward(&gradients, gradient, logits_gradient, x, tape)?;
        let replicated = [Router, RouterBias, SharedGate, SharedGateUp, SharedDown];
        let destinations = Destinations {
            input: gradients.input.take().map(ViewMut::flatten_rows).transpose()?,
            routing_weights: gradients.routing_weights.take(),
            replicated: replicated.into_iter().filter_map(|own| Some((own, gradients.take(own)?))).collect(),
            accumulate: gradients.accumulate,
            experts: gradients,
        };
        Ok((destinations, rows))
    }

    /// The backward pass of the router and the shared expert, from `grad_weights`, the gradient of the routing weights.
    /// Their share of the input's gradient is added to its destination.
    pub fn replicated_backward(
        &self,
        mut gradients: Gradients<'_, B>,
        grad_weights: View<'_, B>,
        inputs @ [_, x]: [View<'_, B>; 2],
        logits_gradient: Option<View<'_, B>>,
        tape: &Tape<B>,
    ) -> Result<()> {
        let (layer, tokens, dtype) = (self.0, x.shape()[0], x.dtype());
        let (shared_gradients, mut grad_x) = (gradients.take_shared(), gradients.input.take());
        let layouts = layer.router_scratch(tokens, dtype)?.to_vec();
        let mut scratch = Scratch::allocate(layer.device(), std::slice::from_ref(&layouts))?;
        let views = scratch.views(layer.device(), CHECK.0, layouts)?;
        let views = views.try_into().unwrap_or_else(|_| unreachable!("there are two layouts"));
        if let Some(out) = gradients.routing_weights.take() {
            convert_into(layer.device(), out, grad_weights)?;
        }
        let own = (grad_x.as_mut().map(ViewMut::view_mut), true);
        layer.router_backward(gradients, own, [grad_weights, x], logits_gradient, tape, views)?;
        let (Some(shared), Some(tape)) = (&layer.shared, &tape.shared) else { return Ok(()) };
        let mut scratch = shared.training_scratch(tokens, dtype)?;
        shared.run_backward(shared_gradients, (grad_x, true), inputs, None, tape, scratch.buffers())
    }
}
