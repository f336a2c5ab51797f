"""Wraps a function of Dynamo's for the length of a `with` block, and calls through wrappers."""

import contextlib
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from torch._dynamo import variables


def around(
    owner: Any, name: str, wrapper: Callable[..., Any]
) -> contextlib.AbstractContextManager[Any]:
    """`wrapper` is given the original and then the arguments.

    A torch that lacks the name raises here, so that the frame is left to Python.
    """
    original = getattr(owner, name)

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return patch.object(owner, name, wrapped)


def call_builtin(function: Any, *args: Any) -> Any:
    """As the user's code would call it, and so through every wrapper that is in place now."""
    return variables.BuiltinVariable(function).call_function(*args)
