"""Times a plain copy of as many bytes as each permutation and softmax moves: python gpu_copy.py < moekit.jsonl

A short copy never reaches the rate of a long one, so this is the fairer limit for them.
"""

import json
import sys
from functools import partial

import torch

from common import report
from gpu_timing import median_us

if __name__ == "__main__":
    for result in map(json.loads, sys.stdin):
        if result["workload"].startswith(("permute/", "softmax/")):
            source = torch.randn(int(result["bytes"]) // 8, device="cuda")
            time = median_us(partial(torch.empty_like(source).copy_, source))
            report(result["workload"], "copy", result["dtype"], time)
