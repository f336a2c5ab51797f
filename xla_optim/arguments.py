"""Holds an optimizer's options to the types that its constructor's defaults have."""

import functools
import inspect
import numbers
import typing
from collections.abc import Mapping
from typing import Any

from xla_optim import options
from xla_optim.rule import Rule


def check(kind: type, rule: Rule, values: Mapping[str, Any], where: str = "") -> None:
    for name, example in _examples(kind, rule).items():
        if values.get(name) is not None and values[name] is not example:
            options.check_kind(name, example, values[name], where)


@functools.lru_cache(maxsize=256)
def _examples(kind: type, rule: Rule) -> dict[str, Any]:
    """A subclass may take a name in a sense of its own, so ask the class that has the rule."""
    owner = next((each for each in kind.__mro__ if "rule" in vars(each)), kind)
    own = inspect.signature(owner.__init__).parameters.values()  # type: ignore[misc]
    found = {**rule.extra_options, **{each.name: _example(each) for each in own}}
    return {
        name: example
        for name, example in found.items()
        if example is not None and name not in rule.self_checked
    }


def _example(parameter: inspect.Parameter) -> Any:
    """A value of the parameter's type, or None if it may take text or its type is unknown."""
    default, kinds = parameter.default, typing.get_args(parameter.annotation)
    if parameter.annotation is parameter.empty and not isinstance(default, bool):
        return None
    if isinstance(default, tuple):
        return tuple(x or 0.0 for x in default) if None in default else default
    if str in kinds or not isinstance(default, numbers.Real | None):
        return None
    return 0.0 if default is None and {float, int} & set(kinds) else default
