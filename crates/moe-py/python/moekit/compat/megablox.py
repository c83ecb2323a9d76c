"""JAX's megablox, on torch tensors. `tiling` and `interpret` are accepted and ignored."""

import torch
from torch import Tensor

from .. import _matmul
from .._arguments import as_indices, expect_axes, expect_count

__all__ = ["gmm", "tgmm"]


def gmm(
    lhs: Tensor,
    rhs: Tensor,
    group_sizes: Tensor,
    preferred_element_type: torch.dtype = torch.float32,
    tiling: object = None,
    group_offset: int | Tensor | None = None,
    existing_out: Tensor | None = None,
    transpose_rhs: bool = False,
    interpret: bool = False,
) -> Tensor:
    """`lhs[rows of g] @ rhs[g - group_offset]`, for `lhs` [M, K] and `rhs` [G, K, N], or [G, N, K] if transposed.

    Rows of other groups are those of `existing_out`, or zero. A `group_offset` on a GPU is read back.
    """
    expect_axes(2, lhs=lhs)
    expect_axes(3, rhs=rhs)
    weights, offset = rhs if transpose_rhs else rhs.mT, 0 if group_offset is None else int(group_offset)
    return _matmul.product(lhs, weights, as_indices(group_sizes), None, existing_out, offset, preferred_element_type)


def tgmm(
    lhs: Tensor,
    rhs: Tensor,
    group_sizes: Tensor,
    preferred_element_type: torch.dtype = torch.float32,
    tiling: object = None,
    group_offset: int | Tensor | None = None,
    num_actual_groups: int | None = None,
    existing_out: Tensor | None = None,
    interpret: bool = False,
) -> Tensor:
    """[num_actual_groups, K, N]: `lhs[:, rows of g] @ rhs[rows of g]` for `lhs` [K, M], plus `existing_out`."""
    expect_axes(2, lhs=lhs, rhs=rhs)
    expect_axes(1, group_sizes=group_sizes)
    offset = 0 if group_offset is None else int(group_offset)
    count = group_sizes.shape[0] - offset if num_actual_groups is None else num_actual_groups
    expect_count(num_actual_groups=count)
    return _matmul.weight_gradient(
        lhs.T, rhs, as_indices(group_sizes), existing_out, offset, count, preferred_element_type
    )
