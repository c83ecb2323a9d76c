"""vLLM 0.26.0's Marlin layer. On Hopper the wheel holds it as PTX, which the driver compiles at first use."""

from functools import lru_cache

import torch
from torch import Tensor
from vllm import _custom_ops as ops
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk
from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_make_workspace_new, marlin_permute_scales
from vllm.model_executor.layers.quantization.utils.marlin_utils_fp4 import mxfp4_marlin_process_scales
from vllm.scalar_type import scalar_types

from cases import time_all
from common import Shape
from layers import Forward, layer_cases
from weights import BF16, GROUPS, Weights


@lru_cache(maxsize=2)
def repacked(weights: Weights) -> tuple[Tensor, Tensor]:
    (_, outputs, inputs), is_mxfp4 = weights.shape, weights.kind == "mxfp4"
    no_order = torch.empty(0, dtype=torch.int, device="cuda")
    words = [matrix.view(torch.int32).T.contiguous() for matrix in weights.codes]
    codes = torch.stack([ops.gptq_marlin_repack(matrix, no_order, inputs, outputs, 4) for matrix in words])
    values = weights.scales.view(torch.float8_e8m0fnu).to(BF16) if is_mxfp4 else weights.scales
    scales = [marlin_permute_scales(matrix.T, inputs, outputs, GROUPS[weights.kind]) for matrix in values]
    if not is_mxfp4:
        return codes, torch.stack(scales)
    exponents = [mxfp4_marlin_process_scales(matrix).view(torch.uint8) for matrix in scales]
    return codes, torch.stack(exponents).view(torch.float8_e8m0fnu)


def combine(rows: Tensor, y: Tensor, *_: object) -> Tensor:
    ops.moe_sum(rows, y)
    return y


def make(gate_up: Weights, down: Weights, shape: Shape) -> Forward:
    (first, first_scales), (second, second_scales) = repacked(gate_up), repacked(down)
    operands = first, second, None, None, first_scales, second_scales
    kind = scalar_types.float4_e2m1f if gate_up.kind == "mxfp4" else scalar_types.uint4b8
    workspace = marlin_make_workspace_new(first.device, 4)

    def forward(x: Tensor, logits: Tensor) -> Tensor:
        weights, ids, _ = fused_topk(x, logits, shape.top_k, True)
        y: Tensor = fused_marlin_moe(x, *operands, weights, ids, kind.id, workspace=workspace, moe_sum=combine)
        return y

    return forward


if __name__ == "__main__":
    time_all(layer_cases("vLLM Marlin", make, (256, 128)))
