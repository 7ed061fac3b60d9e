"""DropConnect: dropout of the weights in a tree of parameters."""

import hashlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import KeyPath, keystr
from jax.typing import ArrayLike

from jdrop._core import checks
from jdrop._core.keys import mark_used
from jdrop._core.meshes import AxisName
from jdrop._core.switch import Switch
from jdrop._dropout.dropout import dropout


def _has_two_axes(path: str, leaf: Array) -> bool:
    return leaf.ndim >= 2


def _leaf_key(key: Array, path: KeyPath) -> Array:
    """A key that depends on the path alone, so that adding a parameter changes no other mask."""
    names = repr([keystr((entry,), simple=True) for entry in path])
    for word in np.frombuffer(hashlib.sha256(names.encode()).digest()[:8], "<u4"):
        key = jax.random.fold_in(key, word)
    return key


def drop_connect[Tree](
    key: ArrayLike | None,
    params: Tree,
    rate: ArrayLike,
    *,
    select: Callable[[str, Array], bool] = _has_two_axes,
    deterministic: ArrayLike = False,
    axis_name: AxisName = None,
    forward_mode: bool = False,
) -> tuple[Tree, Any]:
    """Sets each weight in a tree to zero with probability `rate`, and scales the rest.

    Apply the model with the result, inside the loss. A whole batch then shares the masks; for
    one an example, `vmap` over keys.

    Args:
        key: As in `dropout`. Each leaf's mask depends on it and on the leaf's path.
        params: Any pytree: Linen or Haiku parameters, an `nnx.State`, an Equinox model.
        rate: The probability of dropping each weight. It may be traced.
        select: `select(path, leaf)` says whether to drop a floating-point or complex array, whose
            path reads like `"encoder/dense/kernel"`. The default takes those with two axes or
            more, which leaves out biases and scales unless layers are stacked.
        deterministic: As in `dropout`.
        axis_name: As in `dropout`. By default, shards that hold copies of a weight drop it alike.
        forward_mode: As in `dropout`.

    Returns:
        `(params, masks)`, two trees of the given structure. A mask is True where kept, and `None`
        for a leaf that is left as it is.

    Example:
        >>> params = {"kernel": jnp.ones((4, 8)), "bias": jnp.ones(8)}
        >>> dropped, masks = jdrop.drop_connect(jax.random.key(0), params, 0.5)
        >>> bool((dropped["kernel"] == 2 * masks["kernel"]).all()), masks["bias"]
        (True, None)

    Reference:
        Wan et al., "Regularization of neural networks using DropConnect", 2013.
    """
    key = Switch.of(rate, deterministic).key_to_draw_with(checks.key(key))
    if not callable(select):
        raise TypeError(
            f"select must be a function of a path and a leaf, got {checks.describe(select)}. "
            "For example, pass lambda path, leaf: 'kernel' in path."
        )

    def drop(path: KeyPath, leaf: Any) -> tuple[Any, Array | None]:
        is_weight = isinstance(leaf, Array | np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.inexact)
        if not (is_weight and select(keystr(path, simple=True, separator="/"), leaf)):
            return leaf, None
        return dropout(
            None if key is None else _leaf_key(key, path),
            leaf,
            rate,
            deterministic=deterministic,
            axis_name=axis_name,
            forward_mode=forward_mode,
        )

    if key is not None:
        mark_used(key)
    leaves, tree = jax.tree.flatten_with_path(params)
    results = [drop(path, leaf) for path, leaf in leaves]
    if all(mask is None for _, mask in results):
        raise ValueError(
            f"params has {len(leaves)} leaves, and select takes none of them. By default it takes "
            "floating-point arrays with two axes or more. Check the order of the arguments, or "
            "pass select=lambda path, leaf: True."
        )
    dropped, masks = zip(*results, strict=True)
    return jax.tree.unflatten(tree, dropped), jax.tree.unflatten(tree, masks)
