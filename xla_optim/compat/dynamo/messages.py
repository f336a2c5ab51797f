"""Logging and warnings with constant text. The graph gets an op that makes the real call."""

import functools
import logging
import warnings
from collections.abc import Callable
from typing import Any

from torch._dynamo import variables as kinds

from xla_optim.compat.dynamo.breaks import Refusal, translators
from xla_optim.compat.dynamo.handlers import may_be_caught
from xla_optim.compat.dynamo.limits import Modelled
from xla_optim.source_files import caller_at

# The last three are transformers'.
_METHODS = (
    *("debug", "info", "warning", "error", "critical", "log"),
    *("warning_once", "info_once", "warning_advice"),
)


class Logger(Modelled):
    _nonvar_fields = {"logger", *Modelled._nonvar_fields}  # noqa: RUF012

    def __init__(self, logger: logging.Logger, **kwargs: Any) -> None:
        super().__init__("this use of a logger", logging.Logger, **kwargs)
        self.logger = logger

    def call_method(self, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name not in _METHODS or kwargs:
            self.refuse()
        return _add(tx, tx, functools.partial(getattr, self.logger, name), args, {})


def warn(tx: Any, *args: Any, **kwargs: Any) -> Any:
    level = kwargs.pop("stacklevel").as_python_constant() if "stacklevel" in kwargs else 1
    frames = translators(tx)
    if len(args) > 2 or not 0 < level <= len(frames):
        raise Refusal("a warning about its caller", logging.Logger)
    if may_be_caught(tx):  # A filter can make it an error.
        raise Refusal("a warning inside a try block", logging.Logger)
    return _add(tx, frames[-level], lambda: warnings.warn, args, kwargs)


def is_message(target: object) -> bool:
    return getattr(target, "__name__", None) == "give_message" and target.__module__ == __name__


def _add(tx: Any, blamed: Any, find: Callable[[], Any], args: Any, kwargs: Any) -> Any:
    if not all(x.is_python_constant() for x in (*args, *kwargs.values())):
        raise Refusal("a message that is not constant", logging.Logger)
    values = [x.as_python_constant() for x in args]
    keywords = {name: x.as_python_constant() for name, x in kwargs.items()}
    code = blamed.f_code
    call = caller_at(code.co_filename, blamed.lineno, code.co_name, blamed.f_globals)

    def give_message() -> None:
        call(find(), values, keywords)

    tx.output.create_proxy("call_function", give_message, (), {})
    return kinds.ConstantVariable.create(None)
