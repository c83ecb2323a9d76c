"""`moekit_jax.megablox.gmm` with both gradients, against `jax.lax.ragged_dot`, on a GPU.

Usage: python benches/peers/jax_gmm.py [PREFIX...]

XLA's stream is private, so this takes the wall clock, which includes the host's time to start a call.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from common import GRANITE, LARGE_SHAPES, OTHER_SHAPES, Shape, report, selected
from moekit_jax.megablox import gmm

# The rest of `moekit bench`. A card at its power limit runs faster after a longer one, so all get the same.
REST_SECONDS = 0.004
BUDGET_SECONDS = 0.05
# Two roundings to bf16 differ by less than this, in relative L2.
TOLERANCE = 5e-3

Product = Callable[[Array, Array, Array], Array]
Arrays = tuple[Array, ...]


def even_groups(lhs: Array, rhs: Array, _: Array) -> Array:
    """As many FLOPs in a plain batched matmul, which shows what raggedness costs."""
    return (lhs.reshape(len(rhs), -1, lhs.shape[1]) @ rhs).reshape(len(lhs), -1)


# The first is the one that the others are checked against.
PRODUCTS: dict[str, Product] = {
    "moekit": partial(gmm, preferred_element_type=jnp.bfloat16),
    "moekit, f32 result": gmm,
    "ragged_dot": jax.lax.ragged_dot,
    "even groups": even_groups,
}
WORKLOADS = {
    f"jax-gmm/{name}-{projection}": (shape, inputs, outputs)
    for name, shape in ({"granite": GRANITE} | LARGE_SHAPES | {"gpt-oss": OTHER_SHAPES["gpt-oss"]}).items()
    for projection, inputs, outputs in (("up", shape.hidden, 2 * shape.width), ("down", shape.width, shape.hidden))
}


@partial(jax.jit, static_argnums=0)
def step(product: Product, lhs: Array, rhs: Array, sizes: Array, gradient: Array) -> Arrays:
    out, backward = jax.vjp(lambda lhs, rhs: product(lhs, rhs, sizes), lhs, rhs)
    return out, *backward(gradient.astype(out.dtype))


@partial(jax.jit, static_argnums=(0, 1, 2))
def operands(shape: Shape, inputs: int, outputs: int) -> Arrays:
    """The arguments of `step`. Routing is the top-k of random logits."""
    logits = np.random.default_rng(0).normal(size=(shape.tokens, shape.experts))
    sizes = np.bincount(logits.argsort()[:, -shape.top_k :].ravel(), minlength=shape.experts)
    rows = shape.tokens * shape.top_k
    lhs, rhs, gradient = (
        jax.random.normal(jax.random.key(seed), extents, jnp.bfloat16)
        for seed, extents in enumerate([(rows, inputs), (shape.experts, inputs, outputs), (rows, outputs)])
    )
    return lhs, rhs, jnp.asarray(sizes, jnp.int32), gradient


@jax.jit
def largest_error(actual: Arrays, expected: Arrays) -> Array:
    """The largest relative L2 error among the results."""
    pairs = [(own.astype(jnp.float32), other.astype(jnp.float32)) for own, other in zip(actual, expected, strict=True)]
    return jnp.stack([jnp.sqrt(((own - other) ** 2).sum() / (other**2).sum()) for own, other in pairs]).max()


def median_us(work: Callable[[], Arrays]) -> float:
    """Of 3 to 15 runs, as many as the budget allows."""
    times: list[float] = []
    while len(times) < 3 or (len(times) < 15 and sum(times) < BUDGET_SECONDS):
        time.sleep(REST_SECONDS)
        start = time.perf_counter()
        jax.block_until_ready(work())
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def prepare(workload: str) -> Callable[[], None]:
    """Compiles the workload's programs, and returns what checks and times them."""
    make = operands.lower(*WORKLOADS[workload]).compile()
    steps = {name: step.lower(product, *make.out_info).compile() for name, product in PRODUCTS.items()}
    checks = {
        name: largest_error.lower(each.out_info, steps["moekit"].out_info).compile() for name, each in steps.items()
    }

    def measure() -> None:
        arguments = make()
        expected = steps["moekit"](*arguments)
        for name, compiled in steps.items():
            # `ragged_dot` may expand the rows for every group.
            memory = compiled.memory_analysis()
            assert memory is not None
            scratch = memory.temp_size_in_bytes
            if scratch > jax.devices()[0].memory_stats()["bytes_limit"]:
                print(f"{workload}: {name} needs {scratch / 1e9:.0f} GB, and does not fit", file=sys.stderr)
                continue
            error = float(checks[name](compiled(*arguments), expected))
            if name != "even groups" and not error < TOLERANCE:
                sys.exit(f"{workload}: {name} and moekit differ by {error}")
            report(workload, name, "bf16", median_us(partial(compiled, *arguments)), scratch_bytes=scratch)

    return measure


if __name__ == "__main__":
    for chosen in filter(selected, WORKLOADS):
        prepare(chosen)()
