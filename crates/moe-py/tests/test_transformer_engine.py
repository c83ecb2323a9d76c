import pytest
import torch
from oracle import FLOATS, assert_agrees, assert_near, random_ids
from torch.nn.functional import pad

from moekit.compat import transformer_engine as ops


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("limit", [-1, 41])
@pytest.mark.parametrize("map_type", ["index", "mask"])
def test_permute_and_unpermute(map_type, limit, dtype):
    if map_type == "index":
        routing = random_ids(30, 6, 2).int()
        pairs = routing.flatten().argsort(stable=True)
    else:
        routing = torch.rand(30, 6) < 0.4
        pairs = torch.arange(180).view(30, 6).T[routing.T]
    pairs = pairs if limit < 0 else pairs[:limit]
    tokens, x = pairs // routing.shape[1], torch.randn(30, 24, dtype=dtype)

    assert_agrees(lambda x: ops.moe_permute(x, routing, limit, map_type=map_type)[0], lambda x: x[tokens], x)
    row_id_map = ops.moe_permute(x, routing, limit, map_type=map_type)[1]
    assert_agrees(
        lambda rows, probs: ops.moe_unpermute(rows, row_id_map, probs, x.shape, map_type),
        lambda rows, probs: rows.new_zeros(x.shape).index_add(0, tokens, rows * probs.flatten()[pairs, None]),
        torch.randn(len(pairs), 24, dtype=dtype),
        torch.rand(routing.shape),
    )


def test_permute_with_probs():
    mask = torch.rand(30, 6) < 0.4
    assert_agrees(
        lambda x, probs: torch.column_stack(ops.moe_permute_with_probs(x, probs, mask)[:2]),
        lambda x, probs: torch.column_stack([x[mask.T.nonzero()[:, 1]], probs.T[mask.T]]),
        torch.randn(30, 24),
        torch.rand(30, 6),
    )


def test_sort_chunks():
    sizes, order = [4, 0, 7, 2], [2, 1, 3, 0]
    assert_agrees(
        lambda x: ops.moe_sort_chunks_by_index(x, torch.tensor(sizes), torch.tensor(order)),
        lambda x: torch.cat([x.split(sizes)[chunk] for chunk in order]),
        torch.randn(13, 24),
    )


def test_an_unknown_map_type_is_refused():
    with pytest.raises(ValueError, match="map_type"):
        ops.moe_permute(torch.ones(2, 8), torch.ones(2, 2), map_type="ids")


@pytest.mark.parametrize(
    ("name", "sizes", "order"), [("split_sizes", [1, 1], [1, 0]), ("sorted_index", [2, 2], [1, 1])]
)
def test_chunks_that_do_not_cover_the_rows_are_refused(name, sizes, order):
    with pytest.raises(ValueError, match=name):
        ops.moe_sort_chunks_by_index(torch.ones(4, 8), *torch.tensor([sizes, order], device="cpu"))


def test_a_map_for_other_tokens_is_refused():
    with pytest.raises(ValueError, match="routing_map"):
        ops.moe_permute(torch.ones(4, 8), torch.ones(5, 2))


def test_tokens_return_in_a_shape_of_three_axes():
    x = torch.randn(2, 3, 4)
    rows, row_id_map = ops.moe_permute(x.flatten(0, 1), random_ids(6, 4, 2).int(), map_type="index")
    assert torch.equal(ops.moe_unpermute(rows, row_id_map, restore_shape=x.shape, map_type="index"), 2 * x)


def uneven_mask(tokens, experts):
    """Its tokens have from none of the experts to all."""
    return torch.rand(tokens, experts) < torch.linspace(0, 1, tokens)[torch.randperm(tokens), None] ** 3


def padded_cells(mask, align_size):
    """The cell of the mask that each padded row stands for, or one past the last."""
    cells = torch.arange(mask.numel()).view(mask.shape)
    experts = [cells[:, expert][column] for expert, column in enumerate(mask.T)]
    return torch.cat([pad(part, (0, -len(part) % align_size), value=mask.numel()) for part in experts])


