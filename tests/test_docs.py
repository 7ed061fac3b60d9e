"""Runs the examples in the README, the manual and the docstrings."""

import doctest
import importlib
import pkgutil
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdrop
from tests.support import ROOT

# The examples are written as a user would write them.
pytestmark = pytest.mark.usefixtures("standard_promotion")

BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [p for p in [ROOT / "README.md", *ROOT.glob("docs/*.md")] if BLOCK.search(p.read_text())]
DOCSTRINGS = [
    test
    for module in pkgutil.walk_packages(jdrop.__path__, "jdrop.")
    for test in doctest.DocTestFinder().find(
        importlib.import_module(module.name),
        globs={"jax": jax, "jnp": jnp, "np": np, "jdrop": jdrop},
    )
    if test.examples
]


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.stem)
def test_page(page):
    text, namespace = page.read_text(), {"__name__": "__main__"}
    with jax.default_device(jax.devices("cpu")[0]):
        for block in BLOCK.finditer(text):
            lines_above = "\n" * text.count("\n", 0, block.start(1))
            exec(compile(lines_above + block[1], str(page), "exec"), namespace)


@pytest.mark.parametrize("docstring", DOCSTRINGS, ids=lambda docstring: docstring.name)
def test_docstring(docstring):
    assert not doctest.DocTestRunner().run(docstring).failed
