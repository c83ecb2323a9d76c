import contextlib

import oracle
import pytest
import torch
from oracle import FLOATS, assert_agrees, assert_near, random_ids

import moekit

GATED = ["swiglu", "geglu", "geglu_tanh", "clamped_swiglu"]
PLAIN = ["gelu", "gelu_tanh", "relu", "relu_squared"]


def layer(tokens=37, dtype=torch.float32, gated=True):
    """`x`, `weights`, `gate_up` and `down` for six experts, of which a token has two."""
    shapes = [(tokens, 64), (tokens, 2), (6, 80 if gated else 40, 64), (6, 64, 40)]
    return [(torch.randn(shape) / (8 if len(shape) == 3 else 1)).to(dtype) for shape in shapes]


def assert_experts_agree(ids, *tensors):
    def through(function):
        return lambda x, weights, *rest: function(x, weights, ids, *rest)

    assert_agrees(through(moekit.experts), through(oracle.experts), *tensors)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("tokens", [0, 1, 37, 300])
def test_experts(dtype, tokens):
    assert_experts_agree(random_ids(tokens, 6, 2), *layer(tokens, dtype))


@pytest.mark.parametrize("activation", GATED + PLAIN)
def test_activations_with_biases(activation):
    ids, tensors = random_ids(37, 6, 2).int(), layer(gated=activation in GATED)

    def through(function):
        return lambda x, weights, gate_up, down, first, second: function(
            x, weights, ids, gate_up, down, activation=activation, gate_up_bias=first, down_bias=second
        )

    assert_agrees(
        through(moekit.experts),
        through(oracle.experts),
        *tensors,
        torch.randn(tensors[2].shape[:2]),
        torch.randn(6, 64),
    )


def test_ids_out_of_range_add_nothing():
    ids = random_ids(37, 6, 2)
    ids[3, 0], ids[4, 1], ids[5, 0] = -1, 6, (1 << 32) + 1
    assert_experts_agree(ids, *layer())


def test_strided_and_expanded_inputs():
    x, weights, gate_up, down = layer()
    ids = random_ids(37, 6, 4)[:, ::2]
    assert_experts_agree(
        ids, x.T.contiguous().T, weights[:1].expand(37, 2), gate_up.mT.contiguous().mT, down[:1].expand(6, -1, -1)
    )


def test_an_expanded_gradient_through_frozen_experts():
    x, weights, *rest = layer()
    ids, x = random_ids(37, 6, 2), x.requires_grad_()
    results = (run(x, weights, ids, *rest) for run in (moekit.experts, oracle.experts))
    assert_near(*(torch.autograd.grad(y.sum(), x)[0] for y in results))


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalize", [False, True])
def test_top_k(score, renormalize):
    def plain(logits):
        best = (logits.softmax(1) if score == "softmax" else logits.sigmoid()).topk(3).values
        return 2.5 * (best / best.sum(1, keepdim=True) if renormalize else best)

    def ours(logits):
        return moekit.top_k(logits, 3, score=score, renormalize=renormalize, scale=2.5)

    logits = torch.randn(20, 11)
    assert torch.equal(ours(logits)[1], logits.topk(3).indices.int())
    assert_agrees(lambda logits: ours(logits)[0], plain, logits)


def test_top_k_with_a_bias_and_groups():
    logits, bias = torch.tensor([[3.0, 0.0, 2.0, 1.0]]), torch.tensor([0.0, 0.0, 0.0, 1.0])
    weights, ids = moekit.top_k(logits, 2, score="sigmoid", bias=bias, groups=2, kept_groups=1)
    assert ids.tolist() == [[3, 2]]
    assert_near(weights, torch.tensor([[1.0, 2.0]]).sigmoid())


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("offset", [None, 1])
def test_grouped_matmul(dtype, offset):
    sizes, count = torch.tensor([17, 0, 40, 9]), 2 if offset else 4

    def plain(x, weights, bias):
        with_ones = torch.nn.functional.pad(x, (0, 1), value=1)
        return oracle.grouped_matmul(with_ones, torch.cat([weights, bias[..., None]], 2), sizes, offset or 0)

    assert_agrees(
        lambda x, weights, bias: moekit.grouped_matmul(x, weights, sizes, bias=bias, group_offset=offset),
        plain,
        *(torch.randn(shape, dtype=dtype) for shape in [(70, 24), (count, 33, 24), (count, 33)]),
    )


