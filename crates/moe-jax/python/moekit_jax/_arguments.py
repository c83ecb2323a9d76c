"""The checks of arguments that need only shapes and dtypes, and so are made while JAX traces."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ._ffi import Shard


def expect_float(name: str, dtype: DTypeLike) -> None:
    if jnp.dtype(dtype) not in (jnp.float32, jnp.bfloat16, jnp.float16):
        raise ValueError(f"`{name}` is {jnp.dtype(dtype)}, expected float32, bfloat16 or float16")


def _expect_whole(name: str, array: Array) -> None:
    """XLA cannot partition a foreign call, and an explicit mesh axis asks for an error rather than a hidden gather."""
    if any(spec := jax.typeof(array).sharding.spec):
        raise ValueError(f"`{name}` is sharded as {spec}; make the call inside `jax.shard_map`")


def _expect_axes(name: str, array: Array, axes: int) -> None:
    _expect_whole(name, array)
    if array.ndim != axes:
        raise ValueError(f"`{name}` has shape {array.shape}, expected {axes} axes")


def expect_operand(name: str, array: Array, axes: int) -> None:
    _expect_axes(name, array, axes)
    expect_float(name, array.dtype)


def expect_existing(existing: Array | None, shape: tuple[int, ...], dtype: DTypeLike) -> None:
    if existing is None:
        return
    _expect_whole("existing_out", existing)
    if (existing.shape, existing.dtype) != (shape, dtype):
        raise ValueError(
            f"`existing_out` is {existing.dtype} {existing.shape}, but the result is {jnp.dtype(dtype)} {shape}"
        )


def _as_indices(name: str, values: ArrayLike, axes: int) -> Array:
    array = jnp.asarray(values)
    _expect_axes(name, array, axes)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise ValueError(f"`{name}` is {array.dtype}, expected integers")
    return array if array.dtype == jnp.int64 else array.astype(jnp.int32)


def as_shard(sizes: ArrayLike, offset: ArrayLike | None) -> Shard:
    return Shard(
        _as_indices("group_sizes", sizes, 1), None if offset is None else _as_indices("group_offset", offset, 0)
    )
