"""The router's choice."""

import torch
from torch import Tensor

from . import _native
from ._arguments import expect_axes
from ._library import Context, Op, like

_RULE = "int k, str score, bool renormalize, float scale"

_forward: Op[tuple[Tensor, Tensor]] = Op(
    f"top_k(Tensor logits, Tensor? bias, {_RULE}, int groups, int kept_groups, str group_score) -> (Tensor, Tensor)",
    lambda logits, _, k, *__: (
        logits.new_empty((logits.shape[0], k), dtype=torch.float32),
        logits.new_empty((logits.shape[0], k), dtype=torch.int32),
    ),
    _native.top_k,
)
_backward: Op[Tensor] = Op(
    f"top_k_backward(Tensor gradient, Tensor logits, Tensor ids, {_RULE}) -> Tensor",
    lambda _, logits, *__: like(logits),
    _native.top_k_backward,
)


def _save(context: Context, results: tuple[Tensor, Tensor], logits: Tensor, _: object, *rule: object) -> None:
    context.save_for_backward(logits, results[1])
    context.rule = rule[:4]


_forward.differentiate(
    _save, lambda context, gradient, _: (_backward(gradient, *context.saved_tensors, *context.rule),)
)


def top_k(
    logits: Tensor,
    k: int,
    *,
    score: str = "softmax",
    renormalize: bool = False,
    scale: float = 1.0,
    bias: Tensor | None = None,
    groups: int = 1,
    kept_groups: int = 1,
    group_score: str = "best",
) -> tuple[Tensor, Tensor]:
    """Each token's `k` best experts, from `logits` [T, E]: float32 weights and int32 ids, both [T, k] and best first.

    `score` is "softmax", "sigmoid" or "sqrt_softplus". `renormalize` divides a token's weights by their sum, before
    `scale`. `bias` [E] is added to the scores for the choice alone. With `groups`, only the `kept_groups` best groups
    of consecutive experts compete, ranked by their "best" score or their "best_two".
    """
    expect_axes(2, logits=logits)
    if not 1 <= k <= logits.shape[1]:
        raise ValueError(f"`k` is {k}, expected 1 to the number of experts, {logits.shape[1]}")
    if isinstance(bias, Tensor) and bias.dtype in (torch.float16, torch.bfloat16):
        bias = bias.float()
    return _forward(logits, bias, k, score, renormalize, float(scale), groups, kept_groups, group_score)
