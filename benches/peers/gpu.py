"""Times PyTorch on the GPU workloads: python gpu.py [PREFIX...]"""

from collections.abc import Callable
from functools import partial

import torch
from torch.sparse import _triton_ops as bsr

from common import GPU_SHAPES, GRANITE, LARGE_SHAPES, report, selected
from gpu_timing import as_graph, kept_bytes, median_us
from replay import TEXTS, replayed
from sparse_patterns import TOKENS, WIDTH, csr_steps, layout
from torch_layer import gradients, layer, random_weights

BF16 = torch.bfloat16
randn = partial(torch.randn, dtype=BF16, device="cuda")


def dense() -> None:
    if selected("dense/8192"):
        left, right = randn(2, 8192, 8192)
        report("dense/8192", "cuBLAS", BF16, median_us(lambda: left @ right.T), flops=2 * 8192**3)
        left, right = left.float(), right.float()
        report("dense/8192", "cuBLAS", torch.float32, median_us(lambda: left @ right.T), flops=2 * 8192**3)


def layers() -> None:
    shapes = {f"layer/{name}": shape for name, shape in GPU_SHAPES.items()}
    for tokens in (1, 16, 128):
        shapes[f"decode/qwen3-30b-{tokens}"] = LARGE_SHAPES["qwen3-30b"]._replace(tokens=tokens)
    shapes |= {f"layer/granite-{text}": GRANITE for text in TEXTS}
    for name, shape in shapes.items():
        if selected(name):
            torch.compiler.reset()
            compiled: Callable[..., torch.Tensor] = torch.compile(layer, dynamic=False)
            x, (router, *experts) = randn(shape.tokens, shape.hidden), random_weights(shape, BF16, "cuda")
            if (text := name.rpartition("-")[2]) in TEXTS:
                x, router = replayed(text, BF16, "cuda")
            work = partial(compiled, x, router, *experts, shape.top_k)
            time = median_us(as_graph(work) if shape.tokens <= 512 else work)
            report(name, "torch.compile", BF16, time, flops=shape.flops)


def training() -> None:
    for name, shape in GPU_SHAPES.items():
        if selected(workload := f"train/{name}"):
            torch.compiler.reset()
            x, gradient = randn(2, shape.tokens, shape.hidden)
            inputs = [tensor.clone().requires_grad_() for tensor in (x, *random_weights(shape, BF16, "cuda"))]
            compiled: Callable[..., torch.Tensor] = torch.compile(layer, dynamic=False)
            time = median_us(partial(gradients, compiled, inputs, shape.top_k, gradient))
            kept = kept_bytes(partial(compiled, *inputs, shape.top_k))
            report(workload, "torch.compile", BF16, time, flops=3 * shape.flops, kept_bytes=kept)


def grouped_matmuls() -> None:
    for name, (tokens, hidden, width, experts, top_k) in LARGE_SHAPES.items():
        for projection, inputs, outputs in (("up", hidden, 2 * width), ("down", width, hidden)):
            ids = torch.randn(tokens, experts, device="cuda").topk(top_k).indices.flatten()
            ends = torch.bincount(ids, minlength=experts).cumsum(0).int()
            x, gradient, weights = randn(len(ids), inputs), randn(len(ids), outputs), randn(experts, outputs, inputs)
            steps = {
                "forward": (x, weights.mT),
                "input-gradient": (gradient, weights),
                "weight-gradient": (gradient.T, x),
            }
            for step, operands in steps.items():
                if selected(workload := f"gmm/{name}-{projection}/{step}"):
                    time = median_us(partial(torch._grouped_mm, *operands, ends))
                    report(workload, "torch grouped_mm", BF16, time, flops=2 * len(ids) * inputs * outputs)


def csr() -> None:
    for workload, work in csr_steps("cuda"):
        if selected(workload):
            peer = "torch" if workload.startswith("softmax") else "cuSPARSE"
            report(workload, peer, torch.float32, median_us(work))


def blocks(block: int) -> None:
    flags, (queries, keys, values) = layout(block, "cuda"), randn(3, 8, TOKENS, WIDTH)
    mask = flags.repeat_interleave(block, 0).repeat_interleave(block, 1)
    matrix = ((randn(8, TOKENS, TOKENS).abs() + 0.1) * mask).to_sparse_bsr(block)
    steps = {
        "spmm": partial(bsr.bsr_dense_mm, matrix, values),
        "sddmm": partial(bsr.sampled_addmm, matrix, queries, keys.mT, beta=0),
        "softmax": partial(bsr.bsr_softmax, matrix),
    }
    for step, work in steps.items():
        if selected(workload := f"{step}/block-{block}"):
            report(workload, "torch Triton BSR", BF16, median_us(work))


if __name__ == "__main__":
    torch.manual_seed(0)
    dense()
    layers()
    training()
    grouped_matmuls()
    csr()
    for size in (32, 64, 128):
        blocks(size)
