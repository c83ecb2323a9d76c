"""The dtypes that arguments may have, and metadata that is malformed."""

import pytest
import torch
from oracle import assert_near, random_ids

import moekit
from moekit.compat import megablocks, megablox, transformer_engine

INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.uint16, torch.uint32, torch.int64, torch.uint64]
CODES = [torch.uint8, torch.int8, torch.int32, torch.bool, torch.float8_e4m3fn, torch.float8_e5m2]


def with_integers(dtype):
    """The result of every function that takes ids, sizes or indices, when those are of `dtype`."""
    torch.manual_seed(0)
    x, weights, gate_up, down = (torch.randn(shape) for shape in [(9, 8), (9, 2), (4, 16, 8), (4, 8, 8)])
    ids, sizes = random_ids(9, 4, 2).to(dtype), torch.tensor([2, 0, 4, 3]).to(dtype)
    bin_ids, indices = (part.to(dtype) for part in megablocks.sort(ids.flatten()))
    counts = megablocks.histogram(bin_ids, 4).to(dtype)
    bins = megablocks.inclusive_cumsum(counts, 0).to(dtype)
    padded = megablocks.inclusive_cumsum(megablocks.round_up(counts, 4), 0).to(dtype)
    rows, row_id_map = transformer_engine.moe_permute(x, ids, map_type="index")
    return [
        moekit.experts(x, weights, ids, gate_up, down),
        moekit.grouped_matmul(x, down, sizes),
        megablox.gmm(x, down, sizes),
        megablox.tgmm(x.T, x, sizes),
        megablocks.gather(x, indices, bin_ids, bins, 2),
        megablocks.scatter(rows, indices, bin_ids, weights, bins, 2),
        megablocks.padded_gather(x, indices, bin_ids, bins, padded, 2),
        megablocks.binned_gather(x, indices, bins, 3, 2),
        megablocks.replicate(x[:, :4], bins, 18),
        megablocks.topology(padded, 100, 3, 2),
        rows,
        transformer_engine.moe_unpermute(rows, row_id_map.to(dtype), weights, map_type="index"),
        transformer_engine.moe_sort_chunks_by_index(x, sizes, torch.tensor([2, 0, 3, 1]).to(dtype)),
    ]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_of_any_dtype(dtype):
    torch.testing.assert_close(with_integers(dtype), with_integers(torch.int32), rtol=0, atol=0)


def test_positions_and_sums_of_bytes_do_not_wrap():
    ids = torch.ones(300, dtype=torch.uint8)
    assert megablocks.sort(ids)[1].tolist() == list(range(300))
    assert megablocks.inclusive_cumsum(ids, 0)[-1] == 300


def test_a_mask_is_not_taken_for_ids():
    with pytest.raises(ValueError, match="`routing_map` is a mask"):
        transformer_engine.moe_permute(torch.ones(2, 8), torch.ones(2, 2, dtype=torch.bool), map_type="index")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_selection_bias_of_16_bits(dtype):
    logits, bias = torch.randn(20, 8).to(dtype), torch.rand(8).to(dtype)
    weights, ids = moekit.top_k(logits, 2, score="sigmoid", bias=bias)
    scores = logits.float().sigmoid()
    assert torch.equal(ids.long(), (scores + bias).topk(2).indices)
    assert_near(weights, scores.gather(1, ids.long()))


@pytest.mark.parametrize("dtype", CODES)
def test_autocast_leaves_codes_to_be_refused(dtype, device):
    x, matrices, ids = torch.ones(2, 8), torch.ones(1, 8, 8), torch.zeros(2, 1, dtype=torch.int32)
    calls = [
        lambda: moekit.grouped_matmul(x, matrices.to(dtype), torch.tensor([2])),
        lambda: moekit.grouped_matmul(x.to(dtype), matrices, torch.tensor([2])),
        lambda: moekit.experts(x, x[:, :1], ids, matrices.to(dtype), matrices, activation="relu"),
        lambda: moekit.experts(x, x[:, :1], ids, matrices, matrices.to(dtype), activation="relu"),
        lambda: moekit.MoE(8, 8, 2, 1)(x.to(dtype)),
    ]
    for call in calls:
        with torch.autocast(device.type, torch.bfloat16), pytest.raises(ValueError, match="`"):
            call()


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize("sizes", [[2, 4, 6], [-1, 3, 4], [1 << 32, 0, 0], [1 << 62] * 3])
def test_bad_group_sizes_are_refused_on_the_cpu(sizes):
    x, weights, sizes = torch.ones(6, 2), torch.ones(3, 2, 2), torch.tensor(sizes)
    compiled = torch.compile(moekit.grouped_matmul, backend="aot_eager", fullgraph=True)
    for function in (moekit.grouped_matmul, compiled, megablox.gmm, lambda x, _, sizes: megablox.tgmm(x.T, x, sizes)):
        with pytest.raises(ValueError, match="`group_sizes"):
            function(x, weights, sizes)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_bad_group_sizes_are_clamped_on_a_gpu():
    x, weights = torch.randn(6, 8), torch.randn(3, 8, 8)
    assert torch.equal(*(moekit.grouped_matmul(x, weights, torch.tensor(sizes)) for sizes in ([-1, 4, 6], [0, 4, 2])))


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize("bins", [[-1, 4], [3, 2], [2, 5]])
def test_bad_bins_are_refused_on_the_cpu(bins):
    x, indices, bins = torch.ones(4, 4), torch.arange(4), torch.tensor(bins, dtype=torch.int32)
    calls = [
        lambda: megablocks.gather(x, indices, indices, bins, 1),
        lambda: megablocks.scatter(x, indices, indices, None, bins, 1),
        lambda: megablocks.binned_gather(x, indices, bins, 2, 1),
        lambda: megablocks.replicate(x[:, :2], bins, 4),
        lambda: megablocks.replicate_backward(x, bins, torch.empty(4, 2)),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=r"`bins\[[01]\]` is"):
            call()


@pytest.mark.parametrize("name", ["activation", "score"])
def test_the_module_refuses_an_unknown_name(name):
    with pytest.raises(ValueError, match=f"`{name}` is .silu."):
        moekit.MoE(16, 8, 4, 2, **{name: "silu"})


def test_the_module_has_a_gate_only_where_the_activation_does():
    widths = [moekit.MoE(16, 8, 4, 2, activation=name).gate_up.shape[1] for name in ("clamped_swiglu", "geglu", "relu")]
    assert widths == [16, 16, 8]
