"""Sparse patterns, and the ops on their values. An op knows its pattern by a number, which a graph can hold."""

import itertools
import math
import weakref
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from . import _native
from ._library import Context, Op, like

_PATTERNS: "weakref.WeakValueDictionary[int, Pattern]" = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


class Pattern:
    """Compressed rows of entries that are `block` by `block`. `shape` is [M, N] for CSR, and [C, M, N] for blocks."""

    def __init__(self, block: int, shape: tuple[int, ...], offsets: Tensor, columns: Tensor) -> None:
        if offsets.is_floating_point() or columns.is_floating_point():
            raise ValueError("the offsets and the columns of a pattern must be integers")
        self.block, self.shape = block, tuple(shape)
        self.offsets, self.columns = (part.to("cpu", torch.int64, copy=True) for part in (offsets, columns))
        self.native = _native.Pattern(block, self.shape, self.offsets, self.columns)
        self.number = next(_NUMBERS)
        _PATTERNS[self.number] = self

    @classmethod
    def from_mask(cls, block: int, flags: Tensor) -> "Pattern":
        """An entry for each of `flags` that is set."""
        lines = flags.flatten(0, -2) != 0
        offsets = torch.nn.functional.pad(lines.sum(1).cumsum(0), (1, 0))
        shape = (*flags.shape[:-2], flags.shape[-2] * block, flags.shape[-1] * block)
        return cls(block, shape, offsets, lines.nonzero()[:, 1])

    def __reduce__(self) -> tuple[type["Pattern"], tuple[object, ...]]:
        return Pattern, (self.block, self.shape, self.offsets, self.columns)

    def equals(self, other: "Pattern") -> bool:
        return self is other or (
            (self.block, self.shape) == (other.block, other.shape)
            and torch.equal(self.offsets, other.offsets)
            and torch.equal(self.columns, other.columns)
        )

    def values_shape(self, batch: int) -> tuple[int, ...]:
        return (batch, len(self.columns)) + (self.block, self.block) * (self.block > 1)

    @cached_property
    def transposed(self) -> tuple["Pattern", Tensor]:
        """The transpose, and where each of its entries is in this pattern."""
        *heads, height, width = self.shape
        rows, columns = max(height // self.block, 1), width // self.block
        # The result is cached, and autograd could not save the order if it were an inference tensor.
        with torch.inference_mode(False):
            lines = torch.repeat_interleave(self.offsets.diff())
            keys, order = (lines // rows * columns + self.columns).sort(stable=True)
            offsets = torch.searchsorted(keys, torch.arange((heads[0] if heads else 1) * columns + 1, device="cpu"))
            return Pattern(self.block, (*heads, width, height), offsets, lines[order] % rows), order


def _with_pattern(run: Callable[..., None]) -> Callable[..., None]:
    return lambda *arguments: run(*arguments[:-1], _PATTERNS[arguments[-1]].native)


def _values(dense: Tensor, *rest: object) -> Tensor:
    assert isinstance(rest[-1], int)
    return dense.new_empty(_PATTERNS[rest[-1]].values_shape(dense.shape[0]))


def _product(_: Tensor, b: Tensor, is_transposed: bool, pattern: int) -> Tensor:
    return b.new_empty((*b.shape[:-2], _PATTERNS[pattern].shape[-1 if is_transposed else -2], b.shape[-1]))


to_dense: Op[Tensor] = Op(
    "sparse_to_dense(Tensor values, int pattern) -> Tensor",
    lambda values, pattern: values.new_empty((values.shape[0], *_PATTERNS[pattern].shape)),
    _with_pattern(_native.to_dense),
)
sample: Op[Tensor] = Op("sparse_sample(Tensor dense, int pattern) -> Tensor", _values, _with_pattern(_native.sample))
_sddmm: Op[Tensor] = Op(
    "masked_matmul(Tensor a, Tensor b, int pattern) -> Tensor", _values, _with_pattern(_native.masked_matmul)
)
_spmm: Op[Tensor] = Op(
    "sparse_matmul(Tensor values, Tensor b, bool is_transposed, int pattern) -> Tensor",
    _product,
    _with_pattern(_native.sparse_matmul),
)
softmax: Op[Tensor] = Op(
    "sparse_softmax(Tensor values, int pattern) -> Tensor",
    lambda values, _: like(values),
    _with_pattern(_native.softmax),
)
_softmax_backward: Op[Tensor] = Op(
    "sparse_softmax_backward(Tensor gradient, Tensor results, int pattern) -> Tensor",
    lambda _, results, __: like(results),
    _with_pattern(_native.softmax_backward),
)


def _in_rows(matrices: Tensor) -> Tensor:
    """The kernels read whole rows of a dense operand, and are many times faster if those are contiguous."""
    return matrices if matrices.stride(-1) == 1 else matrices.contiguous()


def masked_matmul(a: Tensor, b: Tensor, pattern: int) -> Tensor:
    return _sddmm(_in_rows(a), _in_rows(b.mT).mT, pattern)


def matmul(values: Tensor, b: Tensor, is_transposed: bool, pattern: int) -> Tensor:
    return _spmm(values, _in_rows(b), is_transposed, pattern)


def _save(context: Context, pattern: int, *tensors: Tensor) -> None:
    context.save_for_backward(*tensors)
    # The object too, so that it outlives its tensors' wrappers.
    context.pattern, context.held = pattern, _PATTERNS[pattern]


def _save_product(context: Context, _: Tensor, values: Tensor, b: Tensor, is_transposed: bool, pattern: int) -> None:
    _save(context, pattern, values, b)
    context.is_transposed = is_transposed


def _product_backward(context: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (values, b), needs = context.saved_tensors, context.needs_input_grad
    left, right = (b, gradient) if context.is_transposed else (gradient, b)
    return (
        masked_matmul(left, right.mT, context.pattern) if needs[0] else None,
        matmul(values, gradient, not context.is_transposed, context.pattern) if needs[1] else None,
    )


def _sddmm_backward(context: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (a, b), needs = context.saved_tensors, context.needs_input_grad
    return (
        matmul(gradient, b.mT, False, context.pattern) if needs[0] else None,
        matmul(gradient, a, True, context.pattern).mT if needs[1] else None,
    )


for _op, _inverse in ((to_dense, sample), (sample, to_dense)):
    _op.differentiate(
        lambda context, _, __, pattern: _save(context, pattern),
        lambda context, gradient, inverse=_inverse: (inverse(gradient, context.pattern),),
    )
_sddmm.differentiate(lambda context, _, a, b, pattern: _save(context, pattern, a, b), _sddmm_backward)
_spmm.differentiate(_save_product, _product_backward)
# Only the entries of the pattern count.
_sddmm.count_flops(lambda values, a, *_: 2 * math.prod(values) * a[-1])
_spmm.count_flops(lambda _, values, b, *__: 2 * math.prod(values) * b[-1])
softmax.differentiate(
    lambda context, results, _, pattern: _save(context, pattern, results),
    lambda context, gradient: (_softmax_backward(gradient, *context.saved_tensors, context.pattern),),
)
