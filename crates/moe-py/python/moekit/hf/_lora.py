"""PEFT's adapters on the experts' parameters, passed to the kernels as factors."""

import warnings
from typing import Any

import torch
from peft.tuners.lora import layer
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor, nn

from .._experts import Adapter
from .._quantized import QuantizedWeights
from ._held import ROLES, Held, held_by, stored, take
from ._kinds import kind_of
from ._layouts import Layout, to_halves
from ._patch import patch


class ParamWrapper(layer.ParamWrapper):  # type: ignore[misc]
    """PEFT's wrapper of one parameter, which PEFT knows by this name. Its own `forward` merges the adapter."""

    role: str

    def forward(self, x: Tensor, *arguments: object, **options: object) -> Any:  # noqa: ANN401
        self._check_forward_args(x, *arguments, **options)
        options.pop("adapter_names", None)
        if self.disable_adapters and self.merged:
            self.unmerge()
        active = [name for name in self.active_adapters if name in self.lora_A]
        if active and not self.disable_adapters and not self.merged:
            a, b = zip(*(self._factors(name) for name in active), strict=True)
            # Adapters that are active together are one whose rank is the sum of theirs.
            options[self.role] = (a[0], b[0]) if len(active) == 1 else (torch.cat(a, 1), torch.cat(b, 2))
        return self.base_layer(x, *arguments, **options)

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        if getattr(self._held(), self.role) is None:
            super().merge(safe_merge, adapter_names)
            return
        for name in check_adapters_to_merge(self, adapter_names):
            if name in self.lora_A:
                self._add(name, 1, safe_merge)
                self.merged_adapters.append(name)

    def unmerge(self) -> None:
        if getattr(self._held(), self.role) is None:
            super().unmerge()
        while self.merged_adapters:
            if (name := self.merged_adapters.pop()) in self.lora_A:
                self._add(name, -1, False)

    def _held(self) -> Held:
        held: Held = self.get_base_layer().moekit
        return held

    def _layout(self) -> Layout:
        return self._held().layouts[ROLES.index(self.role)]

    def _factors(self, name: str) -> Adapter:
        """PEFT keeps each as one matrix of all the experts: [E * R, inputs], and [outputs, R * E]."""
        a = torch.unflatten(self.lora_A[name].weight, 0, (self.num_experts, -1))
        b = torch.unflatten(self.lora_B[name].weight, 1, (-1, self.num_experts)).permute(2, 0, 1) * self.scaling[name]
        # PEFT goes by the module's flag, which a family outside the experts interface lacks.
        is_flagged = getattr(self.get_base_layer(), "is_transposed", False)
        return (a, b) if is_flagged == self._layout().is_transposed else (b.mT, a.mT)

    @torch.no_grad()
    def _add(self, name: str, sign: int, checks: bool) -> None:
        """Adds an adapter to weights that moekit holds."""
        (a, b), weights = self._factors(name), getattr(self._held(), self.role)
        dense = weights.dequantize() if isinstance(weights, QuantizedWeights) else weights
        merged = dense + sign * (to_halves(b) if self._layout().is_interleaved else b) @ a
        if checks and not merged.isfinite().all():
            raise ValueError(f"the adapter {name} gives weights that are not finite")
        if isinstance(weights, Tensor):
            weights.copy_(merged)
            return
        message = f"rounding to {weights.format} again loses some of an adapter; merge it into dense experts"
        warnings.warn(message, stacklevel=3)
        rounded = QuantizedWeights.from_dense(merged, weights.format, repack=weights.repack)
        take(self.get_base_layer(), self.role, rounded, self.get_param().dtype)
        self._held().rounded.add(self.role)


def fuse(model: nn.Module) -> list[str]:
    wrappers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, layer.ParamWrapper) and kind_of(module.get_base_layer()) is not None
    }
    if not wrappers:
        raise ValueError("`model` has no LoRA adapter on its experts; name them in the config's `target_parameters`")
    holders = {name: held_by(wrapper.get_base_layer()) for name, wrapper in wrappers.items()}
    for name, held in holders.items():
        if held is not None and held.activations is not None:
            raise ValueError(f"`{name}` has {held.activations} activations, but adapters need float ones")
    if None in holders.values():
        patch(model)
    fused = []
    for name, wrapper in wrappers.items():
        experts = wrapper.get_base_layer()
        for role, layout in zip(ROLES, experts.moekit.layouts, strict=True):
            if layout.target() == wrapper.parameter_name:
                if any(hasattr(tensor, "device_mesh") for tensor in stored(experts, layout)):
                    raise ValueError(
                        f"`{name}` is sharded; call `fuse_lora` before FSDP, and without expert parallelism"
                    )
                wrapper.__class__, wrapper.role = ParamWrapper, role
                fused.append(f"{name.replace('.base_layer', '')}.{wrapper.parameter_name}")
    return fused
