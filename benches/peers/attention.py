"""Times flex_attention at the best of several settings: python attention.py [PREFIX...]"""

from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor
from torch._inductor.choices import InductorChoices
from torch._inductor.template_heuristics.triton import FlexBwDConfig
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from attention_layouts import WORKLOADS, Workload, workload
from common import report, selected
from gpu_timing import median_us

FORWARD_OPTIONS = ("BLOCK_M", "BLOCK_N", "num_stages", "num_warps")
BACKWARD_OPTIONS = ("BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2", "num_stages", "num_warps")
Setting = tuple[tuple[int, ...], tuple[int, ...], bool]
# For each size of block: the forward options, the backward ones, and whether to use TMA. Each pass gets its own best.
SETTINGS: dict[int, list[Setting]] = {
    64: [
        ((64, 64, 3, 4), (64, 64, 64, 64, 2, 4), False),
        ((64, 64, 3, 4), (64, 64, 64, 64, 2, 4), True),
        ((64, 64, 2, 4), (32, 64, 64, 32, 3, 4), False),
        ((64, 32, 3, 4), (64, 64, 64, 64, 3, 4), False),
    ],
    128: [
        ((128, 64, 3, 8), (64, 128, 128, 64, 3, 8), False),
        ((128, 128, 3, 8), (64, 128, 128, 64, 3, 8), True),
        ((64, 64, 3, 4), (64, 64, 64, 64, 2, 4), True),
        ((128, 128, 2, 8), (32, 128, 128, 32, 4, 8), False),
        ((64, 64, 3, 4), (64, 64, 64, 64, 2, 4), False),
        ((64, 128, 3, 4), (32, 64, 64, 32, 3, 4), True),
    ],
}


def block_mask(work: Workload) -> BlockMask:
    """Only the diagonal of a causal layout is masked. All other blocks are marked as full, which is faster."""

    def lists(flags: Tensor) -> tuple[Tensor, Tensor]:
        ones = flags[None].int()
        return ones.sum(-1).int().cuda(), ones.argsort(dim=-1, descending=True, stable=True).int().cuda()

    masked = work.flags & torch.eye(work.flags.shape[1], dtype=torch.bool) & work.causal
    rule = (lambda _batch, _head, query, key: query >= key) if work.causal else None
    return BlockMask.from_kv_blocks(*lists(masked), *lists(work.flags & ~masked), BLOCK_SIZE=work.block, mask_mod=rule)


def passes(work: Workload, setting: Setting) -> tuple[Callable[[], Tensor], Callable[[], object]]:
    """The forward pass alone and both passes, compiled."""
    options: dict[str, int] = {"USE_TMA": setting[2]}
    options |= {f"fwd_{name}": value for name, value in zip(FORWARD_OPTIONS, setting[0], strict=True)}
    options |= {f"bwd_{name}": value for name, value in zip(BACKWARD_OPTIONS, setting[1], strict=True)}
    gradient, *inputs = (torch.randn(work.shape, dtype=torch.bfloat16, device="cuda") for _ in range(4))
    inputs = [tensor.requires_grad_() for tensor in inputs]
    compiled: Callable[..., Tensor] = torch.compile(flex_attention, dynamic=False)
    forward = partial(compiled, *inputs, block_mask=block_mask(work), kernel_options=options)

    def train() -> object:
        return torch.autograd.grad(forward(), inputs, gradient)

    # Inductor drops default tiles that do not divide the blocks before it reads the options, and may be left with none.
    with patch.object(InductorChoices, "get_flex_attention_bwd_configs", return_value=[FlexBwDConfig(*setting[1])]):
        train()
    return forward, train


if __name__ == "__main__":
    for name in WORKLOADS:
        if selected(f"attention/{name}") or selected(f"attention-train/{name}"):
            work, times = workload(name), []
            for setting in SETTINGS[work.block]:
                torch.compiler.reset()
                times.append([median_us(each) for each in passes(work, setting)])
            forward_us, backward_us = min(first for first, _ in times), min(both - first for first, both in times)
            report(f"attention/{name}", "flex_attention", torch.bfloat16, forward_us)
            report(f"attention-train/{name}", "flex_attention", torch.bfloat16, forward_us + backward_us)
