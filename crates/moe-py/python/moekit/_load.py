"""A checkpoint's MoE block as a module, with the parts that only some families have."""

import os
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import _native, _routing
from ._arguments import autocast
from ._experts import Activation, Projection, weighing_inputs
from ._module import MoE
from ._quantized import QuantizedWeights, Weights, as_operand
from ._routing import Routing
from ._unfused import Rows, activate, unfused_experts, warn_unfused

# Dense values, or a format with its codes and scales; and the column order, if there is one.
Stack = tuple[Tensor | tuple[str, Tensor, Tensor], Tensor | None]

_BUFFERS = ("selection_bias", "token_experts")
_OPTIONAL = (
    "to_latent",
    "from_latent",
    "router_norm",
    "experts_input_norm",
    "experts_output_norm",
    "output_norm",
    "expert_scales",
)


class _Part(nn.Module):
    """The gate's matrices or the up projection's, or both. Stored column `j` multiplies the input `order[e, j]`."""

    order: Tensor | None

    def __init__(self, weights: Weights, order: Tensor | None) -> None:
        super().__init__()
        self.weights = weights
        self.register_buffer("order", None if order is None else order[0].long())

    def forward(self, rows: Rows, activations: str | None) -> Tensor:
        if self.order is not None:
            rows = rows.with_values(rows.values.gather(1, self.order[rows.experts()]))
        return rows.project(Projection(as_operand("gate_up", self.weights)), activations).values


class _Composite(nn.ModuleList):
    """A first projection whose halves differ in format, or whose columns are in an order of their own."""

    format = None


def _projection(stacks: list[Stack], repack: bool) -> Weights | _Composite:
    """One stack, if the parts can be joined."""

    def weights(values: Any) -> Weights:  # noqa: ANN401
        return nn.Parameter(values) if isinstance(values, Tensor) else QuantizedWeights(*values, repack=repack)

    parts: list[Any] = [values for values, _ in stacks]
    if all(order is None for _, order in stacks):
        if len(parts) == 1:
            return weights(parts[0])
        if all(isinstance(part, tuple) for part in parts) and parts[0][0] == parts[1][0]:
            # Scales that rows share cannot be joined in the middle of a block.
            if all(codes.shape[1] == scales.shape[1] for _, codes, scales in parts):
                return weights((parts[0][0], *(torch.cat([part[plane] for part in parts], 1) for plane in (1, 2))))
    return _Composite(_Part(weights(values), order) for values, order in stacks)


