"""The ways in which transformers stores a projection, and how each becomes one stack [E, outputs, inputs]."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._quantized import Operand

_BLOCK = 128


def to_halves(rows: Tensor) -> Tensor:
    """From gate and up rows in turn, along axis 1, to the gate's and then the up projection's."""
    return torch.unflatten(rows, 1, (-1, 2)).transpose(1, 2).flatten(1, 2)


def to_interleaved(rows: Tensor) -> Tensor:
    return torch.unflatten(rows, 1, (2, -1)).transpose(1, 2).flatten(1, 2)


@dataclass(frozen=True)
class Layout:
    """One dense tensor. The other layouts derive from this one."""

    # The parameters, by their paths from the experts module.
    names: tuple[str, ...]
    # Whether a dense matrix is [inputs, outputs].
    is_transposed: bool = False
    # Whether gate and up rows alternate.
    is_interleaved: bool = False

    def is_fast_in_place(self) -> bool:
        """Whether the kernels are at their best on what `read` returns, and that copies nothing."""
        return not self.is_interleaved

    def target(self) -> str | None:
        """The parameter that PEFT knows as this projection."""
        return self.names[0]

    def read(self, tensors: Sequence[Tensor]) -> Operand:
        """The stack, with its rows in their stored order."""
        return Operand(tensors[0].mT if self.is_transposed else tensors[0])

    def write(self, weights: Operand) -> dict[str, Tensor]:
        """The inverse of `read`, but for the tensors that are `kept`."""
        return {self.names[0]: weights.values.mT if self.is_transposed else weights.values}

    def kept(self) -> tuple[str, ...]:
        """The small tensors that stay in the module when the others leave it."""
        return ()


@dataclass(frozen=True)
class ByExpert(Layout):
    """A matrix for each expert, as in Switch."""

    def is_fast_in_place(self) -> bool:
        return False

    def target(self) -> None:
        return None

    def read(self, tensors: Sequence[Tensor]) -> Operand:
        return Operand(torch.stack(list(tensors)))

    def write(self, weights: Operand) -> dict[str, Tensor]:
        return dict(zip(self.names, (matrix.clone() for matrix in weights.values), strict=True))


@dataclass(frozen=True)
class Flattened(ByExpert):
    """One tall matrix of all the experts, or one for the gate and one for the up projection, as in DBRX."""

    experts: int = 1

    def read(self, tensors: Sequence[Tensor]) -> Operand:
        return Layout.read(self, [torch.cat([part.unflatten(0, (self.experts, -1)) for part in tensors], 1)])

    def write(self, weights: Operand) -> dict[str, Tensor]:
        parts = Layout.write(self, weights)[self.names[0]].chunk(len(self.names), 1)
        return dict(zip(self.names, (part.flatten(0, 1) for part in parts), strict=True))


@dataclass(frozen=True)
class Mxfp4Blocks(Layout):
    """GPT-OSS's `_blocks` [E, outputs, blocks, 16] and `_scales`."""

    def is_fast_in_place(self) -> bool:
        return False

    def target(self) -> str:
        return self.names[0].removesuffix("_blocks")

    def read(self, tensors: Sequence[Tensor]) -> Operand:
        return Operand(tensors[0].flatten(2), tensors[1], "mxfp4")

    def write(self, weights: Operand) -> dict[str, Tensor]:
        assert weights.scales is not None
        return {self.names[0]: weights.values.unflatten(2, (-1, 16)), self.names[1]: weights.scales}


@dataclass(frozen=True)
class Fp8Blocks(Layout):
    """FP8 codes with a scale for each `block`, or with one for each matrix. Codes of int8 are MXFP4."""

    block: tuple[int, ...] | None = None
    has_halves: bool = False

    def is_fast_in_place(self) -> bool:
        return False

    def read(self, tensors: Sequence[Tensor]) -> Operand:
        # In the `state_dict` of repacked weights, only the codes are on the host.
        codes, scales = (tensor.detach().to(tensors[0].device) for tensor in tensors)
        if codes.dtype == torch.int8:
            exponents = scales.to(torch.float8_e8m0fnu).view(torch.uint8)
            return Operand(codes.view(torch.uint8), exponents, "mxfp4")
        if codes.dtype != torch.float8_e4m3fn:
            raise ValueError(f"`{self.names[0]}` is {codes.dtype}, expected FP8; was the model cast?")
        # Checkpoints with one scale for a matrix give it any number of axes.
        scales = scales.float() if scales.dim() == 3 else scales.float().reshape(codes.shape[0], -1, 1)
        scales = self._by_column(self._by_row(scales, codes.shape[1]), codes.shape[2])
        return Operand(codes.view(torch.uint8), scales.contiguous().view(torch.uint8), "fp8")

    def write(self, weights: Operand) -> dict[str, Tensor]:
        return {self.names[0]: weights.values.view(torch.float8_e4m3fn if weights.format == "fp8" else torch.int8)}

    def kept(self) -> tuple[str, ...]:
        return self.names[1:]

    def _by_row(self, scales: Tensor, rows: int) -> Tensor:
        """With a row of scales for each 128 rows of codes, or else for each one."""
        height = rows // scales.shape[1] if self.block is None else self.block[0]
        count, half = scales.shape[1], rows // 2
        is_whole = count == -(-rows // height)
        # Gate and up matrices that were quantised apart each start a block of their own.
        is_apart = self.has_halves and half % height != 0 and count == 2 * -(-half // height)
        if is_whole == is_apart:
            cause = "may be those of the whole or of each half" if is_whole else "do not fit"
            raise ValueError(f"`{self.names[1]}` has {count} rows for blocks of {height} in {rows} rows, which {cause}")
        if is_whole and height == _BLOCK:
            return scales
        row = torch.arange(rows, device=scales.device)
        return scales[:, row // height if is_whole else row // half * (count // 2) + row % half // height]

    def _by_column(self, scales: Tensor, columns: int) -> Tensor:
        """With a scale for each 128 columns."""
        count = -(-columns // _BLOCK)
        if self.block is None or scales.shape[2] == 1:
            return scales.expand(-1, -1, count)
        if self.block[1] % _BLOCK:
            raise ValueError(
                f"`{self.names[1]}` has blocks of {self.block[1]} columns, expected a multiple of {_BLOCK}"
            )
        return scales if self.block[1] == _BLOCK else scales.repeat_interleave(self.block[1] // _BLOCK, 2)[..., :count]
