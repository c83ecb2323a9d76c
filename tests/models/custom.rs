//! Families that the caller describes.

use moekit::models::CustomFamily;
use moekit::{Activation, Gate};

use crate::*;

/// A copy of a fixture whose family we do not know.
fn unknown(name: &str) -> TempDir {
    let folder = copy_of(name);
    set(folder.path().join("config.json"), |config| config["model_type"] = json!("new_moe"));
    expect_failure(folder.path(), "does not know");
    folder
}

fn load_as(model: &Path, family: &CustomFamily) -> moekit::Result<moekit::Layer<Cpu>> {
    let checkpoint = Checkpoint::open_as(model, family)?;
    checkpoint.load(&Cpu::new(), checkpoint.summary().moe_layers[0], None)
}

#[track_caller]
fn expect_match(folder: &Path, family: &CustomFamily) {
    let errors = errors_of_layer(&load_as(&model_in(folder), family).unwrap(), folder);
    assert!(errors.iter().all(|&error| error < 1e-5), "{errors:?}");
}

fn like(model_type: &str) -> CustomFamily {
    CustomFamily::like(model_type).unwrap()
}

#[test]
fn keys_and_tensors_may_have_other_names() {
    let family = like("glm_moe_dsa")
        .key("n_shared_experts", "num_shared_experts")
        .key("routed_scaling_factor", "router_scaling_factor")
        .rename("gate.e_score_correction_bias", "expert_bias")
        .rename("gate", "router.gate")
        .rename("shared_experts", "shared_mlp");
    expect_match(unknown("hy_v3").path(), &family);
}

#[test]
fn the_routing_and_the_activation_may_be_given() {
    let family =
        like("mixtral").rename("mlp", "feed_forward").rename("gate", "router").gate(Gate::softmax(3));
    let (folder, family) = (unknown("jamba"), family.rename("block_sparse_moe", "feed_forward"));
    let family = family.rename("w1", "gate_proj").rename("w3", "up_proj").rename("w2", "down_proj");
    set(folder.path().join("config.json"), |config| config["hidden_act"] = json!("new_gelu"));
    expect_match(folder.path(), &family.activation(Activation::GeGlu));
}

#[test]
fn an_ungated_activation_takes_no_gate_projection() {
    let (folder, family) = (unknown("flex_olmo"), like("olmoe").activation(Activation::Relu));
    assert!(
        load_as(folder.path(), &family).unwrap_err().to_string().contains("gate_proj.weight` has no place")
    );
    rewrite(folder.path(), |entry| if entry.0.contains("gate_proj") { vec![] } else { vec![entry] });
    assert_eq!(load_as(folder.path(), &family).unwrap().experts().activation(), Activation::Relu);
}

#[test]
fn a_gguf_file_may_have_any_architecture() {
    let folder = copy_of("gguf-qwen3_moe");
    edit(folder.path().join("model.gguf"), |mut bytes| {
        while let Some(start) = bytes.windows(8).position(|window| window == b"qwen3moe") {
            bytes[start + 4] = b'9';
        }
        bytes
    });
    expect_failure(folder.path(), "does not know");
    expect_match(folder.path(), &like("qwen3_moe"));
}

#[test]
fn a_description_that_does_not_fit_is_named() {
    let (folder, gguf) = (fixture("mellum"), fixture("gguf-qwen3_moe").join("model.gguf"));
    for (model, family, words) in [
        (&folder, like("mellum").key("norm_topk_prob", "renormalize"), "`renormalize` is missing"),
        (&folder, like("mellum").key("norm_top_prob", "norm_topk_prob"), "respells `norm_top_prob`"),
        (&folder, like("mellum").gate(Gate::softmax(9)), "chooses 9 of 8 experts"),
        (&folder, like("mellum").rename("gate", "router"), "mlp.router.weight` is missing"),
        (&gguf, like("mellum").rename("gate", "router"), "only for safetensors"),
        (&gguf, like("switch_transformers"), "has no GGUF form"),
    ] {
        let error = load_as(model, &family).map(drop).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
    let error = CustomFamily::like("qwen3moe").unwrap_err().to_string();
    assert!(error.contains("the nearest names are qwen3_moe, "), "{error}");
}
