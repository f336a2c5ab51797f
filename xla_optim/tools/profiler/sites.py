"""Finds the line of the user's code, and of the library, that is running now."""

import contextlib
import enum
import functools
import os
import sys
import sysconfig
import traceback
from types import FrameType
from typing import Literal, NamedTuple

import torch

_PROFILER = os.path.dirname(__file__) + os.sep
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_PLUMBING = (
    _PROFILER,
    _PACKAGE + "cli" + os.sep,
    _PACKAGE + "__main__.py",
    "<frozen ",
    *(_TORCH + name for name in ("_tensor", "_ops.py", "overrides.py", "utils/_device.py")),
    _TORCH + "optim/optimizer.py",
    _TORCH + "_dynamo/eval_frame.py",
)

# Why code that the user cannot edit reads from the device. Empty for the user's own reads.
Purpose = Literal["", "logging", "evaluation", "checkpoint", "mask", "reduction", "library"]
_TRAINER_PURPOSES: dict[str, Purpose] = {
    "_save_checkpoint": "checkpoint",
    "evaluate": "evaluation",
    "_maybe_log_save_evaluate": "logging",
}
_MASK_MODULES = ("transformers.masking_utils", "transformers.modeling_attn_mask_utils")


class Site(NamedTuple):
    """The user's line and, if the event happened in a library that it called, the line there."""

    file: str
    line: int
    origin: str | None = None

    def innermost(self) -> str:
        return self.origin or f"{display_path(self.file)}:{self.line}"


class _Owner(enum.IntEnum):
    PLUMBING = 0
    FRAMEWORK = 1
    LIBRARY = 2
    USER = 3


def current_site() -> Site | None:
    """The innermost line of the user's own code; failing that, of an installed package."""
    innermost: FrameType | None = None
    best, best_owner = None, _Owner.PLUMBING
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and best_owner != _Owner.USER:
        owner = _owner(frame.f_code.co_filename)
        if owner > best_owner:
            innermost = innermost or frame
            best, best_owner = frame, owner
        frame = frame.f_back
    if best is None or innermost is None:
        return None
    origin = None
    if innermost is not best:
        origin = f"{_package_path(innermost.f_code.co_filename)}:{innermost.f_lineno}"
    return Site(best.f_code.co_filename, best.f_lineno, origin)


def is_called_from(module: str) -> bool:
    return any(x.f_globals.get("__name__") == module for x, _ in traceback.walk_stack(None))


def is_inside(function: str) -> bool:
    return any(x.f_code.co_name == function for x, _ in traceback.walk_stack(None))


def current_purpose() -> Purpose:
    """What the libraries between the user's innermost line and this call are doing."""
    purpose: Purpose = ""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        code, module = frame.f_code, frame.f_globals.get("__name__")
        owner = _owner(code.co_filename)
        if module == "transformers.trainer" and code.co_name in _TRAINER_PURPOSES:
            return _TRAINER_PURPOSES[code.co_name]
        # Capture is the remedy for these, and `run --capture` takes only training calls.
        if module in _MASK_MODULES and torch.is_grad_enabled():
            return "mask"
        if module == "torch_xla.core.xla_model" and code.co_name == "mesh_reduce":
            purpose = "reduction"
        elif owner == _Owner.USER or module == "__main__":
            break
        elif owner == _Owner.LIBRARY:
            purpose = purpose or "library"
    return purpose


def display_path(path: str) -> str:
    """`path` without the working directory or site-packages in front."""
    with contextlib.suppress(FileNotFoundError):  # The script has deleted it.
        return _package_path(path).removeprefix(os.getcwd() + os.sep)
    return _package_path(path)


def _package_path(path: str) -> str:
    if path.startswith(_PACKAGE):
        return "xla_optim" + os.sep + path.removeprefix(_PACKAGE)
    return path.rpartition("-packages" + os.sep)[2]


@functools.lru_cache(maxsize=4096)
def _owner(path: str) -> _Owner:
    if path.startswith(_PLUMBING) or os.path.basename(path) == "xla-optim":
        return _Owner.PLUMBING
    if path.startswith((_TORCH, _PACKAGE)) or f"-packages{os.sep}torch_xla{os.sep}" in path:
        return _Owner.FRAMEWORK
    # "<string>" may be the user's `python -c`, or the stub that starts a replica process.
    if f"-packages{os.sep}" in path or path == "<string>":
        return _Owner.LIBRARY
    return _Owner.PLUMBING if path.startswith(_STANDARD_LIBRARY) else _Owner.USER
