"""Timing on the GPU's own clock, as `moekit bench` does."""

import statistics
import sys
from collections.abc import Callable

import torch

# The 4 ms of `moekit bench`. A card at its power limit runs faster after a longer rest, so all get the same.
HOLD_CYCLES = 8_000_000


def median_us(work: Callable[[], object], runs: int = 25, before: Callable[[], object] | None = None) -> float:
    """L2 is flushed, and the GPU waits while the host queues the work, so Python's overhead is not counted.

    `before` precedes each timed run, and is not counted either.
    """
    flush = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    for _ in range(3):
        work()
    torch.cuda.synchronize()
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(runs)]
    # Python can take longer over a training step than the rest lasts, so the host gets a head start.
    torch.cuda._sleep(2 * runs * HOLD_CYCLES)
    late = 0
    for begin, end in events:
        torch.cuda._sleep(HOLD_CYCLES)
        if before:
            before()
        flush.zero_()
        begin.record()
        work()
        end.record()
        late += begin.query()
    torch.cuda.synchronize()
    median = statistics.median(float(begin.elapsed_time(end)) for begin, end in events) * 1e3
    if 2 * late > runs:
        print(
            f"{median:.1f} us includes the host's time: the work waits for the GPU, or is slow to queue",
            file=sys.stderr,
        )
    return median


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
