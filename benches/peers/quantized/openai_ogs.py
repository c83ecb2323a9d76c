"""OpenAI's triton_kernels (routing and matmul_ogs) on MXFP4, as vLLM 0.26.0 ships and calls it for triton 3.6."""

from functools import lru_cache
from types import SimpleNamespace

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.experts.gpt_oss_triton_kernels_moe import triton_kernel_moe_forward
from vllm.model_executor.layers.quantization.utils.mxfp4_utils import _swizzle_mxfp4

from cases import time_all
from common import Shape
from layers import Forward, layer_cases
from weights import Weights


def clamped(both: Tensor) -> Tensor:
    """GPT-OSS's activation, on interleaved columns: the only one that this path fuses."""
    gate, up = both[:, ::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


@lru_cache(maxsize=2)
def swizzled(weights: Weights) -> tuple[object, object]:
    # The package has this name only once vLLM is imported.
    from triton_kernels.matmul_ogs import FlexCtx, PrecisionConfig

    codes, flex, scales = _swizzle_mxfp4(weights.codes, weights.scales)
    return codes, PrecisionConfig(weight_scale=scales, flex_ctx=FlexCtx(rhs_data=flex))


def make(gate_up: Weights, down: Weights, shape: Shape) -> Forward:
    (first, first_precision), (second, second_precision) = swizzled(gate_up), swizzled(down)
    config = SimpleNamespace(w1_bias=None, w2_bias=None, w1_precision=first_precision, w2_precision=second_precision)
    return lambda x, logits: triton_kernel_moe_forward(x, first, second, logits, shape.top_k, True, quant_config=config)


if __name__ == "__main__":
    time_all(layer_cases("triton_kernels", make, activation=clamped))
