"""Timing on the GPU's own clock, as `moekit bench` does."""

import statistics
import time
from collections.abc import Callable

import torch


def median_us(work: Callable[[], object], runs: int = 25) -> float:
    """L2 is flushed, and the GPU waits while the host queues the work, so Python's overhead is not counted."""
    flush = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    for _ in range(3):
        work()
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    host_cycles = int((time.perf_counter() - start) * 2e9)
    times = []
    for _ in range(runs):
        begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(max(1_000_000, 2 * host_cycles))
        flush.zero_()
        begin.record()
        work()
        end.record()
        torch.cuda.synchronize()
        times.append(float(begin.elapsed_time(end)))
    return statistics.median(times) * 1e3


def as_graph(work: Callable[[], object]) -> Callable[[], object]:
    for _ in range(3):
        work()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return lambda: graph.replay()
