"""transformers' loaders of FP8 and MXFP4 checkpoints, changed only for models that ask for moekit.

Their own would dequantise the model on a device that their kernels do not run on, and the one for MXFP4 would put
classes of its own around the experts.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import FP8Linear
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from .._matmul import multiply
from ._held import set_forward
from ._kinds import INTERFACE, kind_of
from ._layouts import Fp8Blocks
from ._patch import patch

Model = Any


class _Choice:
    """The environment is checked before the model exists, but only the model says which kernels it wants."""

    pre_quantized: bool
    quantization_config: Any
    _is_ours: bool | None = None

    def validate_environment(self, *arguments: object, **options: object) -> None:
        self._environment = arguments, options
        if self._is_ours is not None and self._needs_own_kernels():
            super().validate_environment(*arguments, **options)  # type: ignore[misc]

    def preprocess_model(self, model: Model, *arguments: object, **options: object) -> None:
        wants_moekit = model.config.get_text_config()._experts_implementation == "moekit"
        has_experts = any(kind_of(module) is INTERFACE for module in model.modules())
        self._is_ours = wants_moekit and has_experts and self.pre_quantized and not self.quantization_config.dequantize
        self.validate_environment(*self._environment[0], **self._environment[1])
        super().preprocess_model(model, *arguments, **options)  # type: ignore[misc]

    def postprocess_model(self, model: Model, **options: object) -> object:
        result = super().postprocess_model(model, **options)  # type: ignore[misc]
        if self._is_ours:
            patch(model)
        return result

    def _needs_own_kernels(self) -> bool:
        return not self._is_ours


class Fp8Quantizer(_Choice, FineGrainedFP8HfQuantizer):  # type: ignore[misc]
    """The dense layers are in FP8 too. They keep transformers' kernels on a GPU that has FP8, and else get ours."""

    def _needs_own_kernels(self) -> bool:
        return not self._is_ours or (torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9))

    def postprocess_model(self, model: Model, **options: object) -> object:
        for module in model.modules():
            if isinstance(module, FP8Linear) and module.weight.element_size() == 1 and not self._needs_own_kernels():
                set_forward(module, _fp8_linear)
        return super().postprocess_model(model, **options)


def _fp8_linear(module: Model, x: Tensor) -> Tensor:
    """A grouped matmul of one group. DeepSeek-V4 also has a layer of several, whose input is [..., groups, inputs]."""
    groups = getattr(module, "n_groups", 1)
    layout = Fp8Blocks(("weight", "weight_scale_inv"), block=module.block_size and tuple(module.block_size))
    scales = module.weight_scale_inv
    scales = torch.unflatten(scales, 0, (groups, -1)) if scales.dim() == 2 else scales.expand(groups)
    weights = layout.read([torch.unflatten(module.weight, 0, (groups, -1)), scales])
    rows = x.reshape(-1, groups, x.shape[-1]).transpose(0, 1)
    sizes = x.new_full((groups,), rows.shape[1], dtype=torch.int32)
    out = multiply(rows.flatten(0, 1), weights, sizes, None if module.bias is None else module.bias.view(groups, -1))
    return torch.unflatten(out, 0, rows.shape[:2]).transpose(0, 1).reshape(*x.shape[:-1], out.shape[1])


class Mxfp4Quantizer(_Choice, Mxfp4HfQuantizer):  # type: ignore[misc]
    """The model keeps its own classes, and its experts get parameters with the checkpoint's names."""

    def _process_model_before_weight_loading(self, model: Model, **options: object) -> None:
        if not self._is_ours:
            super()._process_model_before_weight_loading(model, **options)
            return
        skipped = self.quantization_config.modules_to_not_convert
        for path, module in model.named_modules():
            if kind_of(module) is INTERFACE and should_convert_module(path, skipped):
                for name in ("gate_up_proj", "down_proj"):
                    _expect_blocks(module, name)

    def get_weight_conversions(self) -> Any:  # noqa: ANN401
        return [] if self._is_ours else super().get_weight_conversions()

    def update_weight_conversions(self, conversions: object, *rest: object) -> Any:  # noqa: ANN401
        return conversions if self._is_ours else super().update_weight_conversions(conversions, *rest)

    @property
    def is_trainable(self) -> bool:
        return bool(self._is_ours or super().is_trainable)

    @property
    def is_compileable(self) -> bool:
        return bool(self._is_ours or super().is_compileable)


def _expect_blocks(module: Model, name: str) -> None:
    dense = getattr(module, name)
    experts, outputs, inputs = (dense.mT if module.is_transposed else dense).shape
    for suffix, shape in (("blocks", (inputs // 32, 16)), ("scales", (inputs // 32,))):
        empty = torch.empty((experts, outputs, *shape), dtype=torch.uint8, device="meta")
        module.register_parameter(f"{name}_{suffix}", nn.Parameter(empty, requires_grad=False))
    # The model's initialisation still looks for the attribute.
    delattr(module, name)
    setattr(module, name, torch.empty(0, device="cpu"))


QUANTIZERS = {"fp8": Fp8Quantizer, "mxfp4": Mxfp4Quantizer}
