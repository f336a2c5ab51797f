"""Builds, loads and switches the C++ functionalization shim in ``native/``."""

import contextlib
import ctypes
import importlib.util
import threading
import warnings
from pathlib import Path

import torch

from xla_optim import build_cache, config

# The fast path repeats the steps of torch's own kernels, so each release has to be checked.
_NEWEST_TORCH = (2, 9)
# It includes torch's headers, so it builds far more slowly than a kernel.
BUILD_TIMEOUT_SECONDS = 240.0

_lock = threading.RLock()
_library: ctypes.CDLL | None = None
_has_failed = False
_on_by_environment = False
_open_scopes: list["skip_meta_reference"] = []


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


def is_enabled() -> bool:
    """Whether the shim is switched on here, even if it could not be built."""
    return _open_scopes[-1].enabled if _open_scopes else _on_by_environment


def build() -> Path:
    """Builds and loads the shim without turning it on. Returns its file, or raises `BuildError`."""
    global _library
    with _lock:
        _library = _library or _load()
        return Path(_library._name)


def fast_path_calls() -> int:
    """How many calls in this process have skipped the meta reference."""
    return 0 if _library is None else int(_library.xla_optim_shim_fast_path_calls())


def _apply_setting() -> None:
    global _has_failed
    if is_enabled() and not _has_failed:
        try:
            build()
        except build_cache.BuildError as failure:
            _has_failed = True
            # Without torch_xla there is no XLA tensor, and so no speed has been lost.
            if _has_torch_xla():
                warnings.warn(
                    "xla_optim cannot skip the meta reference, so in-place ops trace at their "
                    f"usual speed. {failure}",
                    stacklevel=3,
                )
    if _library is not None and (error := _library.xla_optim_shim_set_enabled(is_enabled())):
        raise RuntimeError(f"The shim could not register its kernels: {error.decode()}")


def _has_torch_xla() -> bool:
    return importlib.util.find_spec("torch_xla") is not None


def _load() -> ctypes.CDLL:
    if not _has_torch_xla():
        raise build_cache.BuildError("torch_xla is not installed")
    if config.torch_release() > _NEWEST_TORCH:
        newest = ".".join(map(str, _NEWEST_TORCH))
        message = f"The shim supports torch up to {newest}, not {torch.__version__}."
        raise build_cache.BuildError(message)
    source, flags, headers = _recipe()
    library = build_cache.load_library(
        "shim", source, flags, key=headers, timeout=BUILD_TIMEOUT_SECONDS
    )
    library.xla_optim_shim_set_enabled.argtypes = [ctypes.c_bool]
    library.xla_optim_shim_set_enabled.restype = ctypes.c_char_p
    library.xla_optim_shim_fast_path_calls.restype = ctypes.c_uint64
    return library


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
