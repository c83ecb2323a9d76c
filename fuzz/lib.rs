//! What the fuzz targets share.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use moekit::models::{Checkpoint, LoadOptions};
use moekit::{Cpu, DType, Tensor};
use tempfile::TempDir;

/// The parsers take paths, so each input becomes a file here.
pub static FOLDER: LazyLock<TempDir> = LazyLock::new(|| TempDir::new().unwrap());

pub fn write(name: &str, bytes: &[u8]) -> PathBuf {
    let path = FOLDER.path().join(name);
    std::fs::write(&path, bytes).unwrap();
    path
}

/// A checkpoint may be refused, with a message that is safe to print. A layer that loads must run.
pub fn load_and_run(path: &Path) {
    load_with_and_run(path, &LoadOptions::new());
}

pub fn load_with_and_run(path: &Path, options: &LoadOptions) {
    let cpu = Cpu::new();
    let loaded = Checkpoint::open(path).and_then(|checkpoint| {
        let _ = moekit::models::internal::estimate_memory(&checkpoint);
        let first = checkpoint.summary().moe_layers.first().copied().unwrap_or(0);
        checkpoint.load_with(&cpu, first, options)
    });
    match loaded {
        Ok(layer) => {
            let x = Tensor::zeros(&cpu, DType::F32, &[1, layer.hidden()]).unwrap();
            let ids = Tensor::zeros(&cpu, DType::I32, &[1, layer.gate().top_k()]).unwrap();
            if layer.requires_ids() { layer.routed_by(&ids).forward(&x) } else { layer.forward(&x) }.unwrap();
        }
        Err(error) => assert!(!error.to_string().contains(char::is_control), "{error:?}"),
    }
}
