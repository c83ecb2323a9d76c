"""Quantised experts under transformers."""

import copy
import json

import pytest
import safetensors.torch
import tiny_models
import torch
import transformers
from oracle import assert_near, random_ids, relative_error
from tiny_models import logits
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

import moekit
from moekit import QuantizedWeights

pytestmark = pytest.mark.filterwarnings("error:moekit runs")


def rewrite(folder, change, quantization_config):
    """Replaces each tensor of a saved model by those that `change` makes of it."""
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    changed = {key: value.contiguous() for item in tensors.items() for key, value in change(*item).items()}
    safetensors.torch.save_file(changed, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "quantization_config": quantization_config}))
    return changed


def load(folder, implementation, device):
    with torch.device("cpu"):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, experts_implementation=implementation, dtype=torch.float32
        )
    return model.to(device)


def assert_stays_quantised(folder, tensors, format, expected, device):
    model, tokens = load(folder, "moekit", device), tiny_models.tokens()
    assert [own.format for own in model.modules() if isinstance(own, QuantizedWeights)] == [format] * 2
    assert_near(logits(model, tokens), logits(expected, tokens))
    model.load_state_dict(model.state_dict())
    model.save_pretrained(folder / "again")
    again = safetensors.torch.load_file(folder / "again/model.safetensors")
    assert again.keys() == tensors.keys()
    assert all(torch.equal(again[name].float(), tensor.float()) for name, tensor in tensors.items())


def test_an_mxfp4_checkpoint(tmp_path, device):
    def quantize(name, tensor):
        if not name.endswith(("gate_up_proj", "down_proj")):
            return {name: tensor}
        weights = QuantizedWeights.from_dense(tensor.mT, "mxfp4")
        dense.get_parameter(name).data.copy_(weights.dequantize().mT)
        return {f"{name}_blocks": weights.codes.unflatten(2, (-1, 16)), f"{name}_scales": weights.scales}

    dense = tiny_models.model("gpt_oss", hidden_size=64, intermediate_size=128)
    dense.save_pretrained(tmp_path)
    tensors = rewrite(tmp_path, quantize, {"quant_method": "mxfp4"})
    assert_stays_quantised(tmp_path, tensors, "mxfp4", dense, device)
    # Any other implementation still gets transformers' own loader, which dequantises on a CPU.
    if not torch.cuda.is_available():
        tokens, theirs = tiny_models.tokens(), load(tmp_path, "eager", device)
        assert_near(logits(theirs.float(), tokens), logits(dense, tokens))


