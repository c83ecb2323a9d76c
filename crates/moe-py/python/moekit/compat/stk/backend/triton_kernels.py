"""The products into a given output, with no gradient and no autocast. Only the module's name is Triton's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...._arguments import write_to
from .. import _products

__all__ = ["dds", "dsd", "sdd"]


@torch.no_grad()
def sdd(
    lhs: Tensor,
    rhs: Tensor,
    shape: Sequence[int],
    out: Tensor,
    offsets: Tensor,
    row_indices: Tensor,
    column_indices: Tensor,
) -> None:
    write_to("out", out, _products.sampled(lhs, rhs, _products.Layout(shape, out.shape[-1], offsets, column_indices)))


@torch.no_grad()
def dsd(
    shape: Sequence[int],
    data: Tensor,
    offsets: Tensor,
    row_indices: Tensor,
    column_indices: Tensor,
    offsets_t: Tensor,
    column_indices_t: Tensor,
    block_offsets_t: Tensor,
    transpose_a: bool,
    rhs: Tensor,
    out: Tensor,
) -> None:
    layout = _products.Layout(shape, data.shape[-1], offsets, column_indices, transpose_a)
    write_to("out", out, _products.sparse_dense(data, layout, rhs))


@torch.no_grad()
def dds(
    lhs: Tensor,
    shape: Sequence[int],
    data: Tensor,
    offsets: Tensor,
    row_indices: Tensor,
    column_indices: Tensor,
    offsets_t: Tensor,
    column_indices_t: Tensor,
    block_offsets_t: Tensor,
    transpose_b: bool,
    out: Tensor,
) -> None:
    layout = _products.Layout(shape, data.shape[-1], offsets, column_indices, transpose_b)
    write_to("out", out, _products.dense_sparse(lhs, data, layout))
