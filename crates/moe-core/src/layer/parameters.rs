//! A layer's parameters, by name.

use super::{Layer, Ownership, Router};
use crate::{Backend, Parameter, Tensor, View, ViewMut};

impl<B: Backend, O: Ownership<B>> Layer<B, O> {
    /// Each parameter that the layer has. Quantised weights are frozen, so they are not listed.
    pub fn parameters(&self) -> impl Iterator<Item = (Parameter, View<'_, B>)> {
        self.listed().into_iter()
    }

    fn listed(&self) -> Vec<(Parameter, View<'_, B>)> {
        let [gate_up_bias, down_bias] = self
            .biases
            .as_ref()
            .map_or([None; 2], |biases| biases.each_ref().map(|bias| Some(O::view(bias))));
        let own = [
            (Parameter::Router, self.has_router().then(|| self.router())),
            (Parameter::RouterBias, self.router_bias.as_ref().map(O::view)),
            (Parameter::GateUp, O::weights(&self.gate_up).dense()),
            (Parameter::GateUpBias, gate_up_bias),
            (Parameter::Down, O::weights(&self.down).dense()),
            (Parameter::DownBias, down_bias),
            (Parameter::ExpertScales, self.expert_scales.as_ref().map(O::view)),
        ];
        let transforms = self.transforms.iter().map(|own| (own.parameter, Some(O::view(&own.weight))));
        with_shared(own.into_iter().chain(transforms), self.shared.as_deref().map(Self::listed))
    }
}

impl<B: Backend> Layer<B> {
    /// [`parameters`](Self::parameters) in the same order, for an optimiser to change. Nothing is cached from them but the copies for
    /// FP8 activations, which then need [`refresh_fp8_copies`](Self::refresh_fp8_copies).
    pub fn parameters_mut(&mut self) -> impl Iterator<Item = (Parameter, ViewMut<'_, B>)> {
        self.listed_mut().into_iter().map(|(parameter, tensor)| (parameter, tensor.view_mut()))
    }

    fn listed_mut(&mut self) -> Vec<(Parameter, &mut Tensor<B>)> {
        self.is_stale = self.has_fp8_copies();
        let [gate_up_bias, down_bias] =
            self.biases.as_mut().map_or([None, None], |biases| biases.each_mut().map(Some));
        let own = [
            (
                Parameter::Router,
                if let Router::Weights(router) = &mut self.router { Some(router) } else { None },
            ),
            (Parameter::RouterBias, self.router_bias.as_mut()),
            (Parameter::GateUp, self.gate_up.dense_mut()),
            (Parameter::GateUpBias, gate_up_bias),
            (Parameter::Down, self.down.dense_mut()),
            (Parameter::DownBias, down_bias),
            (Parameter::ExpertScales, self.expert_scales.as_mut()),
        ];
        let transforms = self.transforms.iter_mut().map(|own| (own.parameter, Some(&mut own.weight)));
        with_shared(own.into_iter().chain(transforms), self.shared.as_deref_mut().map(Self::listed_mut))
    }
}

/// The parameters of `own` that exist, and then those of the `shared` expert under their names in the whole layer.
fn with_shared<T>(
    own: impl IntoIterator<Item = (Parameter, Option<T>)>,
    shared: Option<Vec<(Parameter, T)>>,
) -> Vec<(Parameter, T)> {
    let renamed = |(parameter, tensor)| {
        let name = Parameter::SHARED.into_iter().find(|&(_, own)| own == parameter);
        (name.expect("a shared expert has only the parameters of `Parameter::SHARED`").0, tensor)
    };
    let own = own.into_iter().filter_map(|(parameter, tensor)| Some((parameter, tensor?)));
    own.chain(shared.into_iter().flatten().map(renamed)).collect()
}
