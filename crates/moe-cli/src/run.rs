//! `moekit run`: one layer, from router to output.

use std::io::Write;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use moe_conformance::bench::{LayerShape, median_time, random_tensor, verify_layer};
use moekit::contract::Measure;
use moekit::models::TensorFile;
use moekit::{Backend, Cpu, DType, Gradients, Layer, Tensor, Weights, f16};

use crate::device::{AnyDevice, with_device};
use crate::options::RunOptions;
use crate::output::OutputFile;
use crate::{Result, hub, report};

pub const DEFAULT_TOKENS: usize = LayerShape::GRANITE.tokens;
/// The tokens of the built-in layer that are checked against the reference.
const CHECKED_TOKENS: usize = 512;
/// A run longer than this is timed once.
pub const LONG_RUN: Duration = Duration::from_millis(200);

pub fn run(options: &RunOptions, out: &mut impl Write) -> Result {
    // What can fail quickly goes before a download.
    let output =
        options.output.as_deref().map(|path| OutputFile::new(path, options.model.as_deref())).transpose()?;
    let input = options.input.as_deref().map(open_input).transpose()?;
    let (device, passed_over) = AnyDevice::open(options.backend)?;
    let heading = device.heading(&passed_over);
    with_device!(&device, |device| run_on(device, options, input, output, &heading, out))
}

pub fn open_input(path: &Path) -> Result<TensorFile> {
    let file = TensorFile::open(path)?;
    if file.contains("x") {
        Ok(file)
    } else {
        Err(format!("--input {} has no tensor `x`", path.display()).into())
    }
}

fn load_input<B: Backend>(device: &B, file: &TensorFile, name: &str, dtype: DType) -> Result<Tensor<B>> {
    if dtype == DType::F16 {
        let values = file.load(&Cpu::new(), name, DType::F32)?.to_vec::<f32>()?;
        if let Some(value) =
            values.iter().find(|&&value| value.is_finite() && f16::from_f32(value).is_infinite())
        {
            return Err(format!(
                "`{name}` of --input has {value}, which f16 cannot hold; use --dtype bf16 or f32"
            )
            .into());
        }
    }
    Ok(file.load(device, name, dtype)?)
}

/// The tokens for a layer.
pub struct Input<B: Backend> {
    pub x: Tensor<B>,
    pub dy: Option<Tensor<B>>,
}

impl<B: Backend> Input<B> {
    /// Those of `file`, if there is one, checked against `hidden`.
    pub fn load(device: &B, file: Option<&TensorFile>, hidden: usize, dtype: DType) -> Result<Option<Self>> {
        let Some(file) = file else { return Ok(None) };
        let x = load_input(device, file, "x", dtype)?;
        let dy = file.contains("dy").then(|| load_input(device, file, "dy", dtype)).transpose()?;
        let shape = x.shape();
        if shape.last() != Some(&hidden) {
            return Err(
                format!("`x` of --input has shape {shape:?}, expected [..., hidden = {hidden}]").into()
            );
        }
        if let Some(dy) = dy.as_ref().filter(|dy| dy.shape() != shape) {
            return Err(format!("`dy` of --input has shape {:?}, but `x` has {shape:?}", dy.shape()).into());
        }
        Ok(Some(Self { x, dy }))
    }

    pub fn random(device: &B, tokens: usize, hidden: usize, dtype: DType) -> Result<Self> {
        Ok(Self { x: random_tensor(device, dtype, &[tokens, hidden], 1.0, 0)?, dy: None })
    }

    pub fn tokens(&self) -> usize {
        self.x.shape().iter().rev().skip(1).product()
    }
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

/// The layer with the `share` of so many experts, and what to call it.
pub fn load_layer<B: Backend>(
    device: &B,
    options: &RunOptions,
    share: impl FnOnce(usize) -> Range<usize>,
) -> Result<(Layer<B>, String)> {
    let dtype = options.dtype.map(DType::from);
    let Some(model) = &options.model else {
        let layer = LayerShape::GRANITE.random_layer(device, dtype.unwrap_or(DType::BF16), 0)?;
        return Ok((layer, "built-in, of Granite's shape, with seeded weights".into()));
    };
    let checkpoint = hub::open_checkpoint(model, hub::Downloads::All)?;
    let summary = checkpoint.summary();
    let layer = options.layer.or(summary.moe_layers.first().copied()).unwrap_or(0);
    let name = format!("{} ({}), layer {layer}", model.display(), summary.model_type);
    Ok((checkpoint.load_shard(device, layer, dtype, share(summary.experts))?, name))
}

fn run_on<B: Backend + Measure>(
    device: &B,
    options: &RunOptions,
    input: Option<TensorFile>,
    output: Option<OutputFile>,
    heading: &str,
    out: &mut impl Write,
) -> Result {
    let (layer, name) = load_layer(device, options, |experts| 0..experts)?;
    let (hidden, dtype) = (layer.experts().hidden(), options.dtype.map_or(layer.dtype(), DType::from));
    let input = Input::load(device, input.as_ref(), hidden, dtype)?;
    let tokens = input.as_ref().map_or(options.tokens.unwrap_or(DEFAULT_TOKENS), Input::tokens);
    let mut workspace =
        layer.workspace(tokens, dtype).map_err(|error| format!("cannot run {tokens} tokens: {error}"))?;
    let Input { x, dy } = input.map_or_else(|| Input::random(device, tokens, hidden, dtype), Ok)?;
    let mut y = Tensor::empty(device, dtype, x.shape())?;

    let backward = dy.map(|dy| input_gradient(&layer, &x, &dy)).transpose()?;
    let time = time_of(device, || layer.forward_into(&mut y, &x, &mut workspace))?;
    let error = options
        .model
        .is_none()
        .then(|| verify_layer(&layer, x.view(), y.view(), &workspace, CHECKED_TOKENS))
        .transpose()?;
    if let Some(output) = output {
        let mut tensors = vec![
            ("expert_ids", workspace.expert_ids()),
            ("expert_weights", workspace.routing_weights()),
            ("y", y.view()),
        ];
        tensors.extend(backward.iter().map(|(dx, _)| ("dx", dx.view())));
        output.write(device, &tensors)?;
    }

    write!(out, "model    {name}\n{heading}")?;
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
    let hidden = experts.hidden();
    let shape =
        LayerShape::new([tokens, hidden, experts.width(), layer.router().shape()[0], layer.gate().top_k()]);
    let packing = match experts.gate_up() {
        Weights::Packed(packed) => format!(" on {} weights", packed.packing()),
        _ => String::new(),
    };
    // A shared expert is one more choice, of its own width.
    let widths = shape.top_k * shape.width + layer.shared_expert().map_or(0, |shared| shared.width());
    let flops = 2.0 * (1 + experts.activation().operands()) as f64 * (tokens * hidden) as f64 * widths as f64;
    writeln!(
        out,
        "shape    {tokens} tokens, hidden {hidden}, width {}, {} experts, top {}, {dtype}{packing}",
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
