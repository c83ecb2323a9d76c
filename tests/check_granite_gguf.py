"""Compares moekit on every layer of a GGUF file of Granite 3.1 1B with torch on the weights that `gguf` decodes.

Usage: python check_granite_gguf.py FILE.gguf [BACKEND], with `moekit` on the path.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file, save_file

INPUTS = Path(__file__).parent / "fixtures/granite-layer12.safetensors"
TOLERANCES = {"f32": 1e-4, "bf16": 2e-2}
TOP_K = 8
# A token whose last choice leads the next by less may be routed either way.
LEAST_LEAD = 1e-3


def expected_results(weights: list[torch.Tensor], x: torch.Tensor, dy: torch.Tensor) -> dict[str, torch.Tensor]:
    router, gate, up, down = weights
    x = x.double().requires_grad_()
    logits, ids = (x @ router.double().T).topk(TOP_K)
    shares, y = logits.softmax(1), torch.zeros_like(x)
    for expert in range(len(router)):
        tokens, choices = torch.where(ids == expert)
        inner = torch.nn.functional.silu(x[tokens] @ gate[expert].double().T) * (x[tokens] @ up[expert].double().T)
        y = y.index_add(0, tokens, inner @ down[expert].double().T * shares[tokens, choices, None])
    (dx,) = torch.autograd.grad(y, x, dy.double())
    return {"y": y.detach(), "dx": dx}


def main(model: str, backend: str = "cpu") -> None:
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(model).tensors}
    layers = sum(name.endswith("ffn_gate_inp.weight") for name in tensors)
    # Both dtypes hold these values exactly, so that both runs route alike.
    given = {name: own.bfloat16().float() for name, own in load_file(INPUTS).items() if name in ("x", "dy")}
    worst = {(dtype, name): 0.0 for dtype in TOLERANCES for name in ("y", "dx")}
    kinds: set[str] = set()
    for layer in range(layers):
        names = ("gate_inp", "gate_exps", "up_exps", "down_exps")
        stored = [tensors[f"blk.{layer}.ffn_{name}.weight"] for name in names]
        kinds.update(own.tensor_type.name for own in stored[1:])
        weights = [torch.tensor(gguf.dequantize(own.data, own.tensor_type)) for own in stored]
        best = (given["x"] @ weights[0].T).topk(TOP_K + 1).values
        inputs = {name: own[best[:, -2] - best[:, -1] > LEAST_LEAD] for name, own in given.items()}
        expected = expected_results(weights, inputs["x"], inputs["dy"])
        for dtype, tolerance in TOLERANCES.items():
            with tempfile.TemporaryDirectory() as folder:
                save_file(inputs, f"{folder}/in")
                options = ["--layer", str(layer), "--backend", backend, "--dtype", dtype]
                files = ["--input", f"{folder}/in", "--output", f"{folder}/out"]
                subprocess.run(["moekit", "run", model, *options, *files], check=True, stdout=subprocess.DEVNULL)
                results = load_file(f"{folder}/out")
            for name, values in expected.items():
                error = ((results[name] - values).norm(dim=1) / values.norm(dim=1)).max().item()
                assert error < tolerance, f"layer {layer}, {dtype}: {name} is off by {error:.1e}"
                worst[dtype, name] = max(worst[dtype, name], error)
    assert layers > 0
    print(f"{layers} layers of {', '.join(sorted(kinds))}")
    for (dtype, name), error in worst.items():
        print(f"{dtype}: {name} is within {error:.1e}")


if __name__ == "__main__":
    main(*sys.argv[1:])
