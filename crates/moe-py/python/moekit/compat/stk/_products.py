"""stk's products on moekit's block-sparse kernels."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ... import _sparse
from ..._arguments import expect_axes
from ..._library import uncompiled

# Making a pattern waits for the device, and a layer wraps the same indices in a new matrix at each step. So a pattern
# is kept for as long as its tensor of columns lives.
_PATTERNS = WeakIdKeyDictionary()


class Layout(NamedTuple):
    """Where the blocks of a matrix of `shape` are. If it `is_transposed`, the indices are those of its transpose."""

    shape: Sequence[int]
    block: int
    offsets: Tensor
    columns: Tensor
    is_transposed: bool = False


def _pattern(layout: Layout) -> _sparse.Pattern:
    if len(layout.shape) != 2 or layout.block not in (16, 32, 64, 128):
        raise ValueError(
            f"the sparse matrix has shape {list(layout.shape)} and blocks of {layout.block}, "
            "expected 2 axes and blocks of 16, 32, 64 or 128"
        )
    shape = (1, *(reversed(layout.shape) if layout.is_transposed else layout.shape))
    pattern: _sparse.Pattern | None
    offsets, pattern = _PATTERNS.get(layout.columns, (None, None))
    if pattern is None or offsets() is not layout.offsets or (pattern.block, pattern.shape) != (layout.block, shape):
        pattern = _sparse.Pattern(layout.block, shape, layout.offsets, layout.columns)
        _PATTERNS[layout.columns] = weakref.ref(layout.offsets), pattern
    return pattern


@uncompiled
def sampled(a: Tensor, b: Tensor, layout: Layout) -> Tensor:
    """The blocks of `a @ b`."""
    expect_axes(2, a=a, b=b)
    pattern = _pattern(layout)
    return _sparse.masked_matmul(a[None, None], b[None, None], pattern.number).squeeze(0)


@uncompiled
def sparse_dense(data: Tensor, layout: Layout, b: Tensor) -> Tensor:
    expect_axes(2, b=b)
    pattern = _pattern(layout)
    return _sparse.matmul(data[None], b[None, None], layout.is_transposed, pattern.number).squeeze((0, 1))


def dense_sparse(a: Tensor, data: Tensor, layout: Layout) -> Tensor:
    expect_axes(2, a=a)
    transposed = layout._replace(shape=layout.shape[::-1], is_transposed=not layout.is_transposed)
    # Callers take views of the result, so it must have stk's strides.
    return sparse_dense(data, transposed, a.T).T.contiguous()
