import jax
import pytest

from jdrop._attention.xla import tile_sizes


@pytest.fixture(scope="module")
def small_tiles():
    """Makes small inputs span many tiles, over examples and heads too unless sharded."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("CPU_TILE", "ACCELERATOR_TILE", "ACCELERATOR_WHOLE"):
            patch.setattr(tile_sizes, name, 1024)
        patch.setattr(tile_sizes, "USUAL_SIDE", 32)
        patch.setattr(tile_sizes, "LEAST_SIDE", 16)
        jax.clear_caches()
        yield
    jax.clear_caches()
