"""Putting jdrop's draw in place of `jax.random.bernoulli`'s, throughout a traced program.

Each new equation has the type of the old one, so every other equation stays as it is.
"""

import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core, linear_util

from jdrop._transform import bernoulli
from jdrop._transform.listing import Draw, list_draws
from jdrop._transform.programs import Program, is_entered, opened
from jdrop._transform.redraw import packed_bernoulli
from jdrop._transform.tracing import trace_rule, tracing

# Derivative and batching rules stay Python until a transform needs them, and may draw a mask again.
_RULES_THAT_GIVE_PROGRAMS = (
    "fun_jaxpr_thunk",
    "fwd_jaxpr_thunk",
    "jvp_jaxpr_fun",
    "transpose_thunk",
)
_RULES_THAT_COMPUTE = ("bwd", "rule")


# Layers share their programs, and JAX differentiates and lowers each distinct one once.
# One that stays the same maps to `None`, or it would keep itself alive.
_CACHE: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def rewrite(value: Any) -> Any:
    """`value` with each program in it rewritten. If nothing changes, it is the same object."""
    if isinstance(value, tuple):
        items = list(map(rewrite, value))
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    if not isinstance(value, Program):
        return value
    if value not in _CACHE:
        _CACHE[value] = _new_program(value)
    return _CACHE[value] or value


def _new_program(program: Program) -> Program | None:
    jaxpr = opened(program)
    eqns = list(map(_equation, jaxpr.eqns))
    if all(new is old for new, old in zip(eqns, jaxpr.eqns, strict=True)):
        return None
    new = jaxpr.replace(eqns=eqns)
    return new if program is jaxpr else program.replace(jaxpr=new)


def _equation(eqn: core.JaxprEqn) -> core.JaxprEqn:
    if not is_entered(eqn):
        return eqn
    if sampler := bernoulli.sampler(eqn):
        # Other samplers, such as `rademacher`, draw through `bernoulli` but keep their values.
        return _redrawn(eqn) if sampler == "bernoulli" else eqn

    def new_params() -> dict[str, Any]:
        return {name: _parameter(name, value) for name, value in eqn.params.items()}

    params = (
        _inside_shard_map(eqn, new_params) if eqn.primitive.name == "shard_map" else new_params()
    )
    unchanged = all(params[name] is value for name, value in eqn.params.items())
    return eqn if unchanged else eqn.replace(params=params)


def _redrawn(eqn: core.JaxprEqn) -> core.JaxprEqn:
    draw = bernoulli.read(eqn)
    if draw is None or draw.obstacle or draw.key is None or draw.probability is None:
        return eqn
    call = functools.partial(
        packed_bernoulli, shape=draw.shape, key_axes=draw.key_axes, result=eqn.outvars[0].aval
    )
    with eqn.ctx.manager, tracing():
        (new,) = jax.make_jaxpr(call)(draw.key.aval, draw.probability.aval).eqns
    return eqn.replace(invars=[draw.key, draw.probability], params=new.params)


def _inside_shard_map(eqn: core.JaxprEqn, work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Gives `work()`, with the manual axes bound as they are for the equation's body."""
    results = []
    mapped = jax.shard_map(
        lambda: results.append(work()),
        mesh=eqn.params["mesh"],
        in_specs=(),
        out_specs=jax.P(),
        axis_names=eqn.params["newly_manual_axes"],
        check_vma=eqn.params["check_vma"],
    )
    with eqn.ctx.manager:
        jax.make_jaxpr(mapped)()
    return results[0]


def _parameter(name: str, value: Any) -> Any:
    if name in _RULES_THAT_GIVE_PROGRAMS:
        return _wrapped(value, _rewrite_result)
    if name in _RULES_THAT_COMPUTE:
        return _wrapped(value, _call_rewritten)
    return rewrite(value)


def _wrapped(rule: Any, caller: Callable[..., Any]) -> Any:
    if isinstance(rule, linear_util.WrappedFun):
        call = functools.partial(caller, rule.call_wrapped)
        return linear_util.wrap_init(call, debug_info=rule.debug_info)
    return functools.partial(caller, rule)


def _rewrite_result(thunk: Callable[..., Any], *args: Any) -> Any:
    with tracing():
        result = thunk(*args)
    _check_rule(result[0] if isinstance(result, tuple) else result)
    return rewrite(result)


def _call_rewritten(rule: Callable[..., Any], *args: Any) -> Any:
    traced = trace_rule(rule, args)
    _check_rule(traced.program)
    return traced._replace(program=rewrite(traced.program)).run()


def _check_rule(program: Program) -> None:
    draws = list_draws(program)
    for draw in draws:
        if draw.obstacle == bernoulli.SPLIT:  # The forward pass already has jdrop's mask.
            raise ValueError(
                f"jdrop.convert cannot give both passes one mask: a derivative rule draws at "
                f"{draw.place} in a loop that keeps its key and changes its probability. Give each "
                "turn of the loop its own key, or call jdrop.dropout there."
            )
    warn_of_draws_left(draws)


def warn_of_draws_left(draws: Sequence[Draw]) -> None:
    """Says where each draw is that `rewrite` leaves, and why."""
    for draw in draws:
        if draw.obstacle:
            warnings.warn(
                f"jdrop.convert leaves the jax.random.bernoulli at {draw.place} as it is, because "
                f"{draw.obstacle}.",
                stacklevel=3,
            )
