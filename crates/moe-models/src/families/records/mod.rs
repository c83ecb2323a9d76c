//! One record for each family, in a file for each kinship. A record says how the family differs from [`PLAIN`], or from
//! the one that it follows. Its defaults are those of the family's configuration class in transformers.

mod deepseek;
mod gpt_oss;
mod limited;
mod mixtral;
mod projected;
mod qwen;
mod sigmoid;
mod softmax;

use moe_core::Activation;

use super::Setting::{self, Fixed, Key};
use super::{
    ActivationRule, Extras, Family, GgufFamily, Mixing, MoeLayers, Router, Score, SharedExpert, SharedWidth,
    naming,
};

pub(super) const KINSHIPS: &[&[Family]] = &[
    mixtral::FAMILIES,
    qwen::FAMILIES,
    deepseek::FAMILIES,
    gpt_oss::FAMILIES,
    sigmoid::FAMILIES,
    softmax::FAMILIES,
    limited::FAMILIES,
    projected::FAMILIES,
];

/// The MoE families of transformers that have no record, and why.
pub(super) const UNSUPPORTED: &[(&[&str], &str)] = &[
    (&["doge", "nllb_moe", "phimoe", "zaya"], "the router has a rule that moekit lacks"),
    (&["ergo", "muse_spark"], "each expert's output has a norm of its own"),
    (&["inkling"], "the shared experts take part in the router's normalisation"),
    (&["kolibri1", "kolibri1_1"], "the selection bias is added to the logits, not to the scores"),
    (&["longcat_flash"], "some of the experts return their input"),
];

/// A softmax over all the experts, and then top-k.
const SOFTMAX: Router = Router {
    score: Score::Softmax,
    score_key: None,
    alternative: None,
    fixed_top_k: None,
    renormalize: Fixed(false),
    scale: Fixed(1.0),
    groups: None,
    has_bias: Fixed(false),
    has_selection_bias: Fixed(false),
};

/// The softmax of the chosen logits.
const RENORMALIZED_SOFTMAX: Router = Router { renormalize: Fixed(true), ..SOFTMAX };

/// Sigmoids, chosen with a selection bias and then renormalised.
const BIASED_SIGMOID: Router = Router {
    score: Score::Sigmoid,
    score_key: Some("scoring_func"),
    has_selection_bias: Fixed(true),
    ..RENORMALIZED_SOFTMAX
};

/// The gated activations, by transformers' names for their nonlinearities.
const GATED: &[(&str, Activation)] = &[
    ("silu", Activation::SwiGlu),
    ("swish", Activation::SwiGlu),
    ("gelu", Activation::GeGlu),
    ("gelu_new", Activation::GeGluTanh),
    ("gelu_pytorch_tanh", Activation::GeGluTanh),
];

/// Gated experts in every layer, and nothing else.
const PLAIN: Family = Family {
    model_type: "",
    aliases: &[],
    gguf: None,
    namings: &[naming::SEPARATE, naming::FUSED],
    spellings: &[],
    neutral_values: &[],
    width_key: "intermediate_size",
    moe_layers: MoeLayers::All,
    router: SOFTMAX,
    activation: ActivationRule::Named { key: "hidden_act", choices: GATED },
    has_expert_biases: false,
    shared_expert: None,
    weighs_inputs: false,
    sequence_capacity: None,
    extras: Extras::NONE,
    successor: None,
    outside_block: None,
};

/// The first layer is dense, unless `mlp_layer_types` says otherwise.
const TYPED_OR_FIRST_DENSE: MoeLayers = MoeLayers::Typed(&MoeLayers::AfterDense(Fixed(1)));

/// llama.cpp renormalises only if the file says so.
const NORM_BY_KEY: Setting<bool> = Key("expert_weights_norm", false);

const fn first_k_dense(default: usize) -> MoeLayers {
    MoeLayers::AfterDense(Key("first_k_dense_replace", default))
}

const fn gguf(architecture: &'static str, renormalize: Setting<bool>) -> Option<GgufFamily> {
    Some(GgufFamily::new(architecture, renormalize))
}

/// One whose output is added as it is.
const fn shared_expert(width: SharedWidth) -> Option<SharedExpert> {
    Some(SharedExpert { width, mixing: Mixing::Sum })
}

/// One that is as wide as `count` routed experts.
const fn shared_experts(count: Setting<usize>) -> Option<SharedExpert> {
    shared_expert(SharedWidth::Experts(count))
}