@pytest.mark.parametrize("experts", [6, 300])
@pytest.mark.parametrize("align_size", [1, 4, 64])
@pytest.mark.parametrize("has_probs", [False, True])
def test_padding(experts, align_size, has_probs):
    mask, x, probs = uneven_mask(13, experts), torch.randn(13, 8), torch.rand(13, experts)
    mask[:, 2] = False
    cells, sizes = padded_cells(mask, align_size), mask.sum(0).cpu()
    assert_agrees(
        lambda x, probs: torch.column_stack(ops.moe_permute_and_pad_with_probs(x, probs, mask, sizes, align_size)[:2]),
        lambda x, probs: torch.column_stack(
            [pad(x, (0, 0, 0, 1))[cells // experts], pad(probs.flatten(), (0, 1))[cells]]
        ),
        x,
        probs,
    )
    _, _, row_id_map, pad_offsets, padded = ops.moe_permute_and_pad_with_probs(x, probs, mask, sizes, align_size)
    assert padded.tolist() == [-(-size // align_size) * align_size for size in sizes.tolist()]
    assert torch.equal(row_id_map, ops.moe_permute(x, mask)[1])
    assert (pad_offsets is None) == (align_size == 1)

    def ours(rows, probs=None):
        # What an expert left in the padding must reach nothing.
        rows = rows + torch.where(cells < mask.numel(), 0, torch.nan)[:, None]
        return ops.moe_unpermute(rows, row_id_map, probs=probs, restore_shape=x.shape, pad_offsets=pad_offsets)

    def plain(rows, probs=None):
        rows = rows if probs is None else rows * pad(probs.flatten(), (0, 1))[cells, None]
        return rows.new_zeros(14, 8).index_add(0, cells // experts, rows)[:13]

    assert_agrees(ours, plain, torch.randn(len(cells), 8), *[probs][:has_probs])


def test_sort_chunks_with_probs():
    sizes, order = [4, 0, 7, 2], [2, 1, 3, 0]
    assert_agrees(
        lambda *both: torch.column_stack(ops.moe_sort_chunks_by_index_with_probs(*both, *torch.tensor([sizes, order]))),
        lambda *both: torch.cat([torch.column_stack(both).split(sizes)[chunk] for chunk in order]),
        torch.randn(13, 24),
        torch.rand(13),
    )


def test_no_tokens():
    x, probs, sizes = torch.ones(0, 8), torch.ones(0, 3), torch.zeros(3, dtype=torch.int64)
    rows, row_probs, row_id_map, _, _ = ops.moe_permute_and_pad_with_probs(x, probs, probs.bool(), sizes, 16)
    rows, row_probs = ops.moe_sort_chunks_by_index_with_probs(rows, row_probs, sizes, torch.arange(3))
    assert row_probs.shape == (0,)
    assert ops.moe_unpermute(rows, row_id_map, probs, x.shape, pad_offsets=sizes).shape == (0, 8)


def test_arguments_that_do_not_fit_are_refused():
    x, probs, sizes = torch.ones(4, 8), torch.ones(4, 2), torch.tensor([4, 4])
    rows, row_id_map = ops.moe_permute(x, probs)
    for name, call in [
        ("tokens_per_expert", lambda: ops.moe_permute_and_pad_with_probs(x, probs, probs, sizes - 1, 8)),
        ("align_size", lambda: ops.moe_permute_and_pad_with_probs(x, probs, probs, sizes, 0)),
        ("probs", lambda: ops.moe_unpermute(rows, row_id_map, probs, probs=probs)),
        ("merging_probs", lambda: ops.moe_unpermute(rows, row_id_map, probs.T)),
        ("pad_offsets", lambda: ops.moe_unpermute(rows, row_id_map, pad_offsets=sizes[:1])),
        ("pad_offsets", lambda: ops.moe_unpermute(rows, row_id_map.flatten(), map_type="index", pad_offsets=sizes)),
        ("probs", lambda: ops.moe_sort_chunks_by_index_with_probs(rows, probs[:, 0], sizes, torch.arange(2))),
    ]:
        with pytest.raises(ValueError, match=f"`{name}`"):
            call()


@pytest.mark.parametrize("rows", [0, 70, 1500, 13 * 300])
def test_a_wide_mask_with_too_few_or_too_many_rows(rows):
    mask = uneven_mask(13, 300)
    cells, row_id_map = padded_cells(mask, 1)[:rows], ops.moe_permute(torch.ones(13, 1), mask)[1]
    assert_agrees(
        lambda x, probs: ops.moe_unpermute(x, row_id_map, probs),
        lambda x, probs: x.new_zeros(13, 8).index_add(0, cells // 300, x[: len(cells)] * probs.flatten()[cells, None]),
        torch.randn(rows, 8),
        torch.rand(13, 300),
    )


def test_a_wide_mask_compiles_to_one_graph():
    def there_and_back(x, probs, mask):
        rows, row_probs, row_id_map = ops.moe_permute_with_probs(x, probs, mask, 3 * x.shape[0])
        return ops.moe_unpermute(rows * row_probs[:, None], row_id_map, probs, x.shape)

    x, probs = torch.randn(9, 8, requires_grad=True), torch.rand(9, 300)
    mask = torch.zeros(9, 300, dtype=torch.bool).scatter(1, random_ids(9, 300, 3), True)
    compiled = torch.compile(there_and_back, fullgraph=True, backend="aot_eager")
    assert_near(compiled(x, probs, mask), x * (probs.square() * mask).sum(1, keepdim=True))


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_the_memory_of_an_unpermute_follows_the_pairs():
    mask = torch.zeros(64, 4096, dtype=torch.bool).scatter(1, random_ids(64, 4096, 2), True)
    probs, (rows, row_id_map) = torch.rand(mask.shape), ops.moe_permute(torch.ones(64, 8), mask)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        ops.moe_unpermute(rows, row_id_map, probs)
    sizes = [max(event.self_cpu_memory_usage, 0) for event in profile.events()]
    # All that is ever allocated, in bytes for each cell.
    assert 0 < sum(sizes) / mask.numel() < 5
