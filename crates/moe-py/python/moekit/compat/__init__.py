"""The ops of other libraries, under their own names and in their own argument order."""

from . import megablocks, megablox, transformer_engine, xformers

__all__ = ["megablocks", "megablox", "transformer_engine", "xformers"]
