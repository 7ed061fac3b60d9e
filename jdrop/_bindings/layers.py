"""What NNX's and Linen's modules share. It imports no Flax."""

import functools
import importlib
import inspect
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax import Array

from jdrop._core import checks
from jdrop._core.switch import Switch
from jdrop._softmax.output import softmax_output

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


def typed_key(key: Any, name: str = "key") -> Array:
    """One key of either kind, as a typed one."""
    key = checks.key(key, name)
    if key is None:
        raise TypeError(f"{name} must be a PRNG key, got None. Make one with jax.random.key(seed).")
    return jax.random.wrap_key_data(key) if key.dtype == np.uint32 else key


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
    key = next_key() if Switch.of_layer(rate, deterministic).needs_key else None
    options = {name: getattr(layer, name) for name in _option_names(function)}
    result = function(key, *inputs, rate, deterministic=deterministic, **options)
    return result if return_mask else result[0]


def is_identity(rate: Any, deterministic: Any, scaling: str) -> bool:
    """Whether plain dropout hands back its input unexamined, as Flax's does."""
    # Inference scaling changes the input in evaluation too, unless the rate is 0.
    return not Switch.of_layer(rate, deterministic is True and scaling == "train").is_on


def bind_options(attention_fn: Callable[..., Any], axis_name: Any, forward_mode: bool) -> Any:
    """The attention function of a converted model."""
    if axis_name is None and not forward_mode:
        return attention_fn
    return functools.partial(attention_fn, axis_name=axis_name, forward_mode=forward_mode)


def skipped(path: Iterable[Any], module: Any, *, custom_attention: bool = False) -> str:
    """The warning for a module that `convert` leaves as it is."""
    place = "/".join(map(str, path)) or "the model"
    if custom_attention:
        return f"convert skipped {place}: it has a custom attention_fn, which may do other work."
    return (
        f"convert skipped {place}: {type(module).__name__} is a subclass, which may do other "
        "work. Give it jdrop's Dropout as its base, or jdrop's attention_fn."
    )


def is_jdrops(attention_fn: Any, ours: Callable[..., Any]) -> bool:
    """Whether an attention function needs no converting."""
    return getattr(attention_fn, "func", attention_fn) is ours


def warn(skips: Iterable[str], converted: bool, stacklevel: int) -> None:
    """Tells the user what `convert` did not do."""
    nothing = "convert found nothing to convert: no Flax Dropout or default attention function."
    for message in [*skips, *([] if converted else [nothing])]:
        warnings.warn(message, stacklevel=stacklevel + 1)


def hashable_axes(axis_name: Any) -> Any:
    """An `axis_name` that can be a static attribute."""
    return tuple(axis_name) if isinstance(axis_name, list) else axis_name


def softmax(layer: Any, logits: Any, labels: Any) -> tuple[Array, Array | None]:
    """A `SoftmaxOutput`'s call. One layer serves training and prediction, which has no loss."""
    loss_options = () if labels is None else ("ignore_label", "smoothing", "reduction", "axis_name")
    options = {name: getattr(layer, name) for name in ("axis", "forward_mode", *loss_options)}
    return softmax_output(logits, labels, **options)
