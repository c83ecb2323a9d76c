import pytest
import torch
from oracle import FLOATS, assert_agrees, random_ids

from moekit.compat import megablocks as ops

TOKENS, EXPERTS, TOP_K, WIDTH = 50, 5, 2, 24


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64])
def test_index_ops(dtype):
    x = torch.randint(40, (3, 500), dtype=dtype)
    keys, positions = ops.sort(x[0], 3)
    assert torch.equal(positions, (x[0] % 8).argsort(stable=True).to(dtype))
    assert torch.equal(keys, x[0][positions.long()])
    assert ops.histogram(x, 40).tolist() == [row.long().bincount(minlength=40).tolist() for row in x]
    for axis in (0, 1):
        assert torch.equal(ops.inclusive_cumsum(x, axis), x.cumsum(axis, dtype=dtype))
        assert torch.equal(ops.exclusive_cumsum(x, axis), x.cumsum(axis, dtype=dtype) - x)
    assert torch.equal(ops.round_up(x, 8), (x + 7) // 8 * 8)


@pytest.mark.parametrize("dtype", FLOATS)
def test_replicate(dtype):
    sizes = torch.tensor([3, 0, 8, 1])
    bins, x = sizes.cumsum(0).int(), torch.randn(2, 4, dtype=dtype)
    assert_agrees(lambda x: ops.replicate(x, bins, 12), lambda x: x.repeat_interleave(sizes, 1), x)
    ops.replicate_backward(torch.ones(2, 12, dtype=dtype), bins, x)
    assert x.tolist() == [sizes.tolist()] * 2


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("layout", ["packed", "padded", "binned"])
def test_gather_and_scatter(layout, dtype):
    bin_ids, indices = ops.sort(random_ids(TOKENS, EXPERTS, TOP_K).flatten().int())
    sizes = ops.histogram(bin_ids, EXPERTS)
    room = {"packed": sizes, "padded": ops.round_up(sizes, 16), "binned": torch.full_like(sizes, 18)}[layout]
    bins, padded = ops.inclusive_cumsum(sizes, 0), ops.inclusive_cumsum(room, 0)
    gather, scatter = {
        "packed": (
            lambda x: ops.gather(x, indices, bin_ids, bins, TOP_K),
            lambda x, weights: ops.scatter(x, indices, bin_ids, weights, bins, TOP_K),
        ),
        "padded": (
            lambda x: ops.padded_gather(x, indices, bin_ids, bins, padded, TOP_K),
            lambda x, weights: ops.padded_scatter(x, indices, bin_ids, weights, bins, padded, TOP_K),
        ),
        "binned": (
            lambda x: ops.binned_gather(x, indices, bins, 18, TOP_K).flatten(0, 1),
            lambda x, weights: ops.binned_scatter(x.view(EXPERTS, 18, WIDTH), indices, weights, bins, TOP_K),
        ),
    }[layout]

    # A one where a row holds a pair.
    holds = torch.zeros(int(padded[-1]), TOKENS * TOP_K, dtype=torch.float64)
    places = torch.arange(TOKENS * TOP_K) - (bins - sizes)[bin_ids]
    kept = places < room[bin_ids]
    holds[((padded - room)[bin_ids] + places)[kept], indices[kept]] = 1

    assert_agrees(gather, lambda x: holds @ x.repeat_interleave(TOP_K, 0), torch.randn(TOKENS, WIDTH, dtype=dtype))
    assert_agrees(
        scatter,
        lambda x, weights: (holds.T @ x * weights[:, None]).view(TOKENS, TOP_K, WIDTH).sum(1),
        torch.randn(len(holds), WIDTH, dtype=dtype),
        torch.rand(TOKENS * TOP_K, dtype=dtype),
    )


def test_topology():
    columns = ops.topology(torch.tensor([32, 32, 48], dtype=torch.int32), 16, 3, 2)
    assert (columns.dtype, columns.tolist()) == (torch.int16, [0, 1, 0, 1, 4, 5])
    with pytest.raises(ValueError, match="padded_bins"):
        ops.topology(torch.zeros(0, dtype=torch.int32), 16, 3, 2)


def test_padding_that_is_no_rounding_is_refused():
    indices, bins = torch.arange(4, dtype=torch.int32), torch.tensor([2, 4], dtype=torch.int32)
    with pytest.raises(ValueError, match="padded_bins"):
        ops.padded_gather(torch.ones(4, 8), indices, indices // 2, bins, torch.tensor([3, 8]), 1)


def test_repeat_and_sum():
    x = torch.randn(1, 3)
    assert ops.repeat(x, (1, 1)) is x
    assert torch.equal(ops.sum(ops.repeat(x, (2, 1))), 2 * ops.sum(x))


def test_gathers_and_scatters_follow_autocast(device):
    x, indices, bins = torch.randn(4, 8, requires_grad=True), torch.arange(4), torch.tensor([2, 4])
    with torch.autocast(device.type, torch.bfloat16):
        results = [
            ops.gather(x, indices, indices, bins, 1),
            ops.padded_gather(x, indices, indices, bins, bins, 1),
            ops.binned_gather(x, indices, bins, 2, 1).flatten(0, 1),
            ops.scatter(x, indices, indices, torch.ones(4), bins, 1),
            ops.padded_scatter(x, indices, indices, None, bins, bins, 1),
            ops.binned_scatter(x.view(2, 2, 8), indices, None, bins, 1),
        ]
    for result in results:
        assert result.dtype == torch.bfloat16 and torch.equal(result, x.bfloat16())
        assert torch.equal(torch.autograd.grad(result.sum(), x)[0], torch.ones(4, 8))
