"""Fused sparse attention, against masked attention in plain torch."""

import copy
import gc

import pytest
import torch
from oracle import assert_agrees, assert_near
from torch.utils.flop_counter import FlopCounterMode

import moekit
from moekit import AttentionPattern, sparse_attention


def plain(q, k, v, layout, block, causal=False, scale=None):
    mask = layout.repeat_interleave(block, -2).repeat_interleave(block, -1)
    mask = mask.tril() if causal else mask
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    sees = mask.any(-1, keepdim=True)
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    return scores.masked_fill(~mask & sees, -torch.inf).softmax(-1) @ v * sees


def random_layout(*shape):
    """With an empty row, and a full one."""
    layout = torch.rand(shape) < 0.5
    layout[..., 0, :], layout[..., -1, :] = False, True
    return layout


def inputs(tokens=48, dtype=torch.float32):
    shapes = (2, 4, tokens, 24), (2, 2, tokens, 24), (2, 2, tokens, 40)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize(
    ("block", "shape", "dtype", "options"),
    [
        (1, (37, 37), torch.float32, {"causal": True}),
        (16, (4, 3, 3), torch.float16, {"scale": 0.3}),
        (32, (1, 3, 3), torch.float32, {}),
        (64, (4, 3, 3), torch.bfloat16, {"causal": True}),
    ],
)
def test_results_and_gradients_agree_with_torch(block, shape, dtype, options):
    layout = random_layout(*shape)
    assert_agrees(
        lambda *qkv: sparse_attention(*qkv, layout, block, **options),
        lambda *qkv: plain(*qkv, layout, block, **options),
        *inputs(shape[-1] * block, dtype),
    )


def test_transposed_inputs_and_a_broadcast_gradient():
    layout, packed = random_layout(4, 3, 3), torch.randn(2, 48, 3, 4, 8, requires_grad=True)
    found, expected = (
        torch.autograd.grad(attend(*packed.permute(2, 0, 3, 1, 4), layout, 16).sum(), packed)[0]
        for attend in (sparse_attention, plain)
    )
    assert_near(found, expected)


def test_what_no_query_sees_does_no_harm():
    layout, (q, k, v) = random_layout(3, 3), inputs()
    layout[:, 1] = False
    expected = plain(q, k, v, layout, 16)
    k.data[:, :, 16:32] = v.data[:, :, 16:32] = torch.nan
    out = sparse_attention(q, k, v, layout, 16)
    assert_near(out, expected)
    out.square().sum().backward()
    for zeros in (out[:, :, :16], q.grad[:, :, :16], k.grad[:, :, 16:32], v.grad[:, :, 16:32]):
        assert not zeros.any()


def test_a_prepared_pattern_compiles_to_one_graph():
    compiled = torch.compile(sparse_attention, fullgraph=True, backend="aot_eager")
    for rows in (3, 4, 5):
        layout = random_layout(4, rows, rows)
        pattern = copy.deepcopy(AttentionPattern(layout, 16))
        assert_agrees(
            lambda *qkv, pattern=pattern: compiled(*qkv, pattern, causal=True),
            lambda *qkv, layout=layout: plain(*qkv, layout, 16, causal=True),
            *inputs(16 * rows),
        )


def test_a_plain_layout_outlives_a_compiled_call():
    layout, (q, k, v) = random_layout(3, 3), inputs()
    out = torch.compile(lambda q: 2 * sparse_attention(q, k, v, layout, 16), backend="aot_eager")(q)
    gc.collect()
    expected = 2 * plain(q, k, v, layout, 16)
    assert_near(*(torch.autograd.grad(each.square().sum(), q)[0] for each in (out, expected)))


def test_registration_autocast_and_flops(device):
    pattern = AttentionPattern(torch.eye(3, dtype=torch.bool), 16)
    results = torch.library.opcheck(torch.ops.moekit.sparse_attention, (*inputs(), True, None, pattern._pattern.number))
    assert set(results.values()) == {"SUCCESS"}
    with torch.autocast(device.type, torch.bfloat16), FlopCounterMode(display=False) as counter:
        assert moekit.sparse_attention(*inputs(), pattern).dtype == torch.bfloat16
    assert counter.get_total_flops() == 2 * (2 * 4 * 3 * 16 * 16) * (24 + 40)


def test_it_is_captured_on_another_stream_than_its_first(device, cuda):
    layout = random_layout(4, 3, 3).to(device)
    pattern, (q, k, v) = AttentionPattern(layout, 16), (each.detach().to(cuda) for each in inputs())
    sparse_attention(q, k, v, pattern)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = sparse_attention(q, k, v, pattern)
    q.normal_()
    graph.replay()
    assert_near(out, plain(q, k, v, layout.to(cuda), 16))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("q", lambda q: q[0]),
        ("q", lambda q: q[:, :, :32]),
        ("k", lambda k: k[..., :8]),
        ("k", lambda k: k[:, [0, 1, 1]]),
        ("k", lambda k: k.half()),
        ("v", lambda v: v[:1]),
        ("v", lambda v: v.double()),
        ("v", lambda v: v.repeat(1, 1, 1, 7)),
        ("layout", lambda layout: layout.float()),
        ("layout", lambda layout: layout[None]),
        ("block", lambda _: 24),
        ("block", lambda _: None),
        ("scale", lambda _: -1.0),
    ],
)
def test_errors_name_the_argument(name, change):
    arguments = dict(zip("qkv", inputs(), strict=True), layout=random_layout(4, 3, 3), block=16, scale=None)
    with pytest.raises(ValueError, match=f"`{name}`"):
        sparse_attention(**arguments | {name: change(arguments[name])})
