"""Times ggml on the CPU's decoding workloads: GGML_LIBRARIES=FOLDER python ggml.py [PREFIX...]

FOLDER holds ggml's shared libraries, built with GGML_NATIVE. The graph is that of llama.cpp's MoE block.
"""

import ctypes
import itertools
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from ctypes import c_bool, c_char_p, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np

from common import GRANITE, report, selected

TYPES = (
    {"bf16": 30, "mxfp4": 39, "q4_0": 2, "q4_1": 3, "q5_0": 6, "q5_1": 7, "q8_0": 8}
    | {"q2_k": 10, "q3_k": 11, "q4_k": 12, "q5_k": 13, "q6_k": 14, "iq4_nl": 20, "iq4_xs": 23}
    | {"iq1_s": 19, "iq1_m": 29, "iq2_xxs": 16, "iq2_xs": 17, "iq2_s": 22, "iq3_xxs": 18, "iq3_s": 21}
)
F32, I32 = 0, 26
# As in `moekit bench`: layers take turns until their weights pass the first, or they hold the second.
ROTATED_BYTES, MAX_HELD_BYTES = 600 << 20, 2 << 30

for library in ("ggml-base", "ggml-cpu"):
    LIBRARY = ctypes.CDLL(str(Path(os.environ["GGML_LIBRARIES"]) / f"lib{library}.so"), ctypes.RTLD_GLOBAL)


class Settings(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("memory", c_void_p), ("allocates_nothing", c_bool))


def call(name: str, *arguments: object) -> c_void_p:
    """Calls a function of ggml. Integers go as 64 bits, and the result is taken as a pointer."""
    function = getattr(LIBRARY, f"ggml_{name}")
    function.restype = c_void_p
    return c_void_p(function(*(c_int64(value) if isinstance(value, int) else value for value in arguments)))


def new_context() -> c_void_p:
    return call("init", Settings(1 << 20, None, True))


def buffer_types() -> list[c_void_p]:
    """The one that repacks weights, which llama.cpp prefers where it can be used, and the plain one."""
    registry = call("backend_cpu_reg")
    address = call("backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts")
    extras = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address.value or 0)
    kinds = [call("backend_cpu_buffer_type")]
    listed = extras(call("backend_reg_dev_get", registry, 0))
    for index in range(8):
        if not listed[index]:
            break
        if b"REPACK" in (ctypes.cast(call("backend_buft_name", c_void_p(listed[index])), c_char_p).value or b""):
            kinds.insert(0, c_void_p(listed[index]))
    return kinds


