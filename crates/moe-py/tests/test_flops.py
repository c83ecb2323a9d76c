"""`FlopCounterMode` counts our ops as it counts torch's matmuls that do the same work."""

import itertools

import pytest
import torch
from oracle import random_ids
from torch.utils.flop_counter import FlopCounterMode

import moekit
from moekit.compat import megablox
from moekit.compat.xformers import masked_matmul


def flops(function):
    """Those of the forward pass, and those of the backward pass."""
    with FlopCounterMode(display=False) as counter:
        out = function()
        forward = counter.get_total_flops()
        if out.requires_grad:
            out.sum().backward()
    return forward, counter.get_total_flops() - forward


@pytest.mark.parametrize("trained", list(itertools.product([False, True], repeat=3)))
def test_experts(trained):
    shapes = [(5, 16), (4, 24, 16), (4, 16, 12)]
    x, gate_up, down = (torch.randn(shape, requires_grad=flag) for shape, flag in zip(shapes, trained, strict=True))
    ours = flops(lambda: moekit.experts(x, torch.rand(5, 2), random_ids(5, 4, 2), gate_up, down))
    assert ours == flops(lambda: (x.repeat(2, 1) @ gate_up[0].T)[:, :12] @ down[0].T)


def test_the_module_counts_its_router_too():
    module, x = moekit.MoE(16, 8, 4, 2), torch.randn(5, 16, requires_grad=True)
    forward = 2 * 5 * 16 * 4 + 6 * 5 * 2 * 16 * 8
    assert flops(lambda: module(x)) == (forward, 2 * forward)


def test_grouped_matmuls():
    x, weights = torch.randn(9, 16, requires_grad=True), torch.randn(2, 8, 16, requires_grad=True)
    sizes = torch.tensor([4, 5])
    assert flops(lambda: moekit.grouped_matmul(x, weights, sizes)) == flops(lambda: x @ weights[0].T)
    assert flops(lambda: megablox.gmm(x, weights.mT, sizes)) == flops(lambda: x @ weights[0].T)
    assert flops(lambda: megablox.tgmm(x.T, x[:, :8], sizes)) == flops(lambda: x.T @ x[:, :8])


def test_sparse_products_count_their_entries(pair):
    sparse, dense = pair
    *batch, rows, columns = dense.shape
    shapes = [(rows, 16), (16, columns), (columns, 32)]
    q, k, v = (torch.randn(*batch, *shape, requires_grad=True) for shape in shapes)
    forward = 2 * sparse.values().numel() * (16 + 32)
    assert flops(lambda: masked_matmul(q, k, sparse) @ v) == (forward, 2 * forward)


def test_a_module_with_a_sparse_argument(pair):
    """The counter hooks the gradients of each module's arguments and results."""
    sparse, dense = pair
    v = torch.randn(*dense.shape[:-2], dense.shape[-1], 16)
    forward = 2 * sparse.requires_grad_().values().numel() * 16
    assert flops(lambda: torch.nn.Softmax(-1)(2 * sparse) @ v) == (forward, forward)
