"""Adopting jdrop in an existing NNX model."""

from typing import Any, TypeVar

from flax import nnx

from jdrop._bindings import layers
from jdrop._core.meshes import AxisName
from jdrop.nnx._attention import attention_fn
from jdrop.nnx._dropout import Dropout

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
    axis_name = layers.hashable_axes(axis_name)
    ours = layers.bind_options(attention_fn, axis_name, forward_mode)
    options = {"scaling": "train", "axis_name": axis_name, "forward_mode": forward_mode}
    copy = nnx.clone(model, graph=True)
    skips, converted = [], False
    node: Any
    for path, node in list(nnx.iter_graph(copy, graph=True)):
        if type(node) is nnx.Dropout:
            # In place: a constructor would fork the stream, and a tuple's items can't be replaced.
            node.__class__ = Dropout
            for name, value in options.items():
                setattr(node, name, value)
            converted = True
        elif isinstance(node, nnx.Dropout) and not isinstance(node, Dropout):
            skips.append(layers.skipped(path, node))
        elif isinstance(node, nnx.MultiHeadAttention):
            custom = node.attention_fn is not nnx.dot_product_attention
            if type(node) is nnx.MultiHeadAttention and not custom:
                node.attention_fn, converted = ours, True
            elif not layers.is_jdrops(node.attention_fn, attention_fn):
                skips.append(layers.skipped(path, node, custom_attention=custom))
    layers.warn(skips, converted, stacklevel=2)
    return copy
