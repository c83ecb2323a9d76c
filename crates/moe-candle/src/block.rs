//! The module, and the ways to make one.

use std::fmt;
use std::sync::Arc;

use candle_core::{Device, Module, Result, Tensor};
use candle_nn::{Init, VarBuilder};
use moe_core::{Activation, ActivationFormat, Gate, Parameter};
use moe_cpu::Cpu;
use moe_models::{Checkpoint, LoadOptions};

use crate::engine::Engine;
use crate::{Failure, Projection, invalid};

/// A router and its experts. `forward` takes `[..., H]` in f32, f16 or bf16, and returns the same.
///
/// The block shares its tensors with the caller, so it sees what an optimiser writes to them. The input and each
/// tracked tensor get a gradient. Quantised weights, and all those of a checkpoint, are frozen.
#[derive(Clone)]
pub struct MoeBlock(OnDevice);

#[derive(Clone)]
enum OnDevice {
    Cpu(Arc<Engine<Cpu>>),
    #[cfg(feature = "cuda")]
    Cuda(Arc<Engine<moe_cuda::Cuda>>),
}

/// Evaluates `$body` with `$engine` bound to the engine of `$block`.
macro_rules! with_engine {
    ($block:expr, |$engine:ident| $body:expr) => {
        match $block {
            OnDevice::Cpu($engine) => $body,
            #[cfg(feature = "cuda")]
            OnDevice::Cuda($engine) => $body,
        }
    };
}

/// A block from the engine that `$make` gives, with `$backend` bound to the back end for `$device`.
macro_rules! on_device {
    ($device:expr, |$backend:ident| $make:expr) => {
        MoeBlock(match $device {
            Device::Cpu => {
                let $backend = Cpu::new();
                OnDevice::Cpu(Arc::new($make))
            }
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => {
                // SAFETY: the engine holds a clone of the device, and drops it last.
                let $backend = unsafe { crate::cuda::open(device) }?;
                OnDevice::Cuda(Arc::new($make))
            }
            other => {
                let supported =
                    if cfg!(feature = "cuda") { "or CUDA" } else { "or with its feature `cuda` on CUDA" };
                let message = format!(
                    "the device is {:?}, but moekit-candle runs on the CPU {supported}",
                    other.location()
                );
                return Err(invalid(message).into());
            }
        })
    };
}

impl MoeBlock {
    /// `router` is `[E, H]`. `gate_up` is `[E, 2I, H]`, or `[E, I, H]` if the activation has no gate, and `down` is
    /// `[E, H, I]`.
    ///
    /// Nothing is copied, with two exceptions: a `QTensor` on a GPU is laid out again for moekit's kernels, and one that
    /// holds plain floats is copied.
    pub fn new(
        router: &Tensor,
        gate: Gate,
        gate_up: impl Into<Projection>,
        down: impl Into<Projection>,
        activation: Activation,
    ) -> Result<Self> {
        let device = router.device();
        on_device!(device, |backend| Engine::empty(device, backend, gate, activation)).with(vec![
            (Some(Parameter::Router), "router", Some(router.clone().into())),
            (Some(Parameter::GateUp), "gate_up", Some(gate_up.into())),
            (Some(Parameter::Down), "down", Some(down.into())),
        ])
    }

    /// A block of `E` experts, hidden size `H` and width `I`, under transformers' names: `gate.weight`,
    /// `experts.gate_up_proj` and `experts.down_proj`. New variables are drawn as those of a linear layer.
    ///
    /// If the builder has `experts.0.gate_proj.weight` and so on, as most published files do, those are stacked into a
    /// frozen copy.
    pub fn from_var_builder(
        [experts, hidden, width]: [usize; 3],
        gate: Gate,
        activation: Activation,
        builder: VarBuilder<'_>,
    ) -> Result<Self> {
        let get = |name: &str, shape: &[usize]| {
            let bound = (shape[shape.len() - 1].max(1) as f64).sqrt().recip();
            builder.get_with_hints(shape, name, Init::Uniform { lo: -bound, up: bound })
        };
        let (router, operands) =
            (get("gate.weight", &[experts, hidden])?, moe_core::internal::ActivationParts::of(activation));
        let halves: &[_] = if operands.is_gated { &["gate_proj", "up_proj"] } else { &["up_proj"] };
        let [first, second] = [[experts, halves.len() * width, hidden], [experts, hidden, width]];
        if !builder.contains_tensor("experts.0.down_proj.weight") {
            let (gate_up, down) = (get("experts.gate_up_proj", &first)?, get("experts.down_proj", &second)?);
            return Self::new(&router, gate, gate_up, down, activation);
        }
        let stacked = |names: &[&str], [outputs, inputs]: [usize; 2]| {
            let names = (0..experts)
                .flat_map(|expert| names.iter().map(move |name| format!("experts.{expert}.{name}.weight")));
            let matrices = names.map(|name| get(&name, &[outputs, inputs])).collect::<Result<Vec<_>>>()?;
            if matrices.iter().any(Tensor::is_variable) {
                let message = "`builder` has a variable for each expert, which would not be trained; stack them as \
                               `experts.gate_up_proj` and `experts.down_proj`";
                return Err(invalid(message.into()).into());
            }
            Tensor::cat(&matrices, 0)
        };
        let (gate_up, down) = (stacked(halves, [width, hidden])?, stacked(&["down_proj"], [hidden, width])?);
        Self::new(&router, gate, gate_up.reshape(&first)?, down.reshape(&second)?, activation)
    }

