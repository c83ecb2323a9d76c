"""Times PyTorch on the CPU workloads: python cpu.py [PREFIX...]"""

import mmap
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from common import GRANITE, OTHER_SHAPES, report, selected
from replay import TEXTS, replayed
from sparse_patterns import csr_steps
from torch_layer import gradients, layer, random_weights

LAYERS = {
    "granite": (GRANITE, (torch.bfloat16, torch.float32)),
    "olmoe-777": (OTHER_SHAPES["olmoe-777"], (torch.bfloat16,)),
}
# Past the fewest runs, timing stops once it has taken this many seconds.
FEWEST_RUNS, MOST_RUNS, TIME_BUDGET = 3, 15, 2.0


def median_us(work: Callable[[], object]) -> float:
    work()
    times: list[float] = []
    while len(times) < FEWEST_RUNS or (len(times) < MOST_RUNS and sum(times) < TIME_BUDGET):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def read_bandwidth() -> None:
    """A sum of far more than any cache holds, on huge pages as moekit's tensors are."""
    if selected("read"):
        memory = mmap.mmap(-1, 512 << 20, flags=mmap.MAP_PRIVATE)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            memory.madvise(mmap.MADV_HUGEPAGE)
        values = torch.frombuffer(memory, dtype=torch.float32).fill_(1)
        report("read", "torch", values.dtype, median_us(values.sum), bytes=len(memory))


def layers() -> None:
    for name, (shape, dtypes) in LAYERS.items():
        for dtype in dtypes if selected(f"layer/{name}") or selected(f"train/{name}") else ():
            inputs = [torch.randn(shape.tokens, shape.hidden, dtype=dtype), *random_weights(shape, dtype, "cpu")]
            x, router, gate_up, down = inputs
            if selected(f"layer/{name}"):
                time = median_us(partial(layer, x, router, gate_up, down, shape.top_k))
                report(f"layer/{name}", "torch", dtype, time, flops=shape.flops)
            if selected(f"train/{name}"):
                inputs = [tensor.requires_grad_() for tensor in inputs]
                time = median_us(partial(gradients, layer, inputs, shape.top_k, x.detach()))
                report(f"train/{name}", "torch", dtype, time, flops=3 * shape.flops)


def replayed_layers() -> None:
    for text in TEXTS:
        if selected(workload := f"layer/granite-{text}"):
            _, gate_up, down = random_weights(GRANITE, torch.bfloat16, "cpu")
            work = partial(layer, *replayed(text, torch.bfloat16, "cpu"), gate_up, down, GRANITE.top_k)
            report(workload, "torch", torch.bfloat16, median_us(work), flops=GRANITE.flops)


def permutations() -> None:
    """Each step as PyTorch's users write it, into an output that already exists where PyTorch allows that."""
    x, order = torch.randn(131072, 768).half(), torch.randperm(131072)
    out = torch.empty_like(x)
    select, place = partial(torch.index_select, x, 0, order, out=out), partial(out.index_copy_, 0, order, x)
    steps: dict[str, Callable[[], object]] = {"copy": partial(out.copy_, x)}
    for layout in ("binned", "padded"):
        steps |= {f"{layout}-gather": select, f"{layout}-scatter": place}
    time_all("permute/131072x768-e128", x.dtype, steps)

    tokens, top_k = 4096, 5
    x, weights = torch.randn(tokens, 4096).bfloat16(), torch.rand(tokens, top_k, 1).bfloat16()
    ids = torch.randn(tokens, 16).topk(top_k).indices.flatten().int()
    order = ids.argsort(stable=True)
    rows, row_of_pair = x[order // top_k], order.argsort()
    pairs = torch.empty_like(rows)

    def by_token() -> torch.Tensor:
        return torch.index_select(rows, 0, row_of_pair, out=pairs).view(tokens, top_k, -1)

    steps = {
        "permute": partial(torch.index_select, x, 0, order // top_k, out=pairs),
        "permute-backward": lambda: by_token().sum(1),
        "unpermute": lambda: weights.mT @ by_token(),
        "unpermute-backward": lambda: (by_token() @ x[..., None], (x[:, None] * weights).flatten(0, 1)[order]),
    }
    time_all("permute/4096x4096-e16-k5/index", x.dtype, steps)
    time_all("plan/20480-e16", ids.dtype, {"index": partial(ids.sort, stable=True)})


def time_all(prefix: str, dtype: torch.dtype, steps: dict[str, Callable[[], object]]) -> None:
    for name, work in steps.items():
        if selected(workload := f"{prefix}/{name}"):
            report(workload, "torch", dtype, median_us(work))


def sparse() -> None:
    for workload, work in csr_steps("cpu"):
        if selected(workload):
            report(workload, "torch", torch.float32, median_us(work))


if __name__ == "__main__":
    torch.manual_seed(0)
    read_bandwidth()
    layers()
    replayed_layers()
    permutations()
    sparse()
