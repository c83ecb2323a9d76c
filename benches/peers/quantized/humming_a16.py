"""Humming 0.1.21 (wgmma, weights decoded in registers), in the steps of vLLM's HummingIndexedExperts."""

import json
from functools import lru_cache
from typing import Any

import torch
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config
from torch import Tensor
from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk

from cases import time_all
from common import Shape
from layers import Forward, layer_cases
from weights import BF16, Weights

FORMATS: dict[str, dict[str, object]] = {
    "int4": {"dtype": "uint4", "group_size": 128},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "fp8": {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128},
}
INDEXED = json.dumps({"gemm_type": "indexed"})


@lru_cache(maxsize=2)
def projection(weights: Weights, fp8_inputs: bool) -> HummingLayer:
    experts, outputs, inputs = weights.shape
    input_format = {"dtype": "float8e4m3", "group_size": 128 if weights.kind == "fp8" else 0} if fp8_inputs else None
    layer = HummingLayer(
        outputs, inputs, dict(FORMATS[weights.kind]), input_format, 256, 128, experts, torch_dtype=BF16
    )
    layer = layer.to("cuda")
    scales = weights.scales.view(layer.weight_scale.dtype)
    layer.load_from_tensors({"weight": weights.codes.view(torch.int32), "weight_scale": scales})
    layer.transform()
    return layer


def make(gate_up: Weights, down: Weights, shape: Shape, fp8_inputs: bool = False) -> Forward:
    pairs, layers = shape.tokens * shape.top_k, [projection(weights, fp8_inputs) for weights in (gate_up, down)]
    configs = [get_heuristics_config(layer.humming_config, pairs, gemm_type="indexed") for layer in layers]
    blocks, tunings = [config["block_shape"][0] for config in configs], [json.dumps(config) for config in configs]

    def forward(x: Tensor, logits: Tensor) -> Tensor:
        weights, ids, _ = fused_topk(x, logits, shape.top_k, True)
        plans = {
            block: moe_align_block_size(ids, block, shape.experts, None, ignore_invalid_experts=True)
            for block in set(blocks)
        }

        def matmul(step: int, rows: Tensor, top_k: int) -> Tensor:
            options: dict[str, Any] = {"compute_config": INDEXED, "tuning_config": tunings[step]}
            options |= zip(("sorted_ids", "expert_ids", "num_tokens_padded"), plans[blocks[step]], strict=False)
            out = x.new_empty(pairs, layers[step].shape_n)
            result: Tensor = layers[step](rows, out, top_k=top_k, valid_shape_m=pairs, **options)
            return result

        activated = x.new_empty(pairs, shape.width)
        torch.ops._C.silu_and_mul(activated, matmul(0, x, shape.top_k))
        y: Tensor = moe_fused_mul_sum(matmul(1, activated, 1).view(*ids.shape, -1), weights)
        return y

    return forward


if __name__ == "__main__":
    time_all(layer_cases("Humming", make))
