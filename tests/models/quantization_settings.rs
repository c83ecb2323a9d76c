//! Wherever an exporter puts its settings, the layer is right and so is the estimate of its memory.

use moekit::internal::{format_name, stored_views};

use crate::*;

const SETTINGS: &str = "quantization_config";
const MODELOPT_FILE: &str = "hf_quant_config.json";

/// A copy of a fixture, whose config `change` gets with its settings taken out.
fn with_settings(name: &str, change: impl FnOnce(&mut Value, Value)) -> TempDir {
    let folder = copy_of(name);
    set(folder.path().join("config.json"), |config| {
        let settings = config.as_object_mut().unwrap().remove(SETTINGS).unwrap_or_default();
        config["dtype"] = json!("bfloat16");
        change(config, settings);
    });
    folder
}

fn rename(folder: &Path, from: &str, to: &str) {
    rewrite(folder, |(name, dtype, shape, data)| vec![(name.replace(from, to), dtype, shape, data)]);
}

/// `formats` are those of the routed and of any shared expert's down projection.
#[track_caller]
fn expect_right(folder: &TempDir, formats: &[&str]) {
    let layer = first_layer(&Cpu::new(), folder.path(), None).unwrap();
    let sets: Vec<_> = [Some(layer.experts()), layer.shared_expert()].into_iter().flatten().collect();
    assert_eq!(sets.iter().map(|set| format_name(set.down())).collect::<Vec<_>>(), formats);
    assert!(errors_of_layer(&layer, folder.path()).iter().all(|&error| error < 1e-5));
    let views = sets.iter().flat_map(|set| [set.gate_up(), set.down()]).flat_map(stored_views);
    let bytes: usize = views.map(|view| view.memory().len()).sum();
    assert_eq!(estimate_memory(&Checkpoint::open(folder.path()).unwrap()).unwrap().bytes, bytes as f64);
}

#[test]
fn the_settings_may_be_in_the_text_config_but_the_outer_ones_hold() {
    let places: [fn(&mut Value, Value); 4] = [
        |config, own| config["text_config"] = json!({ SETTINGS: own }),
        |config, own| (config[SETTINGS], config["text_config"]) = (json!({}), json!({ SETTINGS: own })),
        |config, own| (config[SETTINGS], config["text_config"]) = (own, json!({ SETTINGS: null })),
        |config, own| {
            (config[SETTINGS], config["text_config"]) = (own, json!({ SETTINGS: { "quant_method": "fp8" } }));
        },
    ];
    for place in places {
        expect_right(&with_settings("compressed-int4", place), &["int4_g32", "bf16"]);
    }
}

#[test]
fn modelopts_settings_may_be_in_either_file() {
    let own: Value =
        serde_json::from_slice(&fs::read(fixture("modelopt-nvfp4").join(MODELOPT_FILE)).unwrap()).unwrap();
    let mixed = |module: &str| json!({ "quant_algo": "MIXED_PRECISION", "quantized_layers": { module: { "quant_algo": "NVFP4" } } });
    let in_the_file = [Value::Null, json!({}), json!({ "quant_method": "modelopt_fp4" })];
    let in_the_config = [
        own["quantization"].clone(),
        own,
        mixed("model.layers.0.mlp.experts"),
        mixed("model.language_model.layers.0.mlp.experts"),
    ];
    for (settings, has_file) in
        in_the_file.map(|own| (own, true)).into_iter().chain(in_the_config.map(|own| (own, false)))
    {
        let folder = with_settings("modelopt-nvfp4", |config, _| config[SETTINGS] = settings);
        if !has_file {
            fs::remove_file(folder.path().join(MODELOPT_FILE)).unwrap();
        }
        expect_right(&folder, &["nvfp4", "bf16"]);
    }
}

#[test]
fn the_routed_experts_may_have_a_dtype_of_their_own() {
    const NAME: &str = "fp8-with-fp4-experts";
    let among_the_models_keys = |dtype: &'static str| {
        with_settings(NAME, |config, mut own| {
            own.as_object_mut().unwrap().remove("expert_dtype");
            (config[SETTINGS], config["expert_dtype"]) = (own, json!(dtype));
        })
    };
    for scales in [".scale", ".weight_scale_inv", ".qscale_weight"] {
        for folder in
            [with_settings(NAME, |config, own| config[SETTINGS] = own), among_the_models_keys("fp4")]
        {
            rename(folder.path(), ".scale", scales);
            expect_right(&folder, &["mxfp4", "fp8"]);
        }
    }
    expect_failure(among_the_models_keys("fp8").path(), "gate_proj.weight` is i8, expected f8e4m3");
    expect_failure(among_the_models_keys("int4").path(), "`expert_dtype` \"int4\" is not supported");
}

