import os

import pytest
import torch

from moekit.compat.xformers import BlockSparseTensor, SparseCSRTensor


@pytest.fixture
def cuda():
    if not torch.cuda.is_available():
        (pytest.fail if "cuda" in os.environ.get("MOEKIT_REQUIRE", "") else pytest.skip)("torch finds no CUDA device")
    return torch.device("cuda")


@pytest.fixture(params=["cpu", "cuda"], autouse=True)
def device(request):
    """Every test runs on each device, which is the default for the tensors that it makes."""
    chosen = request.getfixturevalue("cuda") if request.param == "cuda" else torch.device("cpu")
    torch.manual_seed(0)
    with chosen:
        yield chosen


@pytest.fixture(params=["csr", "blocks"])
def pair(request, device):
    """A sparse tensor with an entry in every row, and the same as a dense one."""
    if request.param == "csr":
        dense = torch.randn(2, 20, 31) * ((torch.rand(20, 31) < 0.3) | torch.eye(20, 31, dtype=torch.bool))
        return SparseCSRTensor.from_dense(dense), dense
    layout = (torch.rand(3, 2, 4) < 0.4) | torch.eye(2, 4, dtype=torch.bool)
    blocks = torch.randn(2, 3, 2, 4, 16, 16) * layout[..., None, None]
    return BlockSparseTensor(blocks[:, layout], layout), blocks.transpose(3, 4).reshape(2, 3, 32, 64)
