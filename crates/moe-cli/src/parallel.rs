//! `moekit run --expert-parallel`: one rank of a layer that is spread over several.

use std::hash::{DefaultHasher, Hasher};
use std::io::Write;
use std::rc::Rc;
use std::time::{Duration, Instant};

use moekit::dist::{self, Collectives, Mpi, Nccl, ParallelLayer, ParallelTape, Ranks};
use moekit::{
    AnyDevice, Backend, Cpu, Error, ErrorKind, Gradients, Layer, Parameter, Tensor, View, Weights, convert,
};

use crate::device;
use crate::input::Input;
use crate::job::Job;
use crate::options::RunOptions;
use crate::output::OutputFile;
use crate::run::{LONG_RUN, report_speed};
use crate::{Result, report};

/// Every rank must make as many passes, so the number cannot follow its own clock.
const TIMED_RUNS: usize = 9;

pub fn run(options: &RunOptions, out: &mut impl Write) -> Result {
    let mpi = Mpi::new()?;
    let output = options.output.as_deref().filter(|_| mpi.rank() == 0);
    let job = agree(&mpi, Job::check(options, output))?;
    let (device, passed_over) =
        agree(&mpi, device::open_for(options.backend, options.interleave, mpi.local_rank()))?;
    let heading = device::heading(&device, &passed_over);
    dist::agree_on(&mpi, "the back end", device.backend())?;
    match &device {
        AnyDevice::Cpu(cpu) => run_on(cpu, &job, &heading, Rc::new(mpi), "MPI", out),
        AnyDevice::Cuda(cuda) => run_on(cuda, &job, &heading, Rc::new(Nccl::new(cuda, mpi)?), "NCCL", out),
        AnyDevice::Wgpu(wgpu) => run_on(wgpu, &job, &heading, Rc::new(mpi), "MPI", out),
        other => Err(format!("the {} back end does not run on several processes", other.backend()).into()),
    }
}

/// Whatever may fail on some ranks goes through this, so that all of them say why they stop.
fn agree<T>(ranks: &dyn Ranks, result: Result<T>) -> Result<T> {
    let as_ours = |error: Box<dyn std::error::Error>| match error.downcast::<Error>() {
        Ok(error) => *error,
        Err(other) => Error::new(ErrorKind::InvalidArgument, "run", other.to_string()),
    };
    Ok(dist::agree(ranks, result.map_err(as_ours))?)
}

fn run_on<B: Backend>(
    device: &B,
    job: &Job,
    heading: &str,
    world: Rc<dyn Collectives<B>>,
    transport: &str,
    out: &mut impl Write,
) -> Result {
    let ranks = &*world;
    let shard = agree(ranks, job.load_layer(device, |experts| ranks.share(experts)))?;
    let layer = ParallelLayer::new(shard, world.clone())?;
    let dtype = job.dtype.unwrap_or(layer.shard().dtype());
    // Every rank reads all the tokens on the host, and uploads its share.
    let whole = agree(ranks, job.tokens.load(&Cpu::new(), layer.shard().experts().hidden(), dtype))?;
    dist::agree_on(ranks, "the input", describe(&whole))?;
    let (shape, tokens) = (whole.x.shape().to_vec(), job.tokens.count());
    let Input { x, dy } = agree(ranks, own_input(whole, tokens, layer.shard(), ranks))?;

    let (y, tape) = layer.forward_taped(&x)?;
    let line = rank_line(&layer, &tape, ranks.rank());
    let time = time_of(device, ranks, || layer.forward(&x).map(drop))?;
    let backward = dy.map(|dy| input_gradient(&layer, ranks, &x, &dy)).transpose()?;

    // Only rank 0 needs to have been given `--output`.
    if ranks.all_gather(&[job.output.is_some().into()])?[0] == [1] {
        let mut own = vec![tape.expert_ids(), tape.routing_weights(), y.view()];
        own.extend(backward.iter().map(|(dx, _)| dx.view()));
        let all = gather(device, ranks, &own)?;
        agree(ranks, job.output.as_ref().map_or(Ok(()), |output| write(output, &all, &shape)))?;
    }
    let lines = ranks.all_gather(line.as_bytes())?;
    if ranks.rank() > 0 {
        return Ok(());
    }
    write!(out, "model    {}\n{heading}", job.name())?;
    report_speed(out, layer.shard(), tokens, dtype, time, backward.map(|(_, time)| time))?;
    writeln!(
        out,
        "ranks    {}, over {transport}; what each sends in a forward pass, and keeps for training",
        ranks.size()
    )?;
    writeln!(
        out,
        "{}",
        columns("rank", ["experts", "tokens", "received", "sent", "weights", "tape"].map(String::from))
    )?;
    lines.iter().try_for_each(|line| writeln!(out, "{}", String::from_utf8_lossy(line)))?;
    Ok(report::load_chart(out, tape.load())?)
}

fn describe(Input { x, dy }: &Input<Cpu>) -> String {
    let mut hasher = DefaultHasher::new();
    [x].into_iter().chain(dy).for_each(|tensor| hasher.write(tensor.view().memory()));
    let with_dy = if dy.is_some() { " and `dy`" } else { "" };
    format!("`x`{with_dy} of {} {:?} with the checksum {:016x}", x.dtype(), x.shape(), hasher.finish())
}

