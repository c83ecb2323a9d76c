"""What follows from a router's choices: its losses, and the pairs that a capacity drops."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from . import _index


class Routing(NamedTuple):
    """How one call of a `moekit.MoE` routed its T tokens. A capacity changes none of this."""

    logits: Tensor
    """float32 [T, E]."""
    ids: Tensor
    """int32 [T, K], the chosen experts."""
    loads: Tensor
    """int32 [E], the times that each expert was chosen."""
    balance_loss: Tensor
    """E times the sum, over the experts, of `loads / T` times their mean probability. Perfect balance gives K."""
    z_loss: Tensor
    """The mean of `logsumexp(logits) ** 2`."""


def log_scores(logits: Tensor, score: str) -> Tensor:
    """Their softmax is each score over the sum of all, and holds even where every score underflows."""
    if score == "softmax":
        return logits.log_softmax(-1)
    if score == "sigmoid":
        return functional.logsigmoid(logits)
    # Far below zero, the logarithm of softplus is the logit itself.
    return torch.where(logits < -20, logits, functional.softplus(logits.clamp(min=-20)).log()) / 2


def describe(logits: Tensor, ids: Tensor, score: str) -> Routing:
    tokens, experts = max(logits.shape[0], 1), logits.shape[1]
    loads = _index.histogram(ids.reshape(-1), experts)
    probabilities = (logits if score == "softmax" else log_scores(logits, score)).softmax(-1)
    balance_loss = experts * (loads / tokens * probabilities.sum(0) / tokens).sum()
    return Routing(logits, ids, loads, balance_loss, logits.logsumexp(-1).square().sum() / tokens)


def within_capacity(ids: Tensor, capacity: int) -> Tensor:
    """`ids` [..., pairs], with -1 for each that comes after the first `capacity` of its expert in its row."""
    ordered, order = ids.sort(stable=True)
    places = torch.arange(ids.shape[-1], device=ids.device) - torch.searchsorted(ordered, ordered)
    return ids.masked_fill(torch.empty_like(places).scatter(-1, order, places) >= capacity, -1)
