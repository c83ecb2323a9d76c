//! A layer in three calls, on two devices, borrowed, and copied to another device.

use moekit::internal::workspace_byte_count;
use moekit::models::LoadOptions;
use moekit::{ActivationFormat, Layer, Parameter, Routing, RoutingSpec, Tensor, Weights};

use crate::*;

fn every_fixture() -> Vec<PathBuf> {
    let folders =
        KINDS.iter().flat_map(|kind| fixtures(kind).read_dir().unwrap()).map(|entry| entry.unwrap().path());
    folders.filter(|folder| folder.join("io.safetensors").exists()).collect()
}

fn tokens<B: Backend>(device: &B, folder: &Path) -> Tensor<B> {
    TensorFile::open(folder.join("io.safetensors")).unwrap().load(device, "x", DType::F32).unwrap()
}

#[track_caller]
fn expect_close<B: Backend, C: Backend>(result: &Tensor<B>, expected: &Tensor<C>, folder: &Path) {
    assert_eq!(result.shape(), expected.shape());
    let (result, expected) = (result.to_vec::<f32>().unwrap(), expected.to_vec::<f32>().unwrap());
    let bound = 1e-5 * expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
    assert!(
        result.iter().zip(&expected).all(|(result, expected)| (result - expected).abs() <= bound),
        "{folder:?}"
    );
}

/// The first expert stays on the CPU, and the others go to `other`.
fn experts_split_between_devices<B: Backend>(other: &B, folders: &[PathBuf]) -> moekit::Result<()> {
    let cpu = &Cpu::new();
    for folder in folders {
        let checkpoint = Checkpoint::open(model_in(folder))?;
        let (index, count) = (checkpoint.summary().moe_layers[0], checkpoint.summary().experts);
        let load = |experts| {
            checkpoint.load_with(cpu, index, &LoadOptions::new().dtype(Some(DType::F32)).experts(experts))
        };
        // Latent experts have no shards.
        let split = if checkpoint.summary().latent.is_some() { count } else { 1 };
        let (whole, near, x) = (load(0..count)?, load(0..split)?, tokens(cpu, folder));
        let far = load(split % count..count)?.to_device(other)?;
        let (choices, expected) = if whole.requires_ids() {
            let shape = [x.shape().iter().rev().skip(1).product(), whole.gate().top_k()];
            // Every few name no expert.
            let ids = (0..shape[0] * shape[1])
                .map(|pair| if pair % 5 == 4 { u32::MAX } else { (pair % count) as u32 });
            let ids = Tensor::from_slice(cpu, &Vec::from_iter(ids), &shape)?;
            (near.routed_by(&ids).route(&x)?, whole.routed_by(&ids).forward(&x)?)
        } else {
            (near.route(&x)?, whole.forward(&x)?)
        };
        let remote = far.run_experts(&x.to_device(other)?, &choices.to_device(other)?)?;
        let sums = [near.run_experts(&x, &choices)?, remote.to_device(cpu)?];
        expect_close(&near.finish(&x, &sums[split / count..])?, &expected, folder);
        expect_close(&whole.finish(&x, &[whole.run_experts(&x, &choices)?])?, &expected, folder);
    }
    Ok(())
}

#[test]
fn every_family_splits_between_two_devices() -> moekit::Result<()> {
    let folders = every_fixture();
    assert!(folders.len() > 50);
    experts_split_between_devices(&Cpu::with_instructions(moekit::cpu::InstructionSet::Portable)?, &folders)
}

#[test]
#[cfg(feature = "wgpu")]
#[ignore = "needs an adapter"]
fn split_on_wgpu() -> moekit::Result<()> {
    experts_split_between_devices(&moekit::Wgpu::new()?, &["deepseek_v3", "gguf-gpt_oss"].map(fixture))
}

#[test]
#[cfg(feature = "cuda")]
#[ignore = "needs a GPU"]
fn split_on_cuda() -> moekit::Result<()> {
    experts_split_between_devices(
        &moekit::Cuda::new(0)?,
        &["deepseek_v3", "gguf-gpt_oss", "gptq"].map(fixture),
    )
}

#[test]
fn shards_drop_the_pairs_that_the_whole_layer_does() -> moekit::Result<()> {
    let (cpu, folder) = (&Cpu::new(), fixture("mixtral"));
    let (checkpoint, x) = (Checkpoint::open(&folder)?, tokens(cpu, &folder));
    let load = |experts| {
        checkpoint.load_with(cpu, 0, &LoadOptions::new().experts(experts))?.with_capacity_factor(0.5)
    };
    let count = checkpoint.summary().experts;
    let shards = [load(0..3)?, load(3..3)?, load(3..count)?];
    let choices = shards[1].route(&x)?;
    let sums =
        shards.iter().map(|shard| shard.run_experts(&x, &choices)).collect::<moekit::Result<Vec<_>>>()?;
    let (expected, tape) = load(0..count)?.forward_taped(&x)?;
    assert!(tape.routing().statistics()?.dropped > 0);
    expect_close(&shards[0].finish(&x, &sums)?, &expected, &folder);
    Ok(())
}

