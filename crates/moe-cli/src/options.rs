//! The command line.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand, ValueEnum};
use moekit::internal::Format;
use moekit::models::internal::quantization_targets;
use moekit::{ActivationFormat, DType, Packing};

/// Runs and times Mixture-of-Experts layers.
///
/// With no command, it runs a built-in layer of Granite's shape on the best device, and checks the result.
#[derive(Parser)]
#[command(name = "moekit", version)]
pub struct Options {
    #[command(subcommand)]
    pub command: Option<Command>,
}

#[derive(Subcommand)]
pub enum Command {
    /// List the back ends, and why any is missing
    Devices,
    /// Run one MoE layer of a checkpoint
    Run(RunOptions),
    /// Show a checkpoint's family, MoE layers, shapes, quantisation and memory
    Inspect(InspectOptions),
    /// Time the benchmark workloads
    Bench(BenchOptions),
}

#[derive(Args, Default)]
pub struct RunOptions {
    /// A checkpoint's folder, a GGUF file, or an id on the Hugging Face hub: owner/name, owner/name:Q4_K_M or
    /// owner/name/file.gguf, each with an optional @revision [default: a built-in layer, which is checked]
    pub model: Option<PathBuf>,
    /// The layer's number [default: the first MoE layer that can run]
    #[arg(long, value_name = "N", requires = "model")]
    pub layer: Option<usize>,
    /// A safetensors file whose tensor `x` is [..., hidden], in any float dtype [default: random tokens]
    #[arg(long, value_name = "FILE")]
    pub input: Option<PathBuf>,
    /// A safetensors file to write, with `y`, `expert_ids` and `expert_weights`
    #[arg(long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Where to run
    #[arg(long, value_enum, default_value_t)]
    pub backend: BackendChoice,
    /// The dtype of the tokens, and of weights that are not quantised [default: the checkpoint's]
    #[arg(long, value_enum, ignore_case = true)]
    pub dtype: Option<FloatType>,
    /// Quantise the experts while loading them, by rounding to nearest
    #[arg(long, value_name = "FORMAT", value_parser = packing_parser(), ignore_case = true)]
    pub quantize: Option<Packing>,
    /// Decode quantised experts to --dtype while loading them
    #[arg(long, conflicts_with = "quantize", requires = "model")]
    pub dequantize: bool,
    /// The format of the rows that the experts multiply. With fp8, the experts are in fp8 or mxfp4, or are dense and
    /// get a copy in fp8. With int8, which is for CPUs, they are in any quantised format but fp8
    #[arg(long, value_enum, value_name = "FORMAT", default_value_t, ignore_case = true)]
    pub activations: Activations,
    /// Use the CPU, and interleave the rows of 4-bit experts, which makes int8 activations faster
    #[arg(long)]
    pub interleave: bool,
    /// The number of random tokens [default: 512]
    #[arg(long, value_name = "N", conflicts_with = "input")]
    pub tokens: Option<usize>,
    /// Spread the experts and the tokens over the ranks that mpirun started; rank 0 writes the output
    #[arg(long, requires = "model")]
    pub expert_parallel: bool,
}

#[derive(Args)]
pub struct InspectOptions {
    /// A checkpoint's folder, a GGUF file, or an id on the Hugging Face hub, as for `run`
    pub model: PathBuf,
}

#[derive(Args)]
pub struct BenchOptions {
    /// Workloads, by name or prefix [default: those that suit the device]
    #[arg(value_name = "NAME")]
    pub names: Vec<String>,
    /// Where to run
    #[arg(long, value_enum, default_value_t)]
    pub backend: BackendChoice,
    /// Skip the other float dtypes
    #[arg(long, value_enum, ignore_case = true)]
    pub dtype: Option<FloatType>,
    /// Time the CUDA kernels that an older card gets: 80 for sm_80, or 75
    #[arg(long, value_name = "SM")]
    pub cuda_architecture: Option<u32>,
    /// Use the CPU, and interleave the rows of 4-bit experts, which makes int8 activations faster
    #[arg(long, conflicts_with = "cuda_architecture")]
    pub interleave: bool,
    /// Print one JSON object a line
    #[arg(long)]
    pub json: bool,
    /// With --json, add the experts that each token chose, so that a peer can be timed on the same routing
    #[arg(long, requires = "json")]
    pub expert_ids: bool,
    /// Prepare and check this many workloads at once, and then time them one by one. All of them are in memory together
    #[arg(long, value_name = "N", default_value_t = NonZeroUsize::MIN)]
    pub jobs: NonZeroUsize,
    /// List the workloads instead of running them
    #[arg(long, conflicts_with = "json")]
    pub list: bool,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum BackendChoice {
    #[default]
    Auto,
    Cpu,
    Cuda,
    Wgpu,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum FloatType {
    F32,
    F16,
    Bf16,
}

impl From<FloatType> for DType {
    fn from(choice: FloatType) -> Self {
        match choice {
            FloatType::F32 => Self::F32,
            FloatType::F16 => Self::F16,
            FloatType::Bf16 => Self::BF16,
        }
    }
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum Activations {
    #[default]
    Float,
    Fp8,
    Int8,
}

impl From<Activations> for ActivationFormat {
    fn from(choice: Activations) -> Self {
        match choice {
            Activations::Float => Self::Float,
            Activations::Fp8 => Self::Fp8,
            Activations::Int8 => Self::Int8,
        }
    }
}

fn packing_parser() -> impl TypedValueParser<Value = Packing> {
    let name_of = |packing| Format::of(packing).name();
    PossibleValuesParser::new(quantization_targets().map(name_of)).map(move |name| {
        let named = quantization_targets().find(|&packing| name_of(packing).eq_ignore_ascii_case(&name));
        named.expect("clap has checked the name")
    })
}

/// What clap has to say about the mistake, without its usage text.
pub fn first_paragraphs(error: &clap::Error) -> String {
    let text = error.to_string();
    let is_about_the_mistake =
        |paragraph: &&str| !paragraph.starts_with("Usage:") && !paragraph.starts_with("For more");
    let paragraphs: Vec<_> =
        text.trim_start_matches("error: ").split("\n\n").take_while(is_about_the_mistake).collect();
    format!("{}; see --help", paragraphs.join("; "))
}
