//! Any bytes as a `config.json`, and after a zero byte as an index, beside the weights of a fixture.

#![no_main]

use std::fs;
use std::path::PathBuf;
use std::sync::LazyLock;

use moekit_fuzz::{FOLDER, load_and_run, write};

/// Each fixture's `model_type`, and its weights.
static WEIGHTS: LazyLock<Vec<(String, PathBuf)>> = LazyLock::new(|| {
    let fixtures = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures");
    let folders =
        ["checkpoints", "quantized"].map(|kind| fs::read_dir(format!("{fixtures}/{kind}")).unwrap());
    let mut folders: Vec<_> = folders.into_iter().flatten().map(|entry| entry.unwrap().path()).collect();
    folders.sort();
    let weights = |folder: PathBuf| {
        let model_type = moekit::models::Checkpoint::open(&folder).ok()?.summary().model_type;
        Some((format!("\"{model_type}\""), folder.join("model.safetensors")))
    };
    folders.into_iter().filter_map(weights).collect()
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut parts = bytes.splitn(2, |&byte| byte == 0);
    let (config, index) = (parts.next().unwrap(), parts.next());
    write("config.json", config);
    let text = String::from_utf8_lossy(config);
    let suited: Vec<_> = WEIGHTS.iter().filter(|(model_type, _)| text.contains(model_type)).collect();
    let (_, weights) = suited.get(config.len() % suited.len().max(1)).copied().unwrap_or(&WEIGHTS[0]);

    let link = FOLDER.path().join(if index.is_some() { "shard" } else { "model.safetensors" });
    std::os::unix::fs::symlink(weights, &link).unwrap();
    write("model.safetensors.index.json", index.unwrap_or_default());
    load_and_run(FOLDER.path());
    fs::remove_file(link).unwrap();
});
