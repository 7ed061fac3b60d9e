"""Adopting jdrop in an existing NNX model."""

import warnings
from typing import Any, TypeVar

from flax import nnx

from jdrop._bindings import conversion
from jdrop._bindings.conversion import Kind, Options
from jdrop._core.meshes import AxisName
from jdrop.nnx._attention import attention_fn
from jdrop.nnx._dropout import Dropout

NNX = conversion.Api(
    nnx.Dropout, (nnx.MultiHeadAttention,), nnx.dot_product_attention, attention_fn
)

Model = TypeVar("Model")


def convert(model: Model, *, axis_name: AxisName = None, forward_mode: bool = False) -> Model:
    """Copies a model, with jdrop's `Dropout` and `attention_fn` in place of Flax's.

    The state keeps its layout, so checkpoints open with either model, and shared modules stay
    shared. Subclasses and custom attention functions are left as they are, with a warning for
    each. It also warns if there was nothing to convert.

    Args:
        model: A module, or a tuple, list or dict of them. It is not changed.
        axis_name: As in `jdrop.dropout`, for every converted layer.
        forward_mode: As in `jdrop.dropout`, for every converted layer.

    Returns:
        The copy. It has its own Variables, which hold the original's arrays.

    Example:
        >>> import jdrop.nnx
        >>> from flax import nnx
        >>> model = jdrop.nnx.convert(nnx.Sequential(nnx.Dropout(0.1, rngs=nnx.Rngs(0))))
        >>> type(model.layers[0]) is jdrop.nnx.Dropout
        True
    """
    options = Options.of(axis_name, forward_mode)
    copy = nnx.clone(model, graph=True)
    converted = False
    node: Any
    for path, node in list(nnx.iter_graph(copy, graph=True)):
        kind = NNX.kind(node)
        if kind is Kind.FLAX_DROPOUT:
            # In place: a constructor would fork the stream, and a tuple's items can't be replaced.
            node.__class__ = Dropout
            node.scaling = "train"
            node.axis_name, node.forward_mode = options.axis_name, options.forward_mode
            converted = True
        elif kind is Kind.FLAX_ATTENTION:
            node.attention_fn, converted = options.bind(attention_fn), True
        elif kind in (Kind.SUBCLASS, Kind.CUSTOM_ATTENTION):
            warnings.warn(conversion.skipped(kind, path, node), stacklevel=2)
    if not converted:
        warnings.warn(conversion.NOTHING_FOUND, stacklevel=2)
    return copy
