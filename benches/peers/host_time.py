"""Times the host's share of a call of the Python package on CUDA, in microseconds: python host_time.py"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

import moekit

# Few enough that the queue never fills.
CALLS, ROUNDS = 50, 41


def host_us(work: Callable[[], object]) -> float:
    times = []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            work()
        times.append((time.perf_counter() - start) / CALLS * 1e6)
    return statistics.median(times)


if __name__ == "__main__":
    randn = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    x, logits, gate_up, down = randn(1, 1024), randn(1, 32), randn(32, 1024, 1024), randn(32, 1024, 512)
    weights, ids = moekit.top_k(logits, 8)
    rows, sizes = randn(32, 1024), torch.ones(32, dtype=torch.int32, device="cuda")
    launch = host_us(partial(torch.cuda._sleep, 0))
    print(f"a bare launch {launch:.1f}; x + x {host_us(partial(torch.add, x, x)):.1f}")
    calls: list[tuple[str, int, Callable[[], object]]] = [
        ("top_k", 1, partial(moekit.top_k, logits, 8)),
        ("grouped_matmul", 3, partial(moekit.grouped_matmul, rows, gate_up, sizes)),
        ("experts", 4, partial(moekit.experts, x, weights, ids, gate_up, down)),
    ]
    for name, launches, work in calls:
        total = host_us(work)
        print(f"{name} {total:.1f}, or {total - launches * launch:.1f} beyond its {launches} launches")
