"""Times MegaBlocks, TransformerEngine and PyTorch on the GPU's permutations: python gpu_permute.py [PREFIX...]

Only the two libraries' Triton files are loaded, so their unpacked sources on PYTHONPATH will do.
"""

import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType

import torch

from common import report, selected
from gpu_timing import as_graph, median_us


def load(name: str) -> ModuleType:
    """Imports one file of a package, and none of the package's native parts."""
    for folder in sys.path:
        path = Path(folder, *name.split(".")).with_suffix(".py")
        if path.exists() and (spec := importlib.util.spec_from_file_location(name, path)) and spec.loader:
            sys.modules[name] = module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return module
    sys.exit(f"{name} is not on PYTHONPATH")


def time_all(prefix: str, peer: str, dtype: torch.dtype, steps: dict[str, Callable[[], object]]) -> None:
    for name, work in steps.items():
        if selected(workload := f"{prefix}/{name}"):
            report(workload, peer, dtype, median_us(work))


def megablocks(tokens: int, experts: int) -> None:
    kernels = load("megablocks.backend.kernels")
    x = torch.randn(tokens, 768, dtype=torch.half, device="cuda")
    ids = torch.randint(experts, (tokens,), dtype=torch.int32, device="cuda")
    bin_ids, order = ids.sort(stable=True)
    indices, counts = order.int(), torch.bincount(ids, minlength=experts)
    bins, padded_bins = counts.cumsum(0).int(), ((counts + 127) // 128 * 128).cumsum(0).int()
    binned_gather = partial(kernels.binned_gather, x, indices, None, bins, tokens // experts, 1)
    padded_gather = partial(kernels.padded_gather, x, indices, bin_ids, None, bins, padded_bins, 1)
    steps: dict[str, Callable[[], object]] = {
        "binned-gather": binned_gather,
        "binned-scatter": partial(kernels.binned_scatter, binned_gather(), indices, None, bins, 1),
        "padded-gather": padded_gather,
        "padded-scatter": partial(
            kernels.padded_scatter, padded_gather(), indices, bin_ids, None, bins, padded_bins, 1
        ),
    }
    time_all(f"permute/{tokens}x768-e{experts}", "MegaBlocks", x.dtype, steps)


def transformer_engine(tokens: int, hidden: int, experts: int, top_k: int) -> None:
    load("transformer_engine.common.triton.permutation")
    kernels = load("transformer_engine.pytorch.triton.permutation")
    x = torch.randn(tokens, hidden, dtype=torch.bfloat16, device="cuda")
    chosen, ids = torch.randn(tokens, experts, device="cuda").softmax(-1).topk(top_k)
    probabilities = torch.zeros(tokens, experts, device="cuda").scatter_(1, ids, chosen)
    plan, rows = partial(kernels.make_row_id_map, probabilities > 0, tokens, experts), tokens * top_k
    row_map, y = plan(), torch.randn(rows, hidden, dtype=x.dtype, device="cuda")
    backward = kernels.unpermute_with_mask_map_bwd_with_merging_probs
    steps: dict[str, Callable[[], object]] = {
        "permute": partial(
            kernels.permute_with_mask_map, x, row_map, None, None, None, tokens, experts, rows, hidden, None
        ),
        "permute-backward": partial(
            kernels.unpermute_with_mask_map, y, row_map, None, None, None, tokens, experts, hidden
        ),
        "unpermute": partial(
            kernels.unpermute_with_mask_map, y, row_map, probabilities, None, None, tokens, experts, hidden
        ),
        "unpermute-backward": partial(backward, x, row_map, y, probabilities, None, tokens, experts, rows, hidden),
    }
    time_all(f"permute/{tokens}x{hidden}-e{experts}-k{top_k}/mask", "TransformerEngine", x.dtype, steps)
    time_all(f"plan/{rows}-e{experts}", "TransformerEngine", torch.int32, {"mask": as_graph(plan)})
    sort = partial(ids.flatten().int().sort, stable=True)
    time_all(f"plan/{rows}-e{experts}", "torch.sort", torch.int32, {"index": as_graph(sort)})


if __name__ == "__main__":
    torch.manual_seed(0)
    megablocks(131072, 128)
    transformer_engine(4096, 4096, 16, 5)
    transformer_engine(16384, 2048, 128, 8)
