//! `moekit run`: one layer, from router to output.

use std::io::Write;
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

/// The tokens of the built-in layer that are checked against the reference.
const CHECKED_TOKENS: usize = 512;
/// A run longer than this is timed once.
const LONG_RUN: Duration = Duration::from_millis(200);

pub fn run(options: &RunOptions, out: &mut impl Write) -> Result {
    // What can fail quickly goes before a download.
    let output =
        options.output.as_deref().map(|path| OutputFile::new(path, options.model.as_deref())).transpose()?;
    let input = options.input.as_deref().map(open_input).transpose()?;
    let (device, passed_over) = AnyDevice::open(options.backend)?;
    let mut heading = format!("device   {}: {}\n", device.backend(), device.description());
    for reason in passed_over {
        heading += &format!("skipped  {reason}\n");
    }
    with_device!(&device, |device| run_on(device, options, input, output, &heading, out))
}

fn open_input(path: &Path) -> Result<TensorFile> {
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

/// The gradient of `x`, and the time of both passes.
fn input_gradient<B: Backend + Measure>(
    layer: &Layer<B>,
    x: &Tensor<B>,
    dy: &Tensor<B>,
) -> Result<(Tensor<B>, Duration)> {
    if dy.shape() != x.shape() {
        return Err(format!("`dy` of --input has shape {:?}, but `x` has {:?}", dy.shape(), x.shape()).into());
    }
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

/// The layer, and what to call it.
fn load_layer<B: Backend>(device: &B, options: &RunOptions) -> Result<(Layer<B>, String)> {
    let dtype = options.dtype.map(DType::from);
    let Some(model) = &options.model else {
        let layer = LayerShape::GRANITE.random_layer(device, dtype.unwrap_or(DType::BF16), 0)?;
        return Ok((layer, "built-in, of Granite's shape, with seeded weights".into()));
    };
    let checkpoint = hub::open_checkpoint(model, hub::Downloads::All)?;
    let summary = checkpoint.summary();
    let layer = options.layer.or(summary.moe_layers.first().copied()).unwrap_or(0);
    let name = format!("{} ({}), layer {layer}", model.display(), summary.model_type);
    Ok((checkpoint.load(device, layer, dtype)?, name))
}

fn run_on<B: Backend + Measure>(
    device: &B,
    options: &RunOptions,
    input: Option<TensorFile>,
    output: Option<OutputFile>,
    heading: &str,
    out: &mut impl Write,
) -> Result {
    let (layer, name) = load_layer(device, options)?;
    let (experts, dtype) = (layer.experts(), options.dtype.map_or(layer.dtype(), DType::from));
    let hidden = experts.hidden();
    let [x, dy] = ["x", "dy"].map(|name| {
        input
            .iter()
            .find(|file| file.contains(name))
            .map(|file| load_input(device, file, name, dtype))
            .transpose()
    });
    let (x, dy) = (x?, dy?);
    let tokens = match x.as_ref().map(Tensor::shape) {
        Some([leading @ .., last]) if *last == hidden => leading.iter().product(),
        Some(shape) => {
            return Err(
                format!("`x` of --input has shape {shape:?}, expected [..., hidden = {hidden}]").into()
            );
        }
        None => options.tokens.unwrap_or(LayerShape::GRANITE.tokens),
    };
    let mut workspace =
        layer.workspace(tokens, dtype).map_err(|error| format!("cannot run {tokens} tokens: {error}"))?;
    let x = x.map_or_else(|| random_tensor(device, dtype, &[tokens, hidden], 1.0, 0), Ok)?;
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
            ("expert_weights", workspace.expert_weights()),
            ("y", y.view()),
        ];
        tensors.extend(backward.iter().map(|(dx, _)| ("dx", dx.view())));
        output.write(device, &tensors)?;
    }

    let shape = LayerShape::new([tokens, hidden, experts.width(), experts.count(), layer.gate().top_k()]);
    let packing = match experts.gate_up() {
        Weights::Packed(packed) => format!(" on {} weights", packed.packing()),
        _ => String::new(),
    };
    // A shared expert is one more choice, of its own width.
    let widths = shape.top_k * shape.width + layer.shared_expert().map_or(0, |shared| shared.width());
    let flops = 2.0 * (1 + experts.activation().operands()) as f64 * (tokens * hidden) as f64 * widths as f64;
    write!(out, "model    {name}\n{heading}")?;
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
    if let Some((_, time)) = backward {
        writeln!(out, "with dx  {}", report::time(time))?;
    }
    if let Some(error) = error {
        writeln!(
            out,
            "check    passed: {} tokens are within {error:.1e} of the reference",
            tokens.min(CHECKED_TOKENS)
        )?;
    }
    Ok(report::load_chart(out, &workspace.routing().statistics()?.load)?)
}
