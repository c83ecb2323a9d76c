"""A peer's whole layer, on the routing of one of ours. The router's matmul and top-k are timed too.

run.py starts a driver as `python DRIVER.py OWN_RESULTS MODEL FORMAT`.
"""

import sys
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import cycle

import torch
from torch import Tensor
from torch.nn import functional

import own_results
from cases import Case, Work, relative_error, round_up
from common import Shape
from weights import BF16, Weights, randn

# From the tokens and their logits.
Forward = Callable[[Tensor, Tensor], Tensor]
# From the two projections.
Maker = Callable[[Weights, Weights, Shape], Forward]
Activation = Callable[[Tensor], Tensor]

CHECKED_TOKENS = 32
MAX_GRAPH_TOKENS = 512


def swiglu(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return functional.silu(gate) * up


@lru_cache(maxsize=1)
def projections(kind: str, hidden: int, width: int, experts: int) -> tuple[Weights, Weights]:
    torch.manual_seed(0)
    return Weights(kind, experts, 2 * width, hidden), Weights(kind, experts, hidden, width)


def tokens_that_choose(ids: list[int], shape: Shape) -> Tensor:
    """The router is the identity, and reads the logits off the first columns."""
    chosen = torch.tensor(ids, device="cuda").view(shape.tokens, shape.top_k)
    logits = (2 - torch.arange(shape.top_k, device="cuda") / 8).to(BF16)
    x = randn(shape.tokens, shape.hidden)
    x[:, : shape.experts] = 0
    return x.scatter_(1, chosen, logits.expand_as(chosen))


def layer_error(y: Tensor, x: Tensor, shape: Shape, weights: tuple[Weights, Weights], activation: Activation) -> float:
    """Against f32 on the dequantised weights."""
    rows, (gate_up, down) = slice(None, None, -(-shape.tokens // CHECKED_TOKENS)), weights
    x = x[rows].float()
    logits, ids = x[:, : shape.experts].topk(shape.top_k)
    expected = torch.zeros_like(x)
    for expert in ids.unique().tolist():
        share = (logits.softmax(-1) * (ids == expert)).sum(1, keepdim=True)
        expected += share * (activation(x @ gate_up.dequantized(expert).T) @ down.dequantized(expert).T)
    return relative_error(y[rows], expected)


def layer_cases(
    peer: str, make: Maker, multiples: tuple[int, int] = (1, 1), activation: Activation = swiglu
) -> Iterator[Case]:
    """Where the peer needs a hidden size and a width of certain `multiples`, the layer is that large, as in vLLM."""
    path, model, kind = sys.argv[1:]

    def build(own: own_results.TimedLayer) -> Work:
        hidden, width = round_up(own.shape.hidden, multiples[0]), round_up(own.shape.width, multiples[1])
        shape = own.shape._replace(hidden=hidden, width=width)
        weights = projections(kind.removesuffix("-fp8"), hidden, width, shape.experts)
        torch.manual_seed(1)
        inputs = cycle([tokens_that_choose(ids, shape) for ids in own.expert_ids])
        x, router = next(inputs).clone(), torch.eye(shape.experts, hidden, dtype=BF16, device="cuda")
        forward = make(*weights, shape)
        return Work(
            lambda: forward(x, functional.linear(x, router)),
            lambda y: layer_error(y, x, shape, weights, activation),
            lambda: x.copy_(next(inputs)),
        )

    for own in own_results.read(path):
        if (own.model, own.kind) == (model, kind):
            yield Case(own.workload, peer, partial(build, own), own.shape.tokens <= MAX_GRAPH_TOKENS)
