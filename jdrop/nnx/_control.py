"""All of an NNX model's dropout at once: its rates, and its masks."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

from flax import nnx
from jax.typing import ArrayLike

from jdrop._bindings import conversion
from jdrop._bindings.control import NO_CONTROL, Change, Only, Path, Request
from jdrop._bindings.conversion import Kind, Options
from jdrop._core import checks
from jdrop.nnx._convert import NNX, convert_in_place, hidden_sites, modules
from jdrop.nnx._layer import Stochastic, own_stream
from jdrop.nnx._stand_ins import Bridge, ControlledAttention

Streams = nnx.Rngs | nnx.RngStream | None


def _view[Model](model: Model, request: Request, rngs: Streams = None) -> Model:
    if not modules(model):
        raise TypeError(
            f"model must be an nnx.Module, or a tuple, list or dict of them; got "
            f"{checks.describe(model)}. For a Linen module, use jdrop.linen."
        )
    view = nnx.clone(model, variables=False, graph=True)
    messages, layers, reached = [], [], False
    module: Any
    for path, module in modules(view):
        convert_in_place(module, Options())
        if isinstance(module, nnx.RNN) and request.change is None:
            _stack_intermediates(module)
        kind, signs = NNX.kind(module), list(hidden_sites(path, module))
        is_layer = kind is not Kind.OTHER or isinstance(module, Bridge)
        if not (is_layer or signs) or not request.covers(path, module):
            continue
        messages += [f"with_dropout and with_masks cannot reach {sign}" for sign in signs]
        reached |= is_layer
        if isinstance(module, Bridge):
            requests = (*module.to_nnx__plan.requests, Request(request.change, only=None))
            module.to_nnx__plan = dataclasses.replace(module.to_nnx__plan, requests=requests)
        elif is_layer:
            NNX.check_controllable(kind, request.after(NO_CONTROL), path, module)
            if isinstance(module, nnx.MultiHeadAttention):
                module.__class__ = ControlledAttention
            module._control = request.after(module._control)
            layers.append((path, module))
    _give_streams(layers, rngs)
    for message in messages if reached else [*messages, conversion.NO_LAYER_FOUND]:
        warnings.warn(message, stacklevel=3)
    return view


def _stack_intermediates(rnn: Any) -> None:
    """By default an RNN carries all state from step to step, so no step may add a mask."""
    rnn.state_axes = nnx.StateAxes({nnx.Intermediate: 0, **rnn.state_axes})


def _give_streams(layers: Sequence[tuple[Path, Any]], rngs: Streams) -> None:
    """Gives a stream to each layer that has none, with a key for each layer of a stack."""
    # A model may keep one key for a stack and split it at each call, so neighbours know best.
    neighbours = {
        path[:-1]: layer.rngs.key.shape for path, layer in layers if layer.rngs is not None
    }
    for path, layer in layers:
        if layer.rngs is not None:
            continue
        if isinstance(layer, Stochastic):
            stream, stack = own_stream(rngs, layer.rng_collection), neighbours.get(path[:-1], ())
        else:
            stream, stack = own_stream(rngs, "dropout"), layer.query.kernel.shape[:-3]
            stack = stack and neighbours.get(path[:-1], stack)
        if stream is not None:
            layer.rngs = nnx.data(stream.split(stack) if stack else stream)


def with_dropout[Model](
    model: Model,
    *,
    rate: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    off: ArrayLike = False,
    only: Only | None = None,
    rngs: Streams = None,
) -> Model:
    """A view of a model with every dropout rate set, scaled or switched off.

    It reaches Flax's layers, which it converts, and jdrop's: attention and RNN cells too. The
    values may be traced, so call it inside `jit`, and a schedule or a sweep compiles once.

    Args:
        model: A module, or a tuple, list or dict of them. It is not changed.
        rate: The rate of every layer, in place of its own.
        scale: A factor for every layer's rate.
        off: If true, every layer acts as in evaluation. If false, each follows its own flag.
        only: A function of a layer's path and the layer, true for those to change.
        rngs: Gives a stream to each layer that has none, such as attention built with
            `dropout_rate=0`. Without one, such a layer raises if it has to drop.

    Returns:
        The view. It shares the model's Variables, so the model's streams advance.

    Example:
        >>> import jdrop.nnx
        >>> from flax import nnx
        >>> @nnx.jit
        ... def predict(model, x, rate):
        ...     return jdrop.nnx.with_dropout(model, rate=rate)(x)
        >>> predict(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), jnp.ones(3), 0.0)
        Array([1., 1., 1.], dtype=float32)
    """
    if not isinstance(rngs, Streams):
        own_stream(rngs, "dropout")  # It raises, even if every layer has a stream.
    return _view(model, Request(Change.of(rate, scale, off), only), rngs)


def with_masks[Model](model: Model, *, only: Only | None = None) -> Model:
    """A view of a model whose layers sow their masks, for `nnx.capture` to collect.

    It reaches the layers that `with_dropout` does. Each call that may drop adds a `PackedMask` to
    the layer's `nnx.Intermediate` named `"mask"`.

    Args:
        model: A module, or a tuple, list or dict of them. It is not changed.
        only: A function of a layer's path and the layer, true for those to record.

    Returns:
        The view. It shares the model's Variables, so the model's streams advance.

    Example:
        >>> import jdrop.nnx
        >>> from flax import nnx
        >>> model = jdrop.nnx.with_masks(nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
        >>> y, sown = nnx.capture(model, nnx.Intermediate)(jnp.ones(6))
        >>> bool((y == jnp.where(sown["mask"][0].unpack(), 2, 0)).all())
        True
    """
    return _view(model, Request(None, only))
