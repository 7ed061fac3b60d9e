"""Imports point down, and reach only JAX's public API."""

import ast

import pytest

from tests.support import ROOT

# A part may import itself and any part in an earlier layer.
LAYERS = [
    {"_core"},
    {"_stream"},
    {"_packed"},
    {"_xla"},
    {"_dropout"},
    {"_softmax", "_variants"},
    {"_attention"},
    {"_transform"},
    {"_bindings"},
    {"nnx", "linen", "compat"},
]
# Through Flax's bridge, a model of either kind may hold one of the other.
BRIDGED = {"nnx", "linen"}
PARTS = sorted(path.stem for path in (ROOT / "jdrop").glob("*") if not path.name.startswith("__"))
PARTS.remove("py")


def imported_by(part):
    """The full name of everything that a part imports, inside functions too."""
    for path in [*ROOT.glob(f"jdrop/{part}.py"), *ROOT.glob(f"jdrop/{part}/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", PARTS)
def test_imports_point_down(part):
    (height,) = (number for number, layer in enumerate(LAYERS) if part in layer)
    allowed = (BRIDGED if part in BRIDGED else {part}).union(*LAYERS[:height])
    paths = [name.split(".") for name in imported_by(part)]
    assert paths
    assert {".".join(path[1:2]) for path in paths if path[0] == "jdrop"} <= allowed
    assert not [path for path in paths if path[:2] == ["jax", "_src"]]
