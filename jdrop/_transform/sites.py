"""`sites`: where a function's dropout is, as a table."""

import html
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from jdrop._transform.listing import list_draws
from jdrop._transform.module_paths import named_modules
from jdrop._transform.tracing import CallTracer, check_callable


class Site(NamedTuple):
    """One draw of a mask."""

    where: str
    shape: tuple[int, ...]
    rate: float | None
    drawn_by: Literal["jdrop", "jax.random"]


class Sites(tuple[Site, ...]):
    """A tuple of sites that prints as a table."""

    def _rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = [Site._fields]
        for where, shape, rate, drawn_by in self:
            rows.append((where, str(shape), "traced" if rate is None else f"{rate:.7g}", drawn_by))
        return rows

    def __repr__(self) -> str:
        if not self:
            return "No dropout sites."
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def _repr_html_(self) -> str | None:
        def row(cells: tuple[str, ...], tag: str) -> str:
            inner = (f'<{tag} style="text-align: left">{html.escape(c)}</{tag}>' for c in cells)
            return f"<tr>{''.join(inner)}</tr>"

        head, *body = self._rows()
        rows = "".join(row(cells, "td") for cells in body)
        return (
            f"<table><thead>{row(head, 'th')}</thead><tbody>{rows}</tbody></table>"
            if self
            else None
        )


def sites(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Sites:
    """Lists the dropout of `fn(*args, **kwargs)`, which is traced and not run.

    A site is a `jax.random.bernoulli` or one of jdrop's draws, attention included. One in a loop
    is listed once, and one under `vmap` has the shape of one example.

    Args:
        fn: A function, or a model that can be called. Nothing in it or its arguments is changed.
        *args: Its arguments. A `jax.ShapeDtypeStruct` can stand for an array.
        **kwargs: Its keyword arguments.

    Returns:
        A tuple of records, which prints as a table. Each has `where` (the module's path if there
        is one, and your file and line), `shape` (the mask's), `rate` (the share dropped, or `None`
        if it is traced) and `drawn_by` (`"jdrop"` or `"jax.random"`).

    Example:
        >>> def drop(key, x):
        ...     return x * jax.random.bernoulli(key, 0.9, x.shape)
        >>> (site,) = jdrop.sites(drop, jax.random.key(0), jnp.ones((8, 64)))
        >>> site.shape, site.rate, site.drawn_by
        ((8, 64), 0.1, 'jax.random')
    """
    check_callable(fn)
    with named_modules():
        program = CallTracer(abstract=True)(fn, args, kwargs).program
    return Sites(Site(str(d.place), d.shape, d.rate, d.drawn_by) for d in list_draws(program))
