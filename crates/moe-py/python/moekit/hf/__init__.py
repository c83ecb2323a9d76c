"""moekit as the experts of a transformers model."""

from torch import nn

from ._patch import patch, quantize
from ._register import register

__all__ = ["fuse_lora", "patch", "quantize", "register"]


def fuse_lora(model: nn.Module) -> list[str]:
    """Runs the adapters that PEFT's `target_parameters` put on the experts in moekit's kernels, without merging them.

    It calls `patch` first, and returns the names of the adapted parameters. The adapters stay PEFT's own, so train,
    save, load, switch and merge them as before. The experts may be quantised before or after this.
    """
    from ._lora import fuse

    return fuse(model)
