import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from oracle import ROWS, SIZES, assert_close, normal

from moekit_jax.megablox import gmm, tgmm

F32, BF16, F16 = jnp.float32, jnp.bfloat16, jnp.float16


def with_gradients(function, gradient, *operands):
    def both(gradient, *operands):
        out, backward = jax.vjp(function, *operands)
        return out, *backward(gradient)

    return jax.jit(both)(gradient, *operands)


@pytest.mark.parametrize(
    "dtypes, transposed",
    [
        ((F32,) * 3, False),
        ((BF16,) * 3, False),
        ((BF16, BF16, F32), True),
        ((F16,) * 3, True),
        ((F32, BF16, F32), False),
    ],
)
def test_gmm_and_its_gradients(dtypes, transposed):
    arrays = normal((ROWS, 64), (5, 64, 24), (ROWS, 24))
    lhs, rhs, gradient = (array.astype(dtype) for array, dtype in zip(arrays, dtypes, strict=True))
    out, grad_lhs, grad_rhs = with_gradients(
        lambda lhs, rhs: gmm(lhs, rhs.mT if transposed else rhs, SIZES, dtypes[2], transpose_rhs=transposed),
        gradient,
        lhs,
        rhs,
    )
    expected = oracle.gmm_gradients(lhs, rhs, SIZES, 0, gradient)
    assert_close(out, oracle.gmm(lhs, rhs, SIZES), dtypes[2])
    assert_close(grad_lhs, expected[0], dtypes[0])
    assert_close(grad_rhs, expected[1], dtypes[1])


@pytest.mark.parametrize("keeps", [False, True])
def test_one_program_serves_every_offset(keeps):
    lhs, rhs, existing, gradient = normal((ROWS, 23), (2, 23, 17), (ROWS, 17), (ROWS, 17))

    @jax.jit
    def step(offset):
        def shard(lhs, rhs, existing):
            return gmm(lhs, rhs, SIZES, group_offset=offset, existing_out=existing if keeps else None)

        return with_gradients(shard, gradient, lhs, rhs, existing)

    compiled = step.lower(np.int32(0)).compile()
    assert "callback" not in compiled.as_text()
    for offset in range(len(SIZES) + 1):
        expected = (
            oracle.gmm(lhs, rhs, SIZES, offset, existing * keeps),
            *oracle.gmm_gradients(lhs, rhs, SIZES, offset, gradient),
            oracle.gmm(lhs, 0 * rhs, SIZES, offset, gradient * keeps),
        )
        for pair in zip(compiled(np.int32(offset)), expected, strict=True):
            assert_close(*pair)


def test_a_shard_without_an_offset_is_the_first():
    lhs, rhs = normal((ROWS, 23), (2, 23, 17))
    assert_close(gmm(lhs, rhs, SIZES), oracle.gmm(lhs, rhs, SIZES))


def test_existing_out_may_be_an_operand_and_is_not_changed():
    lhs, rhs = normal((ROWS, 17), (2, 17, 17))
    on_device = jnp.asarray(lhs)

    def onto_itself(x):
        doubled = 2 * x
        return gmm(doubled, rhs, SIZES, group_offset=1, existing_out=doubled)

    assert_close(jax.jit(onto_itself)(on_device), oracle.gmm(2 * lhs, rhs, SIZES, 1, 2 * lhs))
    gmm(on_device, rhs, SIZES, existing_out=on_device).block_until_ready()
    np.testing.assert_array_equal(on_device, lhs)


@pytest.mark.parametrize("dtype, offset, count", [(F32, None, None), (BF16, 1, 3), (F32, 1, None)])
def test_tgmm_and_its_gradients(dtype, offset, count):
    matrices, first = count or len(SIZES), offset or 0
    lhs, rhs = normal((64, ROWS), (ROWS, 24), dtype=dtype)
    existing, gradient = normal((matrices, 64, 24), (matrices, 64, 24))
    out, grad_lhs, grad_rhs, grad_existing = with_gradients(
        lambda lhs, rhs, existing: tgmm(lhs, rhs, SIZES, F32, None, offset, count, existing),
        gradient,
        lhs,
        rhs,
        existing,
    )
    assert_close(out, existing + oracle.tgmm(lhs, rhs, SIZES, first, matrices))
    assert_close(grad_lhs, oracle.gmm(rhs, gradient.mT, SIZES, first).T, dtype)
    assert_close(grad_rhs, oracle.gmm(lhs.T, gradient, SIZES, first), dtype)
    assert_close(grad_existing, gradient)


def test_tgmm_with_an_offset_has_a_matrix_for_every_group():
    lhs, rhs = normal((23, ROWS), (ROWS, 17))
    assert_close(tgmm(lhs, rhs, SIZES, group_offset=jnp.int32(2)), oracle.tgmm(lhs, rhs, SIZES, 2, len(SIZES)))


@pytest.mark.parametrize("precision, expected", [(None, 0), ("highest", 2**-12)])
def test_a_wide_gradient_is_rounded_only_at_the_default_precision(precision, expected):
    lhs, rhs, gradient = np.ones((1, 1), BF16), np.ones((1, 1, 2), BF16), np.array([[1 + 2**-12, -1]], F32)
    with jax.default_matmul_precision(precision):
        _, grad_lhs, _ = with_gradients(lambda lhs, rhs: gmm(lhs, rhs, np.array([1])), gradient, lhs, rhs)
    assert grad_lhs.item() == expected


@pytest.mark.parametrize("rows, inputs, outputs, groups", [(0, 8, 8, 2), (4, 0, 8, 2), (4, 8, 0, 2), (4, 8, 8, 0)])
def test_empty_axes(rows, inputs, outputs, groups):
    operands = normal((rows, outputs), (rows, inputs), (groups, inputs, outputs), dtype=BF16)
    sizes = np.full(groups, rows // 2)
    results = with_gradients(lambda lhs, rhs: gmm(lhs, rhs, sizes, BF16, group_offset=0), *operands)
    for result, like in zip(results, operands, strict=True):
        assert_close(result, np.zeros(like.shape), BF16)
