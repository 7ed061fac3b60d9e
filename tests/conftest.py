import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
# Accelerators default to less, which would hide errors behind wide tolerances.
jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
