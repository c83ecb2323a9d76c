//! Both passes of a block on one back end.

use std::sync::Arc;

use candle_core::{Device, Tensor};
use moe_core::{
    Activation, ActivationFormat, Borrowed, Gate, Gradients, Layer, OwnedWeights, Ownership, Parameter, Tape,
    View, Weights, convert_into,
};

use crate::autograd::{self, Wanted};
use crate::bridge::{Bridge, Fresh, Input, Locked};
use crate::projection::{Projection, Stored, on_host};
use crate::{Result, invalid};

/// A dense part of a block. The selection bias is no parameter, since it has no gradient.
#[derive(Clone)]
struct Part {
    parameter: Option<Parameter>,
    name: &'static str,
    tensor: Tensor,
}

/// A block on one back end.
#[derive(Clone)]
pub struct Engine<B: Bridge> {
    source: Source<B>,
    backend: B,
    /// It is dropped last, because it owns the stream of the other two.
    device: Device,
}

#[derive(Clone)]
enum Source<B: Bridge> {
    /// A layer of moekit's own, which is frozen.
    Loaded(Arc<Layer<B>>),
    /// A layer borrows these for each call, so it always sees their current values.
    Parts(Parts<B>),
}

#[derive(Clone)]
struct Parts<B: Bridge> {
    dense: Vec<Part>,
    quantized: Vec<(Parameter, Arc<OwnedWeights<B>>)>,
    gate: Gate,
    activation: Activation,
    format: ActivationFormat,
}

/// Evaluates `$body` with `$layer` bound to the engine's layer.
macro_rules! with_layer {
    ($engine:expr, |$layer:ident| $body:expr) => {
        match &$engine.source {
            Source::Loaded($layer) => $body,
            Source::Parts(parts) => {
                let locked =
                    parts.dense.iter().map(|part| Locked::new(part.name, &part.tensor, &$engine.device));
                let locked = locked.collect::<Result<Vec<_>>>()?;
                let inputs =
                    locked.iter().map(|part| part.input(&$engine.backend)).collect::<Result<Vec<_>>>()?;
                let $layer = &parts.layer(&$engine.backend, &inputs)?;
                $body
            }
        }
    };
}

impl<B: Bridge> Parts<B> {
    fn empty(gate: Gate, activation: Activation) -> Self {
        Self { dense: Vec::new(), quantized: Vec::new(), gate, activation, format: ActivationFormat::Float }
    }

    /// `inputs` has the memory of each dense part.
    fn layer<'a>(&'a self, backend: &B, inputs: &'a [Input<'_, B>]) -> Result<Layer<B, Borrowed<'a>>> {
        use Parameter::*;
        let views = inputs.iter().map(Input::view).collect::<Result<Vec<_>>>()?;
        let find = |wanted| {
            self.dense.iter().zip(&views).find(|(part, _)| part.parameter == wanted).map(|(_, &view)| view)
        };
        let dense = |wanted| find(Some(wanted));
        let projection = |wanted| {
            let quantized = self.quantized.iter().find(|(own, _)| *own == wanted);
            quantized.map(|(_, weights)| Weights::from(&**weights)).or(dense(wanted).map(Weights::Dense))
        };
        let (Some(router), Some(gate_up), Some(down)) = (dense(Router), projection(GateUp), projection(Down))
        else {
            unreachable!("a block is made with these")
        };
        let mut layer = Layer::borrowing(backend, router, self.gate, gate_up, down, self.activation)?;
        if let Some(bias) = dense(RouterBias) {
            layer = layer.with_router_bias(bias)?;
        }
        if let Some(bias) = find(None) {
            layer = layer.with_selection_bias(bias)?;
        }
        if let Some((gate_up, down)) = dense(GateUpBias).zip(dense(DownBias)) {
            layer = layer.with_biases(gate_up, down)?;
        }
        if let Some((gate_up, down)) = projection(SharedGateUp).zip(projection(SharedDown)) {
            layer = layer.with_shared_expert(gate_up, down, dense(SharedGate))?;
        }
        Ok(layer.with_activation_format(self.format)?)
    }
}

impl<B: Bridge> Engine<B> {
    pub fn loaded(device: &Device, layer: Layer<B>) -> Result<Self> {
        let engine = Self {
            backend: layer.device().clone(),
            source: Source::Loaded(Arc::new(layer)),
            device: device.clone(),
        };
        engine.check().map(|()| engine)
    }

