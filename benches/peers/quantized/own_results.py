"""The layers that `moekit bench --json --expert-ids` timed, so that a peer can be timed on the same routing."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from common import GPU_SHAPES, Shape

SHAPES = GPU_SHAPES | {"qwen3.5-35b": Shape(16384, 2048, 512, 256, 8)}
NAME = re.compile(rf"(?:layer|decode)/({'|'.join(map(re.escape, SHAPES))})(?:-prose|-code)?(?:-\d+)?(?:/(.+))?")


class TimedLayer(NamedTuple):
    workload: str
    model: str
    # The format of the weights, which is bf16 if they are dense. It ends in `-fp8` if the activations are FP8 too.
    kind: str
    shape: Shape
    # For each layer that ran in turn, its tokens' choices.
    expert_ids: list[list[int]]


def read(path: str) -> Iterator[TimedLayer]:
    for line in Path(path).read_text(encoding="utf-8").splitlines():
        result = json.loads(line)
        if result["dtype"] != "bf16" or not (match := NAME.fullmatch(result["workload"])):
            continue
        if "expert_ids" not in result:
            raise SystemExit(f"{path} has no routing for {result['workload']}; give `moekit bench` --expert-ids")
        shape, ids = SHAPES[match[1]], result["expert_ids"]
        yield TimedLayer(match[0], match[1], match[2] or "bf16", shape._replace(tokens=len(ids[0]) // shape.top_k), ids)
