"""Adopting jdrop in an existing NNX model."""

import warnings
from collections.abc import Iterator
from typing import Any, cast

from flax import nnx

from jdrop._attention.attend import Implementation
from jdrop._bindings import conversion
from jdrop._bindings.control import Path
from jdrop._bindings.conversion import Kind, Options
from jdrop._core.meshes import AxisName
from jdrop.linen._interceptor import Plan
from jdrop.nnx._attention import attention_fn
from jdrop.nnx._dropout import Dropout
from jdrop.nnx._stand_ins import Bridge, ControlledAttention

NNX = conversion.Api(
    nnx.Dropout,
    (nnx.MultiHeadAttention, ControlledAttention),
    nnx.dot_product_attention,
    attention_fn,
)


def modules(model: object) -> list[tuple[Path, nnx.Module]]:
    """Each module once, with its path."""
    nodes = nnx.iter_graph(model, graph=True)
    return [(path, node) for path, node in nodes if isinstance(node, nnx.Module)]


def convert_in_place(module: Any, options: Options) -> bool:
    """Converts one module if it is Flax's, and says whether it was."""
    # In place: a constructor would fork the stream, and a tuple's items can't be replaced.
    kind = NNX.kind(module)
    if kind is Kind.FLAX_DROPOUT:
        module.__class__ = Dropout
        module.scaling = "train"
        module.axis_name, module.forward_mode = options.axis_name, options.forward_mode
    elif kind is Kind.FLAX_ATTENTION:
        module.attention_fn = options.bind(attention_fn)
    elif type(module) is nnx.bridge.ToNNX:
        module.__class__ = Bridge
        cast(Bridge, module).to_nnx__plan = Plan(options)
    else:
        return False
    return True


def hidden_sites(path: Path, module: nnx.Module) -> Iterator[str]:
    """Signs that a module, which is no dropout or attention layer, draws masks all the same."""
    if NNX.kind(module) is not Kind.OTHER or isinstance(module, Bridge):
        return
    where = conversion.place(path)
    if isinstance(module, nnx.bridge.ToNNX):
        yield f"{where}: {type(module).__name__} is a subclass of ToNNX, whose layers are Linen's."
    if type(module).__module__.startswith("flax."):  # Its RNN cells keep a stream for their carry.
        return
    for name, value in vars(module).items():
        if isinstance(value, nnx.Rngs | nnx.RngStream):
            yield (
                f"any mask that {where} draws from its own {name}. jdrop.sites shows whether "
                "there is one."
            )
        elif isinstance(value, nnx.GraphDef) and _has_layers(value):
            yield f"{where}: its {name} is a GraphDef. Convert that module before splitting it."


def _has_layers(graphdef: nnx.GraphDef) -> bool:
    """Whether it would be merged into a module with Flax's Dropout or attention."""
    types = [node.type for node in graphdef.nodes if isinstance(node, nnx.graphlib.NodeDef)]
    return nnx.Dropout in types or nnx.MultiHeadAttention in types


def convert[Model](
    model: Model,
    *,
    axis_name: AxisName = None,
    forward_mode: bool = False,
    implementation: Implementation = None,
) -> Model:
    """Copies a model, with jdrop's `Dropout` and `attention_fn` in place of Flax's.

    The state keeps its layout, so checkpoints open with either model, and shared modules stay
    shared. A Linen module in `nnx.bridge.ToNNX` is converted too. It warns of subclasses and
    custom attention functions, which it leaves as they are, of a module that keeps an RNG stream
    and so may draw masks itself, and if there was nothing to convert.

    Args:
        model: A module, or a tuple, list or dict of them. It is not changed.
        axis_name: As in `jdrop.dropout`, for every converted layer.
        forward_mode: As in `jdrop.dropout`, for every converted layer.
        implementation: As in `jdrop.dot_product_attention`, for every converted attention layer.

    Returns:
        The copy. It has its own Variables, which hold the original's arrays.

    Example:
        >>> import jdrop.nnx
        >>> from flax import nnx
        >>> model = jdrop.nnx.convert(nnx.Sequential(nnx.Dropout(0.1, rngs=nnx.Rngs(0))))
        >>> type(model.layers[0]) is jdrop.nnx.Dropout
        True
    """
    options = Options.of(axis_name, forward_mode, implementation)
    copy = nnx.clone(model, graph=True)
    messages, converted = [], []
    for path, module in modules(copy):
        if convert_in_place(module, options):
            converted.append(module)
        elif (kind := NNX.kind(module)) in conversion.SKIPPED:
            messages.append(conversion.skipped(kind, path, module))
        messages += [f"convert skipped {sign}" for sign in hidden_sites(path, module)]
    if implementation is not None and all(isinstance(module, Dropout) for module in converted):
        raise ValueError(options.unused_implementation())
    for message in messages if converted else [*messages, conversion.NOTHING_FOUND]:
        warnings.warn(message, stacklevel=2)
    return copy
