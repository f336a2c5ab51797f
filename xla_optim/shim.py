"""Builds, loads and switches the C++ functionalization shim in ``native/``."""

import contextlib
import ctypes
import importlib.util
import threading
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch

from xla_optim import build_cache, config

_NAME = "shim"
# The fast path repeats the steps of torch's own kernels, so each release has to be checked.
_NEWEST_TORCH = (2, 9)
# It includes torch's headers, so it builds far more slowly than a kernel.
BUILD_TIMEOUT_SECONDS = 240.0

_lock = threading.RLock()
_library: ctypes.CDLL | None = None
_failure: str | None = None
_on_by_environment = False
_open_scopes: list["skip_meta_reference"] = []


@dataclass(frozen=True)
class Status:
    """The shim's state: ``path`` is set if it is built, and ``reason`` says why if it is not."""

    enabled: bool
    path: Path | None
    reason: str | None

    @property
    def built(self) -> bool:
        return self.path is not None


class skip_meta_reference(contextlib.ContextDecorator):
    """Trace in-place ops on XLA tensors faster, with the same results and the same errors.

    A context manager and decorator. It nests, and it restores the previous setting on exit. The
    setting covers every thread, so backward hooks get it too. The first use compiles a small C++
    library; if that fails, there is one warning and the code runs at its usual speed.

    Args:
        enabled: False turns the shim off inside the block.

    Example::

        with xla_optim.skip_meta_reference():
            third_party_optimizer.step()
    """

    def __init__(self, enabled: bool = True) -> None:
        if not isinstance(enabled, bool):
            raise TypeError(
                f"enabled must be True or False, not {enabled!r}. "
                "As a decorator, write @skip_meta_reference() with the parentheses."
            )
        self.enabled = enabled

    def __enter__(self) -> None:
        # torch.compile can trace neither a lock nor ctypes, and its own tracing gains nothing.
        if not torch.compiler.is_compiling():
            with _lock:
                _open_scopes.append(self)
                try:
                    _apply_setting()
                except BaseException:  # Ctrl-C during the build: __exit__ will not run.
                    _open_scopes.pop()
                    raise

    def __exit__(self, *exception: object) -> None:
        if not torch.compiler.is_compiling():
            with _lock:
                # Not always the last one: threads close their scopes in any order.
                for index in reversed(range(len(_open_scopes))):
                    if _open_scopes[index] is self:
                        del _open_scopes[index]
                        break
                _apply_setting()


def apply_environment() -> None:
    """Turn the shim on for the whole process if an environment variable asks for it."""
    global _on_by_environment
    with _lock:
        _on_by_environment = config.shim()
        _apply_setting()


def status() -> Status:
    """Whether the shim is switched on and whether it is built. Compiles nothing."""
    path, reason = None, _why_not_applicable()
    if _library is not None:
        path = Path(_library._name)
    elif reason is None:
        try:
            source, flags, headers = _recipe()
        except build_cache.BuildError as error:
            return Status(_is_requested(), None, str(error))
        path = build_cache.find_library(_NAME, source, flags, key=headers)
        if path is None:
            reason = _failure or "not built yet; it builds on first use"
    return Status(_is_requested(), path, reason)


def build() -> Status:
    """Build the shim into the cache without turning it on. A failure is in the result."""
    global _failure
    with _lock:
        if _library is None and _why_not_applicable() is None:
            try:
                _load()
                _failure = None
            except build_cache.BuildError as error:
                return Status(_is_requested(), None, str(error))
        _apply_setting()
        return status()


def fast_path_calls() -> int:
    """How many calls in this process have skipped the meta reference."""
    return 0 if _library is None else int(_library.xla_optim_shim_fast_path_calls())


def _is_requested() -> bool:
    return _open_scopes[-1].enabled if _open_scopes else _on_by_environment


def _apply_setting() -> None:
    requested = _is_requested()
    if requested and _library is None and _failure is None:
        _load_or_warn()
    if _library is not None and (error := _library.xla_optim_shim_set_enabled(requested)):
        raise RuntimeError(f"The shim could not register its kernels: {error.decode()}")


def _load_or_warn() -> None:
    global _failure
    _failure = _why_not_applicable()
    if _failure is None:
        try:
            _load()
        except build_cache.BuildError as error:
            _failure = str(error)
    # Without torch_xla there is no XLA tensor, and so no speed has been lost.
    if _failure is not None and _has_torch_xla():
        warnings.warn(
            "xla_optim cannot skip the meta reference, so in-place ops trace at their usual "
            f"speed. {_failure}",
            stacklevel=4,
        )


def _load() -> None:
    global _library
    source, flags, headers = _recipe()
    library = build_cache.load_library(
        _NAME, source, flags, key=headers, timeout=BUILD_TIMEOUT_SECONDS
    )
    library.xla_optim_shim_set_enabled.argtypes = [ctypes.c_bool]
    library.xla_optim_shim_set_enabled.restype = ctypes.c_char_p
    library.xla_optim_shim_fast_path_calls.restype = ctypes.c_uint64
    _library = library


def _has_torch_xla() -> bool:
    return importlib.util.find_spec("torch_xla") is not None


def _why_not_applicable() -> str | None:
    if not _has_torch_xla():
        return "torch_xla is not installed"
    if config.torch_release() > _NEWEST_TORCH:
        newest = ".".join(map(str, _NEWEST_TORCH))
        return f"The shim supports torch up to {newest}, not {torch.__version__}."
    return None


def _recipe() -> tuple[str, list[str], list[str]]:
    """The source, the compiler's flags, and the text of the headers that the source includes."""
    sources = build_cache.native_sources()
    torch_root = Path(torch.__file__).resolve().parent
    flags = [
        "-std=c++17",
        "-O1",
        "-DNDEBUG",  # As in torch's wheels: some of its inline code differs without it.
        "-fvisibility=hidden",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        f"-I{sources}",
        f"-isystem{torch_root / 'include'}",
        f"-L{torch_root / 'lib'}",
        "-ltorch_cpu",
        "-lc10",
    ]
    try:
        headers = [path.read_text(encoding="utf-8") for path in sorted(sources.glob("*.h"))]
        return (sources / "shim.cpp").read_text(encoding="utf-8"), flags, headers
    except OSError as error:
        raise build_cache.BuildError(f"The shim's sources cannot be read: {error}") from error
