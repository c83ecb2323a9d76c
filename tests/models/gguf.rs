//! Damaged and unsupported GGUF files.

use crate::*;

const FILE: &str = "model.gguf";

/// The offset just past the first `text`.
fn after(bytes: &[u8], text: &str) -> usize {
    bytes.windows(text.len()).position(|window| window == text.as_bytes()).unwrap() + text.len()
}

#[test]
fn a_bad_header_is_named_with_its_cause() {
    // What to find, how far past it to write, and what.
    let cases: [(&str, usize, &[u8], &str); 10] = [
        ("GGU", 0, b"X", "not a GGUF file"),
        ("GGUF", 0, &[9], "version is 9"),
        ("GGUF", 0, &[0, 0, 0, 3], "big-endian"),
        ("GGUF", 4, &[0xff; 8], "header is damaged"),
        ("GGUF", 20, &[0xff; 8], "ends within its header"),
        (
            "qwen",
            0,
            b"9",
            "`general.architecture` is \"qwen9moe\", which moekit does not know; the nearest names are qwen2moe, qwen3moe, ",
        ),
        ("qwen3moe.expert_coun", 0, b"x", "`qwen3moe.expert_count` is missing"),
        ("ffn_up_exps.weight", 4 + 24, &[34], "`blk.1.ffn_up_exps.weight` is TQ1_0, expected"),
        ("ffn_up_exps.weight", 4 + 8, &[0xff; 8], "a tensor `blk.1.ffn_up_exps.weight` of shape"),
        ("ffn_nor", 0, b"x", "`blk.1.ffn_norx.weight` has no place"),
    ];
    for (text, distance, patch, words) in cases {
        let folder = copy_of("gguf-qwen3_moe");
        edit(folder.path().join(FILE), |mut bytes| {
            let start = after(&bytes, text) + distance;
            bytes[start..][..patch.len()].copy_from_slice(patch);
            bytes
        });
        expect_failure(folder.path(), words);
    }
}

#[test]
fn a_routing_rule_is_never_guessed() {
    for (text, distance, byte, words) in [
        ("expert_gating_func", 4, 9, "`deepseek2.expert_gating_func` is 9"),
        ("expert_gating_func", 4, 4, "`deepseek2.expert_gating_func` is set"),
        ("expert_group_used_coun", 0, b'x', "`deepseek2.expert_group_used_count` is missing"),
    ] {
        let folder = copy_of("gguf-deepseek_v3");
        edit(folder.path().join(FILE), |mut bytes| {
            let offset = after(&bytes, text) + distance;
            bytes[offset] = byte;
            bytes
        });
        expect_failure(folder.path(), words);
    }
}

/// Puts one more key, of this GGUF value type, before the others. A second key pads, so that the data stays aligned.
fn add_key(folder: &Path, key: &str, kind: u32, value: &[u8]) {
    let entry = |key: &str, kind: u32, value: &[u8]| {
        [&(key.len() as u64).to_le_bytes(), key.as_bytes(), &kind.to_le_bytes(), value].concat()
    };
    let mut added = entry(key, kind, value);
    added.extend(entry(&"_".repeat(32 - (added.len() + 13) % 32), 0, &[0]));
    edit(folder.join(FILE), |mut bytes| {
        bytes[16] += 2;
        bytes.splice(24..24, added);
        bytes
    });
}

#[test]
fn a_key_that_changes_the_result_is_applied_or_refused() {
    let floats = |values: [f32; 2]| {
        [&6u32.to_le_bytes()[..], &2u64.to_le_bytes(), &values.map(f32::to_le_bytes).concat()].concat()
    };
    let (word, float) =
        (|value: u32| value.to_le_bytes().to_vec(), |value: f32| value.to_le_bytes().to_vec());
    let cases = [
        ("prism.hadamard.block_size", 4, word(128), Some("is set")),
        ("prism.hadamard.sign_values", 9, floats([0.0, 0.0]), Some("is set")),
        ("qwen3moe.swiglu_clamp_exp", 9, floats([0.0, 7.0]), Some("is set")),
        ("qwen3moe.swiglu_clamp_exp", 9, floats([0.0, 0.0]), None),
        ("qwen3moe.expert_gating_func", 4, word(2), Some("is set")),
        ("qwen3moe.expert_gating_func", 4, word(1), None),
        ("qwen3moe.expert_group_count", 4, word(2), Some("is set")),
        ("qwen3moe.expert_weights_scale", 6, float(2.5), Some("is set")),
        ("qwen3moe.expert_weights_scale", 6, float(f32::NAN), Some("is NaN")),
        ("qwen3moe.expert_weights_scale", 6, float(f32::INFINITY), Some("is Infinity")),
        ("qwen3moe.expert_weights_scale", 6, float(0.0), None),
        ("qwen3moe.expert_weights_norm", 9, floats([0.0, 1.0]), Some("is [0.0,1.0]")),
        ("qwen3moe.expert_used_count", 4, word(1), Some("twice")),
    ];
    for (key, kind, value, refusal) in cases {
        let folder = copy_of("gguf-qwen3_moe");
        add_key(folder.path(), key, kind, &value);
        match refusal {
            Some(words) => expect_failure(folder.path(), &format!("`{key}` {words}")),
            None => assert!(error_of(folder.path(), None) < 1e-5, "{key}"),
        }
    }
}

#[test]
fn every_file_must_be_there_and_whole() {
    let folder = copy_of("gguf-gpt_oss");
    for length in [9000, 300, 4] {
        edit(folder.path().join(FILE), |bytes| bytes[..length].to_vec());
        expect_failure(folder.path(), "was the download cut off?");
    }
    let error = moekit::models::load(&Cpu::new(), folder.path(), 1).unwrap_err().to_string();
    assert!(error.contains("name the file itself"), "{error}");

    let folder = copy_of("gguf-olmoe");
    fs::remove_file(folder.path().join("model-00001-of-00002.gguf")).unwrap();
    expect_failure(folder.path(), "model-00001-of-00002.gguf: ");
}

#[test]
fn no_changed_byte_of_a_header_panics() {
    let (folder, mut refused) = (copy_of("gguf-deepseek_v3"), 0);
    let whole = fs::read(folder.path().join(FILE)).unwrap();
    let end = after(&whole, "ffn_down_shexp.weight") + 32;
    for (offset, byte) in (0..end).flat_map(|offset| [(offset, 0), (offset, 0xff)]) {
        let mut bytes = whole.clone();
        bytes[offset] = byte;
        fs::write(folder.path().join(FILE), bytes).unwrap();
        refused += usize::from(first_layer(&Cpu::new(), folder.path(), None).is_err());
    }
    assert!(refused > end);
}
