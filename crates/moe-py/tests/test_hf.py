import copy
import importlib
import types
import warnings

import pytest
import tiny_models
import torch
import transformers
from oracle import assert_near, random_ids
from tiny_models import logits

import moekit
from moekit import _unfused


@pytest.fixture(autouse=True)
def no_slow_path():
    """Any test that does not expect that warning fails on it."""
    _unfused._warn_once.cache_clear()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "moekit runs")
        yield


def assert_trains_alike(eager, ours):
    tokens = tiny_models.tokens()
    with torch.profiler.profile() as profile:
        logits(ours, tokens)
    assert any(event.name.startswith("moekit::") for event in profile.events())
    # The second step would show stale weights.
    for _ in range(2):
        before = copy.deepcopy(eager.state_dict())
        for model in (eager, ours):
            model.zero_grad()
            model(tokens, labels=tokens).loss.backward()
            torch.optim.SGD(model.parameters(), 0.5).step()
        expected, actual = eager.state_dict(), ours.state_dict()
        assert expected.keys() == actual.keys()
        for name in expected:
            change = (expected[name] - before[name]).abs().max().item()
            torch.testing.assert_close(actual[name], expected[name], rtol=1e-6, atol=1e-4 * change + 1e-7)


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "qwen3_moe"])
def test_training_follows_eager(family):
    eager, ours = tiny_models.pair(family)
    ours.set_experts_implementation("moekit")
    assert_trains_alike(eager, ours)


@pytest.mark.parametrize(
    ("family", "settings", "cause"), [("mixtral", {"hidden_act": "mish"}, "no kernel"), ("gpt_oss", {}, "patch")]
)
def test_a_slow_path_is_right_and_warns_once(family, settings, cause):
    eager, ours = tiny_models.pair(family, **settings)
    ours.set_experts_implementation("moekit")
    with pytest.warns(UserWarning, match=f"Experts unfused.*{cause}") as caught:
        assert_trains_alike(eager, ours)
    assert sum("unfused" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text", "switch_transformers", "dbrx", "jetmoe"])
def test_patched_models_run_fused_and_keep_their_state(family):
    eager, ours = tiny_models.pair(family)
    assert set(moekit.hf.patch(ours).values()) == {"fused"}
    assert moekit.hf.patch(ours) == moekit.hf.patch(ours := copy.deepcopy(ours))
    assert_trains_alike(eager, ours)
    other, tokens = tiny_models.model(family), tiny_models.tokens()
    ours.load_state_dict(other.state_dict())
    assert_near(logits(ours, tokens), logits(other, tokens))


def test_generation_follows_eager():
    prompt, pair = torch.randint(3, 50, (1, 5)), tiny_models.pair("mixtral")
    pair[1].set_experts_implementation("moekit")
    assert torch.equal(*(model.generate(prompt, max_new_tokens=6, do_sample=False) for model in pair))


def experts_module(family, name, **settings):
    """Only the experts, whose config needs few settings."""
    try:
        kind = getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name)
    except ModuleNotFoundError:
        pytest.skip(f"transformers {transformers.__version__} lacks {family}")
    widths = dict.fromkeys(("intermediate_size", "moe_intermediate_size"), 8)
    counts = dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4)
    limits = {"swiglu_limit": 0.7, "swiglu_alpha": 1.5, "mlp_gate_softcap": 0.6, "mlp_up_softcap": 1.1}
    limits |= {"swiglu_limits": [0.5, 0], "limit_after_act": True}
    norms = {"rms_norm_eps": 1e-5, "post_norm_eps": 1e-5, "moe_hidden_size": 16}
    known = {"hidden_size": 16, "hidden_act": "silu", "_experts_implementation": "eager"}
    module = kind(types.SimpleNamespace(**widths, **counts, **limits, **norms, **known), **settings)
    for parameter in module.parameters():
        parameter.data.normal_(std=0.3)
    return module


def assert_experts_agree(module):
    moekit.hf.register()
    x, weights = torch.randn(9, 16, requires_grad=True), torch.rand(9, 2, requires_grad=True)
    ids, gradient, outcomes = random_ids(9, 4, 2), torch.randn(9, 16), []
    for module.config._experts_implementation in ("eager", "moekit"):
        y = module(x, ids, weights)
        outcomes.append((y, *torch.autograd.grad(y, [x, weights, *module.parameters()], gradient)))
    for expected, actual in zip(*outcomes, strict=True):
        assert_near(actual, expected)


@pytest.mark.parametrize(
    ("family", "name", "settings"),
    [
        ("minimax_m3_vl", "MiniMaxM3VLExperts", {}),
        ("openai_privacy_filter", "OpenAIPrivacyFilterExperts", {}),
        ("lfm2_moe", "Lfm2MoeExperts", {}),
        ("deepseek_v4", "DeepseekV4Experts", {}),
        ("hy_v4", "HYV4Experts", {}),
        ("hy_v4_vl", "HYV4VLExperts", {}),
        ("glm5_next", "Glm5NextTextExperts", {}),
        ("bailing_hybrid", "BailingHybridExperts", {"layer_idx": 0}),
        ("step3p7", "Step3p7Experts", {"layer_idx": 0}),
        ("step3p7", "Step3p7Experts", {"layer_idx": 1}),
        ("beam", "BeamExperts", {}),
        ("inkling2", "Inkling2Experts", {}),
        ("inkling2_loop", "Inkling2LoopExperts", {}),
    ],
)
def test_every_gate_runs_fused(family, name, settings):
    assert_experts_agree(experts_module(family, name, **settings))


@pytest.mark.parametrize(("family", "name"), [("ergo", "ErgoExperts"), ("muse_spark", "MuseSparkExperts")])
def test_a_norm_after_each_expert(family, name):
    with pytest.warns(UserWarning, match="normalises"):
        assert_experts_agree(experts_module(family, name))


def test_a_model_that_ignores_the_setting_warns():
    with pytest.warns(UserWarning, match="llama4_text ignores.*patch"):
        model = tiny_models.model("llama4_text", "moekit")
    with pytest.warns(UserWarning, match="llama4_text ignores"):
        tiny_models.model("llama4_text").set_experts_implementation("moekit")
    moekit.hf.patch(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.set_experts_implementation("moekit")
    with pytest.raises(ValueError, match="Linear, which has no experts"):
        moekit.hf.patch(torch.nn.Linear(2, 2))
