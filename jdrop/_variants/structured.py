"""Dropout of whole channels, examples or time series: `dropout` with the axes worked out."""

from jax import Array
from jax.typing import ArrayLike

from jdrop._core import checks
from jdrop._core.meshes import AxisName
from jdrop._dropout.dropout import dropout


def channel_layout(x: Array, channel_axis: int) -> tuple[int, tuple[int, ...]]:
    """The channel axis and the spatial axes, which are all others but the first."""
    checks.rank(x, 2, "(batch, ..., channels)")
    channel_axis = checks.axis(channel_axis, x.ndim, "channel_axis")
    return channel_axis, tuple(axis for axis in range(1, x.ndim) if axis != channel_axis)


def channel_dropout(
    key: ArrayLike | None,
    x: ArrayLike,
    rate: ArrayLike,
    *,
    channel_axis: int = -1,
    deterministic: ArrayLike = False,
    axis_name: AxisName = None,
    forward_mode: bool = False,
) -> tuple[Array, Array]:
    """Drops whole channels of each example, and divides the rest by `1 - rate`.

    Args:
        key: As in `dropout`.
        x: Data of shape `(batch, ..., channels)`, with any number of spatial axes.
        rate: The probability of dropping each channel. It may be traced.
        channel_axis: Where the channels are. With 0, `x` is one example with no batch axis.
        deterministic: As in `dropout`.
        axis_name: As in `dropout` with `broadcast_dims`.
        forward_mode: As in `dropout`.

    Returns:
        `(y, mask)`. The mask is True where kept, and of size 1 along the spatial axes.

    Example:
        >>> y, mask = jdrop.channel_dropout(jax.random.key(0), jnp.ones((2, 5, 5, 8)), 0.5)
        >>> mask.shape
        (2, 1, 1, 8)

    Reference:
        Tompson et al., "Efficient object localization using convolutional networks", 2015.
    """
    key, x = checks.key(key), checks.data(x)
    _, spatial = channel_layout(x, channel_axis)
    return dropout(
        key,
        x,
        rate,
        broadcast_dims=spatial,
        deterministic=deterministic,
        axis_name=axis_name,
        forward_mode=forward_mode,
    )


def drop_path(
    key: ArrayLike | None,
    x: ArrayLike,
    rate: ArrayLike,
    *,
    deterministic: ArrayLike = False,
    axis_name: AxisName = None,
    forward_mode: bool = False,
) -> tuple[Array, Array]:
    """Stochastic depth: drops whole examples, and divides the rest by `1 - rate`.

    Args:
        key: As in `dropout`.
        x: A residual branch's output, with the examples along the first axis.
        rate: The probability of dropping each example. It may be traced, as it is in
            a scan over layers.
        deterministic: As in `dropout`.
        axis_name: As in `dropout` with `broadcast_dims`.
        forward_mode: As in `dropout`.

    Returns:
        `(y, mask)`. The mask is True where kept, and of shape `(batch, 1, ..., 1)`.

    Example:
        >>> y, mask = jdrop.drop_path(jax.random.key(0), jnp.ones((4, 10, 8)), 0.2)
        >>> mask.shape
        (4, 1, 1)

    Reference:
        Huang et al., "Deep networks with stochastic depth", 2016.
    """
    key, x = checks.key(key), checks.data(x)
    checks.rank(x, 1, "(batch, ...)")
    return dropout(
        key,
        x,
        rate,
        broadcast_dims=range(1, x.ndim),
        deterministic=deterministic,
        axis_name=axis_name,
        forward_mode=forward_mode,
    )


def recurrent_dropout(
    key: ArrayLike | None,
    x: ArrayLike,
    rate: ArrayLike,
    *,
    time_axis: int = 1,
    deterministic: ArrayLike = False,
    axis_name: AxisName = None,
    forward_mode: bool = False,
) -> tuple[Array, Array]:
    """Dropout with one mask held over all time steps.

    Args:
        key: As in `dropout`.
        x: Sequences, of shape `(batch, time, ...)` by default.
        rate: The probability of dropping each feature of each sequence. It may be traced.
        time_axis: The axis along which the mask is held.
        deterministic: As in `dropout`.
        axis_name: As in `dropout` with `broadcast_dims`.
        forward_mode: As in `dropout`.

    Returns:
        `(y, mask)`. The mask is True where kept, and of size 1 along `time_axis`.

    Example:
        >>> y, mask = jdrop.recurrent_dropout(jax.random.key(0), jnp.ones((4, 10, 8)), 0.2)
        >>> mask.shape
        (4, 1, 8)

    Reference:
        Gal and Ghahramani, "A theoretically grounded application of dropout in recurrent
        neural networks", 2016.
    """
    key, x = checks.key(key), checks.data(x)
    return dropout(
        key,
        x,
        rate,
        broadcast_dims=[checks.axis(time_axis, x.ndim, "time_axis")],
        deterministic=deterministic,
        axis_name=axis_name,
        forward_mode=forward_mode,
    )
