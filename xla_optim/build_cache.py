"""Compiles C++ source to a shared library once, and loads it from a per-user cache after that."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import stat
import subprocess
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from xla_optim import config

# Far longer than any build: whoever has held a lock or a scratch folder this long is stuck or dead.
_ABANDONED_AFTER_SECONDS = 300


class BuildError(RuntimeError):
    """A library could not be compiled or loaded."""


def native_sources() -> Path:
    """The folder of C++ sources, in a wheel or in a checkout."""
    package = Path(__file__).resolve().parent
    in_wheel = package / "native"
    return in_wheel if in_wheel.is_dir() else package.parent / "native"


def load_library(
    name: str, source: str, flags: Sequence[str], *, key: Sequence[str] = ()
) -> ctypes.CDLL:
    """Load the shared library compiled from ``source``, building it if the cache lacks it.

    ``flags`` follow the source file on the command line, so they may name libraries; ``-shared``
    and ``-fPIC`` are implied. ``key`` lists whatever else the binary depends on, such as the text
    of a header or the CPU's features. Many threads and processes may call this at once.
    """
    stem = _stem(name, source, flags, key)
    problems: list[str] = []
    for directory in _directories():
        try:
            _make_private(directory)
            path = _find(directory, stem) or _build(directory, stem, source, flags)
            library = ctypes.CDLL(str(path))
        except OSError as error:
            problems.append(f"{directory}: {error}")
            continue
        if problems:
            warnings.warn(
                f"xla_optim keeps compiled code in {directory}, because it cannot use "
                f"{problems[0]}. Set XLA_OPTIM_CACHE_DIR to a directory of your own.",
                stacklevel=1,  # One warning, whoever the callers are.
            )
        return library
    raise BuildError(
        f"Could not build and load {name} in any cache directory. Set XLA_OPTIM_CACHE_DIR to a "
        "directory of your own that allows writing and executing.\n" + "\n".join(problems)
    )


def find_library(
    name: str, source: str, flags: Sequence[str], *, key: Sequence[str] = ()
) -> Path | None:
    """The cached file for these arguments of `load_library`, if any. Writes nothing."""
    stem = _stem(name, source, flags, key)
    for directory in _directories():
        try:
            _check_private(directory)
        except OSError:
            continue
        if path := _find(directory, stem):
            return path
    return None


def _stem(name: str, source: str, flags: Sequence[str], key: Sequence[str]) -> str:
    if not name.replace("-", "_").isidentifier():
        raise ValueError(f"A library's name takes letters, digits, '_' and '-', not {name!r}")
    torch_build = (str(torch.__version__), torch.version.git_version)
    abi = (torch.compiled_with_cxx11_abi(), platform.machine(), platform.libc_ver())
    return f"{name}-{_digest(torch_build, abi, source, list(flags), list(key))}"


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


@functools.cache
def _compiler_digest(*command: str) -> str | None:
    """Identifies the compiler, or None if it does not run."""
    try:
        version = subprocess.run([*command, "--version"], capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None
    return _digest(command, version)


def _directories() -> Iterator[Path]:
    yield config.cache_dir() / f"user-{os.geteuid()}"
    yield Path(tempfile.gettempdir(), f"xla_optim-user-{os.geteuid()}")


def _make_private(directory: Path) -> None:
    directory.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
    directory.mkdir(mode=0o700, exist_ok=True)
    _check_private(directory)


def _check_private(directory: Path) -> None:
    """Whoever can write to the cache can run code in this process."""
    status = directory.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
        raise PermissionError("it is not a directory that this user owns")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError("other users can write to it")
    parent_mode = directory.parent.stat().st_mode
    if parent_mode & stat.S_IWOTH and not parent_mode & stat.S_ISVTX:
        raise PermissionError("other users can replace it")


def _find(directory: Path, stem: str) -> Path | None:
    if compiler := _compiler_digest(*config.compiler()):
        candidates = [directory / f"{stem}-{compiler}.so"]
    else:
        # A container image may keep the cache and drop the compiler that filled it.
        candidates = sorted(directory.glob(f"{stem}-*.so"))
    return next(filter(_is_intact, candidates), None)


def _is_intact(path: Path) -> bool:
    """Checked before loading, because the loader kills the process on a truncated file."""
    try:
        return path.with_suffix(".sha256").read_bytes() == _checksum(path)
    except OSError:
        return False


def _checksum(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def _build(directory: Path, stem: str, source: str, flags: Sequence[str]) -> Path:
    import filelock  # Slow to import, and a cache hit does not need it.

    command = config.compiler()
    compiler = _compiler_digest(*command)
    if compiler is None:
        raise BuildError(
            f"No C++ compiler: `{shlex.join(command)} --version` does not run. Install g++ "
            "(`apt install g++`, `dnf install gcc-c++` or `conda install cxx-compiler`), "
            "or set CXX to a C++17 compiler."
        )
    path = directory / f"{stem}-{compiler}.so"
    # The kernel drops this lock when its holder dies, so a killed build blocks nobody.
    lock = filelock.FileLock(path.with_suffix(".lock"), timeout=_ABANDONED_AFTER_SECONDS)
    try:
        lock.acquire()
    except NotImplementedError as error:
        raise OSError("its file system has no locks") from error
    try:
        if not _is_intact(path):
            _remove_abandoned_builds(directory)
            _compile(command, source, flags, path)
    finally:
        lock.release()
    return path


def _compile(command: list[str], source: str, flags: Sequence[str], path: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="building-", dir=path.parent) as scratch:
        source_file, output, checksum = (Path(scratch, n) for n in ("main.cpp", "out.so", "sum"))
        source_file.write_text(source, encoding="utf-8")
        arguments = [*command, "-shared", "-fPIC", str(source_file), *flags, "-o", str(output)]
        result = subprocess.run(arguments, capture_output=True, text=True, errors="replace")
        if result.returncode != 0:
            raise BuildError(
                f"`{shlex.join(arguments)}` failed with status {result.returncode}:\n"
                f"{result.stdout}{result.stderr}"
            )
        checksum.write_bytes(_checksum(output))
        # Renamed, never rewritten: another process may have the old file mapped.
        output.replace(path)
        checksum.replace(path.with_suffix(".sha256"))


def _remove_abandoned_builds(directory: Path) -> None:
    for scratch in directory.glob("building-*"):
        try:
            age = time.time() - scratch.stat().st_mtime
        except FileNotFoundError:  # Another library's build has just finished.
            continue
        if age > _ABANDONED_AFTER_SECONDS:
            shutil.rmtree(scratch, ignore_errors=True)
