"""Lets a step hook tell the closure's work from the optimizer's."""

from collections.abc import Callable
from typing import Any

Closure = Callable[..., Any]
StepArguments = tuple[tuple[Any, ...], dict[str, Any]]


def around_closure(
    args: tuple[Any, ...], kwargs: dict[str, Any], wrap: Callable[[Closure], Closure]
) -> StepArguments | None:
    """The arguments of `step()` with its closure wrapped; None if it has none."""
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": wrap(kwargs["closure"])}
    if len(args) > 1 and callable(args[1]):
        return (args[0], wrap(args[1]), *args[2:]), kwargs
    return None
