"""Projections that have moved out of an experts module's own parameters, into the form that the kernels are fastest on.

The module keeps an empty stand-in for each parameter, and its `state_dict` keeps the checkpoint's names and layouts.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._quantized import Operand, QuantizedWeights, Weights
from ._gates import Experts
from ._layouts import Layout, to_halves, to_interleaved

ROLES = ("gate_up", "down")


class StandIn(nn.Parameter):
    """A parameter whose values are elsewhere. It has their shape and then an axis of 0, so nothing broadcasts to it."""

    @property
    def ds_shape(self) -> torch.Size:
        """Where PEFT looks for the shape of an empty parameter, after DeepSpeed's convention."""
        return self.shape[:-1]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., object], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        if func in (torch.baddbmm, Tensor.add):
            raise RuntimeError("moekit holds these experts' weights, so their adapters need `moekit.hf.fuse_lora`")
        return nn.Parameter.__torch_function__(func, (), args, kwargs or {})


class Held(nn.Module):
    """The child `moekit` of a patched experts module. A projection that is None is read where the module has it."""

    gate_up: Weights | None
    down: Weights | None

    def __init__(self, layouts: tuple[Layout, Layout]) -> None:
        super().__init__()
        self.layouts, self.gate_up, self.down = layouts, None, None
        self.activations: str | None = None
        # The projections that were rounded here, for which a checkpoint has no names.
        self.rounded: set[str] = set()


def held_by(module: Experts) -> Held | None:
    held: Held | None = getattr(module, "moekit", None)
    return held


def attach(module: Experts, layouts: tuple[Layout, Layout]) -> Held:
    module.moekit = held = Held(layouts)
    module.register_state_dict_post_hook(_to_checkpoint)
    module.register_load_state_dict_pre_hook(_from_checkpoint)
    return held


def _owner_of(module: Experts, path: str) -> tuple[Any, str]:
    *children, name = path.split(".")
    for child in children:
        module = getattr(module, child)
        if hasattr(module, "base_layer"):
            raise ValueError(f"`{child}` has an adapter of its own, which moekit's experts would leave out")
    return module, name


def stored(module: Experts, layout: Layout) -> list[Tensor]:
    return [getattr(*_owner_of(module, path)) for path in layout.names]


def arranged(layout: Layout, tensors: Sequence[Tensor], repack: bool) -> Weights:
    """A projection's `tensors` as one stack, with the gate's rows first."""
    values, scales, format = layout.read([tensor.detach() for tensor in tensors])
    reorder = to_halves if layout.is_interleaved else lambda rows: rows
    if format is None or scales is None:
        return reorder(values).contiguous()
    return QuantizedWeights(format, reorder(values), reorder(scales), repack=repack)


def take(module: Experts, role: str, weights: Weights, dtype: torch.dtype) -> None:
    """Holds `weights` in place of the projection `role`. The model computes in `dtype`."""
    held = module.moekit
    layout = held.layouts[ROLES.index(role)]
    if getattr(held, role) is None:
        tensors = dict(zip(layout.names, stored(module, layout), strict=True))
        if isinstance(weights, Tensor):
            weights = nn.Parameter(weights, any(tensor.requires_grad for tensor in tensors.values()))
        shapes = {path: tuple(tensor.shape) for path, tensor in tensors.items() if path not in layout.kept()}
        if (target := layout.target()) is not None:
            experts, outputs, inputs = weights.shape
            shapes[target] = (experts, inputs, outputs) if layout.is_transposed else (experts, outputs, inputs)
        for path, shape in shapes.items():
            stand_in = StandIn(torch.empty((*shape, 0), dtype=dtype, device=weights.device), requires_grad=False)
            setattr(*_owner_of(module, path), stand_in)
    delattr(held, role)
    setattr(held, role, weights)


def set_forward(module: nn.Module, forward: Callable[..., object]) -> None:
    """accelerate's hooks, if the module has them, call the function that they replaced."""
    setattr(
        module, "_old_forward" if hasattr(module, "_old_forward") else "forward", functools.partial(forward, module)
    )


def _taken(module: Experts) -> list[tuple[str, Layout, Weights, list[str]]]:
    """Each projection that is held, with the paths of its stand-ins."""
    found = []
    for role, layout in zip(ROLES, module.moekit.layouts, strict=True):
        if (weights := getattr(module.moekit, role)) is not None:
            paths = {*layout.names, layout.target() or layout.names[0]} - set(layout.kept())
            found.append((role, layout, weights, sorted(paths)))
    return found


def _to_checkpoint(module: Experts, state: dict[str, Any], prefix: str, _: object) -> None:
    for role, layout, weights, stand_ins in _taken(module):
        for path in stand_ins:
            del state[prefix + path]
        if role in module.moekit.rounded:
            continue
        key, reorder = f"{prefix}moekit.{role}", to_interleaved if layout.is_interleaved else lambda rows: rows
        if isinstance(weights, QuantizedWeights):
            codes, scales, _ = (state.pop(f"{key}.{name}") for name in ("codes", "scales", "format"))
            operand = Operand(reorder(codes), reorder(scales), weights.format)
        else:
            operand = Operand(reorder(state.pop(key)))
        state.update({prefix + path: tensor.contiguous() for path, tensor in layout.write(operand).items()})


def _from_checkpoint(module: Experts, state: dict[str, Any], prefix: str, *_: object) -> None:
    for role, layout, _weights, stand_ins in _taken(module):
        if role not in module.moekit.rounded and all(prefix + path in state for path in layout.names):
            keys = {path: prefix + path for path in layout.names}
            tensors = [state[key] if path in layout.kept() else state.pop(key) for path, key in keys.items()]
            weights, key = arranged(layout, tensors, repack=False), f"{prefix}moekit.{role}"
            state.update({key: weights} if isinstance(weights, Tensor) else weights.state_dict(prefix=f"{key}."))
        for path in stand_ins:
            state.setdefault(prefix + path, getattr(*_owner_of(module, path)))
