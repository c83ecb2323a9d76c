"""The loop that checks and times a driver's cases."""

import os
import sys
import traceback
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from common import report
from gpu_timing import as_graph, median_us
from weights import BF16

# A peer that quantises its activations is up to 5% from the dequantised result.
MAX_ERROR = 0.08


class Work(NamedTuple):
    run: Callable[[], Tensor]
    # The relative error of a result.
    error: Callable[[Tensor], float]
    # What changes the inputs between timed runs.
    before: Callable[[], object] | None = None


class Case(NamedTuple):
    workload: str
    peer: str
    build: Callable[[], Work]
    is_graph: bool = False


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def relative_error(result: Tensor, expected: Tensor) -> float:
    return float((result.float() - expected).norm() / expected.norm())


def measure(case: Case) -> None:
    work = case.build()
    error = work.error(work.run())
    if not error < MAX_ERROR:
        raise ValueError(f"the result has a relative error of {error:.2g}")
    time = median_us(as_graph(work.run) if case.is_graph else work.run, before=work.before)
    report(case.workload, case.peer, BF16, time)


def attempt(case: Case, step: Callable[[Case], object]) -> bool:
    try:
        step(case)
        torch.cuda.synchronize()
    except Exception:
        print(f"{case.peer} failed on {case.workload}:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
        return False
    return True


def time_all(cases: Iterable[Case]) -> None:
    """Compiles every case, waits for a line from run.py, and then has the GPU alone."""
    wanted = list(cases)
    built = [case for case in wanted if attempt(case, lambda case: case.build().run())]
    torch.cuda.empty_cache()
    print("READY", flush=True)
    sys.stdin.readline()
    timed = [case for case in built if attempt(case, measure)]
    # The peers take seconds to shut down, while the next one waits.
    os._exit(int(len(timed) < len(wanted)))
