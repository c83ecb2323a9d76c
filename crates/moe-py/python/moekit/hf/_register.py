"""Telling transformers of moekit."""

import functools
import warnings
from typing import Any

from ._forward import interface_forward
from ._held import Held
from ._kinds import PATCHED_TYPES, UNSERVED


@functools.cache
def register() -> None:
    """Adds `experts_implementation="moekit"`, for `from_pretrained` and `set_experts_implementation`.

    With that setting, FP8 and MXFP4 checkpoints stay quantised, and a model that would ignore it gives a warning.
    """
    from transformers import PreTrainedModel
    from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
    from transformers.integrations.moe import ExpertsInterface
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

    from ._quantizers import QUANTIZERS

    for interface in (ExpertsInterface, FP8ExpertsInterface):
        interface.register("moekit", interface_forward)
    AUTO_QUANTIZER_MAPPING.update(QUANTIZERS)
    check = PreTrainedModel.get_correct_experts_implementation

    @functools.wraps(check)
    def check_and_warn(model: Any, requested_experts: str | None) -> Any:  # noqa: ANN401
        if requested_experts == "moekit":
            _warn_if_ignored(model)
        return check(model, requested_experts)

    PreTrainedModel.get_correct_experts_implementation = check_and_warn


def _warn_if_ignored(model: Any) -> None:  # noqa: ANN401
    config = model.config.get_text_config()
    ignored = f'{config.model_type} ignores `experts_implementation="moekit"`'
    if config.model_type in UNSERVED and getattr(config, "is_moe", True):
        warnings.warn(f"{ignored}, and moekit has no kernels for it", stacklevel=2)
    elif config.model_type in PATCHED_TYPES and not any(isinstance(module, Held) for module in model.modules()):
        warnings.warn(f"{ignored}; call `moekit.hf.patch(model)` once it is loaded", stacklevel=2)
