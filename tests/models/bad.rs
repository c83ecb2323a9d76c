//! A checkpoint that cannot be run gets a message with the file or the tensor, and the cause.

use crate::*;

#[test]
fn a_bad_config_is_named_with_its_cause() {
    let cases = [
        (
            "model_type",
            json!("Mixtral2"),
            "`model_type` is \"Mixtral2\", which moekit does not know; the nearest names are mixtral, ",
        ),
        ("model_type", json!("doge"), "`model_type` is \"doge\", which is not supported: the router"),
        ("hidden_act", json!("tanh"), "`hidden_act` is \"tanh\""),
        ("hidden_size", Value::Null, "`hidden_size` is missing"),
        ("hidden_size", json!(-16), "`hidden_size` is -16"),
        ("num_experts_per_tok", json!(9), "there are 8 experts"),
        (
            "intermediate_size",
            json!(1_000_000_000),
            "has shape [12, 16], but the config implies [1000000000, 16]",
        ),
        ("num_hidden_layers", json!(1_000_000_000), "above the limit"),
        ("quantization_config", json!({ "quant_method": "hqq" }), "\"hqq\"; supported are"),
    ];
    for (key, value, words) in cases {
        let folder = copy_of("mixtral");
        set(folder.path().join("config.json"), |config| config[key] = value);
        expect_failure(folder.path(), words);
    }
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
        expect_failure(folder.path(), words);
    }
}

#[test]
fn a_name_from_a_file_is_shown_with_escapes() {
    let folder = copy_of("mixtral");
    rewrite(folder.path(), |entry| {
        let odd = (format!("{EXPERT}\x1b[2J\n\u{9b}\u{202e}é"), Dtype::U8, vec![1], vec![0]);
        if entry.0 == EXPERT { vec![entry, odd] } else { vec![entry] }
    });
    expect_failure(folder.path(), r"weight\u{1b}[2J\n\u{9b}\u{202e}é` has no place");
}

#[test]
fn a_familys_own_keys_are_checked() {
    let cases = [
        ("deepseek_v3", "n_group", json!(3), "3 groups, which do not divide 8"),
        ("deepseek_v3", "routed_scaling_factor", json!("2"), "`routed_scaling_factor` is \"2\""),
        ("deepseek_v3", "n_shared_experts", Value::Null, "shared_experts.down_proj.weight` has no place"),
        ("deepseek_v2", "scoring_func", json!("sigmoid"), "expected \"softmax\" in this family"),
        ("deepseek_v2", "topk_method", json!("noaux_tc"), "`topk_method` is"),
        ("qwen2_moe", "norm_topk_prob", json!("false"), "expected true or false"),
        ("qwen2_moe", "mlp_only_layers", json!(3), "a list of whole numbers"),
        ("switch_transformers", "router_bias", json!(true), "router.classifier.bias` is missing"),
        (
            "fp8",
            "quantization_config",
            json!({ "quant_method": "fp8", "weight_block_size": [64, 128] }),
            "implies [3, 2]",
        ),
        (
            "fp8",
            "quantization_config",
            json!({ "quant_method": "fp8", "weight_block_size": [128, 64] }),
            "a multiple of 128",
        ),
        ("mxfp4", "intermediate_size", json!(32), "gate_up_proj_blocks` has shape [4, 192, 2, 16]"),
    ];
    for (name, key, value, words) in cases {
        let folder = copy_of(name);
        set(folder.path().join("config.json"), |config| config[key] = value);
        expect_failure(folder.path(), words);
    }
}

#[test]
fn quantised_tensors_must_be_whole_and_alike() {
    type Change = fn(Entry) -> Vec<Entry>;
    let cases: [(&str, Change, &str); 4] = [
        ("1.up_proj.weight_scale_inv", |_| vec![], "1.up_proj.weight_scale_inv` is missing"),
        (
            "1.up_proj.weight",
            |(name, _, shape, data)| vec![(name, Dtype::I8, shape, data)],
            "is i8, expected",
        ),
        (
            "1.up_proj.weight",
            |(name, _, shape, data)| vec![(name, Dtype::BF16, shape, data.repeat(2))],
            "is bf16, expected f8e4m3 like",
        ),
        (
            "gate.weight",
            |(name, _, shape, data)| vec![(name, Dtype::F8_E4M3, shape, data[..272].into())],
            "gate.weight_scale_inv` is missing",
        ),
    ];
    for (end, change, words) in cases {
        let folder = copy_of("fp8");
        rewrite(folder.path(), |entry| if entry.0.ends_with(end) { change(entry) } else { vec![entry] });
        expect_failure(folder.path(), words);
    }
}
