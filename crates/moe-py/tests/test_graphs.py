"""Tracing, compiling, streams and CUDA graphs."""

import pytest
import torch
from oracle import assert_near, random_ids

import moekit
from moekit.compat import megablocks, transformer_engine


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


ARGUMENTS = {
    "experts": lambda: (
        leaf(9, 16),
        random_ids(9, 4, 2),
        leaf(9, 2),
        leaf(4, 16, 16),
        leaf(4, 16, 8),
        None,
        None,
        "swiglu",
        7.0,
        1.702,
        True,
    ),
    "top_k": lambda: (leaf(9, 4), None, 2, "softmax", True, 1.0, 1, 1, "best"),
    "grouped_matmul": lambda: (
        leaf(9, 16),
        leaf(2, 8, 16),
        torch.tensor([4, 5]),
        leaf(2, 8),
        None,
        None,
        torch.float32,
    ),
    "gather": lambda: (leaf(9, 16), random_ids(9, 4, 2), None, [4, 2, 18, 1, -1], True),
    "combine": lambda: (leaf(18, 16), leaf(9, 2), random_ids(9, 4, 2), None, [4, 2, 18, 1, -1]),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_registration_passes_opcheck(name):
    results = torch.library.opcheck(getattr(torch.ops.moekit, name).default, ARGUMENTS[name]())
    assert set(results.values()) == {"SUCCESS"}


def step(function, module, x):
    y = function(x)
    return y, *torch.autograd.grad(y.square().sum(), [x, *module.parameters()])


def test_the_module_compiles_to_one_graph():
    module = moekit.MoE(32, 16, 4, 2)
    compiled = torch.compile(module, fullgraph=True, dynamic=True)
    for tokens in (5, 41):
        x = leaf(tokens, 32)
        for actual, expected in zip(step(compiled, module, x), step(module, module, x), strict=True):
            assert_near(actual, expected)


def test_permutations_compile_to_one_graph():
    def there_and_back(x, ids):
        rows, row_id_map = transformer_engine.moe_permute(x, ids, map_type="index")
        keys, indices = megablocks.sort(ids.flatten())
        bins = megablocks.inclusive_cumsum(megablocks.histogram(keys, 4), 0)
        rows = rows + megablocks.gather(x, indices, keys, bins, 2)
        return transformer_engine.moe_unpermute(rows, row_id_map, restore_shape=x.shape, map_type="index")

    x = leaf(9, 16)
    assert_near(torch.compile(there_and_back, fullgraph=True, backend="aot_eager")(x, random_ids(9, 4, 2).int()), 4 * x)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_captured_step_follows_its_input():
    module, x = moekit.MoE(128, 64, 8, 2, dtype=torch.bfloat16), torch.randn(200, 128, dtype=torch.bfloat16)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(module, module, x.requires_grad_())
    with torch.cuda.graph(graph, stream=stream):
        captured = step(module, module, x)
    x.detach().normal_()
    graph.replay()
    assert all(map(torch.equal, captured, step(module, module, x)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_graph_trains(mode, strict):
    module, x = moekit.MoE(32, 16, 4, 2), leaf(9, 32)
    with mode():
        exported = torch.export.export(module, (x.detach(),), strict=strict).module()
    parameters = dict(exported.named_parameters())
    y = exported(x)
    gradients = torch.autograd.grad(y.square().sum(), [x, *(parameters[name] for name, _ in module.named_parameters())])
    for actual, expected in zip((y, *gradients), step(module, module, x), strict=True):
        assert_near(actual, expected)
