"""Moving rows between token order and expert order."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import _native
from ._arguments import as_indices
from ._library import Context, Op, like

_ROUTING = "Tensor choices, Tensor? bins, SymInt[] layout"


class Routing(NamedTuple):
    """`choices` are MegaBlocks' indices if there are `bins`, and otherwise a mask [T, E] or ids [T, K]."""

    choices: Tensor
    bins: Tensor | None
    layout: list[int]


def routing(
    choices: Tensor, bins: Tensor | None, experts: int, top_k: int, rows: int, multiple: int = 1, capacity: int = -1
) -> Routing:
    """Rows have no gaps and are cut to `rows`, unless each expert is padded to a `multiple` or has a `capacity`."""
    # uint8 ids are widened too, so only a bool tensor is taken for a mask.
    return Routing(
        as_indices(choices), None if bins is None else as_indices(bins), [experts, top_k, rows, multiple, capacity]
    )


def _tokens(choices: Tensor, bins: Tensor | None, layout: list[int]) -> int:
    return choices.shape[0] if bins is None else choices.shape[0] // max(layout[1], 1)


def _gathered(x: Tensor, _: Tensor, __: Tensor | None, layout: list[int], gives_map: bool) -> tuple[Tensor, Tensor]:
    pairs = (x.shape[0], layout[1]) if gives_map else (0,)
    return x.new_empty((layout[2], x.shape[1])), x.new_empty(pairs, dtype=torch.int32)


# Its second result is the row of each token-expert pair, or -1, if that is asked for.
gather: Op[tuple[Tensor, Tensor]] = Op(
    f"gather(Tensor x, {_ROUTING}, bool gives_map) -> (Tensor, Tensor)", _gathered, _native.gather
)
combine: Op[Tensor] = Op(
    f"combine(Tensor rows, Tensor? weights, {_ROUTING}) -> Tensor",
    lambda rows, _, *plan: rows.new_empty((_tokens(*plan), rows.shape[1])),
    _native.combine,
)
# For FP8 rows, whose sums may not fit their format.
combine_to_float32: Op[Tensor] = Op(
    f"combine_to_float32(Tensor rows, Tensor? weights, {_ROUTING}) -> Tensor",
    lambda rows, _, *plan: rows.new_empty((_tokens(*plan), rows.shape[1]), dtype=torch.float32),
    _native.combine,
)
combine_backward: Op[tuple[Tensor, Tensor]] = Op(
    f"combine_backward(Tensor gradient, Tensor rows, Tensor weights, {_ROUTING}) -> (Tensor, Tensor)",
    lambda gradient, rows, weights, *_: (gradient.new_empty(rows.shape), like(weights)),
    _native.combine_backward,
)


def _save_gather(context: Context, _: object, __: Tensor, choices: Tensor, bins: Tensor | None, *rest: object) -> None:
    context.save_for_backward(choices, bins)
    context.layout = rest[0]


def _save_combine(
    context: Context,
    _: Tensor,
    rows: Tensor,
    weights: Tensor | None,
    choices: Tensor,
    bins: Tensor | None,
    layout: object,
) -> None:
    context.save_for_backward(None if weights is None else rows, weights, choices, bins)
    context.layout = layout


def _differentiate_combine(context: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
    rows, weights, choices, bins = context.saved_tensors
    if weights is None:
        return gather(gradient, choices, bins, context.layout, False)[:1]
    return combine_backward(gradient, rows, weights, choices, bins, context.layout)


gather.differentiate(
    _save_gather, lambda context, gradient, _: (combine(gradient, None, *context.saved_tensors, context.layout),)
)
combine.differentiate(_save_combine, _differentiate_combine)
