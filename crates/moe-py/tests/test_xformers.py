import copy

import pytest
import torch
from oracle import assert_agrees, assert_near

from moekit.compat.xformers import SparseCSRTensor, masked_matmul


def test_attention(pair):
    sparse, dense = pair
    *batch, rows, columns = dense.shape
    assert_agrees(
        lambda q, k, v: torch.softmax(masked_matmul(q, k.mT, sparse) / 4, -1) @ v,
        lambda q, k, v: torch.softmax(masked_matmul(q, k.mT, dense != 0) / 4, -1) @ v,
        *(torch.randn(*batch, length, 16) for length in (rows, columns, columns)),
    )


def test_arithmetic(pair):
    sparse, dense = pair
    assert torch.equal(sparse.to_dense(), dense)
    assert torch.equal(sparse.mT.to_dense(), dense.mT)
    assert_near(torch.add(sparse, torch.mul(sparse, 2 * sparse)).to_dense(), dense + 2 * dense * dense)
    assert_near(dense.mT @ sparse, dense.mT @ dense)


def test_the_gradient_is_sparse(pair):
    sparse, dense = pair
    gradient = torch.randn_like(dense)
    sparse.requires_grad_().to_dense().backward(gradient)
    assert type(sparse.grad) is type(sparse)
    assert torch.equal(sparse.grad.to_dense(), gradient * (dense != 0))


def test_copies_and_buffers(pair, tmp_path):
    sparse, dense = pair
    source, target = torch.nn.Module(), torch.nn.Module()
    source.register_buffer("pattern", sparse)
    target.register_buffer("pattern", copy.deepcopy(sparse))
    target.pattern.values().zero_()
    assert not torch.equal(target.pattern, sparse)
    torch.save(source.state_dict(), tmp_path / "state.pt")
    target.load_state_dict(torch.load(tmp_path / "state.pt"))
    assert torch.equal(target.pattern, sparse)
    assert torch.equal(target.to(torch.bfloat16).pattern.to_dense(), dense.bfloat16())


def test_what_would_be_dense_is_refused(pair):
    with pytest.raises(ValueError, match="same pattern"):
        pair[0] + 1
    with pytest.raises(RuntimeError, match="does not support"):
        pair[0].exp()
    q, k = pair[1], pair[1].mT @ pair[1]
    with pytest.raises(RuntimeError, match="does not support scaled_dot_product_attention"):
        torch.nn.functional.scaled_dot_product_attention(q, k, k, pair[0])


def test_a_column_out_of_range_is_refused():
    with pytest.raises(ValueError, match="column"):
        SparseCSRTensor(torch.tensor([0, 1]), torch.tensor([4]), torch.ones(1, 1), (1, 1, 4))


def test_a_compiled_function_leaves_sparse_ops_to_us(pair):
    sparse, dense = pair

    def attend(q, k):
        return (torch.softmax(masked_matmul(q, k, sparse) / 4, -1) @ k.mT).sum()

    q, k = torch.randn(*dense.shape[:-1], 16), torch.randn(*dense.shape[:-2], 16, dense.shape[-1])
    assert_near(torch.compile(attend, backend="aot_eager")(q, k), attend(q, k))


def test_methods_that_reach_for_storage(pair):
    sparse, dense = pair
    assert torch.equal(sparse.share_memory_().to_dense(), dense)
    assert dense.half().to(sparse).dtype == sparse.dtype
    assert_near((sparse * torch.nn.Parameter(torch.tensor(2.0))).to_dense(), 2 * dense)
    with pytest.raises(RuntimeError, match="does not support apply_"):
        sparse.apply_(abs)


@pytest.mark.parametrize("density", [0, 0.5])
def test_and_intersects_patterns(density):
    first, second = torch.rand(2, 9, 11) < 0.4, torch.rand(2, 9, 11) < density
    a, b = SparseCSRTensor.from_dense(first), SparseCSRTensor.from_dense(second)
    floats = SparseCSRTensor.from_dense(first * 0.5)
    for result in (a & b, b & a, a & second, second & a, torch.logical_and(floats, b), (a & True) & b):
        assert result.dtype == torch.bool and torch.equal(result, SparseCSRTensor.from_dense(first & second))
    assert torch.equal((a & second[0]).to_dense(), first & second[0])
    with pytest.raises(ValueError, match="shapes"):
        a & b.mT
