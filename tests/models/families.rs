//! Every fixture on every back end, and which layers a config makes MoE.

use rayon::prelude::*;

use crate::*;

/// Those that differ from another only in what the loader reads, so that one back end is enough for them.
fn has_defaults(folder: &Path) -> bool {
    folder.to_string_lossy().ends_with("-defaults")
}

fn checkpoints() -> impl Iterator<Item = PathBuf> {
    KINDS.into_iter().flat_map(|kind| fixtures(kind).read_dir().unwrap()).map(|folder| folder.unwrap().path())
}

fn each_fixture_matches_transformers<B: Backend>(device: &B) {
    let folders: Vec<_> = checkpoints().filter(|folder| !has_defaults(folder)).collect();
    assert!(folders.len() > 100);
    // On a GPU the time goes into compiling kernels.
    folders.par_iter().for_each(|folder| {
        let error = error_on(device, folder, None);
        println!("{}: {error:.1e}", folder.display());
        assert!(error < 1e-5, "{folder:?} is off by {error}");
    });
    crate::formats::every_gguf_type_matches_gguf(device);
}

#[test]
fn on_the_cpu() {
    each_fixture_matches_transformers(&Cpu::new());
}

#[test]
fn absent_keys_have_the_defaults_of_transformers() {
    let folders: Vec<_> = checkpoints().filter(|folder| has_defaults(folder)).collect();
    assert!(folders.len() > 40);
    for folder in folders {
        let error = error_of(&folder, None);
        assert!(error < 1e-5, "{folder:?} is off by {error}");
    }
}

#[test]
fn each_gguf_architecture_matches_transformers() {
    for file in fixtures("gguf/families").read_dir().unwrap().map(|file| file.unwrap().path()) {
        let layer = moekit::models::load(&Cpu::new(), &file, 1).unwrap();
        let errors = errors_of_layer(&layer, &fixtures("families").join(file.file_stem().unwrap()));
        assert!(errors.iter().all(|&error| error < 1e-5), "{file:?} is off by {errors:?}");
    }
}

#[test]
fn the_moe_layers_are_those_of_transformers() {
    for folder in fixtures("families").read_dir().unwrap().map(|folder| folder.unwrap().path()) {
        let io = TensorFile::open(folder.join("io.safetensors")).unwrap();
        let expected = io.load(&Cpu::new(), "moe_layers", DType::F32).unwrap().to_vec::<f32>().unwrap();
        let expected: Vec<_> = expected.into_iter().map(|layer| layer as usize).collect();
        assert_eq!(Checkpoint::open(&folder).unwrap().summary().moe_layers, expected, "{folder:?}");
    }
}

#[test]
fn every_quantised_format_has_a_fixture() {
    let mut formats = Vec::new();
    let models = fixtures("quantized").read_dir().unwrap().map(|folder| model_in(&folder.unwrap().path()));
    for model in models.chain([fixtures("gguf/types.gguf")]) {
        let checkpoint = Checkpoint::open(model).unwrap();
        let parts =
            checkpoint.summary().moe_layers.iter().flat_map(|&layer| checkpoint.parts(layer).unwrap());
        formats.extend(parts.flat_map(|part| Vec::from_iter(part.format.split(" + ").map(String::from))));
    }
    for format in moekit::internal::Format::ALL {
        assert!(formats.iter().any(|name| name == format.name()), "add {format:?} to make_quantized.py");
    }
}

#[test]
#[cfg(feature = "cuda")]
#[ignore = "needs a GPU"]
fn on_cuda() {
    each_fixture_matches_transformers(&moekit::Cuda::new(0).unwrap());
}

#[test]
#[cfg(feature = "wgpu")]
#[ignore = "needs an adapter"]
fn on_wgpu() {
    each_fixture_matches_transformers(&moekit::Wgpu::new().unwrap());
}

#[test]
fn weights_can_be_narrowed() {
    for name in [
        "granitemoe",
        "mixtral",
        "gpt_oss",
        "llama4_text",
        "qwen2_moe-fused",
        "mxfp4",
        "jetmoe",
        "cohere2_moe",
        "dbrx",
    ] {
        assert!(error_of(&fixture(name), Some(DType::F16)) < 2e-3, "{name}");
    }
}

#[test]
fn the_moe_layers_are_listed() {
    let cases = [
        ("mixtral", json!({}), "0 to 7"),
        ("qwen2_moe", json!({ "decoder_sparse_step": 2, "mlp_only_layers": [3] }), "1, 5, 7"),
        ("qwen3_moe", json!({ "decoder_sparse_step": 0 }), "none"),
        ("deepseek_v3", json!({ "first_k_dense_replace": 3 }), "3 to 7"),
        ("glm4_moe", json!({ "first_k_dense_replace": 1 }), "1 to 7"),
        ("llama4_text", json!({ "moe_layers": [2, 3, 6] }), "2 to 3, 6"),
        ("llama4_text", json!({ "moe_layers": null, "interleave_moe_layer_step": 4 }), "3, 7"),
        ("exaone_moe-defaults", json!({ "first_k_dense_replace": 2 }), "2 to 7"),
        ("axk2-defaults", json!({ "moe_layer_freq": 3 }), "3, 6"),
        ("mimo_v2_flash-defaults", json!({ "moe_layer_freq": [0, 1, 0, 0, 1, 1, 1, 0] }), "1, 4 to 6"),
        ("ernie4_5_moe-defaults", json!({ "moe_layer_end_index": -1 }), "1 to 7"),
        ("jamba-defaults", json!({ "num_experts": 1, "num_experts_per_tok": 1 }), "none"),
        ("switch_transformers", json!({ "num_sparse_encoder_layers": 2 }), "1, 5"),
    ];
    for (name, changes, expected) in cases {
        let folder = copy_of(name);
        set(folder.path().join("config.json"), |config| {
            config["num_hidden_layers"] = json!(8);
            config.as_object_mut().unwrap().remove("encoder_sparse_step");
            config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        });
        let checkpoint = Checkpoint::open(folder.path()).unwrap();
        let error = checkpoint.parts(8).unwrap_err().to_string();
        assert!(error.contains("past the last") && error.ends_with(&format!("are {expected}")), "{error}");
    }
    let error = moekit::models::load(&Cpu::new(), fixture("switch_transformers"), 0).unwrap_err().to_string();
    assert!(error.contains("which is dense") && error.ends_with("are 1"), "{error}");
}

#[test]
fn a_list_of_layers_must_cover_them_all() {
    for (key, list) in [
        ("mlp_layer_types", json!(["dense", "sparse"])),
        ("mlp_layer_types", json!(["dense", "sparse", "moe", "sparse", "sparse"])),
        ("moe_layer_freq", json!([0, 1])),
    ] {
        let folder = copy_of("mimo_v2_flash-defaults");
        set(folder.path().join("config.json"), |config| config[key] = list);
        expect_failure(folder.path(), &format!("`{key}` is ["));
    }
}
