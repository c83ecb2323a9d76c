"""`moekit.load` against transformers' results, on the checkpoints that test the Rust loader."""

import os
from pathlib import Path

import pytest
import safetensors.torch
import torch
from oracle import relative_error

import moekit

FIXTURES = Path(os.environ.get("MOEKIT_FIXTURES") or Path(__file__).parents[3] / "tests/fixtures")
FOLDERS = sorted(
    str(io.parent.relative_to(FIXTURES))
    for io in FIXTURES.glob("*/*/io.safetensors")
    # These differ from another folder only in what the Rust loader settles, but for one that routes by token id.
    if io.parent.name == "deepseek_v4-defaults" or not io.parent.name.endswith(("-defaults", "-fused"))
)

pytestmark = pytest.mark.filterwarnings("ignore:moekit runs these experts unfused")


def first_block(folder, **options):
    model = max(folder.glob("*.gguf"), default=folder)
    for layer in range(4):
        try:
            return moekit.load(model, layer, **options)
        except ValueError as error:
            assert "which is dense" in str(error)


@pytest.mark.parametrize("folder", FOLDERS)
def test_results_and_gradients(folder, device):
    block = first_block(FIXTURES / folder, dtype=torch.float32)
    io = safetensors.torch.load_file(FIXTURES / folder / "io.safetensors", device.type)
    x, routing = io["x"].requires_grad_(), {"token_ids": io["token_ids"].long()} if "token_ids" in io else {}
    y = block(x, **routing)
    assert relative_error(y, io["y"]) < 1e-5
    assert relative_error(torch.autograd.grad(y, x, io["dy"])[0], io["dx"]) < 1e-5


def test_quantised_experts_stay_so():
    block = first_block(FIXTURES / "quantized/mxfp4", dtype=torch.bfloat16)
    assert (block.gate_up.format, block.down.format, block.down_bias.dtype) == ("mxfp4", "mxfp4", torch.bfloat16)
    y, routing = block(torch.randn(3, 64, dtype=torch.bfloat16), return_routing=True)
    assert y.dtype == torch.bfloat16 and routing.loads.sum() == 6
    assert isinstance(first_block(FIXTURES / "quantized/gguf-mixtral").gate_up, moekit.QuantizedWeights)


def test_refusals(tmp_path):
    with pytest.raises(OSError, match="config.json"):
        moekit.load(tmp_path, 0)
    with pytest.raises(ValueError, match="`layer` is 9"):
        moekit.load(FIXTURES / "checkpoints/mixtral", 9)
    with pytest.raises(ValueError, match="`dtype` is i32"):
        moekit.load(FIXTURES / "checkpoints/mixtral", 0, dtype=torch.int32)
    block = first_block(FIXTURES / "families/deepseek_v4-defaults")
    with pytest.raises(ValueError, match=r"`token_ids` of shape \[3\]"):
        block(torch.randn(3, block.router.shape[1]))
