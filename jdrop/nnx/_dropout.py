"""The replacement for `flax.nnx.Dropout`."""

import dataclasses
from typing import Any

from flax import nnx
from jax.typing import ArrayLike

from jdrop._bindings import operations
from jdrop.nnx._layer import ArrayLayer, KeySource


@dataclasses.dataclass(eq=False, repr=False)
class Dropout(ArrayLayer, operations.Dropout, nnx.Dropout):
    """`flax.nnx.Dropout` on `jdrop.dropout`: the same arguments, keys and state.

    Args:
        rate: The probability of dropping. An array, traced or not, is held as a
            `DropoutRate`, so layers built by `nnx.vmap` can each have their own.
        broadcast_dims: Axes along which one decision is shared.
        deterministic: Keep everything. `train()`, `eval()` and `nnx.view` set it.
        rng_collection: The stream to take from an `nnx.Rngs`.
        rngs: Where the layer's own stream is forked from. Without it, each call needs `rngs`.
        scaling: As in `jdrop.dropout`.
        axis_name: As in `jdrop.dropout`.
        forward_mode: As in `jdrop.dropout`.

    Example:
        >>> import jdrop.nnx
        >>> from flax import nnx
        >>> layer = jdrop.nnx.Dropout(0.5, rngs=nnx.Rngs(0))
        >>> y, mask = layer(jnp.ones(6), return_mask=True)
        >>> bool((y == 2 * mask).all())
        True
    """

    def __call__(
        self,
        inputs: ArrayLike,
        *,
        deterministic: ArrayLike | None = None,
        rngs: KeySource = None,
        rate: ArrayLike | None = None,
        return_mask: bool = False,
    ) -> Any:
        """Drops elements of `inputs`.

        Args:
            inputs: Floating-point or complex data.
            deterministic: Overrides the layer's flag. It may be traced.
            rngs: An `nnx.Rngs`, a stream or a key, to use in place of the layer's stream.
            rate: Overrides the layer's rate. It may be traced, so a schedule compiles once.
            return_mask: Return `(outputs, mask)`.

        Returns:
            The outputs, with the mask if asked for.
        """
        flag = self.deterministic if deterministic is None else deterministic
        if rate is None and not return_mask:  # The usual shortcuts, inline to match Flax's cost.
            if flag is True and self.scaling == "train":
                return inputs
            is_zero = type(self.rate) is float and self.rate == 0
            if flag is False and is_zero and not self._control.changes:
                return inputs
        switch = self._switch_of_call(rate, flag)
        return self._run(inputs, switch, lambda: self._next_key(rngs), return_mask)
