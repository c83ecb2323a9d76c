import pytest
import torch
from oracle import FLOATS, assert_agrees, assert_near, grouped_matmul

from moekit.compat.grouped_gemm import backend, ops

SIZES = torch.tensor([5, 0, 18, 7], device="cpu")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("trans_b", [False, True])
def test_gmm_with_sizes_on_the_host(trans_b, dtype, device):
    assert_agrees(
        lambda a, b: ops.gmm(a, b, SIZES, trans_b),
        lambda a, b: grouped_matmul(a, b if trans_b else b.mT, SIZES.to(device)),
        torch.randn(30, 16, dtype=dtype),
        torch.randn((4, 24, 16) if trans_b else (4, 16, 24), dtype=dtype),
    )


def test_the_backend_transposes_and_fills_an_output():
    a, b, c = torch.randn(30, 16, requires_grad=True), torch.randn(30, 24), torch.empty(4, 16, 24)
    assert backend.gmm(a, b, SIZES, trans_a=True, c=c) is c and not c.requires_grad
    assert_near(
        c, torch.stack([x.T @ y for x, y in zip(a.split(SIZES.tolist()), b.split(SIZES.tolist()), strict=True)])
    )


def test_autocast_and_compile(device):
    a, b = torch.randn(30, 16), torch.randn(4, 16, 24)
    with torch.autocast(device.type, torch.bfloat16):
        actual = torch.compile(ops.gmm, fullgraph=True, backend="aot_eager")(a, b, SIZES)
    assert torch.equal(actual, ops.gmm(a.bfloat16(), b.bfloat16(), SIZES))


def test_arguments_that_do_not_fit_are_refused():
    a, b = torch.randn(30, 16), torch.randn(4, 16, 24)
    for name, call in [
        ("batch_sizes", lambda: ops.gmm(a, b, SIZES + 1)),
        ("batch_sizes", lambda: ops.gmm(a, b, SIZES[:3])),
        ("b", lambda: ops.gmm(a, b, SIZES, trans_b=True)),
        ("trans_a", lambda: backend.gmm(a, a, SIZES, True, True)),
        ("c", lambda: backend.gmm(a, b, SIZES, c=a)),
    ]:
        with pytest.raises(ValueError, match=f"`{name}`"):
            call()
