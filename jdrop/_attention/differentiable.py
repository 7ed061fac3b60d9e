"""Joining a back end's two passes into one differentiable function."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jdrop._attention.back_end import BackEnd, Call, Cotangents, Result
from jdrop._attention.spec import Scoring
from jdrop._core import meshes

Saved = tuple[Call, Result, Scoring]


def beside_outputs(rows: Array) -> Array:
    """One number for each row, moved from `(B, H, T, 1)` to `(B, T, H, 1)`."""
    return rows.swapaxes(1, 2)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(back_end: BackEnd, call: Call) -> Result:
    return back_end.forward(call)


def _forward(back_end: BackEnd, marked: Call) -> tuple[Result, Saved]:
    call = custom_vjp_primal_tree_values(marked)
    wanted = jax.tree.map(lambda x: x.value if x.perturbed else None, marked.spec.scoring)
    result = back_end.forward(call)
    return result, (call, result, wanted)


def _backward(back_end: BackEnd, saved: Saved, cotangents: Result) -> tuple[Call]:
    call, result, wanted = saved
    # Whatever arrives for an empty row, such as the NaN of `logaddexp(-inf, -inf)`, stops here.
    is_empty = result.total == 0
    if isinstance(cotangents.out, SymbolicZero):
        d_out = jnp.zeros_like(result.out, call.query.dtype)
    else:
        d_out = cotangents.out.astype(call.query.dtype)
        if call.spec.may_hide:
            d_out = jnp.where(beside_outputs(is_empty), 0, d_out)
    d_log_sum_exp = None
    if not isinstance(cotangents.total, SymbolicZero):
        d_log_sum_exp = jnp.where(is_empty, 0, cotangents.total * result.total)

    found = back_end.backward(call, result, Cotangents(d_out, d_log_sum_exp), wanted)
    nothing = jax.tree.map(lambda _: None, call)
    gradients = dataclasses.replace(
        nothing,
        query=found.query,
        key=found.key,
        value=found.value,
        spec=dataclasses.replace(nothing.spec, scoring=found.scoring),
    )
    return (jax.tree.map(lambda x, d: None if d is None else d.astype(x.dtype), call, gradients),)


_attend.defvjp(_forward, _backward, symbolic_zeros=True)


def differentiable(back_end: BackEnd, call: Call, forward_mode: bool) -> Result:
    """The back end's result. The backward pass keeps it and the call, and nothing else."""
    call = jax.tree.map(lambda x: meshes.vary_like(x, call), call)
    result = back_end.forward(call) if forward_mode else _attend(back_end, call)
    return result._replace(largest=jax.lax.stop_gradient(result.largest))
