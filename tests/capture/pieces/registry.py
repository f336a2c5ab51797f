from collections.abc import Callable
from typing import NamedTuple


class Piece(NamedTuple):
    use: Callable  # From a 2 by 4 tensor to another.
    changes: list[Callable]  # At most four, because capture gives up on a fifth in a row.
    effects: Callable = lambda: None


PIECES = {}


def piece(make=None, *, reason=None):
    """Registers a function that makes a fresh `Piece`. It is recorded whole unless for `reason`."""

    def register(make):
        make.reason = reason
        PIECES[make.__name__] = make
        return make

    return register(make) if make else register


def assigning(holder, name, *values):
    return [lambda value=value: setattr(holder, name, value) for value in values]


def storing(container, key, *values):
    return [lambda value=value: container.__setitem__(key, value) for value in values]
