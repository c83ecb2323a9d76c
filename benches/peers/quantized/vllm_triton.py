"""vLLM 0.26.0's Triton layer, with its own CUDA helpers: bf16, block FP8 with FP8 activations, and int4."""

import json
import sys
from functools import partial
from pathlib import Path

import torch
import vllm
from torch import Tensor
from vllm.model_executor.layers.fused_moe import override_config
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts_impl
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk

from cases import time_all
from common import Shape
from layers import Forward, layer_cases
from weights import GROUPS, Weights


def borrowed_tiles(kind: str, shape: Shape) -> object:
    """The entry of vLLM's table for qwen3-30b on an H200 that has about as many rows for each expert."""
    suffix = ",dtype=fp8_w8a8,block_shape=[128,128]" if kind == "fp8" else ""
    folder = Path(vllm.__file__).parent / "model_executor/layers/fused_moe/configs"
    table = json.loads((folder / f"E=128,N=768,device_name=NVIDIA_H200{suffix}.json").read_text())
    tokens = shape.tokens * shape.top_k / shape.experts * 16
    return table[min(filter(str.isdigit, table), key=lambda key: abs(int(key) - tokens))]


def make(gate_up: Weights, down: Weights, shape: Shape, borrows_tiles: bool = False) -> Forward:
    kind = gate_up.kind
    options: dict[str, object] = {} if kind == "bf16" else {"w1_scale": gate_up.scales, "w2_scale": down.scales}
    if kind == "fp8":
        options |= {"use_fp8_w8a8": True, "block_shape": [128, 128]}
    elif kind != "bf16":
        options |= {"use_int4_w4a16": True, "block_shape": [0, GROUPS[kind]]}
    tiles = borrowed_tiles(kind, shape) if borrows_tiles else None

    def forward(x: Tensor, logits: Tensor) -> Tensor:
        weights, ids, _ = fused_topk(x, logits, shape.top_k, True)
        with override_config(tiles):
            y: Tensor = fused_experts_impl(x, gate_up.codes, down.codes, weights, ids, **options)
        return y

    return forward


if __name__ == "__main__":
    _, model, kind = sys.argv[1:]
    multiples = (1, 1) if kind == "bf16" else (128, 128)
    cases = list(layer_cases("vLLM Triton", make, multiples))
    # vLLM has tuned tiles only for some shapes and cards, and a user would tune the others.
    if kind in ("bf16", "fp8-fp8") and not (model == "qwen3-30b" and "H200" in torch.cuda.get_device_name()):
        cases += layer_cases("vLLM Triton, borrowed tiles", partial(make, borrows_tiles=True), multiples)
    time_all(cases)
