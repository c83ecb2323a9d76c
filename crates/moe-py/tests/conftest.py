import os

import pytest
import torch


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
