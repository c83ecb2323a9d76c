"""The block-sparse matrices of `stk`, which MegaBlocks' sparse layers use."""

from . import backend, ops
from .matrix import Matrix

__all__ = ["Matrix", "backend", "ops"]
