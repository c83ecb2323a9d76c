//! The families with clamps, norms, latent projections or a token table: their configs as published, and bad ones.

use moekit::models::LoadOptions;
use moekit::{Activation, Packing, Tensor};

use crate::*;

/// A copy of a fixture whose language model has these keys, and lacks those that are `null` here.
fn changed(name: &str, changes: Value) -> TempDir {
    let folder = copy_of(name);
    set(folder.path().join("config.json"), |config| {
        let config = if config.get("text_config").is_some() { &mut config["text_config"] } else { config };
        let config = config.as_object_mut().unwrap();
        for (key, value) in changes.as_object().unwrap() {
            if value.is_null() {
                config.remove(key)
            } else {
                config.insert(key.clone(), value.clone())
            };
        }
    });
    folder
}

#[test]
fn the_keys_of_published_configs_are_read() {
    let step = json!({ "mlp_layer_types": null, "moe_layers_enum": "2, 4", "n_routed_experts": null, "moe_num_experts": 8,
        "num_experts_per_tok": null, "moe_top_k": 3, "swiglu_limits": [0, 0, 0.8, 0, 5, 7] });
    let cases = [
        ("step3p7", step, vec![2, 4]),
        ("step3p7", json!({ "mlp_layer_types": null, "moe_layer_freq": [0, 0, 1, 1, 0] }), vec![2, 3]),
        ("nemotron_h", json!({ "layers_block_type": null, "hybrid_override_pattern": "ME*-E" }), vec![1, 4]),
        ("deepseek_v4", json!({ "mlp_layer_types": null, "num_hash_layers": 0 }), vec![0, 1, 2, 3, 4]),
    ];
    for (name, changes, layers) in cases {
        let folder = changed(name, changes);
        assert_eq!(Checkpoint::open(folder.path()).unwrap().summary().moe_layers, layers, "{name}");
        assert!(error_of(folder.path(), None) < 1e-5, "{name}");
    }
    assert_eq!(Checkpoint::open(fixture("kimi_k3")).unwrap().summary().model_type, "kimi_k3");
}

#[test]
fn a_bad_key_is_named() {
    let cases = [
        ("step3p7", json!({ "swiglu_limits": [0, 1] }), "`swiglu_limits` is [0,1], expected a limit"),
        ("step3p7", json!({ "swiglu_limits_shared": [0, 0, -1, 0, 0] }), "`swiglu_limits_shared` is"),
        ("step3p7", json!({ "mlp_layer_types": null, "moe_layers_enum": "2,x" }), "`moe_layers_enum` is"),
        ("step3p7", json!({ "hidden_act": "gelu" }), "`hidden_act` is \"gelu\""),
        ("glm5_next", json!({ "swiglu_limit": 0 }), "`swiglu_limit` is 0"),
        ("deepseek_v4", json!({ "mlp_layer_types": ["moe"] }), "`mlp_layer_types` is"),
        ("deepseek_v4", json!({ "mlp_layer_types": null }), "gate.tid2eid"),
        ("deepseek_v4-defaults", json!({ "num_hash_layers": 0 }), "e_score_correction_bias"),
        ("nemotron_h", json!({ "layers_block_type": null }), "`hybrid_override_pattern` is null"),
        ("nemotron_h", json!({ "moe_latent_size": null }), "the config implies"),
        ("gemma4", json!({ "enable_moe_block": false }), "`enable_moe_block` is false"),
        ("kimi_k3", json!({ "latent_moe_use_norm": false }), "routed_expert_norm.weight` has no place"),
    ];
    for (name, changes, words) in cases {
        expect_failure(changed(name, changes).path(), words);
    }
}

#[test]
fn a_layer_without_a_limit_has_no_clamp() {
    let folder = changed("step3p7", json!({ "swiglu_limits": [1, 1, 0, 1, 1] }));
    let layer = first_layer(&Cpu::new(), folder.path(), None).unwrap();
    assert_eq!(layer.experts().activation(), Activation::SwiGlu);
    assert_eq!(layer.shared_expert().unwrap().activation(), Activation::PostClampedSwiGlu { limit: 0.4 });
}

#[test]
fn a_layer_that_routes_by_token_id_needs_its_table() {
    let (device, folder) = (Cpu::new(), fixture("deepseek_v4-defaults"));
    let checkpoint = Checkpoint::open(&folder).unwrap();
    assert_eq!(checkpoint.summary().token_id_layers, [0, 1, 2]);
    let layer = checkpoint.load(&device, 0, None).unwrap();
    let error = layer.forward(&Tensor::zeros(&device, DType::F32, &[1, 16]).unwrap()).unwrap_err();
    assert!(error.to_string().contains("routes by token id"), "{error}");
    layer.precompile_training(4, DType::F32).unwrap();

    let (gguf, all) = (
        Checkpoint::open(fixtures("gguf/families/deepseek_v4-defaults.gguf")).unwrap(),
        Vec::from_iter(0..11),
    );
    assert_eq!(gguf.experts_of_tokens(1, &all).unwrap(), checkpoint.experts_of_tokens(0, &all).unwrap());
    let fails = |checkpoint: &Checkpoint, id, words: &str| {
        let error = checkpoint.experts_of_tokens(0, &[id]).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    };
    fails(&checkpoint, 11, "`token_ids` has 11, but the vocabulary has 11");
    fails(&Checkpoint::open(fixture("deepseek_v4")).unwrap(), 0, "does not route by token id");
    let folder = copy_of("deepseek_v4-defaults");
    rewrite(folder.path(), |(name, dtype, shape, mut data)| {
        data[0] = if name.ends_with("tid2eid") { 8 } else { data[0] };
        vec![(name, dtype, shape, data)]
    });
    fails(&Checkpoint::open(folder.path()).unwrap(), 0, "names the expert 8, but there are 8");
}

#[test]
fn the_extras_stay_right_beside_narrowed_or_quantised_experts() {
    for name in ["gemma4", "kimi_k3", "nemotron_h"] {
        assert!(error_of(&fixture(name), Some(DType::F16)) < 4e-3, "{name}");
        let checkpoint = Checkpoint::open(fixture(name)).unwrap();
        let (first, options) =
            (checkpoint.summary().moe_layers[0], LoadOptions::new().quantize(Packing::Fp8));
        let [error, _] =
            errors_of_layer(&checkpoint.load_with(&Cpu::new(), first, &options).unwrap(), &fixture(name));
        assert!(error < 0.15, "{name} is off by {error}");
    }
}

#[test]
fn latent_experts_are_not_sharded() {
    let error =
        Checkpoint::open(fixture("nemotron_h")).unwrap().load_shard(&Cpu::new(), 1, None, 0..4).unwrap_err();
    assert!(error.to_string().contains("cannot be loaded in shards"), "{error}");
}

#[test]
fn an_export_of_deepseek_v4_without_its_scale_has_that_of_its_model() {
    for (hidden, given, expected) in [(4096, None, 1.5), (7168, None, 2.5), (7168, Some(2.0), 2.0)] {
        let changes =
            json!({ "model_type": "deepseek_ref", "hidden_size": hidden, "routed_scaling_factor": given });
        let summary = Checkpoint::open(changed("deepseek_v4", changes).path()).unwrap().summary().clone();
        assert_eq!(summary.gate.rule(summary.experts).unwrap().scale, expected);
    }
}
