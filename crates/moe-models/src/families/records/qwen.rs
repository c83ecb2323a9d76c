//! OLMoE and Qwen: a softmax over all the experts, which a key may renormalise.

use super::*;

pub(super) const FAMILIES: &[Family] = &[
    OLMOE, FLEX_OLMO, QWEN2, QWEN3, QWEN3_VL, QWEN3_OMNI, QWEN3_NEXT, QWEN3_5, QWEN4, QWEN4_EXP, MELLUM,
    LARA_MINI,
];

const OLMOE: Family = Family {
    model_type: "olmoe",
    gguf: gguf("olmoe", NORM_BY_KEY),
    router: Router { renormalize: Key("norm_topk_prob", false), ..SOFTMAX },
    ..PLAIN
};

const FLEX_OLMO: Family = Family {
    model_type: "flex_olmo",
    outside_block: Some("the model applies `post_feedforward_layernorm` to the output"),
    ..OLMOE.unnamed()
};

const QWEN2: Family = Family {
    model_type: "qwen2_moe",
    gguf: gguf("qwen2moe", NORM_BY_KEY),
    shared_expert: Some(SharedExpert {
        width: SharedWidth::Key("shared_expert_intermediate_size"),
        mixing: Mixing::Gated,
    }),
    ..QWEN3.unnamed()
};

const QWEN3: Family = Family {
    model_type: "qwen3_moe",
    gguf: gguf("qwen3moe", Key("expert_weights_norm", true)),
    width_key: "moe_intermediate_size",
    moe_layers: MoeLayers::EveryExcept {
        step: Key("decoder_sparse_step", 1),
        except: "mlp_only_layers",
        default: &[],
    },
    ..OLMOE.unnamed()
};

const RENORMALIZED_BY_DEFAULT: Router = Router { renormalize: Key("norm_topk_prob", true), ..SOFTMAX };

const QWEN3_VL: Family = Family {
    model_type: "qwen3_vl_moe",
    aliases: &["qwen3_vl_moe_text"],
    gguf: gguf("qwen3vlmoe", Fixed(true)),
    namings: &naming::QWEN3_VL,
    router: RENORMALIZED_SOFTMAX,
    ..QWEN3.unnamed()
};

const QWEN3_OMNI: Family = Family {
    model_type: "qwen3_omni_moe",
    aliases: &["qwen3_omni_moe_text", "qwen3_omni_moe_thinker"],
    gguf: QWEN3_VL.gguf,
    router: RENORMALIZED_BY_DEFAULT,
    outside_block: Some("these are the thinker's layers, and the talker has experts too"),
    ..QWEN3.unnamed()
};

const QWEN3_NEXT: Family = Family {
    model_type: "qwen3_next",
    gguf: gguf("qwen3next", Fixed(true)),
    router: RENORMALIZED_BY_DEFAULT,
    ..QWEN2.unnamed()
};

const QWEN3_5: Family = Family {
    model_type: "qwen3_5_moe",
    aliases: &["qwen3_5_moe_text"],
    gguf: gguf("qwen35moe", Fixed(true)),
    moe_layers: MoeLayers::All,
    router: RENORMALIZED_SOFTMAX,
    ..QWEN2.unnamed()
};

const QWEN4: Family = Family {
    model_type: "qwen4_moe",
    aliases: &["qwen4_moe_text"],
    moe_layers: MoeLayers::All,
    outside_block: Some("a hyper-connection mixes the input from several streams, and weighs the output"),
    ..QWEN3_NEXT.unnamed()
};

const QWEN4_EXP: Family = Family {
    model_type: "qwen4_exp",
    aliases: &["qwen4_exp_text"],
    gguf: gguf("qwen4exp", Fixed(true)),
    ..QWEN4.unnamed()
};

const MELLUM: Family = Family {
    model_type: "mellum",
    gguf: gguf("mellum", Fixed(true)),
    moe_layers: MoeLayers::Typed(&MoeLayers::All),
    router: RENORMALIZED_BY_DEFAULT,
    ..QWEN3.unnamed()
};

const LARA_MINI: Family = Family {
    model_type: "lara_mini",
    moe_layers: MoeLayers::All,
    router: RENORMALIZED_BY_DEFAULT,
    shared_expert: shared_expert(SharedWidth::Key("shared_expert_intermediate_size")),
    ..QWEN3.unnamed()
};