@pytest.mark.parametrize(("width", "block"), [(128, [128, 128]), (64, [128, 128]), (128, [32, 256])])
def test_an_fp8_checkpoint(tmp_path, width, block, device):
    # On a GPU the dense layers would need transformers' kernels, which it downloads.
    skipped = ["lm_head", *(["self_attn"] if torch.cuda.is_available() else [])]

    def quantize(name, tensor, dequantizes=False):
        if not name.endswith("proj.weight") or any(part in name for part in skipped):
            return {name: tensor}
        (rows, columns), codes = tensor.shape, (tensor * 100).to(torch.float8_e4m3fn)
        generator = torch.Generator().manual_seed(len(name) + sum(name.encode()))
        counts = (-(-rows // block[0]), -(-columns // block[1]))
        scales = (0.5 + torch.rand(counts, generator=generator, device="cpu")) / 200
        each = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:rows, :columns]
        return {name: codes.float() * each} if dequantizes else {name: codes, f"{name}_scale_inv": scales}

    model = tiny_models.model("qwen3_moe", hidden_size=256, moe_intermediate_size=width, initializer_range=0.1)
    for name in ("dense", "fp8"):
        model.save_pretrained(tmp_path / name)
    rewrite(tmp_path / "dense", lambda *item: quantize(*item, dequantizes=True), None)
    config = {
        "quant_method": "fp8",
        "weight_block_size": block,
        "modules_to_not_convert": [f".*{own}" for own in skipped],
    }
    tensors = rewrite(tmp_path / "fp8", quantize, config)
    assert_stays_quantised(tmp_path / "fp8", tensors, "fp8", load(tmp_path / "dense", "eager", device), device)


E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


@pytest.mark.parametrize(
    ("options", "gate"),
    [
        ({"weight_block_size": None}, {"limit": 0.5}),
        ({"scale_fmt": "ue8m0"}, {"limit": 0.5, "limit_after_act": True}),
        ({"scale_fmt": "ue8m0", "expert_dtype": "fp4"}, {"limit": 0.5, "swiglu_alpha": 1.5}),
        ({}, {"gate_softcap": 0.6, "up_softcap": 1.1}),
    ],
)
def test_fp8_experts_of_each_kind_in_place_and_patched(options, gate, device):
    model = tiny_models.model("qwen3_moe", "moekit")
    replace_with_fp8_linear(model, quantization_config=transformers.FineGrainedFP8Config(**options))
    experts, dense = model.model.layers[0].mlp.experts.to_empty(device=device), []
    vars(experts).update(gate)
    for name in ("gate_up_proj", "down_proj"):
        codes, scales = getattr(experts, name).data, getattr(experts, f"{name}_scale_inv").data
        scales.copy_(2.0 ** torch.randint(-4, -1, scales.shape))
        if codes.dtype == torch.int8:
            nibbles = torch.stack([codes.random_(-128, 128).long() & 15, codes.long() >> 4 & 15], -1).flatten(2)
            values = torch.tensor(E2M1 + [-value for value in E2M1])[nibbles]
        else:
            values = codes.copy_(torch.randn(codes.shape)).float()
        dense.append(values * torch.nn.functional.interpolate(scales.float()[None], values.shape[1:])[0])

    x, ids, weights = torch.randn(9, 32), random_ids(9, 4, 2), torch.rand(9, 2)
    activated = experts._apply_gate(torch.einsum("th,tkoh->tko", x, dense[0][ids]))
    expected = torch.einsum("tki,tkhi,tk->th", activated, dense[1][ids], weights)
    assert_near(experts(x, ids, weights), expected)
    state = copy.deepcopy(experts.state_dict())
    assert moekit.hf.patch(experts) == {"": f"fused, {'mxfp4' if 'expert_dtype' in options else 'fp8'}"}
    assert_near(experts(x, ids, weights), expected)
    assert all(torch.equal(own.float().cpu(), state[name].float().cpu()) for name, own in experts.state_dict().items())


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "llama4_text", "switch_transformers"])
def test_one_call_quantises_a_model(family, tmp_path):
    (dense, model), tokens = tiny_models.pair(family), tiny_models.tokens()
    assert set(moekit.hf.quantize(model, "q8_0").values()) == {"fused, q8_0"}
    assert sum(own.nbytes for own in model.parameters()) < 0.8 * sum(own.nbytes for own in dense.parameters())
    assert 1e-4 < relative_error(logits(model, tokens), logits(dense, tokens)) < 0.02

    other = tiny_models.model(family)
    moekit.hf.quantize(other, "q8_0")
    other.load_state_dict(model.state_dict())
    assert torch.equal(logits(other, tokens), logits(model, tokens))
    with pytest.raises(RuntimeError, match="save the `state_dict`"):
        model.save_pretrained(tmp_path)


def test_fp8_activations_in_a_model():
    model, tokens = tiny_models.model("granitemoe"), tiny_models.tokens()
    moekit.hf.quantize(model, "fp8")
    expected = logits(model, tokens)
    moekit.hf.patch(model, activations="fp8")
    assert 1e-3 < relative_error(logits(model, tokens), expected) < 0.1
    with pytest.raises(ValueError, match="`format` is 'int4'"):
        moekit.hf.quantize(model, "int4", activations="fp8")
    with pytest.raises(ValueError, match="int8 activations need another"):
        moekit.hf.patch(model, activations="int8")


def test_a_quantised_block_compiles_to_one_graph():
    model, x = tiny_models.model("gpt_oss"), torch.randn(1, 3, 32)
    moekit.hf.quantize(model, "mxfp4")
    block = model.model.layers[0].mlp
    assert torch.equal(torch.compile(block, fullgraph=True, backend="eager")(x)[0], block(x)[0])
