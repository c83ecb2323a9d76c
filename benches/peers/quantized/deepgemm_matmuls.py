"""DeepGEMM's FP8 matmuls alone (vLLM's build of 2.5), on operands that are already quantised."""

import sys
from collections.abc import Iterator
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor
from vllm.third_party import deep_gemm

from cases import Case, Work, relative_error, round_up, time_all
from common import GPU_SHAPES, Shape
from weights import BF16, FP8, Weights, from_fp8, randn, to_fp8

# Each expert's rows are padded to a multiple of this.
ALIGNMENT = 128
# Rows are drawn in slices, to keep the f32 copies small.
SLICE = 8192


def rows_of_experts(shape: Shape) -> list[int]:
    torch.manual_seed(0)
    ids = torch.randn(shape.tokens, shape.experts, device="cuda").topk(shape.top_k).indices.flatten()
    return torch.bincount(ids, minlength=shape.experts).tolist()


def joined(codes: list[Tensor]) -> Tensor:
    return torch.cat([part.view(torch.uint8) for part in codes]).view(FP8)


def by_rows(shape: Shape, inputs: int, outputs: int) -> Work:
    counts = rows_of_experts(shape)
    *starts, rows = [0, *accumulate(round_up(count, ALIGNMENT) for count in counts)]
    parts = [to_fp8(randn(min(SLICE, rows - first), inputs), 1, 128) for first in range(0, rows, SLICE)]
    x, scales = joined([codes for codes, _ in parts]), torch.cat([scales for _, scales in parts])
    weights, laid_out = Weights("fp8", shape.experts, outputs, inputs), scales.T.contiguous().T
    experts = torch.full((rows,), -1, dtype=torch.int32, device="cuda")
    for expert, (start, count) in enumerate(zip(starts, counts, strict=True)):
        experts[start : start + count] = expert
    y, last = torch.empty(rows, outputs, dtype=BF16, device="cuda"), slice(starts[-1], starts[-1] + counts[-1])

    def run() -> Tensor:
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous((x, laid_out), (weights.codes, weights.scales), y, experts)
        return y

    return Work(run, lambda y: relative_error(y[last], from_fp8(x[last], scales[last]) @ weights.dequantized(-1).T))


def weight_gradient(shape: Shape, inputs: int, outputs: int) -> Work:
    """Each expert's rows are stored transposed, with 1 x 128 scales on both sides. The f32 result is added to."""
    padded = [round_up(count, ALIGNMENT) for count in rows_of_experts(shape)]
    operands, lasts = [], []
    for size in (outputs, inputs):
        parts = [to_fp8(randn(size, rows), 1, 128) for rows in padded]
        scales = torch.cat([scales.T for _, scales in parts]).contiguous().T
        operands.append((joined([codes.flatten() for codes, _ in parts]), scales))
        lasts.append(from_fp8(*parts[-1]))
    y = torch.zeros(shape.experts, outputs, inputs, device="cuda")
    sizes = torch.tensor(padded, dtype=torch.int32, device="cuda")

    def run() -> Tensor:
        deep_gemm.k_grouped_fp8_gemm_nt_contiguous(*operands, y, padded, sizes, y)
        return y

    return Work(run, lambda y: relative_error(y[-1], lasts[0] @ lasts[1].T))


def matmul_cases(model: str) -> Iterator[Case]:
    shape = GPU_SHAPES[model]
    for projection, inputs, outputs in (("up", shape.hidden, 2 * shape.width), ("down", shape.width, shape.hidden)):
        steps = {
            "forward": partial(by_rows, shape, inputs, outputs),
            # On a transposed copy of the weights.
            "input-gradient": partial(by_rows, shape, outputs, inputs),
            "weight-gradient": partial(weight_gradient, shape, inputs, outputs),
        }
        for step, build in steps.items():
            yield Case(f"gmm/{model}-{projection}/{step}", "DeepGEMM (FP8)", build)


if __name__ == "__main__":
    time_all(matmul_cases(sys.argv[2]))
