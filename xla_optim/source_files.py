"""Tells whose code a source file holds, so that a message can name the user's own line."""

import contextlib
import enum
import functools
import os
import sysconfig
import types
from typing import Any

import torch

PACKAGE = os.path.dirname(__file__) + os.sep
TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = f"-packages{os.sep}"
_PLUMBING = (
    *(PACKAGE + name for name in ("tools/profiler/", "tools/cli/", "__main__.py")),
    *(TORCH + name for name in ("_tensor", "_ops.py", "overrides.py", "utils/_device.py")),
    *(TORCH + name for name in ("optim/optimizer.py", "_dynamo/eval_frame.py")),
    "<frozen ",
)


class Owner(enum.IntEnum):
    """The higher the owner, the more a line of its code tells the user."""

    PLUMBING = 0  # Code that only passes a call on.
    FRAMEWORK = 1  # torch, torch_xla and xla_optim.
    LIBRARY = 2
    USER = 3


@functools.lru_cache(maxsize=4096)
def owner_of(path: str) -> Owner:
    if path.startswith(_PLUMBING) or os.path.basename(path) == "xla-optim":
        return Owner.PLUMBING
    if path.startswith((TORCH, PACKAGE)) or f"{_INSTALLED}torch_xla{os.sep}" in path:
        return Owner.FRAMEWORK
    # "<string>" may be the user's `python -c`, or the stub that starts a replica process.
    if _INSTALLED in path or path == "<string>":
        return Owner.LIBRARY
    return Owner.PLUMBING if path.startswith(_STANDARD_LIBRARY) else Owner.USER


def is_standard(path: str) -> bool:
    return path.startswith(_STANDARD_LIBRARY) and _INSTALLED not in path


def caller_at(file: str, line: int, name: str, names: dict[str, Any]) -> Any:
    """A function that calls `function(*args, **keywords)` as if from that line."""
    code = _CALL.__code__.replace(co_filename=file, co_firstlineno=line, co_name=name)
    return types.FunctionType(code, names)


_CALL = lambda function, args, keywords: function(*args, **keywords)  # noqa: E731


def display_path(path: str) -> str:
    """`path` without the working directory or site-packages in front."""
    path = path.replace(PACKAGE, f"xla_optim{os.sep}").rpartition(_INSTALLED)[2]
    with contextlib.suppress(FileNotFoundError):  # The script may have deleted the directory.
        path = path.removeprefix(os.getcwd() + os.sep)
    return path
