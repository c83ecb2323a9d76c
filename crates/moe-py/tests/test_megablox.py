import oracle
import pytest
import torch
from oracle import FLOATS, assert_agrees

from moekit.compat.megablox import gmm, tgmm


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("transposed", [False, True])
def test_gmm_on_a_shard(dtype, transposed):
    sizes = torch.tensor([11, 30, 0, 14, 5], dtype=torch.int32)
    assert_agrees(
        lambda lhs, rhs, out: gmm(
            lhs, rhs, sizes, group_offset=torch.tensor(1), existing_out=out, transpose_rhs=transposed
        ),
        lambda lhs, rhs, out: oracle.grouped_matmul(lhs, rhs if transposed else rhs.mT, sizes, 1, out),
        torch.randn(60, 24, dtype=dtype),
        torch.randn((3, 17, 24) if transposed else (3, 24, 17), dtype=dtype),
        torch.randn(60, 17),
    )


@pytest.mark.parametrize("dtype", FLOATS)
def test_tgmm_on_a_shard(dtype):
    sizes, parts = torch.tensor([11, 30, 0, 14, 5], dtype=torch.int32), [slice(11, 41), slice(41, 41), slice(41, 55)]
    assert_agrees(
        lambda lhs, rhs, out: tgmm(lhs, rhs, sizes, group_offset=1, num_actual_groups=3, existing_out=out),
        lambda lhs, rhs, out: out + torch.stack([lhs[:, part] @ rhs[part] for part in parts]),
        torch.randn(24, 60, dtype=dtype),
        torch.randn(60, 17, dtype=dtype),
        torch.randn(3, 24, 17),
    )