def test_the_module_routes_and_learns():
    module, x = moekit.MoE(32, 48, 4, 2, renormalize=True), torch.randn(3, 20, 32)
    best = (x.flatten(0, 1) @ module.router.T).topk(2)
    expected = oracle.experts(x.flatten(0, 1), best.values.softmax(1), best.indices, module.gate_up, module.down)
    assert_near(module(x), expected.view_as(x))
    gradients = (torch.autograd.grad(y.square().sum(), module.router)[0] for y in (module(x), expected))
    assert_near(*gradients)

    optimiser, losses = torch.optim.Adam(module.parameters(), 0.02), []
    for _ in range(20):
        optimiser.zero_grad()
        losses.append((module(x) - x).square().mean())
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] / 2


def test_autocast(device):
    module = moekit.MoE(32, 48, 4, 2)
    with torch.autocast(device.type, torch.bfloat16):
        y = module(torch.randn(9, 32))
    y.sum().backward()
    assert (y.dtype, module.down.grad.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("x", lambda x: x[0]),
        ("x", lambda x: x.double()),
        ("ids", lambda ids: ids.float()),
        ("weights", lambda weights: weights[:5]),
        ("gate_up", lambda gate_up: gate_up[:, :79]),
        ("down", lambda down: down[0]),
        ("weights", lambda weights: weights.double()),
        ("down", lambda down: down.to_sparse()),
        ("down", lambda down: down.to("meta")),
        ("activation", lambda _: "tanh"),
    ],
)
def test_bad_arguments_are_named(name, spoil):
    arguments = dict(
        zip(["x", "weights", "gate_up", "down"], layer(), strict=True), ids=random_ids(37, 6, 2), activation="swiglu"
    )
    with pytest.raises(ValueError, match=name):
        moekit.experts(**{**arguments, name: spoil(arguments[name])})


def test_bad_settings_are_named():
    x, weights = torch.ones(4, 8), torch.ones(2, 3, 8)
    with pytest.raises(ValueError, match="`k` is 9"):
        moekit.top_k(x, 9)
    with pytest.raises(ValueError, match="sizes` is list"):
        moekit.grouped_matmul(x, weights, [2, 2])
    with pytest.raises(ValueError, match="dtype`.*float64"):
        moekit.grouped_matmul(x, weights, torch.tensor([2, 2]), out_dtype=torch.float64)


def test_a_view_of_freed_storage_is_refused():
    logits = torch.ones(5, 8)[1:]
    logits.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="`logits`: a tensor has no memory"):
        moekit.top_k(logits, 2)


def test_derivatives_that_we_lack_are_errors():
    logits = torch.randn(4, 8, requires_grad=True)
    with pytest.raises(RuntimeError, match="forward-mode"):
        torch.func.jvp(lambda x: moekit.top_k(x, 2)[0], (logits,), (logits,))
    for watcher in (contextlib.nullcontext, torch.profiler.profile):
        with watcher(), pytest.raises(RuntimeError, match="second derivatives"):
            (first,) = torch.autograd.grad(moekit.top_k(logits, 2)[0].sum(), logits, create_graph=True)
            first.sum().backward()


def test_a_lazily_negated_input():
    x, weights = torch.randn(4, 8, dtype=torch.complex64).conj().imag, torch.randn(1, 3, 8)
    assert x.is_neg()
    assert_near(moekit.grouped_matmul(x, weights, torch.tensor([4])), x @ weights[0].T)