    /// The block of this `layer` of any checkpoint that moekit reads, safetensors or GGUF, with all of its parts.
    pub fn from_checkpoint(
        checkpoint: &Checkpoint,
        layer: usize,
        options: &LoadOptions,
        device: &Device,
    ) -> Result<Self> {
        Ok(on_device!(device, |backend| {
            Engine::loaded(device, checkpoint.load_with(&backend, layer, options).map_err(Failure::from)?)?
        }))
    }

    /// Adds `bias`, `[E]`, to the logits.
    pub fn with_router_bias(self, bias: &Tensor) -> Result<Self> {
        self.with(vec![(Some(Parameter::RouterBias), "bias", Some(bias.clone().into()))])
    }

    /// Adds `bias`, f32 `[E]`, to the scores for the choice alone. It has no gradient.
    pub fn with_selection_bias(self, bias: &Tensor) -> Result<Self> {
        self.with(vec![(None, "bias", Some(bias.clone().into()))])
    }

    /// Adds a bias to each projection: `[E, 2I]` or `[E, I]`, and `[E, H]`.
    pub fn with_biases(self, gate_up_bias: &Tensor, down_bias: &Tensor) -> Result<Self> {
        self.with(vec![
            (Some(Parameter::GateUpBias), "gate_up_bias", Some(gate_up_bias.clone().into())),
            (Some(Parameter::DownBias), "down_bias", Some(down_bias.clone().into())),
        ])
    }

    /// Adds the output of one more expert, which takes every token. `gate_up` and `down` hold one matrix each. With a
    /// `gate`, `[1, H]`, that output is multiplied by `sigmoid(gate * x)`.
    pub fn with_shared_expert(
        self,
        gate_up: impl Into<Projection>,
        down: impl Into<Projection>,
        gate: Option<&Tensor>,
    ) -> Result<Self> {
        self.with(vec![
            (Some(Parameter::SharedGateUp), "gate_up", Some(gate_up.into())),
            (Some(Parameter::SharedDown), "down", Some(down.into())),
            (Some(Parameter::SharedGate), "gate", gate.map(|gate| gate.clone().into())),
        ])
    }

    /// Quantises the experts' rows before each product: see [`ActivationFormat`]. For FP8, dense tensors are quantised
    /// again in each pass.
    pub fn with_activation_format(mut self, format: ActivationFormat) -> Result<Self> {
        with_engine!(&mut self.0, |engine| Arc::make_mut(engine).set_activation_format(format))?;
        Ok(self)
    }

    /// The output, and the router's logits for a loss of your own: f32 `[T, E]`, for all `T` tokens of `x`.
    pub fn forward_with_logits(&self, x: &Tensor) -> Result<(Tensor, Tensor)> {
        let (y, logits) = with_engine!(&self.0, |engine| engine.forward(x, true))?;
        Ok((y, logits.expect("they were asked for")))
    }

    fn with(mut self, parts: Vec<(Option<Parameter>, &'static str, Option<Projection>)>) -> Result<Self> {
        with_engine!(&mut self.0, |engine| Arc::make_mut(engine).set(parts))?;
        Ok(self)
    }
}

impl Module for MoeBlock {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        Ok(with_engine!(&self.0, |engine| engine.forward(x, false))?.0)
    }
}

impl fmt::Debug for MoeBlock {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("MoeBlock").finish_non_exhaustive()
    }
}
