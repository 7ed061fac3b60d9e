import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
# Accelerators default to less, which would hide errors behind wide tolerances.
jax.config.update("jax_default_matmul_precision", "highest")
# A user may have turned these on, and whatever passes with them also passes without.
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

pytest.register_assert_rewrite("tests.support")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def standard_promotion():
    """JAX's default promotion for a whole test, such as one that runs another library's model."""
    from tests.support import allow_promotion  # Its import starts the back end.

    with allow_promotion():
        yield
