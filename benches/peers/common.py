"""What the peers' scripts share: the layer shapes, selection by name, and the output format."""

import json
import sys
from typing import NamedTuple


class Shape(NamedTuple):
    tokens: int
    hidden: int
    width: int
    experts: int
    top_k: int

    @property
    def flops(self) -> int:
        return 6 * self.tokens * self.top_k * self.hidden * self.width


GRANITE = Shape(512, 1024, 512, 32, 8)
LARGE_SHAPES = {
    "fine-7b": Shape(24576, 1536, 256, 128, 8),
    "olmoe": Shape(16384, 2048, 1024, 64, 8),
    "qwen3-30b": Shape(16384, 2048, 768, 128, 8),
    "mixtral": Shape(8192, 4096, 14336, 8, 2),
}
# Shapes that nothing was tuned on.
OTHER_SHAPES = {
    "gpt-oss": Shape(4096, 2880, 2880, 32, 4),
    "qwen3-next": Shape(8192, 2048, 512, 512, 10),
    "olmoe-777": Shape(777, 2048, 1024, 64, 8),
}
GPU_SHAPES = {"granite": GRANITE} | LARGE_SHAPES | OTHER_SHAPES


def selected(workload: str) -> bool:
    """Whether an argument starts this name. With no arguments, everything is selected."""
    return len(sys.argv) == 1 or any(workload.startswith(prefix) for prefix in sys.argv[1:])


def report(workload: str, peer: str, dtype: object, microseconds: float, **more: int) -> None:
    """Prints one JSON line, with the workload names of `moekit bench --json`."""
    names = {"torch.bfloat16": "bf16", "torch.float16": "f16", "torch.float32": "f32", "torch.int32": "i32"}
    line = {
        "workload": workload,
        "peer": peer,
        "dtype": names.get(str(dtype), dtype),
        "median_us": round(microseconds, 1),
    }
    print(json.dumps(line | more), flush=True)
