"""Random transformers models of one layer."""

import copy

import torch
import transformers

import moekit

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
}
FAMILIES = {
    "mixtral": {**SIZES, "num_local_experts": 4, "intermediate_size": 24},
    "granitemoe": {**SIZES, "num_local_experts": 4},
    "qwen3_moe": {**SIZES, "num_experts": 4, "moe_intermediate_size": 64},
    "gpt_oss": {**SIZES, "num_local_experts": 4, "head_dim": 16, "swiglu_limit": 1.0},
    "llama4_text": {**SIZES, "num_local_experts": 4, "head_dim": 16, "intermediate_size_mlp": 32},
    "jetmoe": {**SIZES, "num_local_experts": 4, "num_attention_heads": 4, "kv_channels": 8},
    "dbrx": {
        "vocab_size": 50,
        "d_model": 32,
        "n_heads": 2,
        "n_layers": 1,
        "initializer_range": 0.2,
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "switch_transformers": {
        "vocab_size": 50,
        "d_model": 32,
        "d_kv": 16,
        "d_ff": 64,
        "num_heads": 2,
        "num_layers": 1,
        "num_decoder_layers": 1,
        "num_sparse_encoder_layers": 1,
        "num_sparse_decoder_layers": 1,
        "num_experts": 4,
        "expert_capacity": 3,
        "decoder_start_token_id": 0,
    },
}


def model(family, implementation="eager", **settings):
    moekit.hf.register()
    config = transformers.AutoConfig.for_model(family, **{**FAMILIES[family], **settings})
    kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    made = kind.from_config(config, experts_implementation=implementation).eval()
    for name, parameter in made.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.2)
    return made


def pair(family, **settings):
    first = model(family, **settings)
    return first, copy.deepcopy(first)


def tokens():
    return torch.randint(3, 50, (2, 13))


def logits(model, tokens):
    return model(tokens, labels=tokens).logits
