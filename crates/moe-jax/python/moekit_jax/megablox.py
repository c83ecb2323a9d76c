"""The functions of `jax.experimental.pallas.ops.tpu.megablox`, on CPUs and NVIDIA GPUs.

`tiling` and `interpret` are accepted and ignored.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from . import _products
from ._arguments import as_shard, expect_existing, expect_float, expect_operand

__all__ = ["gmm", "tgmm"]


@partial(jax.jit, static_argnames=("preferred_element_type", "tiling", "transpose_rhs", "interpret"))
def gmm(
    lhs: Array,
    rhs: Array,
    group_sizes: ArrayLike,
    preferred_element_type: DTypeLike = jnp.float32,
    tiling: object = (128, 128, 128),
    group_offset: ArrayLike | None = None,
    existing_out: Array | None = None,
    transpose_rhs: bool = False,
    interpret: bool = False,
) -> Array:
    """[M, N]: `lhs[rows of g] @ rhs[g - group_offset]`, for `lhs` [M, K] and `rhs` [G, K, N].

    With `transpose_rhs`, `rhs` is [G, N, K]. `group_sizes` cuts the rows into consecutive groups. `rhs` may be a shard,
    whose first matrix is that of group `group_offset`, which may be traced. Rows that have no matrix are those of
    `existing_out`, or zero.
    """
    expect_operand("lhs", lhs, 2)
    expect_operand("rhs", rhs, 3)
    expect_float("preferred_element_type", preferred_element_type)
    shard, dtype = as_shard(group_sizes, group_offset), jnp.dtype(preferred_element_type)
    inputs, outputs = rhs.shape[:0:-1] if transpose_rhs else rhs.shape[1:]
    if inputs != lhs.shape[1]:
        raise ValueError(f"`rhs` {rhs.shape} takes rows of {inputs}, but those of `lhs` have {lhs.shape[1]}")
    if len(rhs) > len(shard.sizes):
        raise ValueError(f"`rhs` has {len(rhs)} matrices, but `group_sizes` has only {len(shard.sizes)} groups")
    expect_existing(existing_out, (len(lhs), outputs), dtype)
    return _products.product(*_products.vary_together(lhs, rhs, shard, existing_out), dtype, transpose_rhs)


@partial(jax.jit, static_argnames=("preferred_element_type", "tiling", "num_actual_groups", "interpret"))
def tgmm(
    lhs: Array,
    rhs: Array,
    group_sizes: ArrayLike,
    preferred_element_type: DTypeLike = jnp.float32,
    tiling: object = (128, 128, 128),
    group_offset: ArrayLike | None = None,
    num_actual_groups: int | None = None,
    existing_out: Array | None = None,
    interpret: bool = False,
) -> Array:
    """[num_actual_groups, K, N]: `lhs[:, rows of g] @ rhs[rows of g]`, for `lhs` [K, M] and `rhs` [M, N].

    The first matrix is that of group `group_offset`, and `existing_out` is added. By default there are as many matrices
    as `group_sizes` has groups, even with an offset; those past the last group get no rows.
    """
    expect_operand("lhs", lhs, 2)
    expect_operand("rhs", rhs, 2)
    expect_float("preferred_element_type", preferred_element_type)
    shard, dtype = as_shard(group_sizes, group_offset), jnp.dtype(preferred_element_type)
    if lhs.shape[1] != len(rhs):
        raise ValueError(f"`rhs` has {len(rhs)} rows, but `lhs` has {lhs.shape[1]} columns")
    count = len(shard.sizes) if num_actual_groups is None else num_actual_groups
    if not 0 <= count <= len(shard.sizes):
        raise ValueError(f"`num_actual_groups` is {count}, but `group_sizes` has {len(shard.sizes)} groups")
    expect_existing(existing_out, (count, len(lhs), rhs.shape[1]), dtype)
    # `lhs` is usually the transpose of the tokens, and XLA cancels the two.
    return _products.outer_product(*_products.vary_together(lhs.T, rhs, shard, existing_out), dtype, count)
