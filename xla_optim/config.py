"""Every environment variable that xla_optim reads. Each is read when it is asked for."""

import difflib
import functools
import os
import re
import shlex
import shutil
import tempfile
import warnings
from pathlib import Path

import torch
from packaging.version import Version

BACKENDS = ("xla", "aten", "kernel", "foreach", "tensor")

_BACKEND = "XLA_OPTIM_BACKEND"
_CACHE_DIR = "XLA_OPTIM_CACHE_DIR"
_WATCH = "XLA_OPTIM_WATCH"
_CAPTURE = "XLA_OPTIM_CAPTURE"
_OPTIONS = "XLA_OPTIM_OPTIONS"
SHIM_SWITCH = "TORCH_DISABLE_FUNCTIONALIZATION_META_REF"
TORCH_SWITCH = "TORCH_DISABLE_FUNCTIONALIZATION_META_REFERENCE"
XLA_SWITCH = "XLA_DISABLE_FUNCTIONALIZATION"
_COMPILER = "CXX"
_CACHE_HOME = "XDG_CACHE_HOME"

_PREFIX = "XLA_OPTIM_"
_PREFIXED = (_BACKEND, _CACHE_DIR, _WATCH, _CAPTURE, _OPTIONS)
VARIABLES = (*_PREFIXED, SHIM_SWITCH, TORCH_SWITCH, XLA_SWITCH, _COMPILER, _CACHE_HOME)

_TRUE = ("1", "true", "yes", "on")
_FALSE = ("0", "false", "no", "off")
BOOLEANS = {text: text in _TRUE for text in _TRUE + _FALSE}
_DEFAULT_COMPILERS = ("c++", "g++", "clang++")


def backend() -> str | None:
    """The back end that every optimizer must use, or None to choose by device."""
    return _choice(_BACKEND, BACKENDS)


def watch() -> bool:
    """Whether ``xla_optim.watch`` is on for every optimizer."""
    return bool(_boolean(_WATCH))


def capture() -> bool:
    """Whether the models that a script trains are captured."""
    return bool(_boolean(_CAPTURE))


def run_options() -> str:
    """The options for swapped optimizers, as ``NAME=VALUE,NAME=VALUE``."""
    return _text(_OPTIONS) or ""


def shim() -> bool:
    """Whether the functionalization shim is on for the whole process."""
    requested = _boolean(SHIM_SWITCH)
    older_name = None if torch_has_own_switch() else _boolean(TORCH_SWITCH)
    return bool(older_name if requested is None else requested)


def export_for_swap(startup_folder: Path, *, capture: bool, options: str) -> None:
    """Sets the variables that make this process and its children swap their optimizers."""
    if capture:
        os.environ[_CAPTURE] = "1"
    if options:
        os.environ[_OPTIONS] = options
    os.environ[SHIM_SWITCH] = _text(SHIM_SWITCH) or "1"  # The user may have turned it off.
    old = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([str(startup_folder), *old]))


def cache_dir() -> Path:
    """Where compiled code is kept. The directory may not exist yet."""
    if chosen := _text(_CACHE_DIR):
        return Path(os.path.expanduser(chosen)).absolute()
    for cache_home in (_text(_CACHE_HOME), os.path.expanduser("~/.cache")):
        # A container may run under a user id that has no home, which leaves "~" unexpanded.
        if cache_home and os.path.isabs(cache_home):
            return Path(cache_home, "xla_optim")
    try:
        return Path(tempfile.gettempdir())
    except FileNotFoundError:  # No candidate takes a file, but what is cached may still load.
        return Path("/tmp")


def compiler() -> list[str]:
    """The C++ compiler's command line, such as ``["ccache", "g++"]``. It may not be installed."""
    if command := _text(_COMPILER):
        try:
            return shlex.split(command)
        except ValueError as error:
            raise ValueError(f"{_COMPILER}={command!r} is not a command line: {error}") from None
    return [next(filter(shutil.which, _DEFAULT_COMPILERS), _DEFAULT_COMPILERS[0])]


def build_settings() -> tuple[str | None, ...]:
    """The settings that a failed build may depend on. Never raises, whatever their values."""
    return _text(_COMPILER), _text(_CACHE_DIR), _text(_CACHE_HOME)


def torch_release() -> tuple[int, int]:
    """torch's major and minor version, on which the meaning of some settings depends."""
    return _release(str(torch.__version__))


@functools.cache
def _release(text: str) -> tuple[int, int]:
    version = Version(text)
    return version.major, version.minor


def settings() -> dict[str, str]:
    """The variables that are set, with their values."""
    return {name: value for name in VARIABLES if (value := _text(name))}


def unsafe_switches() -> list[str]:
    """One message for each switch in force that buys tracing speed with correctness."""
    remedy = f"Unset it and set {SHIM_SWITCH}=1, which keeps the checks."
    messages = []
    if _xla_reads_as_true(os.environ.get(XLA_SWITCH, "")):
        messages.append(
            f"{XLA_SWITCH} turns functionalization off, which breaks some models. {remedy}"
        )
    if torch_has_own_switch() and os.environ.get(TORCH_SWITCH) == "1":
        messages.append(
            f"{TORCH_SWITCH} drops the shape and dtype checks of in-place ops, so a mistake "
            f"gives a wrong tensor instead of an error. {remedy}"
        )
    return messages


def check_environment() -> None:
    """Raise ValueError for a bad value, and warn about a setting that would have no effect."""
    backend()
    watch()
    capture()
    shim()
    for name in sorted(os.environ):
        if name.startswith(_PREFIX) and name not in _PREFIXED and _text(name):
            warnings.warn(
                f"{name} is not a setting of xla_optim. Did you mean {_nearest(name)}?",
                stacklevel=2,
            )
    value = os.environ.get(TORCH_SWITCH, "")
    if torch_has_own_switch() and value != "1" and value.strip().lower() in _TRUE:
        warnings.warn(
            f"{TORCH_SWITCH}={value!r} has no effect: torch {torch.__version__} reads this "
            f"variable itself and accepts only 1. Did you mean {SHIM_SWITCH}=1?",
            stacklevel=2,
        )


def _text(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _choice(name: str, choices: tuple[str, ...]) -> str | None:
    value = _text(name)
    if value is None:
        return None
    if value.lower() not in choices:
        raise ValueError(f"{name}={value!r} is not valid. Choose one of: {', '.join(choices)}.")
    return value.lower()


def _boolean(name: str) -> bool | None:
    value = _choice(name, _TRUE + _FALSE)
    return None if value is None else value in _TRUE


def _nearest(name: str) -> str:
    # The shared prefix would make every name look close to every other.
    suffixes = [known.removeprefix(_PREFIX) for known in _PREFIXED]
    typed = name.removeprefix(_PREFIX).upper()
    return _PREFIX + difflib.get_close_matches(typed, suffixes, n=1, cutoff=0)[0]


def converts_to_shardy() -> bool:
    return _xla_reads_as_true(os.environ.get("CONVERT_SHLO_TO_SHARDY", "").lower())


def torch_has_own_switch() -> bool:
    return torch_release() >= (2, 7)


def _xla_reads_as_true(value: str) -> bool:
    """torch_xla's own rule: exactly "true", or text that starts with a non-zero integer."""
    return value == "true" or re.match(r"\s*[+-]?0*[1-9]", value) is not None
