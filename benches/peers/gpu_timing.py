"""Timing on the GPU's own clock, as `moekit bench` does."""

import statistics
from collections.abc import Callable

import torch

# The 4 ms of `moekit bench`. A card at its power limit runs faster after a longer rest, so all get the same.
HOLD_CYCLES = 8_000_000


def median_us(work: Callable[[], object], runs: int = 25) -> float:
    """L2 is flushed, and the GPU waits while the host queues the work, so Python's overhead is not counted."""
    flush = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    for _ in range(3):
        work()
    torch.cuda.synchronize()
    times = []
    for _ in range(runs):
        begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(HOLD_CYCLES)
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


def kept_bytes(forward: Callable[[], torch.Tensor]) -> int:
    """What a forward pass holds for the backward one, apart from its result."""
    before = torch.cuda.memory_allocated()
    y = forward()
    return int(torch.cuda.memory_allocated() - before - y.nbytes)
