import pytest
import torch
from oracle import FLOATS, assert_agrees, random_ids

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