    /// It has no weights yet.
    pub fn empty(device: &Device, backend: B, gate: Gate, activation: Activation) -> Self {
        Self { source: Source::Parts(Parts::empty(gate, activation)), backend, device: device.clone() }
    }

    /// Replaces parts, or removes those that are `None`. Each has its name for errors.
    pub fn set(&mut self, all: Vec<(Option<Parameter>, &'static str, Option<Projection>)>) -> Result<()> {
        self.wait_for_readers()?;
        let Source::Parts(parts) = &mut self.source else {
            return Err(invalid(format!(
                "a block from a checkpoint is whole, so it takes no `{}`",
                all[0].1
            )));
        };
        for (parameter, name, weights) in all {
            parts.dense.retain(|part| part.parameter != parameter);
            parts.quantized.retain(|(own, _)| Some(*own) != parameter);
            let on_host = match weights.map(|weights| weights.0) {
                None => continue,
                Some(Stored::Dense(tensor)) => {
                    parts.dense.push(Part { parameter, name, tensor });
                    continue;
                }
                Some(Stored::Quantized(weights)) => on_host(name, &weights)?,
                Some(Stored::GateAndUp([gate, up])) => {
                    OwnedWeights::gate_and_up(on_host(name, &gate)?, on_host(name, &up)?)?
                }
            };
            let weights = self.backend.quantized(on_host)?.repacked()?;
            parts.quantized.extend(parameter.map(|parameter| (parameter, Arc::new(weights))));
        }
        self.check()
    }

    /// After an error, the engine has no weights.
    pub fn set_activation_format(&mut self, format: ActivationFormat) -> Result<()> {
        self.wait_for_readers()?;
        let none = Parts::empty(Gate::softmax(1), Activation::Relu);
        self.source = match std::mem::replace(&mut self.source, Source::Parts(none)) {
            Source::Parts(parts) => Source::Parts(Parts { format, ..parts }),
            Source::Loaded(layer) => {
                let shared =
                    || invalid("the block cannot change while it has a clone, or a tracked result".into());
                let layer = Arc::into_inner(layer).ok_or_else(shared)?;
                Source::Loaded(Arc::new(layer.with_activation_format(format)?.repacked()?))
            }
        };
        self.check()
    }

    /// Our own weights are freed on this thread's stream, so those of other threads must first finish reading them.
    fn wait_for_readers(&self) -> Result<()> {
        #[cfg(feature = "cuda")]
        if let Device::Cuda(device) = &self.device
            && !matches!(&self.source, Source::Parts(parts) if parts.quantized.is_empty())
        {
            device.cuda_stream().context().synchronize().map_err(candle_core::Error::wrap)?;
        }
        Ok(())
    }

    /// Refuses parts that do not fit together. Afterwards, any thread's stream may use the block's own memory.
    fn check(&self) -> Result<()> {
        with_layer!(self, |layer| Ok(layer.device().synchronize()?))
    }

    /// The dense parts that candle wants gradients for.
    fn tracked(&self) -> Vec<(Parameter, Tensor)> {
        let Source::Parts(parts) = &self.source else { return Vec::new() };
        let tracked = parts.dense.iter().filter(|part| part.tensor.track_op());
        tracked.filter_map(|part| Some((part.parameter?, part.tensor.clone()))).collect()
    }

    /// The output, and the logits if they are wanted.
    pub fn forward(self: &Arc<Self>, x: &Tensor, wants_logits: bool) -> Result<(Tensor, Option<Tensor>)> {
        // Rows of a matrix are evenly spaced whatever its strides, as the layer needs them to be.
        let x = &if x.rank() > 2 { x.contiguous()? } else { x.clone() };
        let tracked = self.tracked();
        let is_tracked = x.track_op() || !tracked.is_empty();
        let (y, logits, tape) = {
            let locked = Locked::new("x", x, &self.device)?;
            let input = locked.input(&self.backend)?;
            with_layer!(self, |layer| self.run(layer, input.view()?, wants_logits, is_tracked))?
        };
        let Some(tape) = tape else { return Ok((autograd::untracked(y), logits.map(autograd::untracked))) };
        let (parameters, tensors): (Vec<_>, Vec<_>) = tracked.into_iter().unzip();
        let pass = Pass { tape, engine: self.clone(), x: x.detach(), wants_input: x.track_op(), parameters };
        let inputs = x.track_op().then(|| x.clone()).into_iter().chain(tensors).collect();
        autograd::tracked(inputs, y, logits, Box::new(move |wanted| pass.backward(wanted)))
    }

    fn run<O: Ownership<B>>(
        &self,
        layer: &Layer<B, O>,
        x: View<'_, B>,
        wants_logits: bool,
        is_tracked: bool,
    ) -> Result<(Fresh, Option<Fresh>, Option<Tape<B>>)> {
        let (tokens, mut y) = (x.shape().iter().rev().skip(1).product(), Fresh::like(&self.device, x)?);
        let copy = |logits: View<'_, B>| -> Result<Option<Fresh>> {
            let Some(mut copy) = wants_logits.then(|| Fresh::like(&self.device, logits)).transpose()? else {
                return Ok(None);
            };
            convert_into(&self.backend, copy.output(&self.backend)?.view_mut()?, logits)?;
            Ok(Some(copy))
        };
        if !is_tracked {
            let mut workspace = layer.workspace(tokens, x.dtype())?;
            layer.forward_into(y.output(&self.backend)?.view_mut()?, x, &mut workspace)?;
            return Ok((y, copy(workspace.logits())?, None));
        }
        let (mut tape, mut scratch) =
            (layer.tape(tokens, x.dtype())?, layer.training_scratch(tokens, x.dtype())?);
        layer.forward_taped_into(y.output(&self.backend)?.view_mut()?, x, &mut tape, &mut scratch)?;
        Ok((y, copy(tape.logits())?, Some(tape)))
    }
}

