"""Times PyTorch on the CPU workloads: python cpu.py [PREFIX...]"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from common import GRANITE, report, selected
from torch_layer import layer, random_weights


def median_us(work: Callable[[], object], runs: int = 15) -> float:
    work()
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def layers() -> None:
    if not selected("layer/granite"):
        return
    for dtype in (torch.bfloat16, torch.float32):
        x, weights = torch.randn(GRANITE.tokens, GRANITE.hidden, dtype=dtype), random_weights(GRANITE, dtype, "cpu")
        report("layer/granite", "torch", dtype, median_us(partial(layer, x, *weights, GRANITE.top_k)), GRANITE.flops)


if __name__ == "__main__":
    torch.manual_seed(0)
    layers()
