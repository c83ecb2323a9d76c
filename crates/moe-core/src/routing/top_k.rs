//! The router's choice.

use crate::contract::{Device, TopKBackwardRequest, TopKRequest, WeighChoicesRequest};
use crate::internal::check::{Check, INDICES, WIDE_FLOATS, any, is};
use crate::{Backend, BiasedGate, DType, Gate, Result, Tensor, View, ViewMut};

const CHECK: Check = Check("top_k");
const BACKWARD: Check = Check("top_k_backward");

/// Each token's experts, best first, and their weights.
#[derive(Debug)]
#[non_exhaustive]
pub struct TopK<B: Device> {
    /// i32 `[T, K]`, distinct within a token.
    pub experts: Tensor<B>,
    /// f32 `[T, K]`.
    pub weights: Tensor<B>,
}

impl<B: Device> TopK<B> {
    pub(crate) fn empty(device: &B, tokens: usize, top_k: usize) -> Result<Self> {
        let allocate = |dtype| Tensor::empty(device, dtype, &[tokens, top_k]);
        Ok(Self { experts: allocate(DType::I32)?, weights: allocate(DType::F32)? })
    }
}

/// Chooses experts from `logits`, `[T, E]`, by the rule of `gate`.
///
/// ```
/// # use moe_cpu as moekit;
/// use moekit::{Cpu, Gate, Tensor};
///
/// let device = Cpu::new();
/// let logits = Tensor::from_slice(&device, &[1.0f32, 7.0, 0.0, 7.0], &[1, 4])?;
/// let top = moekit::top_k(&device, &logits, Gate::softmax(2).renormalize())?;
/// assert_eq!(top.experts.to_vec::<i32>()?, [1, 3]);
/// assert_eq!(top.weights.to_vec::<f32>()?, [0.5, 0.5]);
/// # Ok::<(), moekit::Error>(())
/// ```
pub fn top_k<'l, 'g, B: Backend>(
    device: &B,
    logits: impl Into<View<'l, B>>,
    gate: impl Into<BiasedGate<'g, B>>,
) -> Result<TopK<B>> {
    let (logits, gate) = (logits.into(), gate.into());
    let tokens = check_inputs(CHECK, logits, &gate)?;
    let mut top = TopK::empty(device, tokens, gate.gate.top_k())?;
    top_k_into(device, &mut top.experts, &mut top.weights, logits, gate)?;
    Ok(top)
}

/// [`top_k`] into `experts`, i32 `[T, K]`, and `weights`, f32 `[T, K]`.
pub fn top_k_into<'e, 'w, 'l, 'g, B: Backend>(
    device: &B,
    experts: impl Into<ViewMut<'e, B>>,
    weights: impl Into<ViewMut<'w, B>>,
    logits: impl Into<View<'l, B>>,
    gate: impl Into<BiasedGate<'g, B>>,
) -> Result<()> {
    let (experts, weights, logits, biased) = (experts.into(), weights.into(), logits.into(), gate.into());
    let tokens = check_inputs(CHECK, logits, &biased)?;
    let BiasedGate { gate, bias } = biased;
    let shape = [is("tokens", tokens), is("top_k", gate.top_k())];
    CHECK.tensor("experts", experts.layout(), &[DType::I32], shape)?;
    CHECK.tensor("weights", weights.layout(), &[DType::F32], shape)?;
    device.top_k(TopKRequest { experts, weights, logits, bias, rule: gate.0 })
}

/// The gradient of [`top_k`]'s `logits`, in their shape and dtype, from the `gradient` of the weights.
///
/// `experts` is the choice that was made, which has no gradient. Neither has a gate's bias, so none is taken.
pub fn top_k_backward<'g, 'l, 'e, B: Backend>(
    device: &B,
    gradient: impl Into<View<'g, B>>,
    logits: impl Into<View<'l, B>>,
    experts: impl Into<View<'e, B>>,
    gate: Gate,
) -> Result<Tensor<B>> {
    let logits = logits.into();
    check_inputs(BACKWARD, logits, &gate.into())?;
    let mut out = Tensor::empty(device, logits.dtype(), logits.shape())?;
    top_k_backward_into(device, &mut out, gradient, logits, experts, gate)?;
    Ok(out)
}

/// [`top_k_backward`] into `out`.
pub fn top_k_backward_into<'o, 'g, 'l, 'e, B: Backend>(
    device: &B,
    out: impl Into<ViewMut<'o, B>>,
    gradient: impl Into<View<'g, B>>,
    logits: impl Into<View<'l, B>>,
    experts: impl Into<View<'e, B>>,
    gate: Gate,
) -> Result<()> {
    let (out, gradient, logits, experts) = (out.into(), gradient.into(), logits.into(), experts.into());
    let tokens = is("tokens", check_inputs(BACKWARD, logits, &gate.into())?);
    BACKWARD.tensor("gradient", gradient.layout(), WIDE_FLOATS, [tokens, is("top_k", gate.top_k())])?;
    BACKWARD.tensor("experts", experts.layout(), &[DType::I32], [tokens, is("top_k", gate.top_k())])?;
    BACKWARD.tensor("out", out.layout(), WIDE_FLOATS, [tokens, is("experts", logits.shape()[1])])?;
    device.top_k_backward(TopKBackwardRequest { out, base: None, gradient, logits, experts, rule: gate.0 })
}

/// The weights of the caller's own choices `ids`. See [`WeighChoicesRequest`].
pub fn weigh_choices_into<B: Backend>(
    device: &B,
    [experts, weights]: [ViewMut<'_, B>; 2],
    logits: View<'_, B>,
    ids: View<'_, B>,
    gate: Gate,
) -> Result<()> {
    const CHECK: Check = Check("weigh_choices");
    let shape = [is("tokens", check_inputs(CHECK, logits, &gate.into())?), is("top_k", gate.top_k())];
    CHECK.tensor("ids", ids.layout(), INDICES, shape)?;
    CHECK.tensor("experts", experts.layout(), &[DType::I32], shape)?;
    CHECK.tensor("weights", weights.layout(), &[DType::F32], shape)?;
    device.weigh_choices(WeighChoicesRequest { experts, weights, logits, ids, rule: gate.0 })
}

fn check_inputs<B: Device>(check: Check, logits: View<'_, B>, gate: &BiasedGate<'_, B>) -> Result<usize> {
    let [tokens, experts] =
        check.tensor("logits", logits.layout(), WIDE_FLOATS, [any("tokens"), any("experts")])?;
    gate.gate.validate(check, experts)?;
    if let Some(bias) = gate.bias {
        check.tensor("bias", bias.layout(), &[DType::F32], [is("experts", experts)])?;
    }
    Ok(tokens)
}
