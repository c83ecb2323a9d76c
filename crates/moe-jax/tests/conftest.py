import os

import jax
import pytest

# For `shard_map`.
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(params=["cpu", "cuda"], autouse=True)
def devices(request):
    """Every test runs on each platform, whose first device is the default one."""
    try:
        found = jax.devices(request.param)
    except RuntimeError as error:
        (pytest.fail if request.param in os.environ.get("MOEKIT_REQUIRE", "") else pytest.skip)(str(error))
    with jax.default_device(found[0]):
        yield found
