"""Putting a loaded model's experts on moekit's fastest kernels, and quantising them."""

import functools
from typing import Any

import torch
from torch import nn

from .._quantized import QuantizedWeights, Weights, check_activations, check_format, in_format, suits
from ._forward import why_unfused
from ._gates import Experts
from ._held import ROLES, Held, arranged, attach, held_by, set_forward, stored, take
from ._kinds import INTERFACE, UNSERVED, Kind, kind_of


def patch(model: nn.Module, *, activations: str | None = None) -> dict[str, str]:
    """Runs every MoE block of a loaded `model` on moekit. Returns how each runs, such as "fused, mxfp4".

    Unlike `experts_implementation="moekit"`, this also serves the families that bypass that setting, and moves weights
    into a faster layout where there is one. It may replace parameters, so make the optimiser afterwards. The
    `state_dict` keeps its names and layouts. `activations` is that of `moekit.experts`.
    """
    return serve(model, None, activations)


def quantize(model: nn.Module, format: str, *, activations: str | None = None) -> dict[str, str]:
    """`patch`, with the routed experts rounded to `format`: see `QuantizedWeights.from_dense`."""
    return serve(model, format, activations)


def serve(model: nn.Module, format: str | None, activations: str | None) -> dict[str, str]:
    from transformers import PreTrainedModel

    from ._register import register

    register()
    check_activations(activations)
    if format is not None:
        check_format(format, activations)
    dtype, report, kinds = getattr(model, "dtype", torch.get_default_dtype()), {}, set()
    for name, module in list(model.named_modules()):
        if type(module).__name__ in UNSERVED.values():
            report[name] = "not on moekit, which has no kernels for it"
        if (kind := kind_of(module)) is None:
            continue
        kinds.add(kind)
        held = _serve_module(module, kind, name, format, activations, dtype)
        if kind.block_forward is not None:
            # PEFT's wrappers may lie between the two.
            block = name.replace(".base_layer", "").rpartition(".")[0]
            set_forward(model.get_submodule(block), kind.block_forward)
        cause = why_unfused(module, kind.steps(module))
        formats = {own.format for own in (held.gate_up, held.down) if isinstance(own, QuantizedWeights)}
        report[name] = ", ".join(["fused" if cause is None else f"unfused, because {cause}", *sorted(formats)])
    if not report:
        raise ValueError(f"`model` is a {type(model).__name__}, which has no experts that moekit knows")
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            if INTERFACE in kinds:
                part.set_experts_implementation("moekit")
            part.save_pretrained = functools.partial(_save_pretrained, part)
    return report


def _serve_module(
    module: Experts, kind: Kind, name: str, format: str | None, activations: str | None, dtype: torch.dtype
) -> Held:
    held, repack = held_by(module), activations != "fp8"
    layouts = kind.layouts(module) if held is None else held.layouts
    # Both projections are ready before either is replaced, so that a refusal leaves the module as it was.
    ready: dict[str, Weights] = {}
    rounded = set()
    for role, layout in zip(ROLES, layouts, strict=True):
        weights: Weights | None = None if held is None else getattr(held, role)
        if weights is None:
            tensors = stored(module, layout)
            if any(tensor.is_meta or hasattr(tensor, "device_mesh") for tensor in tensors):
                if format is not None or kind is not INTERFACE:
                    raise ValueError(f"`{name}` is sharded or offloaded, so its weights cannot be replaced")
                continue
            if format is None and layout.is_fast_in_place():
                continue
            weights = arranged(layout, tensors, repack)
        ready[role] = weights if format is None else in_format(weights, format, dtype, repack)
        if ready[role] is not weights:
            rounded.add(role)

    if activations == "int8":
        for role in ROLES:
            own = ready.get(role)
            if not (isinstance(own, QuantizedWeights) and suits(own.format, activations)):
                raise ValueError(f"`{name}` is dense or in fp8, but int8 activations need another quantised format")

    held = attach(module, layouts) if held is None else held
    held.activations = activations
    held.rounded |= rounded
    for role, weights in ready.items():
        take(module, role, weights, dtype)
        if isinstance(weights, QuantizedWeights):
            weights.repack = repack
    # No other implementation could find weights that have moved.
    if ready or kind is not INTERFACE:
        set_forward(module, kind.forward)
    return held


def _save_pretrained(model: Any, *arguments: object, **options: object) -> object:  # noqa: ANN401
    """`from_pretrained` would not know the keys of weights that were rounded here, and would draw random ones."""
    saves_adapters = getattr(model, "_hf_peft_config_loaded", False)
    if not saves_adapters and any(isinstance(module, Held) and module.rounded for module in model.modules()):
        raise RuntimeError(
            "transformers cannot load experts that moekit has quantised; save the `state_dict`, and load it into a "
            "model that was quantised in the same way"
        )
    return type(model).save_pretrained(model, *arguments, **options)
