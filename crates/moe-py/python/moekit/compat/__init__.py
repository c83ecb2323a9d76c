"""The ops of other libraries, under their own names and in their own argument order."""

from . import grouped_gemm, megablocks, megablox, stk, transformer_engine, xformers

__all__ = ["grouped_gemm", "megablocks", "megablox", "stk", "transformer_engine", "xformers"]
