"""Paddle's `dropout`, and its seeded CPU masks."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jdrop._core import checks
from jdrop._core.checks import Rate
from jdrop._core.meshes import AxisName
from jdrop._core.switch import Switch
from jdrop._dropout.apply import Scaling, apply, evaluate, unpack_for
from jdrop._dropout.dropout import draw_and_apply
from jdrop._dropout.source import MaskSource, all_kept, mask_shape, mask_source
from jdrop._packed import PackedMask
from jdrop.compat._engines import ENGINES, uniforms

__all__ = ["dropout", "seeded_mask"]

Engine = Literal["mt19937_64", "minstd"]
Mode = Literal["upscale_in_train", "downscale_in_infer", "downgrade_in_infer"]

_SCALINGS: dict[str, Scaling] = {
    "upscale_in_train": "train",
    "downscale_in_infer": "inference",
    "downgrade_in_infer": "inference",
}


def _check_seed(value: Any, engine: Engine) -> int:
    checks.choice("engine", engine, tuple(ENGINES))
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            "seed must be a static integer, got a traced value. For Paddle's seed tensor, "
            "pass jax.random.key(seed) as the key."
        )
    seed = checks.integer(value, "seed")
    if seed == 0 and engine == "mt19937_64":
        raise ValueError(
            "seed=0 selects Paddle's global stream, which jdrop does not reproduce. "
            "Use a nonzero seed in both."
        )
    return seed


def seeded_mask(
    seed: int, shape: int | Sequence[int], p: ArrayLike, *, engine: Engine = "mt19937_64"
) -> Array:
    """The mask that Paddle's CPU kernel draws with `fix_seed`, bit for bit.

    It is for checking a port, not for training: it is computed on the host, is a
    constant under `jit`, and is the same on every call and every shard.

    Args:
        seed: A static integer.
        shape: The mask's shape.
        p: The probability of dropping. It may be traced.
        engine: `"mt19937_64"` for current Paddle, or `"minstd"` for the old releases
            behind the vector in Paddle's C++ test.

    Returns:
        A bool array, True where kept.

    Example:
        >>> from jdrop.compat import paddle
        >>> paddle.seeded_mask(3, (8,), 0.5, engine="minstd").astype(int)
        Array([0, 0, 1, 1, 1, 1, 1, 0], dtype=int32)
    """
    seed, shape, p = _check_seed(seed, engine), checks.shape(shape), checks.rate(p, "p")
    drawn = uniforms(engine, seed, math.prod(shape)).reshape(shape)
    if isinstance(p, float):
        return jnp.asarray(drawn >= np.float32(p))
    return (p.astype(np.float32) <= drawn) & (p >= 0)


@jax.jit(static_argnames=("shared", "scaling", "forward_mode"))
def _from_key(
    source: MaskSource, x: Array, shared: tuple[int, ...], scaling: Scaling, forward_mode: bool
) -> tuple[Array, Array]:
    out, keep = draw_and_apply(source, x, shared, scaling, forward_mode)
    return out, keep.astype(np.uint8)


@jax.jit(static_argnames=("scaling", "forward_mode"))
def _from_mask(
    keep: Array, x: Array, p: Rate, inference: ArrayLike, scaling: Scaling, forward_mode: bool
) -> tuple[Array, Array]:
    out = apply(PackedMask.pack(keep), x, p, inference, scaling, forward_mode)
    return out, unpack_for(keep | inference, x).astype(np.uint8)


def _shared_axes(axis: int | Sequence[int] | None, ndim: int) -> tuple[int, ...]:
    if axis is None:
        return ()
    varying = checks.axes(axis, ndim, "axis")
    if not varying:
        raise ValueError(
            f"axis must name the axes along which the mask varies, got {axis!r}. "
            "Pass axis=None for one decision an element."
        )
    return tuple(other for other in range(ndim) if other not in varying)


def dropout(
    key: ArrayLike | None,
    x: ArrayLike,
    p: ArrayLike = 0.5,
    *,
    axis: int | Sequence[int] | None = None,
    training: ArrayLike = True,
    mode: Mode = "upscale_in_train",
    seed: int | None = None,
    engine: Engine = "mt19937_64",
    axis_name: AxisName = None,
    forward_mode: bool = False,
) -> tuple[Array, Array]:
    """Paddle's `dropout`: `jdrop.dropout` with a uint8 mask, or with Paddle's own.

    Args:
        key: One PRNG key; for Paddle's seed tensor, `jax.random.key(seed)`. It is `None`
            with `seed`, and may be `None` where nothing is drawn.
        x: Floating-point data.
        p: The probability of dropping. It may be traced.
        axis: The axes along which the mask varies. `None` means all.
        training: The opposite of Paddle's `is_test`. It may be traced.
        mode: `"upscale_in_train"` divides kept values by `1 - p`. `"downscale_in_infer"`,
            or `"downgrade_in_infer"`, multiplies by `1 - p` in inference.
        seed: Paddle's `fix_seed`: use `seeded_mask`, the same mask on every call.
        engine: The generator for `seed`, as in `seeded_mask`.
        axis_name: As in `jdrop.dropout`.
        forward_mode: As in `jdrop.dropout`.

    Returns:
        `(out, mask)`. The mask is uint8, 1 where kept, of size 1 along the axes that
        `axis` leaves out, and all ones in inference.

    Example:
        >>> from jdrop.compat import paddle
        >>> paddle.dropout(None, jnp.ones(4), 0.5, seed=3)
        (Array([2., 0., 2., 0.], dtype=float32), Array([1, 0, 1, 0], dtype=uint8))
    """
    if type(key) is int:
        raise TypeError(
            f"key must be a PRNG key, got {key}. Pass jax.random.key({key}), or key=None and "
            f"seed={key} for Paddle's fix_seed."
        )
    key, x, p = checks.key(key), checks.data(x), checks.rate(p, "p")
    shared = _shared_axes(axis, x.ndim)
    checks.choice("mode", mode, tuple(_SCALINGS))
    scaling, inference = _SCALINGS[mode], checks.flag(training, "training") ^ True
    if seed is None:
        if engine != "mt19937_64":
            raise ValueError(f"engine={engine!r} applies only to a fixed seed. Pass seed= too.")
        source = mask_source(key, x, Switch.of(p, inference), axis_name, shared=bool(shared))
        if source is not None:
            return _from_key(source, x, shared, scaling, forward_mode)
    else:
        seed = _check_seed(seed, engine)
        if key is not None or axis_name not in (None, ()):
            name = "axis_name" if key is None else "key"
            raise ValueError(f"seed={seed} fixes the mask, so {name} cannot apply. Pass only one.")
        if Switch.of(p, inference).is_on:
            keep = seeded_mask(seed, mask_shape(x, shared), p, engine=engine)
            return _from_mask(keep, x, p, inference, scaling, forward_mode)
    return evaluate(x, p, scaling, forward_mode), all_kept(x, shared, np.uint8)
