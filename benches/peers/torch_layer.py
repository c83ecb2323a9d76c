"""The MoE layer in PyTorch, on its grouped matmul."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from common import Shape


def random_weights(shape: Shape, dtype: torch.dtype, device: str) -> list[Tensor]:
    """The router and the two projections."""
    _, hidden, width, experts, _ = shape
    sizes = [(experts, hidden), (experts, 2 * width, hidden), (experts, hidden, width)]
    return [torch.randn(size, dtype=dtype, device=device) * 0.02 for size in sizes]


def layer(x: Tensor, router: Tensor, gate_up: Tensor, down: Tensor, top_k: int) -> Tensor:
    logits, ids = functional.linear(x, router).topk(top_k)
    weights = logits.float().softmax(-1).to(x.dtype)
    experts, order = ids.flatten().sort(stable=True)
    ends = torch.searchsorted(experts, torch.arange(len(router), device=x.device), right=True).int()
    gate, up = torch._grouped_mm(x[order // top_k], gate_up.mT, ends).chunk(2, -1)
    rows = torch._grouped_mm(functional.silu(gate) * up, down.mT, ends)
    row_of_pair = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return (rows[row_of_pair].view(len(x), top_k, -1) * weights[..., None]).sum(1)


def gradients(forward: Callable[..., Tensor], inputs: list[Tensor], top_k: int, gradient: Tensor) -> tuple[Tensor, ...]:
    """Both passes, with the gradients of the tokens and of every weight."""
    return tuple(torch.autograd.grad(forward(*inputs, top_k), inputs, gradient))
