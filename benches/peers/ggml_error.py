"""Compares what rounding the activations costs in ggml and in moekit, on layer 12 of Granite 3.1 1B and 96 real tokens.

Usage: GGML_LIBRARIES=FOLDER python ggml_error.py FILE.gguf..., with `moekit` on the path.
"""

import ctypes
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray
from safetensors.torch import load_file

from ggml import block, buffer_types, call, tensor

INPUTS = Path(__file__).parents[2] / "tests/fixtures/granite-layer12.safetensors"


def in_ggml(model: str, x: NDArray[np.float32]) -> NDArray[np.float32]:
    stored = {own.name: own for own in gguf.GGUFReader(model).tensors}
    router, *experts = (
        stored[f"blk.12.ffn_{name}.weight"] for name in ("gate_inp", "gate_exps", "up_exps", "down_exps")
    )
    backend, plain, y = call("backend_cpu_init"), buffer_types()[-1], np.empty_like(x)
    weights = [tensor(int(own.tensor_type), own.shape.tolist(), own.data.tobytes(), plain) for own in experts]
    graph, result = block(backend, x.tobytes(), router.data.tobytes(), weights)
    call("backend_graph_compute", backend, graph)
    call("backend_tensor_get", result, ctypes.c_void_p(y.ctypes.data), 0, y.nbytes)
    return y


def in_moekit(model: str, activations: str) -> NDArray[np.float32]:
    with tempfile.TemporaryDirectory() as folder:
        options = ["--layer", "12", "--backend", "cpu", "--dtype", "f32", "--activations", activations]
        files = ["--input", str(INPUTS), "--output", f"{folder}/out"]
        subprocess.run(["moekit", "run", model, *options, *files], check=True, stdout=subprocess.DEVNULL)
        return np.asarray(load_file(f"{folder}/out")["y"])


if __name__ == "__main__":
    print("| File | moekit | its worst token | ggml | its worst token |\n|---|---|---|---|---|")
    for model in sys.argv[1:]:
        exact, cells = in_moekit(model, "float"), [Path(model).stem]
        for y in (in_moekit(model, "int8"), in_ggml(model, load_file(INPUTS)["x"].float().numpy())):
            rows = np.linalg.norm(y - exact, axis=-1) / np.linalg.norm(exact, axis=-1)
            cells += [f"{np.linalg.norm(y - exact) / np.linalg.norm(exact):.2%}", f"{rows.max():.2%}"]
        print(f"| {' | '.join(cells)} |")
