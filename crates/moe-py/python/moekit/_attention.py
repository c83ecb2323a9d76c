"""Fused sparse attention."""

import math
import re
from collections.abc import Sequence

import torch
from torch import Tensor

from . import _native
from ._arguments import autocast, expect_axes
from ._library import Context, Op, like, uncompiled
from ._sparse import _PATTERNS, Pattern

_BLOCKS = (1, 16, 32, 64, 128)
_RULE = "bool causal, float? scale, int pattern"
# What the native errors call the arguments.
_NAMES = {"`queries`": "`q`", "`keys`": "`k`", "`values`": "`v`"}


class AttentionPattern:
    """A layout that is checked and indexed once, for many calls of `sparse_attention`, on any device.

    `layout` is boolean, [heads, rows, columns], with a flag for each `block` by `block` tile of the scores. With one
    head, or no such axis, all heads share it. `block` is 16, 32, 64 or 128, or 1 for a shared mask of elements.
    """

    def __init__(self, layout: Tensor, block: int) -> None:
        if not isinstance(block, int) or block not in _BLOCKS:
            raise ValueError(f"`block` is {block}, expected one of {_BLOCKS}")
        if isinstance(layout, Tensor) and layout.dim() == 2:
            layout = layout[None]
        expect_axes(3, layout=layout)
        # In a mask of floats, torch takes zero for a key that is seen.
        if layout.is_floating_point():
            raise ValueError(f"`layout` is {layout.dtype}, expected booleans or integers")
        if block == 1 and len(layout) != 1:
            raise ValueError(f"`layout` has {len(layout)} heads, but with a `block` of 1 all heads must share one")
        self.block = block
        self._pattern = Pattern.from_mask(block, layout[0] if block == 1 else layout)

    def __repr__(self) -> str:
        return (
            f"AttentionPattern(shape={self._pattern.shape}, block={self.block}, entries={len(self._pattern.columns)})"
        )


def _aligned(tensor: Tensor) -> Tensor:
    """The fastest kernels load rows 16 bytes at a time, and take no broadcast axis, as in the gradient of a sum."""
    *steps, last = tensor.stride()
    whole = max(16 // tensor.element_size(), 1)
    is_aligned = last == 1 and tensor.data_ptr() % 16 == 0
    is_aligned &= all(
        extent == 1 or (step and step % whole == 0) for extent, step in zip(tensor.shape, steps, strict=False)
    )
    return tensor if is_aligned or tensor.shape[-1] % whole else tensor.clone(memory_format=torch.contiguous_format)


def _allocate(q: Tensor, _: Tensor, v: Tensor, *__: object) -> tuple[Tensor, Tensor]:
    return q.new_empty((*q.shape[:3], v.shape[3])), q.new_empty(q.shape[:3], dtype=torch.float32)


def _run(
    out: Tensor, log_sum_exp: Tensor, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None, pattern: int
) -> None:
    inputs = [_aligned(tensor) for tensor in (q, k, v)]
    try:
        _native.sparse_attention(out, log_sum_exp, inputs, causal, scale, _PATTERNS[pattern].native)
    except ValueError as error:
        # The advice that names a Rust method is of no use here.
        message = re.sub(r"; [^;]*`Attention::.*", "", str(error))
        raise ValueError(re.sub("|".join(_NAMES), lambda name: _NAMES[name[0]], message)) from None


def _run_backward(tensors: Sequence[Tensor], causal: bool, scale: float | None, pattern: int) -> None:
    """`tensors` has the three results, and then the op's own."""
    inputs = [*map(_aligned, tensors[3:-1]), tensors[-1].contiguous()]
    _native.sparse_attention_backward(tensors[:3], inputs, causal, scale, _PATTERNS[pattern].native)


_forward: Op[tuple[Tensor, Tensor]] = Op(
    f"sparse_attention(Tensor q, Tensor k, Tensor v, {_RULE}) -> (Tensor, Tensor)", _allocate, _run
)
_backward: Op[tuple[Tensor, Tensor, Tensor]] = Op(
    f"sparse_attention_backward(Tensor gradient, Tensor q, Tensor k, Tensor v, Tensor out, Tensor log_sum_exp, {_RULE})"
    " -> (Tensor, Tensor, Tensor)",
    lambda _, q, k, v, *__: (like(q), like(k), like(v)),
    lambda *arguments: _run_backward(arguments[:-3], *arguments[-3:]),
)


def _save(
    context: Context,
    results: tuple[Tensor, Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    scale: float | None,
    pattern: int,
) -> None:
    context.save_for_backward(q, k, v, *results)
    context.mark_non_differentiable(results[1])
    # The object too, so that the pattern of a plain layout outlives the call.
    context.rule, context.held = (causal, scale, pattern), _PATTERNS[pattern]


def _scores(q: Sequence[int], number: int) -> int:
    """How many the pattern's entries hold, in all heads and the whole batch."""
    pattern = _PATTERNS[number]
    return q[0] * q[1] // max(math.prod(pattern.shape[:-2]), 1) * len(pattern.columns) * pattern.block**2


_forward.differentiate(_save, lambda context, gradient, _: _backward(gradient, *context.saved_tensors, *context.rule))
_forward.count_flops(lambda _, q, __, v, *rule: 2 * _scores(q, rule[-1]) * (q[3] + v[3]))
# As torch counts its own fused attention: the scores once more, and four products.
_backward.count_flops(lambda _, __, q, ___, v, *rest: 2 * _scores(q, rest[-1]) * (3 * q[3] + 2 * v[3]))


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Tensor | AttentionPattern,
    block: int | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """`softmax(scale * q @ k.mT) @ v` on the blocks of `layout` alone, as [B, heads, M, D]. It stores no scores.

    `q` is [B, heads, M, L], `k` is [B, key_heads, N, L] and `v` is [B, key_heads, N, D], with L and D up to 256.
    Adjacent heads of `q` share a head of `k` and `v`. `scale` is 1 / sqrt(L) by default. With `causal`, query i sees no
    key past i, inside blocks too. A query that sees nothing gives zeros.

    `layout` and `block` are as `AttentionPattern` takes them. Pass one of those instead to index the layout only once,
    and to need no break under `torch.compile`.
    """
    if not isinstance(layout, AttentionPattern):
        return _with_plain_layout(q, k, v, layout, block, causal, scale)
    if block is not None and block != layout.block:
        raise ValueError(f"`block` is {block}, but `layout` was prepared with {layout.block}")
    expect_axes(4, q=q, k=k, v=v)
    scale = None if scale is None else float(scale)
    return _forward(*autocast(q, k, v), bool(causal), scale, layout._pattern.number)[0]


@uncompiled
def _with_plain_layout(
    q: Tensor, k: Tensor, v: Tensor, layout: Tensor, block: int | None, causal: bool, scale: float | None
) -> Tensor:
    """A graph must not hold the number of a pattern that lasts for one call."""
    if block is None:
        raise ValueError("`block` is None, but only an `AttentionPattern` knows its own")
    return sparse_attention(q, k, v, AttentionPattern(layout, block), block, causal=causal, scale=scale)
