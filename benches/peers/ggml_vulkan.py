"""Times ggml's Vulkan back end on the GPU's decoding workloads: GGML_LIBRARIES=FOLDER python ggml_vulkan.py [PREFIX...]

FOLDER holds ggml's shared libraries, as conda-forge's llama.cpp has them. ggml has no timer on the device, so one graph
chains several blocks, each with weights of its own. That hides the submission, and keeps weights out of the cache.
"""

import ctypes
import os
import statistics
import time
from ctypes import c_bool, c_char_p, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from common import LARGE_SHAPES, report, selected
from ggml import F32, TYPES, call, new_context, random_bytes, tensor

Floats = NDArray[np.float32]

NAME, FORMATS, TOKEN_COUNTS = "qwen3-30b", ("q4_k", "q4_0", "mxfp4", "q8_0"), (1, 16, 128, 512)
_, HIDDEN, WIDTH, EXPERTS, TOP_K = LARGE_SHAPES[NAME]
# The columns and the rows of an expert's gate, up and down.
PROJECTIONS = ((HIDDEN, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN))
BLOCKS, SECONDS = 8, 0.6
# ggml may round activations to int8, and accumulate in f16. A wrong expert or weight is off by far more.
CHECKED_TOKENS, TOLERANCE = 3, 5e-2


class TypeTraits(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("block", c_int64),
        ("interleave", c_int64),
        ("block_bytes", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, c_char_p, c_void_p, c_int64)),
    )


def open_backend() -> c_void_p:
    initialize = ctypes.CDLL(str(Path(os.environ["GGML_LIBRARIES"]) / "libggml-vulkan.so")).ggml_backend_vk_init
    initialize.restype = c_void_p
    return c_void_p(initialize(c_size_t(0)))


def add_block(context: c_void_p, graph: c_void_p, x: c_void_p, tokens: int, weights: list[c_void_p]) -> c_void_p:
    """Adds a block and its residual. The Vulkan back end fuses ops only if they come in llama.cpp's exact order."""

    def op(name: str, *arguments: object) -> c_void_p:
        return call(name, context, *arguments)

    def in_order(node: c_void_p) -> c_void_p:
        call("build_forward_expand", graph, node)
        return node

    router, gate, up, down = weights
    scores = op("soft_max", op("mul_mat", router, x))
    ids = op("argsort_top_k", scores, TOP_K)
    chosen = op("reshape_2d", op("get_rows", op("reshape_3d", scores, 1, EXPERTS, tokens), ids), TOP_K, tokens)
    total = op("clamp", op("sum_rows", chosen), ctypes.c_float(2**-14), ctypes.c_float(np.inf))
    chosen = in_order(op("reshape_3d", op("div", chosen, total), 1, TOP_K, tokens))
    rows = op("reshape_3d", x, HIDDEN, 1, tokens)
    activated = op("swiglu_split", op("mul_mat_id", gate, rows, ids), op("mul_mat_id", up, rows, ids))
    results = op("mul", op("mul_mat_id", down, activated, ids), chosen)
    row_bytes = 4 * HIDDEN
    y, *others = (
        in_order(op("view_2d", results, HIDDEN, tokens, row_bytes * TOP_K, row_bytes * k)) for k in range(TOP_K)
    )
    for other in (*others, x):
        y = op("add", y, other)
    return in_order(y)


def dequantize(kind: int, data: bytes, shape: tuple[int, int]) -> Floats:
    values = np.empty(shape[::-1], np.float32)
    TypeTraits.from_address(call("get_type_traits", kind).value or 0).to_float(data, values.ctypes.data, values.size)
    return values


def check(x: Floats, y: Floats, router: Floats, kind: int, experts: list[list[bytes]]) -> None:
    """Compares a block's output with NumPy's, on the tokens whose choice of experts is furthest from a tie."""
    logits = x @ router.T
    ranked = np.sort(logits)
    for token in np.argsort(ranked[:, -TOP_K - 1] - ranked[:, -TOP_K])[:CHECKED_TOKENS]:
        ids, expected = np.argsort(logits[token])[-TOP_K:], np.zeros(HIDDEN)
        scores = np.exp(logits[token, ids])
        for expert, weight in zip(ids, scores / scores.sum(), strict=True):
            gate, up, down = (dequantize(kind, *both) for both in zip(experts[expert], PROJECTIONS, strict=True))
            gates = gate @ x[token]
            expected += weight * (down @ (gates / (1 + np.exp(-gates)) * (up @ x[token])))
        error = np.linalg.norm(y[token] - expected) / np.linalg.norm(expected)
        if not error <= TOLERANCE:
            raise SystemExit(f"token {token} of {len(x)} differs from NumPy's by {error:.1e}, above {TOLERANCE}")


def time_format(backend: c_void_p, kind: int, workloads: dict[int, str]) -> None:
    memory = call("backend_get_default_buffer_type", backend)
    experts = [[random_bytes(kind, *shape) for shape in PROJECTIONS] for _ in range(EXPERTS)]
    stacks = [b"".join(stack) for stack in zip(*experts, strict=True)]
    routers = np.random.normal(0, 0.02, (BLOCKS, EXPERTS, HIDDEN)).astype(np.float32)
    blocks = [
        [tensor(F32, (HIDDEN, EXPERTS, 1), router.tobytes(), memory)]
        + [tensor(kind, (*shape, EXPERTS), stack, memory) for shape, stack in zip(PROJECTIONS, stacks, strict=True)]
        for router in routers
    ]
    for tokens, workload in workloads.items():
        context, x = new_context(), np.random.normal(0, 1, (tokens, HIDDEN)).astype(np.float32)
        graph, states = call("new_graph", context), [tensor(F32, (HIDDEN, tokens, 1), x.tobytes(), memory)]
        for weights in blocks:
            states.append(add_block(context, graph, states[-1], tokens, weights))
        buffer, first = call("backend_alloc_ctx_tensors", context, backend), np.empty_like(x)
        call("backend_graph_compute", backend, graph)
        call("backend_tensor_get", states[1], c_void_p(first.ctypes.data), 0, first.nbytes)
        check(x, first - x, routers[0], kind, experts)

        times: list[float] = []
        while len(times) < 10 or sum(times) < SECONDS:
            start = time.perf_counter()
            call("backend_graph_compute", backend, graph)
            times.append(time.perf_counter() - start)
        # The first half brings the clocks up.
        report(workload, "ggml Vulkan", "bf16", statistics.median(times[len(times) // 2 :]) * 1e6 / BLOCKS)
        call("backend_buffer_free", buffer)


if __name__ == "__main__":
    vulkan = open_backend()
    for name in FORMATS:
        wanted = {tokens: own for tokens in TOKEN_COUNTS if selected(own := f"decode/{NAME}-{tokens}/{name}")}
        if wanted:
            time_format(vulkan, TYPES[name], wanted)
