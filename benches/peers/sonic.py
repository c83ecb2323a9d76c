"""Times SonicMoE on the GPU's layers: python sonic.py [PREFIX...]

It needs a Hopper card, and sonic-moe==0.1.2.post1 with quack-kernels==0.3.11 and nvidia-cutlass-dsl==4.4.2.
With SONIC_TILE set to 0, 1 or 2 it takes that tile alone, so that several processes can share the compiling.
"""

import os
from collections.abc import Callable
from functools import partial

import torch
from quack import gemm_config
from torch import Tensor

from common import GPU_SHAPES, report, selected
from gpu_timing import kept_bytes, median_us
from torch_layer import gradients, random_weights

BF16 = torch.bfloat16
# Rows, columns and ping-pong. The full search compiles for many minutes; these are its authors' tiles for Hopper.
TILES = [(128, 256, False), (128, 192, True), (128, 128, True)]


def narrow_the_search() -> None:
    """SonicMoE reads the list when it is imported."""
    listed = gemm_config._get_sm90_configs
    tiles = [TILES[int(os.environ["SONIC_TILE"])]] if "SONIC_TILE" in os.environ else TILES
    gemm_config._get_sm90_configs = lambda *arguments: [
        config
        for config in listed(*arguments)
        if (config.tile_m, config.tile_n, config.pingpong) in tiles and config.cluster_m == 2 and not config.swap_ab
    ]


def layer(x: Tensor, router: Tensor, gate_up: Tensor, down: Tensor, top_k: int) -> Tensor:
    from sonicmoe import moe_TC_softmax_topk_layer

    experts = gate_up.permute(1, 2, 0), None, down.permute(1, 2, 0), None
    outputs = moe_TC_softmax_topk_layer(x, router, *experts, top_k, 0, is_inference_mode_enabled=not x.requires_grad)
    y: Tensor = outputs[0]
    return y


def layers() -> None:
    run: Callable[..., Tensor] = layer
    for name, shape in GPU_SHAPES.items():
        forward, train = f"layer/{name}", f"train/{name}"
        if not selected(forward) and not selected(train):
            continue
        x, gradient = torch.randn(2, shape.tokens, shape.hidden, dtype=BF16, device="cuda")
        inputs = [x.clone(), *random_weights(shape, BF16, "cuda")]
        if selected(forward):
            report(forward, "SonicMoE", BF16, median_us(partial(run, *inputs, shape.top_k)), flops=shape.flops)
        if selected(train):
            inputs = [tensor.requires_grad_() for tensor in inputs]
            time = median_us(partial(gradients, layer, inputs, shape.top_k, gradient))
            kept = kept_bytes(partial(run, *inputs, shape.top_k))
            report(train, "SonicMoE", BF16, time, flops=3 * shape.flops, kept_bytes=kept)


if __name__ == "__main__":
    torch.manual_seed(0)
    narrow_the_search()
    layers()
