//! `moekit run`: one layer, from router to output.

use std::io::Write;
use std::time::Duration;

use moe_conformance::bench::median_time;
use moe_conformance::internal::{LayerShape, verify_layer};
use moekit::contract::Measure;
use moekit::internal::format_name;
use moekit::{
    ActivationFormat, Backend, DType, Experts, Gradients, Layer, Parameter, Tensor, Weights, with_device,
};

use crate::device;
use crate::input::Input;
use crate::job::Job;
use crate::options::RunOptions;
use crate::{Result, report};

/// The tokens of the built-in layer that are checked against the reference.
const CHECKED_TOKENS: usize = 512;
/// A run longer than this is timed once.
pub const LONG_RUN: Duration = Duration::from_millis(200);

pub fn run(options: &RunOptions, out: &mut impl Write) -> Result {
    let job = Job::check(options, options.output.as_deref())?;
    let (device, passed_over) = device::open(options.backend, options.interleave)?;
    let heading = device::heading(&device, &passed_over);
    with_device!(&device, |device| run_on(device, &job, &heading, out))
}

/// The gradient of `x`, and the time of both passes.
fn input_gradient<B: Backend + Measure>(
    layer: &Layer<B>,
    x: &Tensor<B>,
    dy: &Tensor<B>,
) -> Result<(Tensor<B>, Duration)> {
    let (mut y, mut tape) = layer.forward_taped(x)?;
    let mut scratch = layer.training_scratch(tape.routing().tokens(), x.dtype())?;
    let mut dx = Tensor::empty(layer.device(), x.dtype(), x.shape())?;
    let time = time_of(layer.device(), || {
        layer.forward_taped_into(&mut y, x, &mut tape, &mut scratch)?;
        layer.backward_into(Gradients::new().input(&mut dx), dy, None, x, &tape, &mut scratch)
    })?;
    Ok((dx, time))
}

fn time_of(device: &impl Measure, mut work: impl FnMut() -> moekit::Result<()>) -> Result<Duration> {
    // The first call compiles kernels and pages the weights in.
    work()?;
    let once = device.time(&mut work)?;
    Ok(if once < LONG_RUN { median_time(device, work)? } else { once })
}

fn run_on<B: Backend + Measure>(device: &B, job: &Job, heading: &str, out: &mut impl Write) -> Result {
    let layer = job.load_layer(device, |experts| 0..experts)?;
    let (tokens, dtype) = (job.tokens.count(), job.dtype.unwrap_or(layer.dtype()));
    let mut workspace =
        layer.workspace(tokens, dtype).map_err(|error| format!("cannot run {tokens} tokens: {error}"))?;
    let Input { x, dy } = job.tokens.load(device, layer.hidden(), dtype)?;
    let mut y = Tensor::empty(device, dtype, x.shape())?;

    let backward = dy.map(|dy| input_gradient(&layer, &x, &dy)).transpose()?;
    let time = time_of(device, || layer.forward_into(&mut y, &x, &mut workspace))?;
    let error = job
        .is_built_in()
        .then(|| verify_layer(&layer, x.view(), y.view(), &workspace, CHECKED_TOKENS))
        .transpose()?;
    if let Some(output) = &job.output {
        let mut tensors = vec![
            ("expert_ids", workspace.expert_ids()),
            ("expert_weights", workspace.routing_weights()),
            ("y", y.view()),
        ];
        tensors.extend(backward.iter().map(|(dx, _)| ("dx", dx.view())));
        output.write(device, &tensors)?;
    }

    write!(out, "model    {}\n{heading}", job.name())?;
    report_speed(out, &layer, tokens, dtype, time, backward.map(|(_, time)| time))?;
    if let Some(error) = error {
        writeln!(
            out,
            "check    passed: {} tokens are within {error:.1e} of the reference",
            tokens.min(CHECKED_TOKENS)
        )?;
    }
    Ok(report::load_chart(out, &workspace.routing().statistics()?.load)?)
}

/// The shape, the `time` of a forward pass and its rate, and the time of both passes.
pub fn report_speed<B: Backend>(
    out: &mut impl Write,
    layer: &Layer<B>,
    tokens: usize,
    dtype: DType,
    time: Duration,
    with_dx: Option<Duration>,
) -> Result {
    let experts = layer.experts();
    let hidden = layer.hidden();
    let shape =
        LayerShape::new([tokens, hidden, experts.width(), layer.router().shape()[0], layer.gate().top_k()]);
    let packing = match experts.gate_up() {
        Weights::Dense(_) => String::new(),
        quantized => format!(" on {} weights", format_name(quantized)),
    };
    let activations = match layer.activation_format() {
        ActivationFormat::Float => String::new(),
        format => format!(", {format} activations"),
    };
    let layout = if matches!(experts.down(), Weights::Repacked(_)) { ", repacked" } else { "" };
    let latent = latent_size(layer).map(|latent| format!(", latent {latent}")).unwrap_or_default();
    let flops = 2.0 * tokens as f64 * weights_per_token(layer) as f64;
    writeln!(
        out,
        "shape    {tokens} tokens, hidden {hidden}{latent}, width {}, {} experts, top {}, {dtype}{packing}{activations}{layout}",
        shape.width, shape.experts, shape.top_k
    )?;
    writeln!(out, "time     {}", report::time(time))?;
    writeln!(
        out,
        "rate     {}, {:.0} tokens/s",
        report::rate(flops, "FLOP", time),
        tokens as f64 / time.as_secs_f64().max(1e-9)
    )?;
    if let Some(time) = with_dx {
        writeln!(out, "with dx  {}", report::time(time))?;
    }
    Ok(())
}

/// `L`, if the layer projects its tokens for the routed experts.
fn latent_size<B: Backend>(layer: &Layer<B>) -> Option<usize> {
    layer
        .parameters()
        .any(|(parameter, _)| parameter == Parameter::ToLatent)
        .then(|| layer.experts().hidden())
}

/// The weights that multiply each token, without the router's.
fn weights_per_token<B: Backend>(layer: &Layer<B>) -> usize {
    let of_one = |own: Experts<'_, B>| (1 + own.activation().operands()) * own.hidden() * own.width();
    let projections = latent_size(layer).map_or(0, |latent| 2 * latent * layer.hidden());
    layer.gate().top_k() * of_one(layer.experts()) + layer.shared_expert().map_or(0, of_one) + projections
}
