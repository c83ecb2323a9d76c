"""What the native module needs of torch's CUDA runtime."""

import contextlib
import ctypes
import functools
from pathlib import Path

import torch

from . import _torch_private


@functools.cache
def _device(ordinal: int) -> torch.device:
    return torch.device("cuda", ordinal)


def allocate(size: int, ordinal: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device=_device(ordinal))


def current_stream(ordinal: int) -> int:
    return int(_torch_private.raw_stream(ordinal))


def load_nvrtc() -> None:
    """Loads the NVRTC that came with torch, so that the back end finds it by name."""
    package = Path(torch.__file__).parent
    folders = [*package.parent.glob("nvidia/*/lib"), package / "lib"]
    for pattern in ("libnvrtc-builtins.so.*", "libnvrtc.so.*", "nvrtc-builtins64_*.dll", "nvrtc64_1??_0.dll"):
        for library in (path for folder in folders for path in folder.glob(pattern)):
            # One that does not load leaves the back end to its own search, which says what is missing.
            with contextlib.suppress(OSError):
                ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