/// As in NVIDIA's DeepSeek-V4, whose routed experts alone were quantised again.
#[test]
fn what_modelopt_ignores_in_an_fp8_model_is_still_fp8() {
    let folder = with_settings("fp8-with-fp4-experts", |config, mut own| {
        (own["quant_algo"], own["ignore"]) = (json!("MIXED_PRECISION"), json!(["*.shared_experts.*"]));
        own["quantized_layers"] =
            json!({ "layers.0.mlp.experts": { "quant_algo": "NVFP4", "group_size": 16 } });
        config[SETTINGS] = own;
    });
    // NVFP4 holds the same weights, with each scale twice, as E4M3, and 64 times as large.
    rewrite(folder.path(), |(name, dtype, shape, data)| match name.rsplit_once('.').unwrap() {
        (module, _) if !module.contains(".experts.") => vec![(name, dtype, shape, data)],
        (_, "weight") => vec![(name, Dtype::U8, shape, data)],
        (module, _) => {
            let scales = data.iter().flat_map(|exponent| [(exponent + 6 + 7 - 127) << 3; 2]).collect();
            vec![
                (format!("{module}.weight_scale"), Dtype::F8_E4M3, vec![shape[0], 2 * shape[1]], scales),
                (format!("{module}.weight_scale_2"), Dtype::F32, vec![], (1f32 / 64.0).to_le_bytes().into()),
            ]
        }
    });
    expect_right(&folder, &["nvfp4", "fp8"]);
}

#[test]
fn mxfp8_is_decoded_exactly_under_each_exporters_name() {
    let weights = json!({ "type": "float", "num_bits": 8, "strategy": "group", "group_size": 32 });
    let groups = json!({ "group_0": { "targets": ["Linear"], "weights": weights } });
    let cases = [
        (json!({ "quant_method": "mxfp8" }), "_scale_inv"),
        (json!({ "quant_method": "fp8", "weight_block_size": [1, 32] }), "_scale_inv"),
        (json!({ "quant_algo": "MXFP8" }), "_scale"),
        (
            json!({ "quant_method": "compressed-tensors", "format": "mxfp8-quantized", "config_groups": groups }),
            "_scale",
        ),
    ];
    for (settings, suffix) in cases {
        let folder = with_settings("mxfp8", |config, _| config[SETTINGS] = settings);
        rename(folder.path(), "_scale_inv", suffix);
        expect_right(&folder, &["bf16", "bf16"]);
    }
    // bf16 would round the weights under any other scales.
    let folder = copy_of("mxfp8");
    rewrite(folder.path(), |(name, dtype, shape, data)| match name.ends_with("_scale_inv") {
        true => vec![(name, Dtype::F32, shape, data.repeat(4))],
        false => vec![(name, dtype, shape, data)],
    });
    expect_failure(folder.path(), "has a scale for each 32 inputs, expected a multiple of 128");
}

#[test]
fn the_estimate_follows_each_way_of_listing_dense_modules() {
    let cases = [
        ("modules_to_not_convert", "shared_experts", true),
        ("modules_to_not_convert", "model.layers.0.mlp.shared_experts.", true),
        ("modules_to_not_convert", "model.layers.*.shared_experts", true),
        ("modules_to_not_convert", "*.shared_experts", true),
        ("modules_to_not_convert", "gate", false),
        ("modules_to_not_convert", "shared_expert", false),
        ("ignored_layers", "language_model.model.layers.0.mlp.shared_expert*", true),
        ("ignored_layers", "*.layers.0.*.shared_experts.*", true),
        ("ignored_layers", "*shared*", true),
        ("ignored_layers", "model.layers.0.mlp.gate", false),
        ("ignored_layers", "mtp.layers.0*", false),
        ("ignored_layers", "layers.00*", false),
    ];
    for (key, entry, is_shared_dense) in cases {
        let folder = with_settings("fp8-with-fp4-experts", |config, mut own| {
            own[key] = json!([entry]);
            config[SETTINGS] = own;
        });
        let formats = estimate_memory(&Checkpoint::open(folder.path()).unwrap()).unwrap().formats;
        assert_eq!(
            Vec::from_iter(formats),
            [if is_shared_dense { "bfloat16" } else { "fp8" }, "mxfp4"],
            "{entry}"
        );
    }
}

#[test]
fn a_list_that_cannot_be_understood_gives_no_estimate() {
    let folder = with_settings("compressed-int4", |config, mut own| {
        own["ignore"] = json!(["re:(?!.*\\.experts\\.)"]);
        config[SETTINGS] = own;
    });
    let cause = estimate_memory(&Checkpoint::open(folder.path()).unwrap()).unwrap_err();
    assert!(cause.contains("the pattern \"(?!"), "{cause}");
    assert!(error_of(folder.path(), None) < 1e-5);
}
