"""The replacement for `flax.linen.Dropout`."""

from collections.abc import Sequence
from typing import Any

from flax import linen as nn
from jax import Array
from jax.typing import ArrayLike

from jdrop._bindings import operations
from jdrop.linen._layer import Stochastic, run


# Linen derives keys from the class's name, so only a class named Dropout gets Flax's.
class Dropout(Stochastic, operations.Dropout, nn.Dropout):
    """`flax.linen.Dropout` on `jdrop.dropout`: the same arguments and keys, and no variables.

    Attributes:
        rate: The probability of dropping. It may be traced.
        broadcast_dims: Axes along which one decision is shared.
        deterministic: Keep everything. Give it here or to the call, not to both.
        rng_collection: The collection that `make_rng` draws from.
        scaling: As in `jdrop.dropout`.
        axis_name: As in `jdrop.dropout`.
        forward_mode: As in `jdrop.dropout`.

    Example:
        >>> import jdrop.linen
        >>> layer = jdrop.linen.Dropout(0.5, deterministic=False)
        >>> rngs = {"dropout": jax.random.key(0)}
        >>> y, mask = layer.apply({}, jnp.ones(6), return_mask=True, rngs=rngs)
        >>> bool((y == 2 * mask).all())
        True
    """

    # Flax takes these by position too, in this order. Its rate and its flag cannot be traced.
    rate: ArrayLike  # type: ignore[assignment]
    broadcast_dims: Sequence[int] = ()
    deterministic: ArrayLike | None = None  # type: ignore[assignment]
    rng_collection: str = "dropout"

    @nn.compact
    def __call__(
        self,
        inputs: ArrayLike,
        deterministic: ArrayLike | None = None,
        rng: Array | None = None,
        *,
        rate: ArrayLike | None = None,
        return_mask: bool = False,
    ) -> Any:
        """Drops elements of `inputs`.

        Args:
            inputs: Floating-point or complex data.
            deterministic: The flag, if the constructor was not given it. It may be traced.
            rng: A key to use in place of `make_rng`'s.
            rate: Overrides the layer's rate. It may be traced, so a schedule compiles once.
            return_mask: Return `(outputs, mask)`.

        Returns:
            The outputs, with the mask if asked for.
        """
        return run(self, self, inputs, deterministic, rng, rate, return_mask)
