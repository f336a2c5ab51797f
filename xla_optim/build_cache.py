"""Compiles C++ source to a shared library once, and loads it from a per-user cache after that."""

import contextlib
import ctypes
import errno
import functools
import hashlib
import os
import platform
import shlex
import shutil
import signal
import stat
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from xla_optim import config

# A kernel builds in about a second, and a training step is waiting for it.
TIMEOUT_SECONDS = 30.0
_VERSION_TIMEOUT_SECONDS = 10.0
# Longer than any timeout: a scratch folder this old belongs to a dead process.
_ABANDONED_AFTER_SECONDS = 600
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)

# Messages rather than exceptions, whose tracebacks would keep the callers' tensors alive.
_failures: dict[tuple[object, ...], str] = {}
_announced: set[tuple[object, ...]] = set()


class BuildError(RuntimeError):
    """A library could not be compiled or loaded. The first line is enough for a warning."""


def native_sources() -> Path:
    """The folder of C++ sources, in a wheel or in a checkout."""
    package = Path(__file__).resolve().parent
    in_wheel = package / "native"
    return in_wheel if in_wheel.is_dir() else package.parent / "native"


def load_library(
    name: str,
    source: str,
    flags: Sequence[str],
    *,
    key: Sequence[str] = (),
    timeout: float | None = None,
) -> ctypes.CDLL:
    """Load the shared library compiled from ``source``, building it if the cache lacks it.

    ``flags`` follow the source file on the command line, so they may name libraries; ``-shared``
    and ``-fPIC`` are implied. ``key`` lists whatever else the binary depends on, such as the text
    of a header or the CPU's features. Many threads and processes may call this at once.

    Any fault, or ``timeout`` seconds without a result, is a `BuildError`. From then on, libraries
    with this name and these flags load if they are cached, and otherwise raise the same error
    with no new attempt, until the compiler's or the cache's setting changes.
    """
    if not name.replace("-", "_").isidentifier():
        raise ValueError(f"A library's name takes letters, digits, '_' and '-', not {name!r}")
    torch_build = (str(torch.__version__), torch.version.git_version)
    abi = (torch.compiled_with_cxx11_abi(), platform.machine(), platform.libc_ver())
    stem = f"{name}-{_digest(torch_build, abi, source, list(flags), list(key))}"
    deadline = time.monotonic() + (TIMEOUT_SECONDS if timeout is None else timeout)
    attempt = (name, tuple(flags), config.build_settings())

    def find_or_build(directory: Path) -> Path:
        _make_private(directory)
        if path := _find(directory, stem):
            return path
        if attempt in _failures:
            raise FileNotFoundError  # The next directory may have it.
        return _build(directory, stem, source, flags, deadline)

    try:
        library, problems = _load_from_any_directory(find_or_build)
    except Exception as error:
        message = str(error) if isinstance(error, BuildError) else f"The build raised {error!r}"
        raise BuildError(_failures.setdefault(attempt, message)) from error
    if problems and attempt not in _failures and config.build_settings() not in _announced:
        _announced.add(config.build_settings())
        warnings.warn(
            f"xla_optim keeps compiled code in {Path(library._name).parent}, because it cannot use "
            f"{problems[0]}. Set XLA_OPTIM_CACHE_DIR to a directory of your own.",
            stacklevel=1,
        )
    return library


def _load_from_any_directory(
    find_or_build: Callable[[Path], Path],
) -> tuple[ctypes.CDLL, list[str]]:
    """The library, and what was wrong with the directories tried before its own."""
    problems: list[str] = []
    for title, locate in _DIRECTORIES.items():
        directory = None
        try:
            directory = locate()
            return ctypes.CDLL(str(find_or_build(directory))), problems
        except OSError as error:
            problems.append(f"{directory or title}: {error.strerror or error}")
    raise BuildError(
        "No cache directory works. Set XLA_OPTIM_CACHE_DIR to a directory of your own that has "
        f"room and allows writing and executing. Tried {'; '.join(problems)}"
    )


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def _compiler() -> tuple[list[str], str]:
    """The compiler's command line, and a digest that identifies it."""
    try:
        command = config.compiler()
    except ValueError as error:
        raise BuildError(str(error)) from None
    version = _version(*command)
    if isinstance(version, str):
        raise BuildError(
            f"No C++ compiler: `{shlex.join(command)} --version` {version}. Install g++ "
            "(`apt install g++`, `dnf install gcc-c++` or `conda install cxx-compiler`), "
            "or set CXX to a C++17 compiler."
        )
    return command, _digest(tuple(command), version)


