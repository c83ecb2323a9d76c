//! Loading checkpoints: transformers' results from good ones, and a clear message from bad ones.

mod bad;
mod bad_exports;
mod converting;
mod custom;
mod extras;
mod families;
mod formats;
mod gguf;
mod quantization_settings;
mod repeated;
mod settings;
mod stages;
mod unusual;

use std::fs;
use std::path::{Path, PathBuf};

use moekit::models::Checkpoint;
use moekit::models::internal::{TensorFile, estimate_memory};
use moekit::{Backend, Cpu, DType};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};
use tempfile::TempDir;

/// The folders of fixtures that hold checkpoints.
const KINDS: [&str; 3] = ["checkpoints", "families", "quantized"];
const EXPERT: &str = "model.layers.0.block_sparse_moe.experts.5.w3.weight";
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// A folder of this checkout's fixtures, or of those beside a bundled test.
fn fixtures(name: &str) -> PathBuf {
    let bundled = std::env::current_exe().unwrap().with_file_name("fixtures");
    if bundled.exists() { bundled } else { Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures") }
        .join(name)
}

fn fixture(name: &str) -> PathBuf {
    let folders = KINDS.map(|kind| fixtures(kind).join(name));
    folders.into_iter().find(|folder| folder.exists()).expect(name)
}

fn copy_of(name: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for file in fixture(name).read_dir().unwrap().map(Result::unwrap) {
        fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    folder
}

fn edit(path: PathBuf, change: impl FnOnce(Vec<u8>) -> Vec<u8>) {
    fs::write(&path, change(fs::read(&path).unwrap())).unwrap();
}

fn set(path: PathBuf, change: impl FnOnce(&mut Value)) {
    edit(path, |bytes| {
        let mut value = serde_json::from_slice(&bytes).unwrap();
        change(&mut value);
        value.to_string().into()
    });
}

/// Replaces the single file by shards; `file_of` may drop a tensor.
fn shard(folder: &Path, file_of: impl Fn(&str) -> Option<&'static str>) {
    let bytes = fs::read(folder.join(WEIGHTS)).unwrap();
    fs::remove_file(folder.join(WEIGHTS)).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    let map: serde_json::Map<_, _> =
        tensors.iter().filter_map(|(name, _)| Some((name.clone(), file_of(name)?.into()))).collect();
    for file in map.values().map(|file| file.as_str().unwrap()) {
        let own = tensors.iter().filter(|(name, _)| file_of(name) == Some(file)).cloned();
        fs::write(folder.join(file), safetensors::serialize(own, None).unwrap()).unwrap();
    }
    fs::write(folder.join(INDEX), json!({ "weight_map": map }).to_string()).unwrap();
}

/// The folder, or its last GGUF file.
fn model_in(folder: &Path) -> PathBuf {
    let files = folder.read_dir().unwrap().map(|file| file.unwrap().path());
    files.filter(|path| path.extension().is_some_and(|end| end == "gguf")).max().unwrap_or(folder.into())
}

fn first_layer<B: Backend>(
    device: &B,
    folder: &Path,
    dtype: Option<DType>,
) -> moekit::Result<moekit::Layer<B>> {
    let checkpoint = Checkpoint::open(model_in(folder))?;
    checkpoint.load(device, checkpoint.summary().moe_layers.first().copied().unwrap_or(0), dtype)
}

#[track_caller]
fn expect_failure(folder: &Path, words: &str) {
    let error = first_layer(&Cpu::new(), folder, None).map(drop).expect_err(words).to_string();
    assert!(error.contains(words), "{error}");
}

fn error_of(folder: &Path, dtype: Option<DType>) -> f32 {
    error_on(&Cpu::new(), folder, dtype)
}

fn error_on<B: Backend>(device: &B, folder: &Path, dtype: Option<DType>) -> f32 {
    let layer = first_layer(device, folder, dtype).unwrap();
    let is_dense = matches!(layer.experts().gate_up(), moekit::Weights::Dense(_));
    assert_eq!(layer.router().dtype(), dtype.filter(|_| is_dense).unwrap_or(DType::F32));
    errors_of_layer(&layer, folder).into_iter().max_by(f32::total_cmp).unwrap()
}

/// The largest errors of the layer's `y` and `dx` on the folder's f32 `x` and `dy`, relative to the largest of each.
fn errors_of_layer<B: Backend>(layer: &moekit::Layer<B>, folder: &Path) -> [f32; 2] {
    let io = TensorFile::open(folder.join("io.safetensors")).unwrap();
    let load = |name| io.load(layer.device(), name, DType::F32).unwrap();
    let (y, tape) = if layer.requires_ids() {
        let token_ids =
            Vec::from_iter(load("token_ids").to_vec::<f32>().unwrap().into_iter().map(|id| id as u32));
        let ids = Checkpoint::open(folder).unwrap().experts_of_tokens(0, &token_ids).unwrap();
        let ids = moekit::Tensor::from_slice(layer.device(), &ids, &[token_ids.len(), layer.gate().top_k()])
            .unwrap();
        layer.routed_by(&ids).forward_taped(&load("x")).unwrap()
    } else {
        layer.forward_taped(&load("x")).unwrap()
    };
    let dx = layer.backward(&load("dy"), &load("x"), &tape).unwrap().input;
    assert_eq!(y.shape(), load("y").shape());
    [(y, load("y")), (dx, load("dx"))].map(|(result, expected)| {
        let [result, expected] = [result, expected].map(|tensor| tensor.to_vec::<f32>().unwrap());
        let errors = result.iter().zip(&expected).map(|(result, expected)| (result - expected).abs());
        errors.map(f32::abs).max_by(f32::total_cmp).unwrap()
            / expected.iter().fold(0.0, |largest, value| value.abs().max(largest))
    })
}

type Entry = (String, Dtype, Vec<usize>, Vec<u8>);

/// Rewrites the single file with each tensor as `change` leaves it.
fn rewrite(folder: &Path, change: impl Fn(Entry) -> Vec<Entry>) {
    edit(folder.join(WEIGHTS), |bytes| {
        let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
        let entries: Vec<_> = tensors
            .flat_map(|(name, view)| change((name, view.dtype(), view.shape().into(), view.data().into())))
            .collect();
        let views = entries
            .iter()
            .map(|(name, dtype, shape, data)| (name, TensorView::new(*dtype, shape.clone(), data).unwrap()));
        safetensors::serialize(views, None).unwrap()
    });
}
