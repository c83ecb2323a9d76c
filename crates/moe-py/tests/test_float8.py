"""TransformerEngine's FP8 tensors. The expected values are those of the same calls on dequantised tensors."""

import copy

import pytest
import torch
from oracle import assert_near, random_ids

from moekit.compat import transformer_engine as ops
from moekit.compat.transformer_engine import DType, Float8Tensor

E4M3, E5M2 = DType.kFloat8E4M3, DType.kFloat8E5M2


def full_range(shape, fp8_dtype, largest):
    """Random values whose codes reach the end of the format, so that their sums pass it."""
    scale = torch.tensor(torch.finfo(fp8_dtype.value).max / largest)
    return Float8Tensor.to_float8((2 * torch.rand(shape) - 1) * largest, fp8_dtype=fp8_dtype, scale=scale)


def assert_rounded_once(actual, expected, fp8_dtype):
    assert isinstance(actual, Float8Tensor) and actual._fp8_dtype == fp8_dtype
    info = torch.finfo(fp8_dtype.value)
    atol = 1e-5 * expected.abs().max().item()
    torch.testing.assert_close(actual.from_float8(), expected, rtol=info.eps / 2, atol=atol)


@pytest.mark.parametrize(("fp8_dtype", "gradient_dtype"), [(E4M3, E5M2), (E5M2, E4M3), (E4M3, None)])
@pytest.mark.parametrize("name", ["index", "mask", "pad", "chunks", "sum", "weighted", "unpad"])
def test_permutations(name, fp8_dtype, gradient_dtype):
    ids, mask = random_ids(12, 5, 3).int(), torch.rand(12, 5) < 0.6
    index_map = ops.moe_permute(torch.ones(12, 1), ids, map_type="index")[1]
    padded, _, mask_map, offsets, _ = ops.moe_permute_and_pad_with_probs(mask.float(), mask, mask, mask.sum(0), 4)
    rows, function = {
        "index": (12, lambda x, _: ops.moe_permute(x, ids, 31, map_type="index")[0]),
        "mask": (12, lambda x, _: ops.moe_permute(x, mask)[0]),
        "pad": (12, lambda x, probs: ops.moe_permute_and_pad_with_probs(x, probs, mask, mask.sum(0), 4)[0]),
        "chunks": (12, lambda x, _: ops.moe_sort_chunks_by_index(x, *torch.tensor([[5, 7], [1, 0]]))),
        "sum": (36, lambda x, _: ops.moe_unpermute(x, index_map, None, (3, 4, 16), "index")),
        "weighted": (36, lambda x, probs: ops.moe_unpermute(x, index_map, probs[:, :3], map_type="index")),
        "unpad": (len(padded), lambda x, probs: ops.moe_unpermute(x, mask_map, probs, pad_offsets=offsets)),
    }[name]
    x, probs = full_range((rows, 16), fp8_dtype, 3).requires_grad_(), (3 * torch.rand(12, 5)).requires_grad_()
    plain = x.from_float8().detach().requires_grad_()
    actual, expected = function(x, probs), function(plain, probs)
    assert_rounded_once(actual, expected, fp8_dtype)

    gradient = full_range(actual.shape, gradient_dtype, 0.1) if gradient_dtype else torch.randn(actual.shape)
    wanted = torch.autograd.grad(expected, [plain, probs], gradient + 0, materialize_grads=True)
    actual.backward(gradient)
    if gradient_dtype:
        assert_rounded_once(x.grad, wanted[0], gradient_dtype)
    else:
        assert_near(x.grad, wanted[0])
    assert_near(torch.zeros(12, 5) if probs.grad is None else probs.grad, wanted[1])


def test_conversions_scale_and_saturate():
    x = torch.tensor([0.25, -1000, torch.nan], dtype=torch.bfloat16, requires_grad=True)
    quantized = Float8Tensor.to_float8(x, scale=torch.tensor([2.0], device="cpu"))
    assert quantized.dtype == torch.bfloat16 and quantized._data[:2].tolist() == [0x30, 0xFE]
    values = quantized.dequantize(dtype=torch.float32)
    assert values[:2].tolist() == [0.25, -224] and values[2].isnan()
    values.backward(torch.tensor([1.0, 2, 3]))
    assert x.grad.tolist() == [1, 2, 3]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_other_ops_see_the_values(mode):
    x = full_range((4, 6), E4M3, 5)
    plain = x.from_float8()
    with mode():
        for same in (x.clone(), x.T.contiguous().T, x.view(24).view(4, 6), copy.deepcopy(x)):
            assert isinstance(same, Float8Tensor) and torch.equal(same, plain)
        assert torch.equal(x.to(torch.float16), plain.half())
        assert torch.equal(torch.cat([x, x]).exp(), torch.cat([plain, plain]).exp())
    for write in (x[0].zero_, x.t_, lambda: torch.neg(plain, out=x), lambda: torch._foreach_zero_([x])):
        with pytest.raises(RuntimeError, match="one scale"):
            write()


def test_gradients_accumulate():
    x, gradient = full_range((4, 8), E4M3, 1).requires_grad_(), full_range((4, 8), E5M2, 1)
    for _ in range(2):
        ops.moe_permute(x, torch.ones(4, 1))[0].backward(gradient)
    assert torch.equal(x.grad.from_float8(), 2 * gradient.from_float8())


def test_an_fp8_gradient_for_ordinary_rows():
    x, gradient = torch.randn(4, 8, requires_grad=True), full_range((4, 8), E5M2, 1)
    ops.moe_unpermute(*ops.moe_permute(x, torch.ones(4, 2))).backward(gradient)
    assert_near(x.grad, 2 * gradient.from_float8())


def test_a_dtype_as_the_second_argument():
    ids, probs = random_ids(6, 4, 2).int(), torch.rand(6, 2)
    for x, dtype in [(torch.randn(6, 8), DType.kFloat32), (full_range((6, 8), E5M2, 1), E5M2)]:
        rows, row_id_map = ops.moe_permute(x, dtype, ids, 11)
        assert all(map(torch.equal, (rows, row_id_map), ops.moe_permute(x, ids, 11, map_type="index")))
        expected = ops.moe_unpermute(rows, row_id_map, probs, map_type="index")
        assert torch.equal(ops.moe_unpermute(rows, dtype, row_id_map, probs), expected)
        assert torch.equal(ops.moe_unpermute(rows, dtype=dtype, row_id_map=row_id_map, probs=probs), expected)
        with pytest.raises(ValueError, match="`dtype`"):
            ops.moe_permute(x, E4M3, ids)
