"""Recognising the function between an expert's two projections."""

from collections.abc import Callable
from typing import Any

from torch.nn import functional

from .._experts import Activation

# transformers gives its experts their attributes without a common class.
Experts = Any

# The names of activation modules, with ours for a gate and without one.
_FUNCTIONS = {
    "SiLU": ("swiglu", None),
    "SiLUActivation": ("swiglu", None),
    "GELUActivation": ("geglu", "gelu"),
    "GELUTanh": ("geglu_tanh", "gelu_tanh"),
    "NewGELUActivation": ("geglu_tanh", "gelu_tanh"),
    "ReLU": (None, "relu"),
    "ReLUSquaredActivation": (None, "relu_squared"),
}


def plain(function: object, has_gate: bool) -> Activation | None:
    """`function(gate) * up`, or `function` alone."""
    names = _FUNCTIONS.get("SiLU" if function is functional.silu else type(function).__name__, (None, None))
    name = names[0 if has_gate else 1]
    return None if name is None else Activation(name)


def _clamped(module: Experts, name: str, limit: float | None) -> Activation | None:
    """The module's own function with a clamp, which we have only for SiLU."""
    unclamped = plain(module.act_fn, True)
    if limit is None or unclamped is None:
        return unclamped
    return Activation(name, limit) if unclamped.name == "swiglu" else None


def _soft_capped(module: Experts) -> Activation:
    return Activation("soft_capped_swiglu", module.act_fn.up_softcap.softcap, module.act_fn.gate_softcap.softcap)


def _of_fp8_experts(module: Experts) -> Activation | None:
    """One class stands for every family's experts, and picks its function by the settings that it has."""
    if getattr(module, "gate_softcap", None) is not None:
        return Activation("soft_capped_swiglu", module.up_softcap, module.gate_softcap)
    if module.swiglu_alpha is not None:
        return Activation("clamped_swiglu", module.limit, module.swiglu_alpha)
    name = "post_clamped_swiglu" if getattr(module, "limit_after_act", False) else "pre_clamped_swiglu"
    return _clamped(module, name, module.limit)


# The classes that define an `_apply_gate` of their own, by what it computes.
_FAMILIES: dict[tuple[str, ...], Callable[[Experts], Activation | None]] = {
    ("GptOss", "OpenAIPrivacyFilter"): lambda own: Activation("clamped_swiglu", own.limit, own.alpha),
    ("MiniMaxM3VL",): lambda own: Activation("clamped_swiglu", own.swiglu_limit, own.swiglu_alpha),
    ("DeepseekV4",): lambda own: _clamped(own, "pre_clamped_swiglu", own.limit),
    ("Glm5NextText", "HYV4", "HYV4VL"): lambda own: Activation("pre_clamped_swiglu", own.swiglu_limit),
    ("BailingHybrid", "Step3p7"): lambda own: _clamped(own, "post_clamped_swiglu", own.limit),
    ("Beam",): lambda own: plain(own.act_fn, True),
    ("Inkling2", "Inkling2Loop"): _soft_capped,
    ("FP8",): _of_fp8_experts,
}
_GATES = {f"{name}Experts": read for names, read in _FAMILIES.items() for name in names}


def of_experts(module: Experts) -> Activation | None:
    """For a module of the experts interface. Any function that is not known by name runs as it is."""
    if not module.has_gate:
        return plain(module.act_fn, False)
    if "_apply_gate" in module.__dict__:
        return None
    function = type(module)._apply_gate
    if function.__name__ == "_default_apply_gate":
        return plain(module.act_fn, True)
    # FSDP and PEFT derive classes of their own.
    for kind in type(module).__mro__:
        if kind.__name__ in _GATES and getattr(kind, "_apply_gate", None) is function:
            return _GATES[kind.__name__](module)
    return None
