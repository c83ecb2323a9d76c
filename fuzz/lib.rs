//! What the fuzz targets share.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use moekit::models::Checkpoint;
use moekit::{Cpu, DType, Tensor};
use tempfile::TempDir;

/// The parsers take paths, so each input becomes a file here.
pub static FOLDER: LazyLock<TempDir> = LazyLock::new(|| TempDir::new().unwrap());

pub fn write(name: &str, bytes: &[u8]) -> PathBuf {
    let path = FOLDER.path().join(name);
    std::fs::write(&path, bytes).unwrap();
    path
}

/// A checkpoint may be refused, but a layer that loads must run.
pub fn load_and_run(path: &Path) {
    let Ok(checkpoint) = Checkpoint::open(path) else { return };
    let (cpu, summary) = (Cpu::new(), checkpoint.summary());
    let first = summary.moe_layers.first().copied().unwrap_or(0);
    if let Ok(layer) = checkpoint.load(&cpu, first, None) {
        layer.forward(&Tensor::zeros(&cpu, DType::F32, &[1, summary.hidden]).unwrap()).unwrap();
    }
}
