"""moekit as the experts of a transformers model."""

from typing import Any

from torch import Tensor

from . import _index, _permute
from ._arguments import as_indices
from ._experts import experts
from ._matmul import grouped_matmul

__all__ = ["register"]

# The names of activation modules, with ours for a gate and without one. Any other runs as it is, between two matmuls.
_ACTIVATIONS = {
    "SiLU": ("swiglu", None),
    "SiLUActivation": ("swiglu", None),
    "GELUActivation": ("geglu", "gelu"),
    "GELUTanh": ("geglu_tanh", "gelu_tanh"),
    "NewGELUActivation": ("geglu_tanh", "gelu_tanh"),
    "ReLU": (None, "relu"),
    "ReLUSquaredActivation": (None, "relu_squared"),
}

# transformers gives its experts these attributes without a common class.
Experts = Any


def register() -> None:
    """Adds `experts_implementation="moekit"`, for `from_pretrained` and `set_experts_implementation`."""
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register("moekit", _forward)


def _fused_activation(module: Experts) -> str | None:
    gated, plain = _ACTIVATIONS.get(type(getattr(module, "act_fn", None)).__name__, (None, None))
    if not module.has_gate:
        return plain
    is_default = "_apply_gate" not in module.__dict__ and type(module)._apply_gate.__name__ == "_default_apply_gate"
    return gated if is_default else None


def _forward(module: Experts, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The module's own parameters are read at each call, so none can be stale."""
    if getattr(module, "has_post_expert_norm", False):
        raise ValueError(f"moekit cannot run {type(module).__name__}, which sets `has_post_expert_norm`")
    name = "gate_up_proj" if module.has_gate else "up_proj"
    first, second = getattr(module, name), module.down_proj
    if module.is_transposed:
        first, second = first.mT, second.mT
    first_bias, second_bias = (
        (getattr(module, f"{name}_bias"), module.down_proj_bias) if module.has_bias else (None, None)
    )

    if activation := _fused_activation(module):
        out = experts(
            hidden_states,
            top_k_weights,
            top_k_index,
            first,
            second,
            activation=activation,
            gate_up_bias=first_bias,
            down_bias=second_bias,
        )
        return out.to(hidden_states.dtype)

    count = first.shape[0]
    routing = _permute.routing(top_k_index, None, count, top_k_index.shape[1], top_k_index.numel())
    sizes = _index.histogram(as_indices(top_k_index).reshape(-1), count)
    rows = grouped_matmul(_permute.gather(hidden_states, *routing, False)[0], first, sizes, bias=first_bias)
    rows = module._apply_gate(rows) if module.has_gate else module.act_fn(rows)
    rows = grouped_matmul(rows, second, sizes, bias=second_bias)
    return _permute.combine(rows, top_k_weights, *routing).to(hidden_states.dtype)
