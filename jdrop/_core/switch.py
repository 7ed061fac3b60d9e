"""The one rule for "is dropout on, and does it need a key?"."""

from typing import NamedTuple

from jax import Array

from jdrop._core import checks
from jdrop._core.checks import Flag, Rate
from jdrop._core.numerics import widen_exactly


class Switch(NamedTuple):
    """A checked rate and flag. A Python value is known at compile time, and an array is not."""

    rate: Rate
    deterministic: Flag

    @classmethod
    def of(cls, rate: object, deterministic: object = False, rate_name: str = "rate") -> "Switch":
        """The switch of a function, which reads any value that is not traced."""
        return cls(checks.rate(rate, rate_name), checks.flag(deterministic))

    @classmethod
    def of_layer(
        cls, rate: object, deterministic: object = False, rate_name: str = "rate"
    ) -> "Switch":
        """The switch of a module, which treats a rate that is a JAX array as traced.

        Its RNG stream then advances alike with and without `jit`.
        """
        switch = cls.of(rate, deterministic, rate_name)
        if isinstance(rate, Array) and isinstance(switch.rate, float):
            return switch._replace(rate=widen_exactly(rate))
        return switch

    def _rate_is(self, value: float) -> bool:
        return isinstance(self.rate, float) and self.rate == value

    @property
    def is_on(self) -> bool:
        """Whether anything may be dropped."""
        return self.deterministic is not True and not self._rate_is(0)

    @property
    def needs_key(self) -> bool:
        """Whether a mask must be drawn. A static rate of 1 drops everything without one."""
        return self.is_on and not self._rate_is(1)

    def key_to_draw_with(self, key: Array | None, name: str = "key") -> Array | None:
        """`key`, which has to be there, or `None` if nothing is drawn."""
        if not self.needs_key:
            return None
        if key is None:
            raise ValueError(
                f"{name} is None, but dropout is active. Pass a key such as jax.random.key(0), "
                "or turn dropout off with a static flag or a static rate of 0."
            )
        return key
