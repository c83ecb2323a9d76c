"""The three products of `grouped_gemm`."""

import torch
from torch import Tensor

from ... import _matmul
from ..._arguments import as_indices, expect_axes


def product(a: Tensor, b: Tensor, batch_sizes: Tensor, trans_a: bool, trans_b: bool) -> Tensor:
    expect_axes(2, a=a)
    expect_axes(2 if trans_a else 3, b=b)
    expect_axes(1, batch_sizes=batch_sizes)
    if trans_a and trans_b:
        raise ValueError("`trans_a` and `trans_b` cannot both be set")
    if not trans_a and batch_sizes.shape[0] != b.shape[0]:
        raise ValueError(f"`batch_sizes` has {batch_sizes.shape[0]} groups, but `b` has {b.shape[0]} matrices")
    weights = b if trans_a or trans_b else b.mT
    if (a.shape[0] != b.shape[0]) if trans_a else (a.shape[1] != weights.shape[2]):
        raise ValueError(f"`a` has shape {list(a.shape)} and `b` has {list(b.shape)}, which cannot be multiplied")
    sizes = as_indices(batch_sizes)
    if sizes.is_cpu and not torch.compiler.is_compiling() and ((sizes < 0).any() or sizes.sum() > a.shape[0]):
        raise ValueError(f"`batch_sizes` must be 0 or more, and add up to at most the {a.shape[0]} rows of `a`")
    # The clone is never pinned, so the driver has read it when the upload returns, and the caller may reuse theirs.
    sizes = sizes.clone().to(a.device, non_blocking=True) if sizes.is_cpu and not a.is_cpu else sizes.to(a.device)
    if trans_a:
        return _matmul.weight_gradient(a, b, sizes, None, None, sizes.shape[0], a.dtype)
    return _matmul.product(a, weights, sizes, None, None, None, a.dtype)
