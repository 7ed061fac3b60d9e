"""Changing a module's attributes for the length of one call."""

import contextlib
from collections.abc import Iterator, Mapping


@contextlib.contextmanager
def overriding_all(module: object, attributes: Mapping[str, object]) -> Iterator[None]:
    """Sets attributes of a module that is jdrop's own copy, past Flax's checks on mutation."""
    own = vars(module)
    before = {name: own[name] for name in attributes.keys() & own.keys()}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)