class LoadedMoE(MoE):
    """The block of a checkpoint. Its parameters have the names that `moekit inspect` shows."""

    to_latent: Tensor | None
    from_latent: Tensor | None
    expert_scales: Tensor | None
    token_experts: Tensor | None

    def __init__(self, block: dict[str, Any], activations: str | None) -> None:
        """`block` is what `_native.load` returns."""
        (activation, limit, alpha), *routed = block["experts"]
        top_k, score, renormalize, scale, (groups, kept_groups, group_score) = block["rule"]
        experts, hidden = block["tensors"]["router"].shape
        super().__init__(
            hidden,
            1,
            experts,
            top_k,
            activation=activation,
            limit=limit,
            alpha=alpha,
            activations=activations,
            score=score,
            renormalize=renormalize,
            scale=scale,
            groups=groups,
            kept_groups=kept_groups,
            group_score=group_score,
            device="meta",
        )
        shared_activation, *shared = block["shared"] or (self._activation(),)
        self.shared_activation = Activation(*shared_activation)
        self.epsilons: dict[str, float] = block["epsilons"]
        self.weighs_inputs: bool = block["weighs_inputs"]
        self.sequence_capacity: int | None = block["sequence_capacity"]
        for name in _OPTIONAL:
            self.register_parameter(name, None)
        self.register_buffer("token_experts", None)
        for name, tensor in block["tensors"].items():
            setattr(self, name, tensor if name in _BUFFERS else nn.Parameter(tensor))
        for name, stacks in zip(("gate_up", "down", "shared_gate_up", "shared_down"), routed + shared, strict=False):
            delattr(self, name)
            setattr(self, name, _projection(stacks, repack=activations != "fp8"))

    def forward(  # type: ignore[override]
        self, x: Tensor, return_routing: bool = False, *, token_ids: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Routing]:
        """A layer that routes by token id needs `token_ids`, in the shape of `x` without its last axis."""
        out, logits, ids = self.forward_with_routing(x, token_ids)
        return (out, _routing.describe(logits, ids, self.score)) if return_routing else out

    def forward_with_routing(self, x: Tensor, token_ids: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        tokens = self._tokens(x)
        logits = self._logits(self._normalized("router_norm", tokens))
        weights, ids = self._choose(logits) if self.token_experts is None else self._look_up(logits, x, token_ids)
        if self.expert_scales is not None:
            weights = weights * self.expert_scales[ids]
        admitted = self._admitted(ids)
        if self.sequence_capacity is not None and x.numel():
            sequences = admitted.view(x.shape[:-2].numel(), -1)
            admitted = _routing.within_capacity(sequences, self.sequence_capacity).view(ids.shape)

        (tokens,) = autocast(tokens)
        rows = _through(self.to_latent, self._normalized("experts_input_norm", tokens))
        if self.weighs_inputs:
            rows = weighing_inputs(rows, weights, admitted, self._routed_experts)
        else:
            rows = self._routed_experts(rows, weights, admitted)
        out = _through(self.from_latent, self._normalized("experts_output_norm", rows))
        out = self._with_shared_expert(out, tokens, self.shared_activation)
        return self._normalized("output_norm", out).view(x.shape), logits, ids

    def _look_up(self, logits: Tensor, x: Tensor, token_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        assert self.token_experts is not None
        if token_ids is None or token_ids.shape != x.shape[:-1]:
            raise ValueError(f"this layer routes by token id, so it needs `token_ids` of shape {list(x.shape[:-1])}")
        ids = self.token_experts.index_select(0, token_ids.reshape(-1))
        chosen = _routing.log_scores(logits, self.score).gather(1, ids.long())
        return self.scale * (chosen.softmax(-1) if self.renormalize else chosen.exp()), ids

    def _normalized(self, name: str, x: Tensor) -> Tensor:
        weight = getattr(self, name)
        if weight is None:
            return x
        return functional.rms_norm(x.float(), weight.shape, weight.float(), self.epsilons[name]).to(x.dtype)

    def _experts(
        self,
        tokens: Tensor,
        weights: Tensor,
        ids: Tensor,
        projections: tuple[Any, Weights],
        biases: tuple[Tensor | None, Tensor | None],
        activation: Activation,
        activations: str | None,
    ) -> Tensor:
        gate_up, down = projections
        if not isinstance(gate_up, _Composite):
            return super()._experts(tokens, weights, ids, projections, biases, activation, activations)
        warn_unfused("these experts", "their gate and up projections differ in format, or have a column order")

        def mlp(rows: Rows) -> Tensor:
            projected = torch.cat([part(rows, activations) for part in gate_up], 1)
            if biases[0] is not None:
                projected = (projected + biases[0][rows.experts()]).to(projected.dtype)
            rows = rows.with_values(activate(projected, *activation))
            return rows.project(Projection(as_operand("down", down), biases[1]), activations).values

        return unfused_experts(tokens, weights, ids, down.shape[0], mlp)


def _through(projection: Tensor | None, x: Tensor) -> Tensor:
    return x if projection is None else functional.linear(x, projection.to(x.dtype))


def load(
    model: str | os.PathLike[str],
    layer: int,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    activations: str | None = None,
) -> MoE:
    """The MoE block of layer number `layer` of `model`: a Hugging Face folder, a GGUF file, or an id on the hub.

    Quantised experts stay so, as `QuantizedWeights`, and so does a float32 router beside them. All else is in `dtype`,
    or as it is stored. `activations` is that of `moekit.experts`.
    """
    return LoadedMoE(_native.load(model, layer, dtype), activations).to(device or torch.get_default_device())
