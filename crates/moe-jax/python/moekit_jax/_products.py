"""The two products. Each one's gradients are made of both, so they have derivatives of any order."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from . import _ffi
from ._ffi import Shard

# Both operands, the shard, and whether there was an `existing`: an empty tuple if so, which JAX does not trace.
Saved = tuple[Array, Array, Shard, tuple[()] | None]
Gradients = tuple[Array, Array, None, Array | None]


def vary_together(*operands: Array | Shard | None) -> Any:  # noqa: ANN401
    """Under `shard_map`, makes all the arrays vary over the same mesh axes.

    JAX differentiates this cast into the sum over devices that a replicated operand's gradient needs.
    """
    axes = {axis for leaf in jax.tree.leaves(operands) for axis in jax.typeof(leaf).manual_axis_type.varying}
    # Every host must write the same program, so the order is fixed.
    return jax.tree.map(
        lambda leaf: jax.lax.pcast(leaf, tuple(sorted(axes - jax.typeof(leaf).manual_axis_type.varying)), to="varying"),
        operands,
    )


@partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def product(lhs: Array, rhs: Array, shard: Shard, existing: Array | None, dtype: DTypeLike, transposed: bool) -> Array:
    """[M, K] times [G, K, N], or [G, N, K] if `transposed`. Rows outside the shard are those of `existing`, or zero."""
    target, outputs = ("moekit_gmm_transposed", rhs.shape[1]) if transposed else ("moekit_gmm", rhs.shape[2])
    return _ffi.call(target, (len(lhs), outputs), dtype, len(rhs), lhs, rhs, shard, existing)


@partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def outer_product(lhs: Array, rhs: Array, shard: Shard, existing: Array | None, dtype: DTypeLike, count: int) -> Array:
    """[count, K, N] from [M, K] and [M, N]: the sum of the outer products of each group's rows, plus `existing`."""
    return _ffi.call("moekit_tgmm", (count, lhs.shape[1], rhs.shape[1]), dtype, count, lhs, rhs, shard, existing)


def _saving(op: jax.custom_vjp[Array]) -> Any:  # noqa: ANN401
    def forward(lhs: Array, rhs: Array, shard: Shard, existing: Array | None, *options: object) -> tuple[Array, Saved]:
        return op(lhs, rhs, shard, existing, *options), (lhs, rhs, shard, None if existing is None else ())

    return forward


def _as_operand(gradient: Array, lhs: Array, rhs: Array) -> Array:
    """With bf16 operands, a wider gradient is rounded to bf16, as a TPU does at JAX's default precision.

    megablox's results are f32 by default, and a product of mixed dtypes cannot use the tensor cores.
    """
    may_round = jax.default_matmul_precision.value in (None, "default", "bfloat16")
    return gradient.astype(jnp.bfloat16) if may_round and lhs.dtype == rhs.dtype == jnp.bfloat16 else gradient


def _product_backward(_: DTypeLike, transposed: bool, saved: Saved, gradient: Array) -> Gradients:
    lhs, rhs, shard, existing = saved
    operand = _as_operand(gradient, lhs, rhs)
    left, right = (operand, lhs) if transposed else (lhs, operand)
    return (
        product(operand, rhs, shard, None, lhs.dtype, not transposed),
        outer_product(left, right, shard, None, rhs.dtype, len(rhs)),
        None,
        None if existing is None else _outside(gradient, shard, len(rhs)),
    )


def _outside(rows: Array, shard: Shard, matrices: int) -> Array:
    """`rows`, with zeros for those of the shard."""
    numbers = jnp.arange(len(rows))[:, None]
    return jnp.where((numbers < _ffi.rows_before(shard, 0)) | (numbers >= _ffi.rows_before(shard, matrices)), rows, 0)


def _outer_product_backward(_: DTypeLike, __: int, saved: Saved, gradient: Array) -> Gradients:
    lhs, rhs, shard, existing = saved
    operand = _as_operand(gradient, lhs, rhs)
    return (
        product(rhs, operand, shard, None, lhs.dtype, True),
        product(lhs, operand, shard, None, rhs.dtype, False),
        None,
        None if existing is None else gradient,
    )


product.defvjp(_saving(product), _product_backward)
outer_product.defvjp(_saving(outer_product), _outer_product_backward)
