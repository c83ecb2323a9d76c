"""Low-rank adapters, on their own and from PEFT."""

import copy

import oracle
import peft
import pytest
import tiny_models
import torch
from oracle import assert_agrees, assert_near, random_ids, relative_error
from tiny_models import logits

import moekit

TARGETS = ["experts.gate_up_proj", "experts.down_proj"]


@pytest.mark.parametrize(("format", "dtype"), [(None, torch.float32), (None, torch.bfloat16), ("int4", torch.float32)])
@pytest.mark.parametrize("adapted", [("gate_up", "down"), ("gate_up",), ("down",)])
def test_adapters_act_as_merged_weights(format, dtype, adapted):
    shapes, ids = {"gate_up": (4, 128, 64), "down": (4, 64, 64)}, random_ids(11, 5, 2)
    base = {name: torch.randn(shape, dtype=dtype) / 8 for name, shape in shapes.items()}
    given = {name: moekit.QuantizedWeights.from_dense(own, format) for name, own in base.items()} if format else base
    base = {name: own.dequantize() for name, own in given.items()} if format else base
    factors = [
        torch.randn(shape, dtype=dtype) / 6
        for name, rank in zip(adapted, (8, 3), strict=False)
        for shape in ((4, rank, shapes[name][2]), (4, shapes[name][1], rank))
    ]

    def ours(x, weights, *factors):
        adapters = {f"{name}_lora": factors[2 * index :][:2] for index, name in enumerate(adapted)}
        return moekit.experts(x, weights, ids, **given, **adapters)

    def plain(x, weights, *factors):
        deltas = {name: factors[2 * index + 1] @ factors[2 * index] for index, name in enumerate(adapted)}
        return oracle.experts(x, weights, ids, *(own.double() + deltas.get(name, 0) for name, own in base.items()))

    assert_agrees(ours, plain, torch.randn(11, 64, dtype=dtype), torch.rand(11, 2), *factors)


def test_refusals():
    routed, base = (torch.randn(3, 8), torch.rand(3, 1), random_ids(3, 2, 1)), torch.randn(2, 8, 8)
    a, b = torch.randn(2, 4, 8), torch.randn(2, 8, 4)
    with pytest.raises(ValueError, match="`down_lora.b` has shape"):
        moekit.experts(*routed, base, base, activation="relu", down_lora=(a, a))
    with pytest.raises(ValueError, match="must be frozen"):
        moekit.experts(*routed, base.requires_grad_(), base, activation="relu", down_lora=(a, b))
    with pytest.raises(ValueError, match="target_parameters"):
        moekit.hf.fuse_lora(
            peft.get_peft_model(tiny_models.model("mixtral"), peft.LoraConfig(target_modules=["q_proj"]))
        )


def adapted(model, targets=TARGETS):
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules=["q_proj"], target_parameters=targets)
    model = peft.get_peft_model(model, config)
    randomize(model)
    return model


def randomize(model):
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(std=0.15)


def gradients(model, tokens):
    model.zero_grad()
    model(tokens, labels=tokens).loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


def assert_same_gradients(ours, theirs):
    tokens = tiny_models.tokens()
    actual, expected = gradients(ours, tokens), gradients(theirs, tokens)
    assert actual.keys() == expected.keys()
    for name in expected:
        assert expected[name].any()
        assert_near(actual[name], expected[name])


@pytest.mark.filterwarnings("error:moekit runs")
@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "llama4_text"])
def test_gradients_are_pefts_and_its_methods_still_work(family, tmp_path):
    base, tokens = tiny_models.model(family), tiny_models.tokens()
    theirs = adapted(copy.deepcopy(base))
    ours = copy.deepcopy(theirs)
    assert len(moekit.hf.fuse_lora(ours)) == 2
    assert_same_gradients(ours, theirs)
    expected = logits(theirs, tokens)
    with ours.disable_adapter():
        assert_near(logits(ours, tokens), logits(base, tokens))

    ours.save_pretrained(tmp_path)
    assert_near(logits(peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path), tokens), expected)
    for step in (ours.merge_adapter, ours.unmerge_adapter):
        step()
        assert_near(logits(ours, tokens), expected)
    base.load_state_dict(ours.merge_and_unload().state_dict())
    assert_near(logits(base, tokens), expected)


@pytest.mark.filterwarnings("ignore:moekit runs")
def test_two_active_adapters_on_a_slow_path():
    theirs = adapted(tiny_models.model("mixtral", hidden_act="mish"))
    theirs.add_adapter("second", peft.LoraConfig(r=2, target_modules=[], target_parameters=TARGETS))
    theirs.base_model.set_adapter(["default", "second"])
    randomize(theirs)
    ours = copy.deepcopy(theirs)
    moekit.hf.fuse_lora(ours)
    assert_same_gradients(ours, theirs)


def test_adapters_over_quantised_experts(tmp_path):
    (dense, base), tokens = tiny_models.pair("gpt_oss"), tiny_models.tokens()
    for name in ("gate_up_proj", "down_proj"):
        weights = getattr(dense.model.layers[0].mlp.experts, name).data.mT
        weights.copy_(moekit.QuantizedWeights.from_dense(weights, "q8_0").dequantize())
    moekit.hf.quantize(base, "q8_0")
    theirs = adapted(dense)
    theirs.save_pretrained(tmp_path)
    ours = peft.PeftModel.from_pretrained(base, tmp_path, is_trainable=True)
    with pytest.raises(RuntimeError, match="need `moekit.hf.fuse_lora`"):
        logits(copy.deepcopy(ours), tokens)
    moekit.hf.fuse_lora(ours)
    assert_same_gradients(ours, theirs)
    with pytest.warns(UserWarning, match="rounding to q8_0 again"):
        assert relative_error(logits(ours.merge_and_unload(), tokens), logits(theirs, tokens)) < 0.02


def test_an_adapted_block_compiles_to_one_graph():
    model, x = adapted(tiny_models.model("granitemoe")), torch.randn(1, 5, 32)
    moekit.hf.fuse_lora(model)
    moekit.hf.quantize(model, "int4")
    block = model.base_model.model.model.layers[0].block_sparse_moe
    factors = [own for own in block.parameters() if own.requires_grad]
    outcomes = [function(x) for function in (torch.compile(block, fullgraph=True, backend="aot_eager"), block)]
    for actual, expected in zip(*(torch.autograd.grad(y.square().sum(), factors) for y in outcomes), strict=True):
        assert_near(actual, expected)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("switch_transformers", {"target_modules": ["expert_2.wo"]}),
        ("jetmoe", {"target_modules": [], "target_parameters": ["mlp.input_linear.weight"]}),
    ],
)
def test_an_adapter_that_would_be_left_out_is_refused(family, targets):
    model = tiny_models.model(family)
    moekit.hf.patch(model)
    with pytest.raises(ValueError, match="has an adapter of its own"):
        logits(peft.get_peft_model(model, peft.LoraConfig(**targets)), tiny_models.tokens())


def test_adapters_over_rounded_activations_are_refused_at_once():
    model = adapted(tiny_models.model("granitemoe"))
    moekit.hf.quantize(model, "q8_0", activations="int8")
    with pytest.raises(ValueError, match="has int8 activations, but adapters need float ones"):
        moekit.hf.fuse_lora(model)
