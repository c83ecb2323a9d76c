"""The masks of the sparse workloads, and PyTorch's CSR ops on them."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

TOKENS, WIDTH = 4096, 128

Steps = Iterator[tuple[str, Callable[[], object]]]


def csr_steps(device: str) -> Steps:
    """Each workload's name, and its work."""
    queries, keys, values = torch.randn(3, TOKENS, WIDTH, device=device)
    for name, density in (("csr-10", 0.1), ("csr-1", 0.01), ("csr-skewed", 0.001)):
        mask = torch.rand(TOKENS, TOKENS, device=device) < density
        if name == "csr-skewed":
            mask[:16] = True
        matrix = (torch.randn(TOKENS, TOKENS, device=device) * mask).to_sparse_csr()
        yield f"spmm/{name}", partial(torch.matmul, matrix, values)
        yield f"sddmm/{name}", partial(torch.sparse.sampled_addmm, matrix, queries, keys.T, beta=0)
        yield f"softmax/{name}", partial(torch.sparse.softmax, matrix.to_sparse_coo().coalesce(), 1)


def layout(block: int, device: str) -> Tensor:
    """The diagonal, and a tenth of the other blocks."""
    side = TOKENS // block
    flags, others = torch.eye(side, dtype=torch.bool, device=device), side * (side - 1)
    chosen = torch.randperm(others, device=device)[: others // 10]
    flags.view(-1)[chosen + chosen // side + 1] = True
    return flags
