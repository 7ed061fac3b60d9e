"""What NNX's and Linen's modules share. It imports no Flax."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jdrop import _checks

NextKey = Callable[[], Any]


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


@functools.cache
def _option_names(function: Callable[..., Any]) -> tuple[str, ...]:
    names = list(inspect.signature(function).parameters)
    return tuple(name for name in names[names.index("rate") + 1 :] if name != "deterministic")


def needs_key(rate: Any, deterministic: Any) -> bool:
    """Whether a call takes a key from its stream. As in Flax, a shortcut takes none."""
    # An array takes one whatever its value, so that streams advance alike with and without jit.
    certain = _checks.is_certain(_checks.rate(rate)) and not isinstance(rate, Array)
    return _checks.flag(deterministic) is not True and not certain


def call(
    function: Callable[..., tuple[Any, Any]],
    layer: Any,
    inputs: tuple[Any, ...],
    rate: Any,
    deterministic: Any,
    next_key: NextKey,
    return_mask: bool,
) -> Any:
    """Calls `function(key, *inputs, rate, ...)`, with its options read from `layer`."""
    key = next_key() if needs_key(rate, deterministic) else None
    options = {name: getattr(layer, name) for name in _option_names(function)}
    result = function(key, *inputs, rate, deterministic=deterministic, **options)
    return result if return_mask else result[0]


def is_identity(rate: Any, deterministic: Any, scaling: str) -> bool:
    """Whether plain dropout hands back its input unexamined, as Flax's does."""
    if isinstance(rate, Array):
        return deterministic is True and scaling == "train"
    return _checks.rate(rate) == 0 or (deterministic is True and scaling == "train")
