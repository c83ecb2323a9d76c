"""`grouped_gemm.ops`."""

from torch import Tensor

from ..._arguments import autocast, expect_axes
from ._product import product

__all__ = ["gmm"]


def gmm(a: Tensor, b: Tensor, batch_sizes: Tensor, trans_b: bool = False) -> Tensor:
    """`a[rows of g] @ b[g]`, for `a` [M, K] and `b` [G, K, N], or [G, N, K] with `trans_b`. Other rows are zero.

    `batch_sizes` may be on the host or on the device of `a`.
    """
    expect_axes(2, a=a)
    expect_axes(3, b=b)
    a, b = autocast(a, b)
    return product(a, b, batch_sizes, False, trans_b)