#[test]
fn stages_refuse_what_belongs_to_another_call() -> moekit::Result<()> {
    let (cpu, folder) = (&Cpu::new(), fixture("mixtral"));
    let (layer, x) = (first_layer(cpu, &folder, None)?, tokens(cpu, &folder));
    let one = Tensor::zeros(cpu, DType::F32, &[1, layer.hidden()])?;
    let zeros = |shape: &[usize]| Tensor::zeros(cpu, DType::F32, shape);
    let [router, up, down] =
        [&[40, layer.hidden()][..], &[40, 1, layer.hidden()], &[40, layer.hidden(), 1]].map(zeros);
    let other = Layer::new(router?, layer.gate(), up?, down?, moekit::Activation::Relu)?;
    for (outcome, words) in [
        (layer.run_experts(&x, &layer.route(&one)?), "`choices` has shape [1, "),
        (layer.run_experts(&x, &other.route(&x)?), "`choices` are among 40 experts"),
        (layer.finish(&x, &[]), "`sums` is empty"),
        (layer.finish(&x, &[one]), "`sums` has shape [1, "),
    ] {
        let message = outcome.expect_err(words).to_string();
        assert!(message.contains(words), "{message}");
    }
    Ok(())
}

#[test]
fn a_workspace_takes_the_bytes_that_were_foretold() -> moekit::Result<()> {
    for folder in every_fixture() {
        let layer = first_layer(&Cpu::new(), &folder, None)?;
        for (tokens, dtype) in [(0, DType::F32), (1, DType::F32), (77, DType::BF16)] {
            let held = workspace_byte_count(&mut layer.workspace(tokens, dtype)?);
            assert_eq!(layer.workspace_bytes(tokens, dtype)?, held, "{folder:?}");
        }
    }
    Ok(())
}

#[test]
fn a_copy_keeps_its_activation_format() -> moekit::Result<()> {
    let cpu = &Cpu::new();
    for (name, format) in [("mixtral", ActivationFormat::Fp8), ("gguf-gpt_oss", ActivationFormat::Int8)] {
        let folder = fixture(name);
        let (layer, x) =
            (first_layer(cpu, &folder, None)?.with_activation_format(format)?, tokens(cpu, &folder));
        expect_close(&layer.to_device(cpu)?.forward(&x)?, &layer.forward(&x)?, &folder);
    }
    Ok(())
}

#[test]
fn a_borrowing_layer_gives_the_same_bits() -> moekit::Result<()> {
    let (cpu, folder) = (&Cpu::new(), fixture("qwen2_moe"));
    let (owner, x) = (first_layer(cpu, &folder, None)?, tokens(cpu, &folder));
    let part = |wanted| owner.parameters().find(|&(own, _)| own == wanted).unwrap().1;
    let [gate_up, down, shared_gate_up, shared_down] =
        [Parameter::GateUp, Parameter::Down, Parameter::SharedGateUp, Parameter::SharedDown]
            .map(|own| Weights::from(part(own)));
    let borrower =
        Layer::borrowing(cpu, owner.router(), owner.gate(), gate_up, down, owner.experts().activation())?
            .with_shared_expert(shared_gate_up, shared_down, Some(part(Parameter::SharedGate)))?;
    let ((y, tape), (expected, owners_tape)) = (borrower.forward_taped(&x)?, owner.forward_taped(&x)?);
    assert_eq!(y.to_bytes()?, expected.to_bytes()?);
    let (gradients, expected) = (borrower.backward(&x, &x, &tape)?, owner.backward(&x, &x, &owners_tape)?);
    assert_eq!(gradients.parameters.len(), 6);
    for ((parameter, own), (_, expected)) in gradients.parameters.iter().zip(&expected.parameters) {
        assert_eq!(own.to_bytes()?, expected.to_bytes()?, "{parameter:?}");
    }
    Ok(())
}

#[test]
fn ids_may_be_u32() -> moekit::Result<()> {
    let cpu = &Cpu::new();
    let ids = Tensor::from_slice(cpu, &[1u32, u32::MAX, 0, 1 << 31], &[2, 2])?;
    let routing = Routing::new(cpu, &ids, RoutingSpec::new(2))?;
    assert_eq!(routing.row_of_pair().to_vec::<i32>(cpu)?, [1, -1, 0, -1]);
    let refusal = moekit::convert(cpu, &ids, DType::F32).expect_err("ids are no floats").to_string();
    assert!(refusal.contains("u32"), "{refusal}");
    Ok(())
}
