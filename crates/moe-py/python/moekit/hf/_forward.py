"""The forward pass of an experts module."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from .._experts import Activation, Adapter, Projection, fused_experts
from .._quantized import as_operand
from .._unfused import Rows, unfused_experts, warn_unfused
from . import _gates
from ._gates import Experts
from ._held import ROLES, held_by, stored
from ._layouts import Fp8Blocks, Layout, Mxfp4Blocks, to_halves, to_interleaved


class Steps(NamedTuple):
    """What a module computes besides its two products."""

    # The model's own function between them, and ours if we have the same.
    activate: Callable[[Tensor], Tensor]
    activation: Activation | None
    biases: tuple[Tensor | None, Tensor | None] = (None, None)
    # Of each expert's output, from the rows and their experts.
    norm: Callable[[Tensor, Tensor], Tensor] | None = None


def _names(module: Experts) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def interface_layouts(module: Experts) -> tuple[Layout, Layout]:
    """For a module of transformers' experts interface."""
    first, second = _names(module)
    if hasattr(module, "down_proj_scale_inv"):
        block = None if module.block_size is None else tuple(module.block_size)
        return (
            Fp8Blocks((first, f"{first}_scale_inv"), block=block, has_halves=module.has_gate),
            Fp8Blocks((second, f"{second}_scale_inv"), block=block),
        )
    is_transposed, is_interleaved = module.is_transposed, module.has_gate and not module.is_concatenated
    if hasattr(module, "down_proj_blocks"):
        return (
            Mxfp4Blocks((f"{first}_blocks", f"{first}_scales"), is_transposed, is_interleaved),
            Mxfp4Blocks((f"{second}_blocks", f"{second}_scales"), is_transposed),
        )
    return Layout((first,), is_transposed, is_interleaved), Layout((second,), is_transposed)


def interface_steps(module: Experts) -> Steps:
    return Steps(
        module._apply_gate if module.has_gate else module.act_fn,
        _gates.of_experts(module),
        (getattr(module, f"{_names(module)[0]}_bias"), module.down_proj_bias) if module.has_bias else (None, None),
        module._apply_post_expert_norm if getattr(module, "has_post_expert_norm", False) else None,
    )


def interface_forward(
    module: Experts, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, **adapters: Adapter
) -> Tensor:
    return run(module, interface_steps(module), hidden_states, top_k_weights, top_k_index, adapters)


def why_unfused(module: Experts, steps: Steps) -> str | None:
    held = held_by(module)
    if steps.norm is not None:
        return "it normalises each expert's output"
    if steps.activation is None:
        return "moekit has no kernel for what it computes between its projections"
    if getattr(module, "is_concatenated", True) or (held is not None and held.gate_up is not None):
        return None
    return "its gate and up columns alternate; `moekit.hf.patch(model)` reorders those that are not sharded"


def run(module: Experts, steps: Steps, x: Tensor, weights: Tensor, ids: Tensor, adapters: dict[str, Adapter]) -> Tensor:
    """Parameters are read at each call, so none can be stale. `adapters` and biases have the stored order of rows."""
    held = held_by(module)
    layouts, activations = (interface_layouts(module), None) if held is None else (held.layouts, held.activations)
    projections, is_reordered = [], False
    for role, layout, bias in zip(ROLES, layouts, steps.biases, strict=True):
        own, lora = None if held is None else getattr(held, role), adapters.get(role)
        if own is not None and layout.is_interleaved:
            is_reordered = True
            bias = None if bias is None else to_halves(bias)
            lora = None if lora is None else (lora[0], to_halves(lora[1]))
        operand = layout.read(stored(module, layout)) if own is None else as_operand(role, own)
        projections.append(Projection(operand, bias, lora))
    first, second = projections

    cause = why_unfused(module, steps)
    if cause is None and steps.activation is not None:
        return fused_experts(x, weights, ids, first, second, steps.activation, activations).to(x.dtype)
    warn_unfused(type(module).__name__, str(cause))

    def mlp(rows: Rows) -> Tensor:
        projected = rows.project(first, activations).values
        activated = steps.activate(to_interleaved(projected) if is_reordered else projected)
        out = rows.with_values(activated).project(second, activations).values
        return out if steps.norm is None else steps.norm(out, rows.experts())

    return unfused_experts(x, weights, ids, first.weights.values.shape[0], mlp).to(x.dtype)