@functools.cache
def _version(*command: str) -> bytes | str:
    """The output of `--version`. A failure is returned as a str, so that it is cached too."""
    try:
        result = _run([*command, "--version"], _VERSION_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return "did not finish in time"
    except OSError:
        return "does not run"
    return result.stdout if result.returncode == 0 else "does not run"


def _run(arguments: list[str], timeout: float) -> subprocess.CompletedProcess[bytes]:
    """Unlike `subprocess.run`, a timeout or an interrupt also ends the compiler's children."""
    process = subprocess.Popen(
        arguments,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    except BaseException:
        # Until the process is reaped, its id cannot pass to another group.
        if process.returncode is None:
            # One that is stuck on a dead mount does not die, so the wait has a limit too.
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGKILL)
                process.wait(timeout=1)
        for pipe in filter(None, (process.stdout, process.stderr)):
            pipe.close()
        raise
    return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)


# Located on demand: `gettempdir` writes a file, and raises if no candidate takes one.
_DIRECTORIES: dict[str, Callable[[], Path]] = {
    "the cache": lambda: config.cache_dir() / f"user-{os.geteuid()}",
    "the temporary directory": lambda: Path(
        tempfile.gettempdir(), f"xla_optim-user-{os.geteuid()}"
    ),
}


def _make_private(directory: Path) -> None:
    """Whoever can write to the cache can run code in this process, so only its user may."""
    directory.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
    directory.mkdir(mode=0o700, exist_ok=True)
    status = directory.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
        raise PermissionError("it is not a directory that this user owns")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError("other users can write to it")
    parent_mode = directory.parent.stat().st_mode
    if parent_mode & stat.S_IWOTH and not parent_mode & stat.S_ISVTX:
        raise PermissionError("other users can replace it")


def _find(directory: Path, stem: str) -> Path | None:
    try:
        candidates = [directory / f"{stem}-{_compiler()[1]}.so"]
    except BuildError:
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


def _build(directory: Path, stem: str, source: str, flags: Sequence[str], deadline: float) -> Path:
    import filelock  # Slow to import, and a cache hit does not need it.

    command, compiler = _compiler()
    path = directory / f"{stem}-{compiler}.so"
    # The kernel drops this lock when its holder dies, so a killed build blocks nobody.
    lock = filelock.FileLock(path.with_suffix(".lock"))
    try:
        lock.acquire(timeout=max(0.0, deadline - time.monotonic()))
    except NotImplementedError as error:
        raise OSError("its file system has no locks") from error
    except filelock.Timeout:
        raise BuildError(
            f"Another build did not finish in time, and still holds {lock.lock_file}."
        ) from None
    try:
        if not _is_intact(path):
            _remove_abandoned_builds(directory)
            _compile(command, source, flags, path, deadline)
    finally:
        lock.release()
    return path


def _compile(
    command: list[str], source: str, flags: Sequence[str], path: Path, deadline: float
) -> None:
    with tempfile.TemporaryDirectory(
        prefix="building-", dir=path.parent, ignore_cleanup_errors=True
    ) as scratch:
        source_file, output, checksum = (Path(scratch, n) for n in ("main.cpp", "out.so", "sum"))
        source_file.write_text(source, encoding="utf-8")
        arguments = [*command, "-shared", "-fPIC", str(source_file), *flags, "-o", str(output)]
        try:
            result = _run(arguments, max(0.0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            raise BuildError(
                f"`{shlex.join(command)}` did not finish in time, and was stopped. "
                "Set CXX to another C++17 compiler if this happens again."
            ) from None
        if result.returncode != 0 or not output.exists():
            raise _compiler_error(command, result)
        checksum.write_bytes(_checksum(output))
        # Renamed, never rewritten: another process may have the old file mapped.
        output.replace(path)
        checksum.replace(path.with_suffix(".sha256"))


def _compiler_error(command: list[str], result: subprocess.CompletedProcess[bytes]) -> Exception:
    output = (result.stdout + result.stderr).decode(errors="replace")
    for number in _NO_ROOM:
        if os.strerror(number) in output:  # The directory's fault, so the next one is tried.
            return OSError(number, os.strerror(number))
    lines = output.strip().splitlines() or ["no message"]
    cause = next((line for line in lines if "error" in line.lower()), lines[0])
    return BuildError(
        f"`{shlex.join(command)}` built nothing (status {result.returncode}): {cause}\n"
        f"{shlex.join(result.args)}\n{output}"
    )


def _remove_abandoned_builds(directory: Path) -> None:
    for scratch in directory.glob("building-*"):
        with contextlib.suppress(FileNotFoundError):  # Another library's build has just finished.
            if time.time() - scratch.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(scratch, ignore_errors=True)
