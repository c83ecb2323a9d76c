"""A whole block-FP8 layer on DeepGEMM: the steps of vLLM 0.26.0's DeepGemmExperts, with its kernels."""

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.deep_gemm_utils import deepgemm_moe_permute, deepgemm_unpermute_and_reduce
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.utils.deep_gemm import m_grouped_fp8_gemm_nt_contiguous as matmul

from cases import time_all
from common import Shape
from layers import Forward, layer_cases
from weights import Weights


def make(gate_up: Weights, down: Weights, shape: Shape) -> Forward:
    def forward(x: Tensor, logits: Tensor) -> Tensor:
        weights, ids, _ = fused_topk(x, logits, shape.top_k, True)
        codes, scales = fp8_utils.per_token_group_quant_fp8(x, 128, use_ue8m0=False)
        codes, scales, experts, places, _ = deepgemm_moe_permute(codes, scales, ids, shape.experts, None, None)
        both, rows = x.new_empty(len(codes), 2 * shape.width), x.new_empty(len(codes), shape.hidden)
        matmul((codes, scales), (gate_up.codes, gate_up.scales), both, experts)
        activated = fp8_utils.silu_mul_per_token_group_quant_fp8_colmajor(both, use_ue8m0=False)
        matmul(activated, (down.codes, down.scales), rows, experts)
        y = torch.empty_like(x)
        deepgemm_unpermute_and_reduce(rows, ids, weights, places, None, y)
        return y

    return forward


if __name__ == "__main__":
    time_all(layer_cases("vLLM DeepGEMM", make, (128, 128)))
