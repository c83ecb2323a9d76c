"""Fast Mixture-of-Experts kernels for PyTorch, on the CPU and on CUDA.

`moekit.hf` plugs them into transformers, and `moekit.compat` has the names of the libraries that they replace.
"""

import os
from importlib.metadata import version

from . import _native, compat, hf
from ._attention import AttentionPattern, sparse_attention
from ._experts import experts
from ._load import load
from ._matmul import grouped_matmul
from ._module import MoE
from ._quantized import QuantizedWeights
from ._routing import Routing
from ._top_k import top_k

__all__ = [
    "AttentionPattern",
    "MoE",
    "QuantizedWeights",
    "Routing",
    "compat",
    "experts",
    "grouped_matmul",
    "hf",
    "load",
    "sparse_attention",
    "top_k",
]
__version__ = version("moekit")

# Windows has no fork.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_native.after_fork)
