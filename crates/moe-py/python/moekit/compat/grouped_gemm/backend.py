"""`grouped_gemm.backend`, for callers that write their own backward pass."""

import torch
from torch import Tensor

from ..._arguments import write_to
from ._product import product

__all__ = ["gmm"]


def gmm(
    a: Tensor, b: Tensor, batch_sizes: Tensor, trans_a: bool = False, trans_b: bool = False, c: Tensor | None = None
) -> Tensor:
    """`ops.gmm` with no gradient and no autocast, into `c` if there is one.

    With `trans_a`, `b` is [M, N] and the result is [G, K, N]: `a[rows of g].T @ b[rows of g]`.
    """
    with torch.no_grad():
        result = product(a, b, batch_sizes, trans_a, trans_b)
    return result if c is None else write_to("c", c, result)
