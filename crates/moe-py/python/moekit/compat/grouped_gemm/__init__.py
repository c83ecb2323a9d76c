"""The `grouped_gemm` package, which MegaBlocks' grouped layers use."""

from . import backend, ops

__all__ = ["backend", "ops"]
