import pytest
import torch
from oracle import assert_agrees, assert_near

from moekit import _sparse
from moekit.compat import stk
from moekit.compat.stk.backend import triton_kernels

# Blocks of 16, with an empty row and an empty column.
ROWS, COLUMNS, OFFSETS = [0, 0, 2, 2], [0, 3, 1, 3], [0, 2, 2, 4]


@pytest.fixture
def topology(device):
    indices = torch.tensor(ROWS).short(), torch.tensor(COLUMNS).short(), torch.tensor(OFFSETS).int()
    return stk.Matrix((48, 64), torch.empty(4, 16, 16, device="meta"), *indices)


def with_data(x, data):
    return stk.Matrix(x.size(), data, x.row_indices, x.column_indices, x.offsets)


def as_dense(data):
    dense = data.new_zeros(48, 64)
    for block, row, column in zip(data, ROWS, COLUMNS, strict=True):
        dense[16 * row : 16 * row + 16, 16 * column : 16 * column + 16] = block
    return dense


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sdd(topology, dtype):
    assert_agrees(
        lambda a, b: as_dense(stk.ops.sdd(a, b.t(), topology).data),
        lambda a, b: a @ b.T * as_dense(torch.ones(4, 16, 16)),
        torch.randn(48, 24, dtype=dtype),
        torch.randn(64, 24, dtype=dtype),
    )


@pytest.mark.parametrize("is_transposed", [False, True])
def test_dsd_and_dds(topology, is_transposed):
    def turn(x):
        return x.t() if is_transposed else x

    data, (height, width) = torch.randn(4, 16, 16), turn(topology).shape
    a, b = torch.randn(24, height), torch.randn(width, 24)
    assert_agrees(
        lambda x, b: stk.ops.dsd(turn(with_data(topology, x)), b), lambda x, b: turn(as_dense(x)) @ b, data, b
    )
    assert_agrees(
        lambda a, x: stk.ops.dds(a, turn(with_data(topology, x))), lambda a, x: a @ turn(as_dense(x)), a, data
    )

    x = turn(with_data(topology, data))
    parts = (
        x.shape,
        data,
        x.offsets,
        x.row_indices,
        x.column_indices,
        x.offsets_t,
        x.column_indices_t,
        x.block_offsets_t,
    )
    left, right = torch.empty(height, 24), torch.empty(24, width)
    triton_kernels.dsd(*parts, is_transposed, b, left)
    triton_kernels.dds(a, *parts, is_transposed, right)
    assert torch.equal(left, stk.ops.dsd(x, b)) and torch.equal(right, stk.ops.dds(a, x))


def test_sdd_into_an_output(topology):
    a, b, out = torch.randn(48, 8), torch.randn(8, 64), torch.empty(4, 16, 16)
    triton_kernels.sdd(a, b, (48, 64), out, topology.offsets, topology.row_indices, topology.column_indices)
    assert torch.equal(out, stk.ops.sdd(a, b, topology).data)


def test_conversions_and_indices():
    dense = as_dense(torch.randn(4, 16, 16))
    x = stk.ops.to_sparse(dense, 16)
    assert [part.tolist() for part in (x.row_indices, x.column_indices, x.offsets)] == [ROWS, COLUMNS, OFFSETS]
    assert stk.ops.row_indices(x.shape, x.data, x.offsets, x.column_indices).tolist() == ROWS
    transposed = [part.tolist() for part in (x.column_indices_t, x.offsets_t, x.block_offsets_t)]
    assert transposed == [[0, 2, 0, 2], [0, 1, 2, 2, 4], [0, 2, 1, 3]]
    assert torch.equal(stk.ops.to_dense(x.t().clone()), dense.T)
    assert torch.equal(stk.ops.to_dense(stk.ops.mul(x, x).view(3, 16, 64)), dense.square().view(3, 16, 64))
    stk.ops.sum(x.requires_grad_(True)).backward()
    assert torch.equal(stk.ops.to_dense(x.grad), stk.ops.to_dense(stk.ops.ones_like(x)))


def test_a_layer_reads_its_topology_once(topology, device, monkeypatch):
    made, make = [], _sparse.Pattern
    monkeypatch.setattr(_sparse, "Pattern", lambda *arguments: made.append(arguments) or make(*arguments))
    x, up, down = torch.randn(48, 8, requires_grad=True), torch.randn(8, 64), torch.randn(64, 8)
    with torch.autocast(device.type, torch.bfloat16):
        y = stk.ops.dsd(with_data(topology, stk.ops.sdd(x, up, topology).data.relu()), down)
    y.sum().backward()
    assert len(made) == 1 and y.dtype == torch.bfloat16
    assert_near(y, (x @ up * as_dense(torch.ones(4, 16, 16))).relu() @ down, torch.bfloat16)


def test_indices_that_do_not_fit_are_refused(topology):
    data, rows, columns, offsets = (
        torch.ones(4, 16, 16),
        topology.row_indices,
        topology.column_indices,
        topology.offsets,
    )
    with pytest.raises(ValueError, match="`offsets`"):
        stk.Matrix((64, 64), data, rows, columns, offsets)
    with pytest.raises(ValueError, match="column"):
        stk.ops.dsd(stk.Matrix((48, 64), data, rows, columns + 1, offsets), torch.ones(64, 8))
    with pytest.raises(ValueError, match="`topo`"):
        stk.ops.sdd(torch.ones(64, 8), torch.ones(8, 48), topology.t())
