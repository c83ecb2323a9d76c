use crate::{fails, fixture, moekit, succeeds};

#[test]
fn a_folder_and_a_gguf_file_are_described() {
    let cases: [(&str, &[&str]); 4] = [
        ("checkpoints/granitemoe", &["outside  the model multiplies the output by `residual_multiplier`"]),
        (
            "checkpoints/deepseek_v3",
            &[
                "family   deepseek_v3",
                "8 experts, top 3, and a shared expert of width 20",
                "sigmoid, the best 2 of 4 groups, renormalised, times 2.5",
                "selection_bias",
            ],
        ),
        (
            "checkpoints/switch_transformers",
            &["2, of which 1 are MoE: 1", "[8, 12, 16]", "memory   12.5 KiB"],
        ),
        (
            "quantized/gguf-qwen3_moe/model.gguf",
            &["family   qwen3_moe", "[4, 64, 256]           q4_k     36.0 KiB", "q8_0"],
        ),
    ];
    for (model, lines) in cases {
        let report = succeeds(moekit("inspect").arg(fixture(model)));
        assert!(lines.iter().all(|words| report.contains(words)), "{report}");
    }
    fails(moekit("inspect").arg(fixture("sparse")), 1, "there is no config.json");
    fails(&mut moekit("inspect models/absent.gguf"), 1, "models/absent.gguf: ");
}

#[test]
fn a_folder_of_settings_alone_gets_an_estimate() {
    let folder = tempfile::tempdir().unwrap();
    for file in ["config.json", "hf_quant_config.json"] {
        std::fs::copy(fixture("quantized/modelopt-nvfp4").join(file), folder.path().join(file)).unwrap();
    }
    let report = succeeds(moekit("inspect").arg(folder.path()));
    assert!(report.contains("and nvfp4, by") && report.contains("there is no model.safetensors"), "{report}");
    std::fs::write(folder.path().join("model.safetensors"), "damaged").unwrap();
    fails(moekit("inspect").arg(folder.path()), 1, "it is not a safetensors file");
}

#[test]
fn a_layer_that_cannot_be_loaded_does_not_hide_the_others() {
    let (folder, model) = (tempfile::tempdir().unwrap(), fixture("checkpoints/mixtral"));
    std::fs::copy(model.join("model.safetensors"), folder.path().join("model.safetensors")).unwrap();
    let config = std::fs::read_to_string(model.join("config.json")).unwrap();
    std::fs::write(folder.path().join("config.json"), config.replace("layers\": 1", "layers\": 2")).unwrap();
    let report = succeeds(moekit("inspect").arg(folder.path()));
    assert!(report.contains("layers 0: ") && report.contains("layer 1 cannot be loaded: "), "{report}");
}
