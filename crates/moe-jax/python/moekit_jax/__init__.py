"""moekit's grouped matmuls for JAX, on CPUs and NVIDIA GPUs."""

from . import megablox

__all__ = ["megablox"]
