//! A tensor that is named twice is refused, since readers differ on which one they take.

use crate::*;

/// Replaces the first `old` by a text of the same length.
fn rename(path: PathBuf, old: &str, new: &str) {
    edit(path, |mut bytes| {
        let start = bytes.windows(old.len()).position(|window| window == old.as_bytes()).unwrap();
        bytes[start..][..old.len()].copy_from_slice(new.as_bytes());
        bytes
    });
}

#[test]
fn in_a_safetensors_header() {
    let folder = copy_of("mixtral");
    rename(folder.path().join(WEIGHTS), "experts.4.w3", "experts.5.w3");
    expect_failure(folder.path(), &format!("`{EXPERT}` is named twice"));
}

#[test]
fn in_an_index() {
    let folder = copy_of("mixtral");
    shard(folder.path(), |_| Some("a"));
    rename(folder.path().join(INDEX), "experts.4.w3", "experts.5.w3");
    expect_failure(folder.path(), &format!("`{EXPERT}` is named twice"));
}

#[test]
fn in_two_shards() {
    let folder = copy_of("mixtral");
    shard(folder.path(), |name| Some(if name == EXPERT { "b" } else { "a" }));
    fs::copy(fixture("mixtral").join(WEIGHTS), folder.path().join("a")).unwrap();
    expect_failure(folder.path(), &format!("`{EXPERT}` is named twice, in a and in b"));
}

#[test]
fn in_one_gguf_file_or_in_two() {
    let folder = copy_of("gguf-granitemoe");
    rename(folder.path().join("model.gguf"), "ffn_gate_exps", "ffn_down_exps");
    expect_failure(folder.path(), "`blk.1.ffn_down_exps.weight` is named twice");

    let folder = copy_of("gguf-olmoe");
    rename(folder.path().join("model-00001-of-00002.gguf"), "ffn_gate_exps", "ffn_down_exps");
    expect_failure(folder.path(), "`blk.1.ffn_down_exps.weight` is named twice");
}
