"""A whole MoE block as a module."""

import math
from collections.abc import Callable
from typing import Any, Literal, TypeVar, overload

import torch
from torch import Tensor, nn

from . import _native, _routing
from ._arguments import autocast
from ._experts import Activation, Projection, fused_experts
from ._matmul import linear
from ._quantized import Weights, as_operand, check_activations, check_format, in_format, suits
from ._routing import Routing
from ._top_k import top_k

Block = TypeVar("Block", bound="MoE")

_PROJECTIONS = ("gate_up", "down", "shared_gate_up", "shared_down")


class MoE(nn.Module):
    """A router and its experts, from [..., hidden] to the same shape. The norm and the residual are outside it.

    Its parameters are `router` [E, H], `gate_up` and `down`, and those that these options add:

    - `bias` adds `gate_up_bias` and `down_bias`, and `router_bias` adds a parameter of that name to the logits.
    - `shared_width` adds an expert that takes every token, `shared_gate_up` and `shared_down`. With `shared_gate`, its
      output is multiplied by the sigmoid of a logit from a parameter of that name.
    - `selection_bias` adds a float32 buffer of that name to the scores, for the choice alone.

    With `capacity_factor`, an expert takes only its first `int(factor * T * K / E)` pairs of a call. With
    `float32_router`, the logits come from float32 operands, even under autocast.

    `activation`, `limit`, `alpha` and `activations` are those of `moekit.experts`. `score`, `renormalize`, `scale`,
    `groups`, `kept_groups` and `group_score` are those of `moekit.top_k`.
    """

    gate_up: Weights
    down: Weights
    shared_gate_up: Weights | None
    shared_down: Weights | None
    selection_bias: Tensor | None

    def __init__(
        self,
        hidden: int,
        width: int,
        experts: int,
        top_k: int,
        *,
        activation: str = "swiglu",
        limit: float = 7.0,
        alpha: float = 1.702,
        activations: str | None = None,
        bias: bool = False,
        shared_width: int | None = None,
        shared_gate: bool = False,
        score: str = "softmax",
        renormalize: bool = False,
        scale: float = 1.0,
        groups: int = 1,
        kept_groups: int = 1,
        group_score: str = "best",
        router_bias: bool = False,
        selection_bias: bool = False,
        capacity_factor: float | None = None,
        float32_router: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if min(hidden, width) < 1 or not 1 <= top_k <= experts:
            raise ValueError(f"`hidden` and `width` must be above 0, and `top_k` from 1 to `experts`, {experts}")
        if shared_width is not None and shared_width < 1 or shared_gate and shared_width is None:
            raise ValueError(f"`shared_width` is {shared_width}, but a shared expert needs one above 0")
        if capacity_factor is not None and not 0 <= capacity_factor < math.inf:
            raise ValueError(f"`capacity_factor` is {capacity_factor}, expected a number from 0 up")
        _native.check_rule(experts, top_k, score, scale, groups, kept_groups, group_score)
        check_activations(activations)
        operands = 1 + _native.is_gated(activation)
        self.activation, self.limit, self.alpha, self.activations = activation, limit, alpha, activations
        self.top_k, self.score, self.renormalize, self.scale = top_k, score, renormalize, scale
        self.groups, self.kept_groups, self.group_score = groups, kept_groups, group_score
        self.capacity_factor, self.float32_router = capacity_factor, float32_router

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.router = parameter(experts, hidden)
        self.gate_up = parameter(experts, operands * width, hidden)
        self.down = parameter(experts, hidden, width)
        self.router_bias = parameter(experts) if router_bias else None
        self.gate_up_bias = parameter(experts, operands * width) if bias else None
        self.down_bias = parameter(experts, hidden) if bias else None
        self.shared_gate_up = parameter(1, operands * shared_width, hidden) if shared_width else None
        self.shared_down = parameter(1, hidden, shared_width) if shared_width else None
        self.shared_gate = parameter(1, hidden) if shared_gate else None
        buffer = torch.empty(experts, device=device, dtype=torch.float32) if selection_bias else None
        self.register_buffer("selection_bias", buffer)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Each dense matrix as `torch.nn.Linear` does, and each bias to zero."""
        for weights in (self.router, self.gate_up, self.down, self.shared_gate_up, self.shared_down, self.shared_gate):
            if isinstance(weights, Tensor):
                bound = weights.shape[-1] ** -0.5
                nn.init.uniform_(weights, -bound, bound)
        for bias in (self.router_bias, self.gate_up_bias, self.down_bias, self.selection_bias):
            if bias is not None:
                nn.init.zeros_(bias)

    def quantize(self: Block, format: str) -> Block:
        """Rounds the experts, the shared one too, as `QuantizedWeights.from_dense` does.

        Those in another quantised format are rounded again, so both errors add up.
        """
        check_format(format, self.activations)
        quantized, repack = {}, self.activations != "fp8"
        for name in _PROJECTIONS:
            if isinstance(weights := getattr(self, name), Weights):
                quantized[name] = in_format(weights, format, torch.float32, repack)
            elif weights is not None:
                raise ValueError(f"`{name}` has halves in two formats or a column order, so it cannot be rounded again")
        for name, weights in quantized.items():
            weights.repack = repack
            delattr(self, name)
            setattr(self, name, weights)
        return self

    @torch.no_grad()
    def update_selection_bias(self, loads: Tensor, rate: float = 1e-3) -> None:
        """Balances without a loss, as DeepSeek-V3 does: each bias moves by `rate`, up if its load is below the mean.

        `loads` [E] are those of `Routing`, summed over the calls of a step and over the ranks.
        """
        if self.selection_bias is None:
            raise ValueError("there is no bias to update; make the module with `selection_bias=True`")
        if loads.shape != self.selection_bias.shape:
            raise ValueError(f"`loads` has shape {list(loads.shape)}, expected {list(self.selection_bias.shape)}")
        loads = loads.double()
        self.selection_bias += rate * (loads.mean() - loads).sign().float()

    @overload
    def forward(self, x: Tensor, return_routing: Literal[False] = False) -> Tensor: ...
    @overload
    def forward(self, x: Tensor, return_routing: Literal[True]) -> tuple[Tensor, Routing]: ...
    def forward(self, x: Tensor, return_routing: bool = False) -> Tensor | tuple[Tensor, Routing]:
        """With `return_routing`, also the router's logits, choices, loads and losses."""
        out, logits, ids = self.forward_with_routing(x)
        return (out, _routing.describe(logits, ids, self.score)) if return_routing else out

    def forward_with_routing(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Also the float32 logits [T, E] and the ids [T, K].

        DDP and FSDP see only calls of the module itself, so under them use `module(x, return_routing=True)`.
        """
        tokens = self._tokens(x)
        (rounded,) = autocast(tokens)
        logits = self._logits(tokens if self.float32_router else rounded)
        weights, ids = self._choose(logits)
        out = self._routed_experts(rounded, weights, self._admitted(ids))
        return self._with_shared_expert(out, rounded, self._activation()).view(x.shape), logits, ids

    def _tokens(self, x: Tensor) -> Tensor:
        if x.dim() == 0 or x.shape[-1] != self.router.shape[1]:
            raise ValueError(f"`x` has shape {list(x.shape)}, expected [..., hidden = {self.router.shape[1]}]")
        return x.reshape(-1, x.shape[-1])

    def _logits(self, tokens: Tensor) -> Tensor:
        operands = (tokens.float(), self.router.float()) if self.float32_router else autocast(tokens, self.router)
        logits = linear(*operands)
        return logits if self.router_bias is None else logits + self.router_bias

    def _choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return top_k(
            logits,
            self.top_k,
            score=self.score,
            renormalize=self.renormalize,
            scale=self.scale,
            bias=self.selection_bias,
            groups=self.groups,
            kept_groups=self.kept_groups,
            group_score=self.group_score,
        )

    def _admitted(self, ids: Tensor) -> Tensor:
        if self.capacity_factor is None:
            return ids
        capacity = int(self.capacity_factor * ids.numel() / self.router.shape[0])
        return _routing.within_capacity(ids.reshape(-1), capacity).view(ids.shape)

    def _activation(self) -> Activation:
        return Activation(self.activation, self.limit, self.alpha)

    def _routed_experts(self, tokens: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        projections, biases = (self.gate_up, self.down), (self.gate_up_bias, self.down_bias)
        return self._experts(tokens, weights, ids, projections, biases, self._activation(), self.activations)

    def _with_shared_expert(self, out: Tensor, tokens: Tensor, activation: Activation) -> Tensor:
        if self.shared_gate_up is None or self.shared_down is None:
            return out
        ids = tokens.new_zeros((tokens.shape[0], 1), dtype=torch.int32)
        if self.shared_gate is None:
            weights = torch.ones_like(ids, dtype=torch.float32)
        else:
            weights = linear(*autocast(tokens, self.shared_gate)).sigmoid()
        # A checkpoint that quantises only its routed experts means the shared one to stay precise.
        projections = (self.shared_gate_up, self.shared_down)
        follows = self.activations is not None and all(
            isinstance(self.down, Tensor) if isinstance(own, Tensor) else suits(own.format, self.activations)
            for own in projections
        )
        activations = self.activations if follows else None
        return out + self._experts(tokens, weights, ids, projections, (None, None), activation, activations)

    def _experts(
        self,
        tokens: Tensor,
        weights: Tensor,
        ids: Tensor,
        projections: tuple[Weights, Weights],
        biases: tuple[Tensor | None, Tensor | None],
        activation: Activation,
        activations: str | None,
    ) -> Tensor:
        first = Projection(as_operand("gate_up", projections[0]), biases[0])
        second = Projection(as_operand("down", projections[1]), biases[1])
        return fused_experts(tokens, weights, ids, first, second, activation, activations)

    def _apply(self: Block, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Block:
        """A step of the selection bias is too small for 16 bits to hold, so a cast leaves it in float32."""
        before = self.selection_bias
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if before is not None and self.selection_bias is not None and self.selection_bias.dtype != torch.float32:
            self.selection_bias = before.to(self.selection_bias.device, torch.float32)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A module that an older release pickled gets the defaults of the newer options."""
        if "activations" not in state:
            defaults = vars(MoE(1, 1, 1, 1, device="meta"))
            state = {**defaults, **state, "_buffers": {**defaults["_buffers"], **state["_buffers"]}}
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        (count, hidden), width = self.router.shape, self.down.shape[2]
        return f"hidden={hidden}, width={width}, experts={count}, top_k={self.top_k}, activation={self.activation!r}"
