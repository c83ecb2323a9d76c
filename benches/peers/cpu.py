"""Times PyTorch on the CPU workloads: python cpu.py [PREFIX...]"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from common import GRANITE, report, selected
from sparse_patterns import csr_steps
from torch_layer import gradients, layer, random_weights


def median_us(work: Callable[[], object], runs: int = 15) -> float:
    work()
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def layers() -> None:
    for dtype in (torch.bfloat16, torch.float32):
        x = torch.randn(GRANITE.tokens, GRANITE.hidden, dtype=dtype)
        router, gate_up, down = random_weights(GRANITE, dtype, "cpu")
        if selected("layer/granite"):
            time = median_us(partial(layer, x, router, gate_up, down, GRANITE.top_k))
            report("layer/granite", "torch", dtype, time, flops=GRANITE.flops)
        if selected("train/granite"):
            inputs = [tensor.clone().requires_grad_() for tensor in (x, router, gate_up, down)]
            time = median_us(partial(gradients, layer, inputs, GRANITE.top_k, x))
            report("train/granite", "torch", dtype, time, flops=3 * GRANITE.flops)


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
    layers()
    permutations()
    sparse()