/// This rank's share, on its device. A capacity for each sequence needs whole sequences.
fn own_input<B: Backend>(
    whole: Input<Cpu>,
    tokens: usize,
    layer: &Layer<B>,
    ranks: &dyn Ranks,
) -> Result<Input<B>> {
    let sequence = match whole.x.shape() {
        [.., sequence, _] if layer.sequence_capacity().is_some() => *sequence,
        _ => 1,
    };
    let (own, hidden) = (ranks.share(tokens / sequence.max(1)), layer.experts().hidden());
    let upload = |tensor: &Tensor<Cpu>| {
        let length = sequence * hidden * tensor.dtype().size();
        let bytes = &tensor.view().memory()[own.start * length..own.end * length];
        Tensor::from_bytes(layer.device(), tensor.dtype(), bytes, &[own.len(), sequence, hidden])
    };
    Ok(Input { x: upload(&whole.x)?, dy: whole.dy.as_ref().map(upload).transpose()? })
}

/// The gradient of `x`, and the time of both passes.
fn input_gradient<B: Backend>(
    layer: &ParallelLayer<B>,
    ranks: &dyn Ranks,
    x: &Tensor<B>,
    dy: &Tensor<B>,
) -> Result<(Tensor<B>, Duration)> {
    let mut dx = dist::agree(ranks, Tensor::empty(x.device(), x.dtype(), x.shape()))?;
    let time = time_of(x.device(), ranks, || {
        layer.backward_into(Gradients::new().input(&mut dx), dy, None, x, &layer.forward_taped(x)?.1)
    })?;
    Ok((dx, time))
}

/// By the host's clock, on the slowest rank.
fn time_of<B: Backend>(
    device: &B,
    ranks: &dyn Ranks,
    mut work: impl FnMut() -> moekit::Result<()>,
) -> Result<Duration> {
    let mut once = || -> Result<Duration> {
        let start = Instant::now();
        work()?;
        let ended = device.synchronize().map(|()| start.elapsed().as_nanos() as usize);
        let all = all_counts(ranks, dist::agree(ranks, ended)?)?;
        Ok(Duration::from_nanos(all.into_iter().max().unwrap_or(0) as u64))
    };
    // The first call compiles kernels and pages the weights in.
    once()?;
    let mut times = vec![once()?];
    while times[0] < LONG_RUN && times.len() < TIMED_RUNS {
        times.push(once()?);
    }
    times.sort();
    Ok(times[times.len() / 2])
}

fn all_counts(ranks: &dyn Ranks, own: usize) -> Result<Vec<usize>> {
    let all = ranks.all_gather(&own.to_le_bytes())?;
    all.into_iter().map(|bytes| Ok(usize::from_le_bytes(bytes[..].try_into()?))).collect()
}

/// On rank 0, every rank's rows of each of `own`, which have one for each token. Other ranks get none.
fn gather<B: Backend>(device: &B, ranks: &dyn Collectives<B>, own: &[View<'_, B>]) -> Result<Vec<Tensor<B>>> {
    let tokens = own[0].shape()[0];
    let (mut sent, mut received) = (vec![0; ranks.size()], all_counts(ranks, tokens)?);
    sent[0] = tokens;
    if ranks.rank() > 0 {
        received.fill(0);
    }
    let prepare = |view: &View<'_, B>| {
        let (dtype, columns) = (view.dtype(), view.shape()[view.shape().len() - 1]);
        let out = Tensor::empty(device, dtype, &[received.iter().sum(), columns])?;
        Ok((out, convert(device, view, dtype)?.reshape(&[tokens, columns])?))
    };
    let (mut outputs, inputs): (Vec<_>, Vec<_>) = dist::agree(ranks, own.iter().map(prepare).collect())?;
    ranks.all_to_all(&mut outputs, &received, &inputs, &sent).inspect_err(|error| ranks.abort(error))?;
    Ok(outputs)
}

/// `y` and `dx` get the `shape` of the input.
fn write<B: Backend>(output: &OutputFile, all: &[Tensor<B>], shape: &[usize]) -> Result {
    let mut tensors = vec![("expert_ids", all[0].view()), ("expert_weights", all[1].view())];
    for (name, rows) in ["y", "dx"].into_iter().zip(&all[2..]) {
        tensors.push((name, rows.view().reshape(shape)?));
    }
    output.write(all[0].device(), &tensors)
}

/// For a layer that has made the one forward pass of `tape`.
fn rank_line<B: Backend>(layer: &ParallelLayer<B>, tape: &ParallelTape<B>, rank: usize) -> String {
    let shard = layer.shard();
    let counts = [shard.held_experts().len(), tape.logits().shape()[0], tape.received().iter().sum()];
    let [experts, tokens, received] = counts.map(|count| count.to_string());
    let bytes = [layer.bytes_sent() as f64, weight_bytes(shard) as f64, tape.byte_count() as f64];
    let [sent, weights, saved] = bytes.map(report::bytes);
    columns(&rank.to_string(), [experts, tokens, received, sent, weights, saved])
}

fn columns(first: &str, others: [String; 6]) -> String {
    format!("{first:>7}{}", others.map(|text| format!("{text:>11}")).concat())
}

fn weight_bytes<'a, B: Backend>(layer: &'a Layer<B>) -> usize {
    let all = [layer.experts()].into_iter().chain(layer.shared_expert());
    let with_copies = |experts: moekit::Experts<'a, B>| {
        let copies = [Parameter::GateUp, Parameter::Down].into_iter().filter_map(|own| experts.fp8_copy(own));
        Vec::from_iter(
            [experts.gate_up(), experts.down()].into_iter().chain(copies.flatten().map(Weights::from)),
        )
    };
    let frozen = all.flat_map(with_copies).filter(|weights| !matches!(weights, Weights::Dense(_)));
    let packed = frozen.flat_map(moekit::internal::stored_views);
    let views = layer.parameters().map(|(_, view)| view).chain(packed);
    views.map(|view| view.layout().element_count() * view.dtype().size()).sum()
}
