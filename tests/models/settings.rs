//! `null`, the numbers that are not finite, and settings that we do not apply. None falls back to a default.

use moekit::Activation;

use crate::*;

/// A copy of a fixture with `key` set to `text`, which need not be JSON.
fn with(name: &str, key: &str, text: &str) -> TempDir {
    let folder = copy_of(name);
    let path = folder.path().join("config.json");
    set(path.clone(), |config| config[key] = json!("HERE"));
    edit(path, |bytes| String::from_utf8(bytes).unwrap().replace("\"HERE\"", text).into());
    folder
}

fn nest(folder: &Path) {
    edit(folder.join("config.json"), |config| [br#"{"text_config": "#, &config[..], b"}"].concat());
}

#[test]
fn a_value_without_a_meaning_is_an_error_that_names_the_key() {
    let keys = [
        ("mixtral", "hidden_act"),
        ("mixtral", "num_experts_per_tok"),
        ("qwen3_moe", "decoder_sparse_step"),
        ("deepseek_v2", "topk_method"),
        ("deepseek_v2", "n_group"),
        ("deepseek_v2", "topk_group"),
        ("deepseek_v3", "first_k_dense_replace"),
        ("deepseek_v3", "n_group"),
        ("deepseek_v3", "topk_group"),
        ("deepseek_v3", "n_shared_experts"),
        ("glm4_moe", "routed_scaling_factor"),
        ("gpt_oss", "swiglu_alpha"),
        ("kimi_linear", "num_experts_per_token"),
        ("kimi_linear", "num_expert_group"),
        ("switch_transformers", "expert_capacity"),
        ("switch_transformers", "encoder_sparse_step"),
        ("switch_transformers", "dense_act_fn"),
    ];
    for (name, key) in keys {
        for text in ["null", "NaN", "Infinity", "-Infinity", r#"{"__float__": "Infinity"}"#] {
            let folder = with(name, key, text);
            expect_failure(folder.path(), &format!("`{key}`"));
            nest(folder.path());
            expect_failure(folder.path(), &format!("`{key}`"));
        }
    }
    for text in ["null", "NaN", "-Infinity"] {
        expect_failure(with("gpt_oss", "swiglu_limit", text).path(), &format!("`swiglu_limit` is {text},"));
    }
    for key in ["norm_topk_prob", "mlp_only_layers", "quantization_config"] {
        expect_failure(with("qwen3_moe", key, "NaN").path(), &format!("`{key}` is NaN,"));
    }
}

#[test]
fn a_null_flag_is_false() {
    let gate = |folder: TempDir| Checkpoint::open(folder.path()).unwrap().summary().gate;
    for name in ["deepseek_v3", "glm4_moe"] {
        let [null, nested, off, on] =
            ["null", "null", "false", "true"].map(|text| with(name, "norm_topk_prob", text));
        nest(nested.path());
        let off = gate(off);
        assert!(gate(null) == off && gate(nested) == off && gate(on) != off, "{name}");
    }
}

#[test]
fn an_infinite_limit_is_no_clamp() {
    for text in ["Infinity", r#"{"__float__": "Infinity"}"#] {
        let layer = first_layer(&Cpu::new(), with("gpt_oss", "swiglu_limit", text).path(), None).unwrap();
        assert!(matches!(
            layer.experts().activation(),
            Activation::ClampedSwiGlu { limit: f32::INFINITY, .. }
        ));
    }
}

#[test]
fn settings_for_single_layers_are_refused() {
    let folder = with("mixtral", "per_layer_config", r#"{"0": {"num_experts_per_tok": 1}}"#);
    expect_failure(folder.path(), "`per_layer_config` is set");
    nest(folder.path());
    expect_failure(folder.path(), "`per_layer_config` is set");
    for text in ["null", "{}", r#"{"0": {}}"#, r#"{"0": {"num_attention_heads": 2}}"#] {
        assert!(error_of(with("mixtral", "per_layer_config", text).path(), None) < 1e-5);
    }
}

#[test]
fn a_setting_that_the_family_does_not_apply_is_refused() {
    for (name, key, neutral, other) in [
        ("laguna", "moe_router_logit_softcapping", "0.0", "30.0"),
        ("minimax_m2", "use_routing_bias", "true", "false"),
        ("afmoe", "route_norm", "true", "null"),
        ("afmoe", "score_func", r#""sigmoid""#, r#""softmax""#),
        ("cohere2_moe", "shared_expert_combination_strategy", r#""average""#, r#""max""#),
        ("hunyuan_v1_moe", "moe_topk", "[3, 3]", "[3,2]"),
    ] {
        assert!(error_of(with(name, key, neutral).path(), None) < 1e-5, "{key}");
        expect_failure(with(name, key, other).path(), &format!("`{key}` is {other}"));
    }
    let folder = copy_of("dbrx");
    set(folder.path().join("config.json"), |config| {
        config["ffn_config"]["moe_normalize_expert_weights"] = json!(2)
    });
    expect_failure(folder.path(), "`ffn_config.moe_normalize_expert_weights` is 2");
}
