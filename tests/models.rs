//! Loading checkpoints: transformers' results from good ones, and a clear message from bad ones.

use std::fs;
use std::path::{Path, PathBuf};

use moekit::models::{Checkpoint, TensorFile, load};
use moekit::{Cpu, DType};
use safetensors::SafeTensors;
use serde_json::{Value, json};
use tempfile::TempDir;

const EXPERT: &str = "model.layers.0.block_sparse_moe.experts.5.w3.weight";
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/checkpoints").join(name)
}

fn copy_of(name: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for file in ["config.json", WEIGHTS, "io.safetensors"] {
        fs::copy(fixture(name).join(file), folder.path().join(file)).unwrap();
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

/// The largest error of the layer's `y` and `dx` on the folder's `x` and `dy`, relative to the largest of each.
fn error_of(folder: &Path, dtype: Option<DType>) -> f32 {
    let cpu = Cpu::new();
    let layer = Checkpoint::open(folder).unwrap().load(&cpu, 0, dtype).unwrap();
    let io = TensorFile::open(folder.join("io.safetensors")).unwrap();
    let load = |name| io.load(&cpu, name, DType::F32).unwrap();
    let (y, tape) = layer.forward_taped(&load("x")).unwrap();
    let dx = layer.backward(&load("dy"), &load("x"), &tape).unwrap().input;
    assert_eq!((y.shape(), layer.dtype()), (&[2, 17, 16][..], dtype.unwrap_or(DType::F32)));
    let errors = [(y, load("y")), (dx, load("dx"))].map(|(result, expected)| {
        let [result, expected] = [result, expected].map(|tensor| tensor.to_vec::<f32>().unwrap());
        let errors = result.iter().zip(&expected).map(|(result, expected)| (result - expected).abs());
        errors.max_by(f32::total_cmp).unwrap()
            / expected.iter().fold(0.0, |largest, value| value.abs().max(largest))
    });
    errors.into_iter().max_by(f32::total_cmp).unwrap()
}

#[test]
fn each_family_matches_transformers() {
    for name in ["granitemoe", "granitemoe-fused", "mixtral", "mixtral-fused"] {
        assert!(error_of(&fixture(name), None) < 1e-5, "{name}");
        assert!(error_of(&fixture(name), Some(DType::F16)) < 2e-3, "{name} in f16");
    }
}

#[test]
fn only_the_layers_own_shards_are_needed() {
    let folder = copy_of("mixtral");
    shard(folder.path(), |name| {
        Some(if name.contains(".w2.") {
            "a"
        } else if name.contains("_moe.") {
            "b"
        } else {
            "rest"
        })
    });
    fs::remove_file(folder.path().join("rest")).unwrap();
    assert!(error_of(folder.path(), None) < 1e-5);
}

#[test]
fn unaligned_data_and_a_config_from_windows_load() {
    let folder = copy_of("granitemoe");
    edit(folder.path().join(WEIGHTS), |mut bytes| {
        let header = u64::from_le_bytes(bytes[..8].try_into().unwrap());
        bytes.insert(8 + header as usize, b' ');
        bytes[..8].copy_from_slice(&(header + 1).to_le_bytes());
        bytes
    });
    let config = format!(
        "\u{feff}{}",
        fs::read_to_string(folder.path().join("config.json")).unwrap().replace('\n', "\r\n").replacen(
            '{',
            r#"{"note": "\"", "limit": [NaN, -Infinity],"#,
            1
        )
    );
    for bytes in [config.clone().into_bytes(), config.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
        fs::write(folder.path().join("config.json"), bytes).unwrap();
        assert!(error_of(folder.path(), None) < 1e-5);
    }
}

#[test]
fn a_bad_config_is_named_with_its_cause() {
    let cases = [
        ("model_type", json!("llama"), "`model_type` is \"llama\"; supported are"),
        ("hidden_act", json!("tanh"), "`hidden_act` is \"tanh\""),
        ("hidden_size", Value::Null, "`hidden_size` is missing"),
        ("hidden_size", json!(-16), "`hidden_size` is -16"),
        ("num_experts_per_tok", json!(9), "there are 8 experts"),
        (
            "intermediate_size",
            json!(1_000_000_000),
            "has shape [12, 16], but config.json implies [1000000000, 16]",
        ),
        ("quantization_config", json!({ "quant_method": "awq" }), "\"awq\""),
    ];
    for (key, value, words) in cases {
        let folder = copy_of("mixtral");
        set(folder.path().join("config.json"), |config| config[key] = value);
        let error = load(&Cpu::new(), folder.path(), 0).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
    assert!(load(&Cpu::new(), fixture("mixtral"), 1).unwrap_err().to_string().contains("the layers 0 to 0"));
}

#[test]
fn a_bad_file_is_named_with_its_cause() {
    type Damage = fn(&Path);
    let cases: [(Damage, &str); 9] = [
        (|folder| fs::remove_file(folder.join("config.json")).unwrap(), "there is no config.json"),
        (|folder| fs::write(folder.join("config.json"), "{").unwrap(), "config.json: it is not valid JSON"),
        (
            |folder| fs::rename(folder.join(WEIGHTS), folder.join("pytorch_model.bin")).unwrap(),
            ".bin weights",
        ),
        (|folder| fs::write(folder.join(WEIGHTS), "").unwrap(), "not a safetensors file"),
        (
            |folder| fs::write(folder.join(WEIGHTS), "version https://git-lfs.github.com/spec/v1").unwrap(),
            "git lfs pull",
        ),
        (|folder| edit(folder.join(WEIGHTS), |bytes| bytes[..bytes.len() - 1].to_vec()), "cut off"),
        (|folder| shard(folder, |name| (name != EXPERT).then_some("a")), "experts.5.w3.weight` is missing"),
        (
            |folder| {
                shard(folder, |_| Some("a"));
                fs::remove_file(folder.join("a")).unwrap();
            },
            "there is no a",
        ),
        (
            |folder| {
                shard(folder, |_| Some("a"));
                set(folder.join(INDEX), |index| index["weight_map"][EXPERT] = json!("../a"));
            },
            "not a file of this folder",
        ),
    ];
    for (damage, words) in cases {
        let folder = copy_of("mixtral");
        damage(folder.path());
        let error = load(&Cpu::new(), folder.path(), 0).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}
