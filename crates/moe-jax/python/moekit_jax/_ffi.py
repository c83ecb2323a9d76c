"""The calls of the native handlers. `src/matmul.rs` describes their arguments."""

import contextlib
import ctypes
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from . import _native


class Shard(NamedTuple):
    """All the groups, and the first that has a matrix. Without an offset that is the first of all."""

    sizes: Array
    offset: Array | None


def rows_before(shard: Shard, matrix: int) -> Array:
    """The number of rows before those of the shard's `matrix`."""
    group = matrix if shard.offset is None else shard.offset + matrix
    return jnp.where(jnp.arange(len(shard.sizes)) < group, jnp.maximum(shard.sizes, 0), 0).sum(dtype=shard.sizes.dtype)


def _window(shard: Shard, matrices: int) -> Array:
    sizes, offset = shard
    if offset is None and matrices == len(sizes):
        return sizes
    # Matrices past either end have no rows. The zero is there because JAX cannot gather from an empty array.
    groups = jnp.arange(matrices) + (0 if offset is None else offset)
    local = jnp.pad(sizes, (0, 1)).at[groups].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return jnp.append(rows_before(shard, 0), local)


def call(
    target: str,
    shape: tuple[int, ...],
    dtype: DTypeLike,
    matrices: int,
    lhs: Array,
    rhs: Array,
    shard: Shard,
    existing: Array | None,
) -> Array:
    """Runs `target` for a shard of this many `matrices`. Its result has `shape` and `dtype`."""
    window = _window(shard, matrices)
    arguments = [lhs, rhs, window, shard.sizes, jnp.int32(0) if shard.offset is None else shard.offset]
    # Under `shard_map`, the results vary over the same mesh axes as the operands.
    like = jax.typeof(lhs)
    result = partial(
        jax.ShapeDtypeStruct, sharding=like.sharding.update(spec=jax.P()), manual_axis_type=like.manual_axis_type
    )
    results = [result(shape, dtype), result((_native.scratch_bytes(len(window)),), jnp.uint8)]
    aliases = {} if existing is None else {len(arguments): 0}
    handler = jax.ffi.ffi_call(target, results, vmap_method="sequential", input_output_aliases=aliases)
    return handler(*arguments, *([] if existing is None else [existing]))[0]


def _load_nvrtc() -> None:
    """Loads the NVRTC that came with JAX's CUDA packages, if any, so that the back end finds it by name."""
    packages = Path(jax.__file__).parent.parent
    for pattern in ("libnvrtc-builtins.so.*", "libnvrtc.so.*"):
        for library in packages.glob(f"nvidia/*/lib/{pattern}"):
            # One that does not load leaves the back end to its own search, which says what is missing.
            with contextlib.suppress(OSError):
                ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


_load_nvrtc()
for _target, _platform, _handler in _native.handlers():
    jax.ffi.register_ffi_target(_target, _handler, _platform)
