"""Environment variables that hold for the length of a block."""

import contextlib
import os
from collections.abc import Iterator, Mapping


@contextlib.contextmanager
def with_variables(values: Mapping[str, str], override: bool = False) -> Iterator[None]:
    """Without `override`, those that are set already keep their values."""
    with contextlib.ExitStack() as undo:
        for name, value in values.items():
            if name not in os.environ:
                undo.callback(os.environ.pop, name, None)
            elif override:
                undo.callback(os.environ.update, {name: os.environ[name]})
            else:
                continue
            os.environ[name] = value
        yield
