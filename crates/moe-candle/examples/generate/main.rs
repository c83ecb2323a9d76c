//! Generates text with a Granite MoE or a Qwen3-MoE. candle runs everything but the MoE blocks.
//!
//! `cargo run --release -p moekit-candle --example generate -- MODEL --prompt TEXT --tokens N`

mod files;
mod model;
mod tokenizer;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use candle_core::Device;
use clap::Parser;
use moe_candle::ActivationFormat;

use files::Files;
use model::Model;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Continues a text greedily, on a CUDA GPU if the feature `cuda` is on and otherwise on the CPU.
#[derive(Parser)]
struct Options {
    /// A folder with config.json, tokenizer.json and safetensors, or a GGUF file
    model: PathBuf,
    /// The text to continue. No chat template is applied
    #[arg(long)]
    prompt: String,
    /// The most tokens to add
    #[arg(long, default_value_t = 64)]
    tokens: usize,
    /// Round the activations of quantised experts to int8, which is faster on a CPU
    #[arg(long)]
    int8: bool,
}

fn generate(options: &Options) -> Result<()> {
    let (device, mut files) = (Device::cuda_if_available(0)?, Files::open(&options.model)?);
    let (tokenizer, ends) = (files.tokenizer()?, files.end_tokens());
    let mut ids = tokenizer.encode(options.prompt.as_str(), true)?.get_ids().to_vec();
    if ids.is_empty() {
        return Err("--prompt has no tokens".into());
    }
    let format = if options.int8 { ActivationFormat::Int8 } else { ActivationFormat::Float };
    let mut model = Model::load(&mut files, &options.model, format, &device)?;
    let (prompt, mut stream, mut out) = (ids.len(), tokenizer.decode_stream(false), std::io::stdout());
    let mut times = vec![Instant::now()];
    for _ in 0..options.tokens {
        let next: u32 = model.next_logits(&ids)?.argmax(0)?.to_scalar()?;
        times.push(Instant::now());
        if ends.contains(&next) {
            break;
        }
        write!(out, "{}", stream.step(next)?.unwrap_or_default())?;
        out.flush()?;
        ids = vec![next];
    }
    writeln!(out)?;
    if let [start, first, .., last] = times[..] {
        let [reading, writing] = [(prompt, first - start), (times.len() - 2, last - first)]
            .map(|(tokens, time)| tokens as f64 / time.as_secs_f64());
        eprintln!("{reading:.1} tokens a second for the prompt of {prompt}, and then {writing:.1}");
    }
    Ok(())
}

fn main() -> ExitCode {
    let options = Options::parse();
    match generate(&options) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}: {error}", options.model.display());
            ExitCode::FAILURE
        }
    }
}

#[test]
fn logits_are_those_of_transformers() -> Result<()> {
    let fixtures = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/language-models");
    for folder in ["granitemoe", "qwen3_moe"].map(|family| fixtures.join(family)) {
        let io = candle_core::safetensors::load(folder.with_extension("io.safetensors"), &Device::Cpu)?;
        let ids = io["ids"].to_dtype(candle_core::DType::U32)?.to_vec1::<u32>()?;
        let mut model =
            Model::load(&mut Files::open(&folder)?, &folder, ActivationFormat::Float, &Device::Cpu)?;
        // A prompt, one token from the cache, and then several.
        for part in [0..4, 4..5, 5..ids.len()] {
            let (logits, expected) =
                (model.next_logits(&ids[part.clone()])?, io["logits"].get(part.end - 1)?);
            let error =
                ((logits - &expected)?.abs()?.max(0)? / expected.abs()?.max(0)?)?.to_scalar::<f32>()?;
            assert!(error < 1e-4, "{folder:?} {part:?}: {error}");
        }
    }
    Ok(())
}
