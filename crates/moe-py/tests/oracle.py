"""Plain torch versions of the ops, and a comparison of results and gradients with them."""

import torch
from torch.nn import functional

# Of the largest expected value: a few roundings to the dtype, or the error of a short sum in float32.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
FLOATS = list(TOLERANCE)


def assert_near(actual, expected, dtype=torch.float32):
    scale = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=TOLERANCE[dtype] * scale)


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_agrees(ours, plain, *tensors):
    """Runs `plain` in float64, and sends one random gradient through both."""
    dtype = max((tensor.dtype for tensor in tensors), key=TOLERANCE.get)
    given = [tensor.detach().requires_grad_() for tensor in tensors]
    wide = [tensor.detach().double().requires_grad_() for tensor in tensors]
    actual, expected = ours(*given), plain(*wide)
    assert_near(actual, expected, dtype)
    gradient = torch.randn_like(actual)
    pairs = torch.autograd.grad(actual, given, gradient), torch.autograd.grad(expected, wide, gradient.double())
    for found, wanted in zip(*pairs, strict=True):
        assert_near(found, wanted, dtype)


def random_ids(tokens, experts, top_k):
    return torch.rand(tokens, experts).topk(top_k).indices


def activate(name, values):
    plain = {
        "gelu": functional.gelu,
        "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
        "relu": functional.relu,
        "relu_squared": lambda x: functional.relu(x) ** 2,
    }
    if name in plain:
        return plain[name](values)
    gate, up = values.chunk(2, -1)
    if name == "clamped_swiglu":
        gate = gate.clamp(max=7)
        return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)
    return {"swiglu": functional.silu, "geglu": plain["gelu"], "geglu_tanh": plain["gelu_tanh"]}[name](gate) * up


def experts(x, weights, ids, gate_up, down, activation="swiglu", gate_up_bias=None, down_bias=None):
    out = torch.zeros_like(x)
    for expert in range(len(down)):
        inner = functional.linear(x, gate_up[expert], None if gate_up_bias is None else gate_up_bias[expert])
        rows = functional.linear(
            activate(activation, inner), down[expert], None if down_bias is None else down_bias[expert]
        )
        out = out + rows * (weights * (ids == expert)).sum(1, keepdim=True)
    return out


def grouped_matmul(x, weights, sizes, offset=0, outside=None):
    out = x.new_zeros(len(x), weights.shape[1]) if outside is None else outside
    ends, rows = sizes.cumsum(0), torch.arange(len(x))[:, None]
    for group, matrix in enumerate(weights, offset):
        out = torch.where((rows >= ends[group] - sizes[group]) & (rows < ends[group]), x @ matrix.T, out)
    return out
