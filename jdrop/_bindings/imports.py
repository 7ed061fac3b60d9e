"""Importing Flax, which jdrop does not require."""

import importlib

import jax


def require_flax(api: str) -> None:
    """Imports `flax.nnx` or `flax.linen`, or says what to install."""
    try:
        importlib.import_module(f"flax.{api}")
    except (ImportError, AttributeError) as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name in ("flax", f"flax.{api}")
        cause = (
            "Flax is not installed"
            if absent
            else f"the installed one does not import with JAX {jax.__version__} ({error})"
        )
        raise ImportError(
            f"jdrop.{api} needs flax.{api}, and {cause}. jdrop's flax extra picks versions that "
            'work together: run `pip install ".[flax]"` in a checkout of jdrop, or '
            '`pip install "jdrop[flax] @ git+URL"` with the URL of its repository.'
        ) from error
