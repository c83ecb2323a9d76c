"""`stk.Matrix`."""

import copy
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._arguments import expect_axes

__all__ = ["Matrix"]

_INDICES = ("row_indices", "column_indices", "offsets", "column_indices_t", "offsets_t", "block_offsets_t")


class Matrix:
    """Compressed rows of square blocks. `data` is [blocks, b, b], and the indices count blocks.

    The three indices of the transpose are computed if one is left out. The products do not read them.
    """

    def __init__(
        self,
        size: Sequence[int],
        data: Tensor,
        row_indices: Tensor,
        column_indices: Tensor,
        offsets: Tensor,
        column_indices_t: Tensor | None = None,
        offsets_t: Tensor | None = None,
        block_offsets_t: Tensor | None = None,
    ) -> None:
        expect_axes(3, data=data)
        expect_axes(1, row_indices=row_indices, column_indices=column_indices, offsets=offsets)
        self.shape, self.data, self._is_transposed = torch.Size(size), data, False
        self.row_indices, self.column_indices, self.offsets = row_indices, column_indices, offsets
        self.validate()
        if column_indices_t is None or offsets_t is None or block_offsets_t is None:
            columns, order = column_indices.int().sort(stable=True)
            starts = torch.arange(size[-1] // self.blocking + 1, dtype=torch.int32, device=columns.device)
            offsets_t = torch.searchsorted(columns, starts, out_int32=True)
            column_indices_t, block_offsets_t = row_indices[order], order.int()
        self.column_indices_t, self.offsets_t, self.block_offsets_t = column_indices_t, offsets_t, block_offsets_t

    def validate(self) -> None:
        """Checks the shapes. The first product checks the indices themselves."""
        shape, (blocks, height, width) = self.shape[::-1] if self._is_transposed else self.shape, self.data.shape
        if len(shape) < 2 or height != width or width == 0 or shape[-2] % width or shape[-1] % width:
            raise ValueError(
                f"`data` has blocks of {[height, width]}, expected squares that tile `size`, {list(shape)}"
            )
        lengths = {"row_indices": blocks, "column_indices": blocks, "offsets": math.prod(shape[:-1]) // width + 1}
        for name, length in lengths.items():
            if getattr(self, name).shape[0] != length:
                raise ValueError(f"`{name}` has {getattr(self, name).shape[0]} entries, expected {length}")

    def _with(self, data: Tensor) -> "Matrix":
        other = copy.copy(self)
        other.data = data
        return other

    def size(self) -> torch.Size:
        return self.shape

    def dim(self) -> int:
        return len(self.shape)

    def t(self) -> "Matrix":
        """The transpose, which shares the data and the indices."""
        if self.dim() != 2:
            raise ValueError(f"only a matrix of 2 axes has a transpose, and this one has {self.dim()}")
        other = self._with(self.data)
        other.shape, other._is_transposed = torch.Size(self.shape[::-1]), not self._is_transposed
        return other

    def is_contiguous(self) -> bool:
        """Whether it is not a transpose."""
        return not self._is_transposed

    def view(self, *shape: int) -> "Matrix":
        """The same rows, under other leading axes."""
        if self._is_transposed or shape[-1] != self.shape[-1] or math.prod(shape) != self.shape.numel():
            raise ValueError(f"`shape` is {list(shape)}, expected the rows of {list(self.shape)}, not transposed")
        other = self._with(self.data)
        other.shape = torch.Size(shape)
        return other

    def clone(self) -> "Matrix":
        """A copy of the data. The indices never change, so they are shared."""
        return self._with(self.data.clone())

    def to(self, device: torch.device | str | int) -> "Matrix":
        """Moves this matrix itself, as a module's `to` does."""
        if isinstance(device, torch.dtype):
            raise ValueError(f"`device` is {device}, expected a device")
        for name in ("data", *_INDICES):
            setattr(self, name, getattr(self, name).to(device))
        return self

    def cuda(self) -> "Matrix":
        return self.to("cuda")

    def requires_grad_(self, x: bool = True) -> "Matrix":
        self.data.requires_grad_(x)
        return self

    @property
    def requires_grad(self) -> bool:
        return self.data.requires_grad

    @property
    def grad(self) -> "Matrix | None":
        return None if self.data.grad is None else self._with(self.data.grad)

    @property
    def blocking(self) -> int:
        return self.data.shape[1]

    @property
    def nnz(self) -> int:
        """The stored elements, not the blocks."""
        return self.data.numel()

    @property
    def dtype(self) -> torch.dtype:
        return self.data.dtype

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def is_cuda(self) -> bool:
        return self.data.is_cuda
