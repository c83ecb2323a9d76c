import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P
from oracle import ROWS, SIZES, assert_close, normal

from moekit_jax.megablox import gmm


@pytest.mark.parametrize("check_vma", [True, False])
def test_experts_sharded_over_devices(devices, check_vma):
    sizes = np.array([9, 0, 20, 3, 8, 1, 12, 7], np.int32)
    lhs, rhs, gradient = normal((ROWS, 23), (8, 23, 17), (ROWS, 17))
    mesh = Mesh(devices[: 4 if len(devices) >= 4 else 1], ("experts",))

    @partial(jax.shard_map, mesh=mesh, in_specs=(P(), P("experts")), out_specs=P(), check_vma=check_vma)
    def layer(lhs, rhs):
        offset = jax.lax.axis_index("experts") * len(rhs)
        return jax.lax.psum(gmm(lhs, rhs, sizes, group_offset=offset), "experts")

    out, backward = jax.vjp(jax.jit(layer), lhs, rhs)
    assert_close(out, oracle.gmm(lhs, rhs, sizes))
    for pair in zip(backward(gradient), oracle.gmm_gradients(lhs, rhs, sizes, 0, gradient), strict=True):
        assert_close(*pair)


def test_tokens_sharded_over_devices(devices):
    count = len(devices)
    lhs, rhs, gradient = normal((count * ROWS, 23), (5, 23, 17), (count * ROWS, 17))
    mesh = jax.make_mesh((count,), ("data",), devices=devices)
    layer = jax.shard_map(partial(gmm, group_sizes=SIZES), mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"))
    with jax.set_mesh(mesh):
        sharded = jax.device_put(lhs, P("data"))
        actual = jax.jit(jax.grad(lambda rhs: (layer(sharded, rhs) * gradient).sum()))(rhs)
    parts = zip(np.split(lhs, count), np.split(gradient, count), strict=True)
    assert_close(actual, sum(oracle.tgmm(rows.T, part, SIZES, 0, 5) for rows, part in parts))


@pytest.mark.parametrize("devices", ["cpu"], indirect=True)
def test_sharded_operands_outside_shard_map(devices):
    lhs, rhs = normal((ROWS, 23), (5, 23, 17))
    with jax.set_mesh(Mesh(devices, ("data",))):
        assert_close(gmm(jax.device_put(lhs, P("data")), rhs, SIZES), oracle.gmm(lhs, rhs, SIZES))
    with jax.set_mesh(jax.make_mesh((len(devices),), ("data",), (AxisType.Explicit,), devices=devices)):
        assert_close(gmm(jax.device_put(lhs, P()), rhs, SIZES), oracle.gmm(lhs, rhs, SIZES))
        with pytest.raises(ValueError, match="`lhs` is sharded.*shard_map"):
            gmm(jax.device_put(lhs, P("data")), rhs, SIZES)


def test_a_scan_over_shards_with_checkpoints():
    lhs, rhs, gradient = normal((ROWS, 23), (5, 23, 17), (ROWS, 17))

    def loss(lhs, rhs):
        @jax.checkpoint
        def step(out, offset):
            return gmm(lhs, rhs[offset][None], SIZES, group_offset=offset, existing_out=out), None

        return (jax.lax.scan(step, jnp.zeros((ROWS, 17)), jnp.arange(5))[0] * gradient).sum()

    actual = jax.jit(jax.grad(loss, (0, 1)))(lhs, rhs)
    for pair in zip(actual, oracle.gmm_gradients(lhs, rhs, SIZES, 0, gradient), strict=True):
        assert_close(*pair)


def test_vmap():
    lhs, rhs = normal((2, ROWS, 23), (5, 23, 17))
    sizes = np.stack([SIZES, SIZES[::-1]])
    expected = np.stack([oracle.gmm(lhs[index], rhs, sizes[index]) for index in range(2)])
    assert_close(jax.vmap(gmm, (0, None, 0))(lhs, rhs, sizes), expected)


def test_a_second_derivative():
    lhs, rhs, direction = normal((ROWS, 23), (5, 23, 17), (5, 23, 17))
    first = jax.grad(lambda rhs: (gmm(lhs, rhs, SIZES) ** 2).sum() / 2)
    second = jax.jit(jax.grad(lambda rhs: (first(rhs) * direction).sum()))
    assert_close(second(rhs), oracle.tgmm(lhs.T, oracle.gmm(lhs, direction, SIZES), SIZES, 0, 5))


@pytest.mark.parametrize("devices", ["cpu"], indirect=True)
def test_torch_is_not_imported():
    subprocess.run([sys.executable, "-c", "import sys, moekit_jax; assert 'torch' not in sys.modules"], check=True)
