"""Compares moekit on layer 12 of a GGUF file of Granite 3.1 1B with torch on the weights that `gguf` decodes.

Usage: python check_granite_gguf.py FILE.gguf [BACKEND], with `moekit` on the path.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file

INPUTS = Path(__file__).parent / "fixtures/granite-layer12.safetensors"


def main(model: str, backend: str = "cpu") -> None:
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(model).tensors}
    stored = [tensors[f"blk.12.ffn_{name}.weight"] for name in ("gate_inp", "gate_exps", "up_exps", "down_exps")]
    router, gate, up, down = (torch.tensor(gguf.dequantize(own.data, own.tensor_type)).double() for own in stored)
    given = load_file(INPUTS)
    x = given["x"].double().requires_grad_()
    logits, ids = (x @ router.T).topk(8)
    weights = torch.zeros(len(x), len(router), dtype=x.dtype).scatter(1, ids, logits.softmax(1))
    y = ((torch.nn.functional.silu(x @ gate.mT) * (x @ up.mT)) @ down.mT * weights.T[..., None]).sum(0)
    y.backward(given["dy"].double())

    for dtype, tolerance in (("f32", 1e-4), ("bf16", 2e-2)):
        with tempfile.TemporaryDirectory() as folder:
            options = ["--layer", "12", "--backend", backend, "--dtype", dtype, "--input", str(INPUTS)]
            subprocess.run(
                ["moekit", "run", model, *options, "--output", f"{folder}/out"], check=True, capture_output=True
            )
            results = load_file(f"{folder}/out")
        for name, expected in (("y", y), ("dx", x.grad)):
            error = ((results[name] - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
            print(
                f"{stored[1].tensor_type.name} and {stored[3].tensor_type.name}, {dtype}: {name} is within {error:.1e}"
            )
            assert error < tolerance


if __name__ == "__main__":
    main(*sys.argv[1:])
