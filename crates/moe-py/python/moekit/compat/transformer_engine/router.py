"""TransformerEngine's router and auxiliary loss. Logits are [..., E], and all arithmetic is in float32."""

import enum

import torch
from torch import Tensor
from torch.nn import functional

from ..._arguments import expect_axes
from ..._top_k import top_k

__all__ = [
    "RoutingMapFormat",
    "fused_compute_score_for_moe_aux_loss",
    "fused_moe_aux_loss",
    "fused_topk_with_score_function",
]

# TransformerEngine adds this to a sum of scores before it divides.
_EPSILON = 1e-20
# The kernel's ways to score a group, by the number of its best experts that count.
_GROUP_SCORES = {1: "best", 2: "best_two"}


class RoutingMapFormat(enum.IntEnum):
    """A bool for each expert, or a bit: expert `e` is bit `e % 8` of byte `e // 8`."""

    BYTEMAP = 0
    BITMAP_U8 = 1


def _as_matrix(logits: Tensor, topk: int, score_function: str) -> Tensor:
    if logits.dim() == 0 or logits.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"`logits` is {logits.dtype} {list(logits.shape)}, expected [..., experts] of 16 or 32 bits")
    if not 1 <= topk <= logits.shape[-1]:
        raise ValueError(f"`topk` is {topk}, expected 1 to the number of experts, {logits.shape[-1]}")
    if score_function not in ("softmax", "sigmoid", "sqrtsoftplus"):
        raise ValueError(f'`score_function` is {score_function!r}, expected "softmax", "sigmoid" or "sqrtsoftplus"')
    return logits.reshape(-1, logits.shape[-1])


def _scores(logits: Tensor, score_function: str) -> Tensor:
    logits = logits.float()
    if score_function == "sqrtsoftplus":
        # Further down the softplus rounds to zero, where the root has no derivative.
        return functional.softplus(logits.clamp(min=-80)).sqrt()
    return logits.softmax(-1) if score_function == "softmax" else logits.sigmoid()


def _normalize(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + _EPSILON)


def _best(keys: Tensor, count: int) -> Tensor:
    return top_k(keys.detach(), count)[1].long()


def _mask(ids: Tensor, columns: int) -> Tensor:
    return ids.new_zeros((ids.shape[0], columns), dtype=torch.bool).scatter_(1, ids, True)


