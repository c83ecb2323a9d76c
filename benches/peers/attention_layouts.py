"""The workloads of fused attention: their shapes, and their layouts of blocks."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparse_patterns import WIDTH, layout


class Workload(NamedTuple):
    batch: int
    heads: int
    block: int
    causal: bool
    # `[heads, rows, columns]`, or one head that all share.
    flags: Tensor

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.heads, self.flags.shape[1] * self.block, WIDTH


def tenth(block: int) -> Workload:
    """The layout of the separate sparse ops."""
    return Workload(8, 1, block, False, layout(block, "cpu")[None])


def window(block: int) -> Workload:
    """A causal window of 1024 over 16384 tokens, of which every 4096th is global. Both grow to whole blocks."""
    place = torch.arange(16384 // block)
    is_global, distance = place % (4096 // block) == 0, place[:, None] - place
    flags = (distance >= 0) & ((distance <= 1024 // block) | is_global | is_global[:, None])
    return Workload(1, 8, block, True, flags[None])


def twentieth(block: int) -> Workload:
    """A random 5% of the blocks of 65536 tokens, different in each head."""
    return Workload(1, 8, block, False, torch.rand(8, 65536 // block, 65536 // block) < 0.05)


WORKLOADS = {
    "block-64": (tenth, 64),
    "block-128": (tenth, 128),
    "window-16384": (window, 128),
    "random-65536": (twentieth, 128),
}


def workload(name: str) -> Workload:
    make, block = WORKLOADS[name]
    torch.manual_seed(0)
    return make(block)
