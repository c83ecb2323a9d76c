import re

import jax
import numpy as np
import oracle
import pytest
from oracle import ROWS, SIZES, assert_close, normal

from moekit_jax.megablox import gmm, tgmm

LHS, RHS, OUT = normal((ROWS, 23), (5, 23, 17), (ROWS, 17))
VALID = {gmm: dict(lhs=LHS, rhs=RHS, group_sizes=SIZES), tgmm: dict(lhs=LHS.T, rhs=OUT, group_sizes=SIZES)}


@pytest.mark.parametrize(
    "function, name, value",
    [
        (gmm, "lhs", LHS[0]),
        (gmm, "lhs", LHS.astype(np.int32)),
        (gmm, "rhs", RHS[0]),
        (gmm, "rhs", RHS.mT),
        (gmm, "group_sizes", SIZES[:4]),
        (gmm, "group_sizes", SIZES[None]),
        (gmm, "group_sizes", SIZES.astype(np.float32)),
        (gmm, "group_offset", np.array([1])),
        (gmm, "group_offset", 1.0),
        (gmm, "preferred_element_type", np.int8),
        (gmm, "existing_out", OUT[1:]),
        (gmm, "existing_out", OUT.astype(np.float16)),
        (tgmm, "rhs", OUT[1:]),
        (tgmm, "num_actual_groups", -1),
        (tgmm, "num_actual_groups", 6),
        (tgmm, "existing_out", RHS[1:]),
    ],
)
def test_a_bad_argument_is_named_while_tracing(function, name, value):
    with pytest.raises(ValueError, match=f"`{name}`"):
        function(**VALID[function] | {name: value})


@pytest.mark.parametrize(
    "sizes, offset, message, clamped",
    [
        ([11, -3, 0, 14, 5], 2, "`group_sizes[1]` is -3", ([11, 0, 0, 14, 5], 2, 0)),
        ([11, 27, 0, 40, 5], 2, "`group_sizes` add up to 83", ([11, 27, 0, 22, 0], 2, 0)),
        (SIZES, 6, "`group_offset` is 6", (SIZES, 5, 0)),
        (SIZES, -1, "`group_offset` is -1", (SIZES, 0, 1)),
    ],
)
def test_bad_values_are_refused_on_the_cpu_and_clamped_on_a_gpu(devices, sizes, offset, message, clamped):
    def run():
        return gmm(LHS, RHS[:3], np.array(sizes), group_offset=offset).block_until_ready()

    if devices[0].platform == "cpu":
        # JAX raises the first from a new program, and the second from one that it has run before.
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=re.escape(message)):
            run()
    else:
        valid_sizes, valid_offset, first_matrix = clamped
        assert_close(run(), oracle.gmm(LHS, RHS[first_matrix:3], valid_sizes, valid_offset))


@pytest.mark.parametrize("dtype", [np.uint8, np.int64])
def test_other_integers(dtype):
    with jax.enable_x64():
        actual = gmm(LHS, RHS[:2], SIZES.astype(dtype), group_offset=dtype(3))
    assert_close(actual, oracle.gmm(LHS, RHS[:2], SIZES, 3))
