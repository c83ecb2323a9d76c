"""`stk.ops`. A product's letters say which of the result and the two operands is sparse, and which are dense."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._arguments import autocast, expect_axes
from . import _products
from .matrix import Matrix

__all__ = ["dds", "dsd", "mul", "ones_like", "row_indices", "sdd", "sum", "to_dense", "to_sparse"]


def _expect_matrix(**matrices: Matrix) -> None:
    for name, matrix in matrices.items():
        if not isinstance(matrix, Matrix):
            raise ValueError(f"`{name}` is {type(matrix).__name__}, expected a Matrix")


def _layout(x: Matrix) -> _products.Layout:
    return _products.Layout(x.shape, x.blocking, x.offsets, x.column_indices, not x.is_contiguous())


def sdd(a: Tensor, b: Tensor, topo: Matrix) -> Matrix:
    """`a @ b` at the blocks of `topo`, whose data is not read and may be on the meta device."""
    expect_axes(2, a=a, b=b)
    _expect_matrix(topo=topo)
    if not topo.is_contiguous():
        raise ValueError("`topo` must not be a transpose")
    a, b = autocast(a, b)
    return topo._with(_products.sampled(a, b, _layout(topo)))


def dsd(a: Matrix, b: Tensor) -> Tensor:
    _expect_matrix(a=a)
    expect_axes(2, b=b)
    data, b = autocast(a.data, b)
    return _products.sparse_dense(data, _layout(a), b)


def dds(a: Tensor, b: Matrix) -> Tensor:
    expect_axes(2, a=a)
    _expect_matrix(b=b)
    a, data = autocast(a, b.data)
    return _products.dense_sparse(a, data, _layout(b))


def mul(a: Matrix, b: Matrix) -> Matrix:
    """The elementwise product. As in stk, the caller must see to it that both have their blocks in the same places."""
    _expect_matrix(a=a, b=b)
    if (a.shape, a.data.shape, a.is_contiguous()) != (b.shape, b.data.shape, b.is_contiguous()):
        raise ValueError("`a` and `b` have different topologies")
    return a._with(a.data * b.data)


def sum(x: Matrix) -> Tensor:
    _expect_matrix(x=x)
    return x.data.sum()


def ones_like(x: Matrix) -> Matrix:
    _expect_matrix(x=x)
    return x._with(torch.ones_like(x.data))


def row_indices(shape: Sequence[int], data: Tensor, offsets: Tensor, column_indices: Tensor) -> Tensor:
    """The row of each block, in the dtype of `column_indices`."""
    expect_axes(1, offsets=offsets, column_indices=column_indices)
    if offsets.shape[0] - 2 > torch.iinfo(column_indices.dtype).max:
        raise ValueError(f"`offsets` has {offsets.shape[0] - 1} rows, which do not fit {column_indices.dtype}")
    blocks = torch.arange(column_indices.shape[0], dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(offsets[1:].contiguous(), blocks, right=True).to(column_indices.dtype)


def to_dense(x: Matrix) -> Tensor:
    """As in stk, it has no gradient."""
    _expect_matrix(x=x)
    if not x.is_contiguous():
        return to_dense(x.t()).T
    block = x.blocking
    dense = x.data.new_zeros(math.prod(x.shape[:-1]) // block, block, x.shape[-1] // block, block)
    dense[x.row_indices.long(), :, x.column_indices.long()] = x.data.detach()
    return dense.view(x.shape)


def to_sparse(x: Tensor, blocking: int = 1) -> Matrix:
    """The blocks of `x` that are not all zero. It has no gradient, and waits for the device."""
    expect_axes(2, x=x)
    if blocking < 1 or x.shape[0] % blocking or x.shape[1] % blocking:
        raise ValueError(f"`blocking` is {blocking}, expected a divisor of both sides of `x`, {list(x.shape)}")
    blocks = x.detach().reshape(x.shape[0] // blocking, blocking, x.shape[1] // blocking, blocking).transpose(1, 2)
    is_stored = (blocks != 0).any((2, 3))
    rows, columns = is_stored.nonzero().T.to(torch.int16 if max(is_stored.shape) <= 1 << 15 else torch.int32)
    offsets = torch.nn.functional.pad(is_stored.sum(1).cumsum(0), (1, 0)).int()
    return Matrix(x.shape, blocks[is_stored], rows.contiguous(), columns.contiguous(), offsets)