impl<B: Bridge> Drop for Engine<B> {
    fn drop(&mut self) {
        // A failure of the queued work also reaches whoever reads its result.
        self.wait_for_readers().ok();
    }
}

/// What a forward pass keeps for the backward one.
struct Pass<B: Bridge> {
    /// It is dropped before the engine, whose device owns its stream.
    tape: Tape<B>,
    engine: Arc<Engine<B>>,
    x: Tensor,
    wants_input: bool,
    parameters: Vec<Parameter>,
}

impl<B: Bridge> Pass<B> {
    /// The gradient of `x` if that is tracked, and then those of the parameters.
    fn backward(&self, Wanted { output, logits }: Wanted) -> Result<Vec<Fresh>> {
        let Engine { backend, device, .. } = &*self.engine;
        let gradient = output.map_or_else(|| self.x.zeros_like(), |gradient| gradient.contiguous())?;
        let (gradient, x) = (Locked::new("gradient", &gradient, device)?, Locked::new("x", &self.x, device)?);
        let logits = logits.as_ref().map(|logits| Locked::new("gradient", logits, device)).transpose()?;
        let (gradient, x) = (gradient.input(backend)?, x.input(backend)?);
        let logits = logits.as_ref().map(|logits| logits.input(backend)).transpose()?;
        let logits = logits.as_ref().map(Input::view).transpose()?;
        with_layer!(self.engine, |layer| self.run(layer, [gradient.view()?, x.view()?], logits))
    }

    fn run<O: Ownership<B>>(
        &self,
        layer: &Layer<B, O>,
        [gradient, x]: [View<'_, B>; 2],
        logits_gradient: Option<View<'_, B>>,
    ) -> Result<Vec<Fresh>> {
        let Engine { backend, device, .. } = &*self.engine;
        let view_of = |&wanted: &Parameter| {
            layer.parameters().find(|&(own, _)| own == wanted).expect("the layer has each part").1
        };
        let views = self.wants_input.then_some(x).into_iter().chain(self.parameters.iter().map(view_of));
        let mut all = views.map(|view| Fresh::like(device, view)).collect::<Result<Vec<_>>>()?;
        let mut outputs = all.iter_mut().map(|fresh| fresh.output(backend)).collect::<Result<Vec<_>>>()?;
        let targets =
            self.wants_input.then_some(None).into_iter().chain(self.parameters.iter().copied().map(Some));
        let mut gradients = Gradients::new();
        for (target, output) in targets.zip(&mut outputs) {
            gradients = match target {
                Some(parameter) => gradients.parameter(parameter, output.view_mut()?),
                None => gradients.input(output.view_mut()?),
            };
        }
        let mut scratch = layer.training_scratch(self.tape.routing().tokens(), x.dtype())?;
        layer.backward_into(gradients, gradient, logits_gradient, x, &self.tape, &mut scratch)?;
        drop(outputs);
        Ok(all)
    }
}