def _routing_map(ids: Tensor, shape: torch.Size, routing_map_format: str | int) -> Tensor:
    if routing_map_format in ("bytemap", RoutingMapFormat.BYTEMAP):
        return _mask(ids, shape[-1]).view(shape)
    if routing_map_format not in ("bitmap_u8", RoutingMapFormat.BITMAP_U8):
        raise ValueError(f'`routing_map_format` is {routing_map_format!r}, expected "bytemap" or "bitmap_u8"')
    size = (shape[-1] + 7) // 8
    # A token's experts are distinct, so adding their bits sets them.
    bytes_ = ids.new_zeros((ids.shape[0], size)).scatter_add_(1, ids // 8, 1 << (ids % 8))
    return bytes_.to(torch.uint8).view(*shape[:-1], size)


def _expect_groups(experts: int, topk: int, num_groups: int, group_topk: int) -> None:
    if num_groups < 1 or experts % num_groups:
        raise ValueError(f"`num_groups` is {num_groups}, expected a divisor of the {experts} experts")
    if group_topk > min(num_groups, topk) or group_topk * (experts // num_groups) < topk:
        raise ValueError(f"`group_topk` is {group_topk} of {num_groups} groups, which cannot give `topk` = {topk}")


def _within_best_groups(keys: Tensor, groups: int, kept_groups: int, counted: int) -> Tensor:
    """`keys`, with -inf outside the groups whose `counted` best keys have the largest sums."""
    grouped = keys.reshape(keys.shape[0], groups, keys.shape[1] // groups)
    is_kept = _mask(_best(grouped.topk(counted).values.sum(-1), kept_groups), groups)
    return grouped.masked_fill(~is_kept[..., None], -torch.inf).flatten(1)


def fused_topk_with_score_function(
    logits: Tensor,
    topk: int,
    use_pre_softmax: bool,
    num_groups: int | None,
    group_topk: int | None,
    scaling_factor: float | None,
    score_function: str,
    expert_bias: Tensor | None,
    routing_map_format: str | int = RoutingMapFormat.BYTEMAP,
    topk_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The routing weights, in the shape and dtype of `logits` and zero for experts not chosen, and the routing map.

    A softmax runs over the chosen logits, unless `use_pre_softmax`. Other scores are divided by their sum if `topk` is
    above 1, and `expert_bias` is added to them for the choice alone. With `group_topk`, only that many groups compete,
    ranked by the sum of their best `topk // group_topk`. `topk_indices` gets the ids, and is returned as the map.
    """
    matrix, is_softmax = _as_matrix(logits, topk, score_function), score_function == "softmax"
    if expert_bias is not None and is_softmax:
        raise ValueError('`expert_bias` needs a `score_function` of "sigmoid" or "sqrtsoftplus"')
    if expert_bias is not None and expert_bias.shape != logits.shape[-1:]:
        raise ValueError(f"`expert_bias` has shape {list(expert_bias.shape)}, expected {[logits.shape[-1]]}")
    if topk_indices is not None and topk_indices.shape != (*logits.shape[:-1], topk):
        raise ValueError(f"`topk_indices` has shape {list(topk_indices.shape)}, expected {[*logits.shape[:-1], topk]}")
    groups, kept_groups, counted = 1, 1, 1
    if group_topk is not None and group_topk > 0:
        groups, kept_groups, counted = num_groups or 0, group_topk, topk // group_topk
        _expect_groups(matrix.shape[1], topk, groups, kept_groups)
    scale, ranks_logits = 1.0 if scaling_factor is None else scaling_factor, is_softmax and not use_pre_softmax
    renormalize = ranks_logits if is_softmax else topk > 1

    # The kernel has no sqrtsoftplus, and sums at most two scores of a group, never logits.
    if score_function != "sqrtsoftplus" and counted <= (1 if ranks_logits else 2):
        weights, ids = top_k(
            matrix,
            topk,
            score=score_function,
            renormalize=renormalize,
            scale=scale,
            bias=expert_bias,
            groups=groups,
            kept_groups=kept_groups,
            group_score=_GROUP_SCORES[counted],
        )
        ids = ids.long()
    else:
        scores = matrix.float() if ranks_logits else _scores(matrix, score_function)
        keys = scores.detach() if expert_bias is None else scores.detach() + expert_bias.float()
        ids = _best(keys if groups == 1 else _within_best_groups(keys, groups, kept_groups, counted), topk)
        weights = scores.gather(1, ids)
        if renormalize:
            weights = weights.softmax(-1) if ranks_logits else _normalize(weights)
        weights = weights * scale

    probs = matrix.new_zeros(matrix.shape).scatter_(1, ids, weights.to(logits.dtype)).view(logits.shape)
    if topk_indices is None:
        return probs, _routing_map(ids, logits.shape, routing_map_format)
    return probs, topk_indices.copy_(ids.view(topk_indices.shape))


def fused_compute_score_for_moe_aux_loss(
    logits: Tensor, topk: int, score_function: str, routing_map_format: str | int = RoutingMapFormat.BYTEMAP
) -> tuple[Tensor, Tensor]:
    """The routing map of a plain top-k, and float32 scores for all experts, which add up to one for each token."""
    # Every score rises with its logit.
    ids, scores = _best(_as_matrix(logits, topk, score_function), topk), _scores(logits, score_function)
    routing_map = _routing_map(ids, logits.shape, routing_map_format)
    return routing_map, scores if score_function == "softmax" else _normalize(scores)


def fused_moe_aux_loss(
    probs: Tensor, tokens_per_expert: Tensor, total_num_tokens: int | Tensor, num_experts: int, topk: int, coeff: float
) -> Tensor:
    """The balance loss, `coeff * num_experts / (topk * total_num_tokens**2) * sum(probs * tokens_per_expert)`.

    It has the dtype of `probs`, whose columns may be the experts of several sequences side by side.
    """
    expect_axes(2, probs=probs)
    if tokens_per_expert.shape != probs.shape[1:]:
        raise ValueError(f"`tokens_per_expert` has shape {list(tokens_per_expert.shape)}, expected {[probs.shape[1]]}")
    if topk < 1:
        raise ValueError(f"`topk` is {topk}, expected 1 or more")
    total = (probs.sum(0, dtype=torch.float32) * tokens_per_expert.float()).sum()
    return (total / total_num_tokens / total_num_tokens * (coeff * num_experts / topk)).to(probs.dtype)
