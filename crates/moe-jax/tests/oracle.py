"""The products and their gradients in NumPy and float64, group by group."""

import jax.numpy as jnp
import numpy as np

# With an empty group, and three rows of 60 in no group.
SIZES = np.array([11, 27, 0, 14, 5], np.int32)
ROWS = 60


def normal(*shapes, dtype=jnp.float32):
    """Values that bf16 holds exactly."""
    random = np.random.default_rng(abs(hash(shapes)))
    return [random.normal(size=shape).astype(jnp.bfloat16).astype(dtype) for shape in shapes]


def _rows(sizes, group):
    return slice(sum(sizes[:group]), sum(sizes[: group + 1]))


def gmm(lhs, rhs, sizes, offset=0, existing=None):
    out = np.zeros((len(lhs), rhs.shape[2])) if existing is None else np.array(existing, np.float64)
    for index, matrix in enumerate(rhs):
        rows = _rows(sizes, offset + index)
        out[rows] = np.float64(lhs[rows]) @ np.float64(matrix)
    return out


def tgmm(lhs, rhs, sizes, offset, count):
    parts = [_rows(sizes, offset + index) for index in range(count)]
    return np.stack([np.float64(lhs[:, rows]) @ np.float64(rhs[rows]) for rows in parts])


def gmm_gradients(lhs, rhs, sizes, offset, gradient):
    return gmm(gradient, rhs.mT, sizes, offset), tgmm(lhs.T, gradient, sizes, offset, len(rhs))


def assert_close(actual, expected, dtype=jnp.float32):
    """Within one rounding to `dtype`, and the error of summing in f32."""
    assert (actual.shape, actual.dtype) == (expected.shape, dtype)
    slack = 1e-5 * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(np.asarray(actual, np.float64), expected, float(jnp.finfo(dtype).eps), slack, False)
