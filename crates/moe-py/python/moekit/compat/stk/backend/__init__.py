"""`stk.backend`, for callers that write their own backward pass."""

from . import triton_kernels

__all__ = ["triton_kernels"]
