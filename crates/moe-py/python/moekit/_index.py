"""Ops on keys, counts and single values."""

import torch
from torch import Tensor

from . import _native
from ._library import Op, like

sort: Op[tuple[Tensor, Tensor]] = Op(
    "sort(Tensor x, int? end_bit) -> (Tensor, Tensor)",
    lambda x, _: (like(x), x.new_empty(x.shape, dtype=torch.int32)),
    _native.sort,
)
histogram: Op[Tensor] = Op(
    "histogram(Tensor x, SymInt bins) -> Tensor",
    lambda x, bins: x.new_empty((*x.shape[:-1], bins), dtype=torch.int32),
    _native.histogram,
)
cumsum: Op[Tensor] = Op("cumsum(Tensor x, bool inclusive) -> Tensor", lambda x, _: like(x), _native.cumsum)
round_up: Op[Tensor] = Op("round_up(Tensor x, SymInt multiple) -> Tensor", lambda x, _: like(x), _native.round_up)
replicate: Op[Tensor] = Op(
    "replicate(Tensor x, Tensor bins, SymInt columns) -> Tensor",
    lambda x, _, columns: x.new_empty((x.shape[0], columns)),
    _native.replicate,
)
replicate_backward: Op[Tensor] = Op(
    "replicate_backward(Tensor gradient, Tensor bins) -> Tensor",
    lambda gradient, bins: gradient.new_empty((gradient.shape[0], bins.shape[0])),
    _native.replicate_backward,
)
replicate.differentiate(
    lambda context, _, __, bins, ___: context.save_for_backward(bins),
    lambda context, gradient: (replicate_backward(gradient, *context.saved_tensors),),
)
