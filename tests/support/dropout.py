"""Both passes of dropout, from jdrop and from the reference."""

import functools

import jax

import jdrop
from tests.support import KEY, reference


def both_passes(x, cotangent, rate=0.3, deterministic=False, key=KEY, **options):
    """Gives the output, the mask and the gradient."""
    drop = functools.partial(jdrop.dropout, key, rate=rate, deterministic=deterministic, **options)
    y, pull_back, mask = jax.vjp(drop, x, has_aux=True)
    return y, mask, pull_back(cotangent)[0]


def expected(keep, x, cotangent, rate):
    return reference.apply(keep, x, rate), keep, reference.apply(keep, cotangent, rate)