def random_bytes(kind: int, columns: int, rows: int, spread: float = 0.02) -> bytes:
    """Quantised rows repeat, since the codebook formats take long to search."""
    distinct = rows if kind == F32 else 32
    values = np.random.normal(0, spread, (distinct, columns)).astype(np.float32)
    out, importance = ctypes.create_string_buffer(values.nbytes), np.ones(columns, np.float32)
    source, weights = c_void_p(values.ctypes.data), c_void_p(importance.ctypes.data)
    size = call("quantize_chunk", kind, source, out, 0, distinct, columns, weights)
    return out.raw[: size.value] * (rows // distinct)


def can_multiply(backend: c_void_p, kind: int, buffer_type: c_void_p) -> bool:
    """Whether ggml has a kernel for experts of this kind in such a buffer."""
    context = new_context()
    weights = call("new_tensor_3d", context, kind, 256, 32, 2)
    call("backend_alloc_ctx_tensors_from_buft", context, buffer_type)
    rows, ids = call("new_tensor_3d", context, F32, 256, 1, 1), call("new_tensor_2d", context, I32, 1, 1)
    return bool((call("backend_supports_op", backend, call("mul_mat_id", context, weights, rows, ids)).value or 0) & 1)


def tensor(kind: int, shape: tuple[int, int, int], data: bytes, buffer_type: c_void_p) -> c_void_p:
    context = new_context()
    result = call("new_tensor_3d", context, kind, *shape)
    call("backend_alloc_ctx_tensors_from_buft", context, buffer_type)
    call("backend_tensor_set", result, data, 0, len(data))
    return result


def block(backend: c_void_p, x_bytes: bytes, router_bytes: bytes, weights: list[c_void_p]) -> tuple[c_void_p, c_void_p]:
    """The graph of a block on these f32 tokens, and its result."""
    hidden, experts, top_k = GRANITE.hidden, GRANITE.experts, GRANITE.top_k
    plain, context, (gate, up, down) = buffer_types()[-1], new_context(), weights
    tokens = len(x_bytes) // (4 * hidden)

    def op(name: str, *arguments: object) -> c_void_p:
        return call(name, context, *arguments)

    x = tensor(F32, (hidden, tokens, 1), x_bytes, plain)
    router = tensor(F32, (hidden, experts, 1), router_bytes, plain)
    scores = op("soft_max", op("mul_mat", router, x))
    ids = op("argsort_top_k", scores, top_k)
    chosen = op("reshape_2d", op("get_rows", op("reshape_3d", scores, 1, experts, tokens), ids), top_k, tokens)
    chosen = op("reshape_3d", op("div", chosen, op("sum_rows", chosen)), 1, top_k, tokens)
    rows = op("reshape_3d", x, hidden, 1, tokens)
    activated = op("swiglu_split", op("mul_mat_id", gate, rows, ids), op("mul_mat_id", up, rows, ids))
    results = op("mul", op("mul_mat_id", down, activated, ids), chosen)
    y, *others = (op("view_2d", results, hidden, tokens, 4 * hidden * top_k, 4 * hidden * k) for k in range(top_k))
    for other in others:
        y = op("add", y, other)
    graph = op("new_graph")
    call("build_forward_expand", graph, y)
    call("backend_alloc_ctx_tensors", context, backend)
    return graph, y


def layer(backend: c_void_p, tokens: int, weights: list[c_void_p]) -> Callable[[], object]:
    x, router = random_bytes(F32, GRANITE.hidden, tokens, 1.0), random_bytes(F32, GRANITE.hidden, GRANITE.experts)
    graph, _ = block(backend, x, router, weights)
    return lambda: call("backend_graph_compute", backend, graph)


def median_us(backend: c_void_p, tokens: int, kind: int, buffer_type: c_void_p) -> float:
    hidden, width, experts = GRANITE.hidden, GRANITE.width, GRANITE.experts
    shapes = [(hidden, width, experts), (hidden, width, experts), (width, hidden, experts)]
    data = [random_bytes(kind, columns, rows) * experts for columns, rows, _ in shapes]
    held = sum(map(len, data))
    touched = held * min(experts, tokens * GRANITE.top_k) // experts
    layers = [
        layer(backend, tokens, [tensor(kind, shape, own, buffer_type) for shape, own in zip(shapes, data, strict=True)])
        for _ in range(min(-(-ROTATED_BYTES // touched), MAX_HELD_BYTES // held))
    ]
    times = []
    for run in layers * 4:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times[len(layers) :]) * 1e6


def fastest_us(tokens: int, kind: int) -> float:
    # Or it would log each tensor that it repacks.
    silence = ctypes.CFUNCTYPE(None, ctypes.c_int, c_char_p, c_void_p)(lambda *_: None)
    call("log_set", silence, None)
    cpu = call("backend_cpu_init")
    call("backend_cpu_set_n_threads", cpu, len(os.sched_getaffinity(0)))
    *repacking, plain = buffer_types()
    usable = [own for own in repacking if can_multiply(cpu, kind, own)]
    return min(median_us(cpu, tokens, kind, own) for own in [*usable, plain])


if __name__ == "__main__":
    for (name, kind), tokens in itertools.product(TYPES.items(), (1, 16, 512)):
        # ggml always rounds the activations of quantised weights, so one time serves both of our modes.
        ends = [""] if name == "bf16" else [f"/{name}", f"/{name}-int8"]
        workloads = [workload for end in ends if selected(workload := f"decode/granite-{tokens}{end}")]
        if workloads:
            # The weights are freed with the process.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                microseconds = pool.submit(fastest_us, tokens, kind).result()
            for workload in workloads:
                report(workload, "ggml", "bf16", microseconds)
