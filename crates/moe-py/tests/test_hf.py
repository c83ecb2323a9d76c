import copy

import pytest
import torch
import transformers
from oracle import assert_near

import moekit

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
}
FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "granitemoe": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 24},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16},
}


def models(family, **settings):
    """One model twice: with transformers' loop over the experts, and with moekit."""
    moekit.hf.register()
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family], **settings)
    eager = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    ours = copy.deepcopy(eager)
    ours.set_experts_implementation("moekit")
    return eager, ours


@pytest.mark.parametrize(
    ("family", "settings"), [*((family, {}) for family in FAMILIES), ("mixtral", {"hidden_act": "mish"})]
)
def test_training_follows_eager(family, settings):
    pair, tokens = models(family, **settings), torch.randint(50, (2, 13))
    with torch.profiler.profile() as profile:
        pair[1](tokens)
    assert any(event.name.startswith("moekit::") for event in profile.events())
    # The second step would show stale weights.
    for _ in range(2):
        for model in pair:
            model.zero_grad()
            model(tokens, labels=tokens).loss.backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
        for expected, actual in zip(*(model.parameters() for model in pair), strict=True):
            assert_near(actual.grad, expected.grad)


def test_generation_follows_eager():
    prompt = torch.randint(3, 50, (1, 5))
    assert torch.equal(*(model.generate(prompt, max_new_tokens=6, do_sample=False) for model in models("mixtral")))


def test_what_cannot_be_computed_is_refused_by_name():
    model = models("mixtral")[1]
    model.model.layers[0].mlp.experts.has_post_expert_norm = True
    with pytest.raises(ValueError, match="MixtralExperts.*has_post_expert_norm"):
        model(torch.randint(50, (1, 5)))
