"""Runs a script or module in this process as `python` would, and tells how it ended."""

import os
import runpy
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

from xla_optim.profiler.recorder import StepLimitReached


@contextmanager
def as_main_program(target: str, arguments: Sequence[str], is_module: bool) -> Iterator[None]:
    """Give the block the `sys.argv` and `sys.path` that `python` would give the target."""
    argv, path = sys.argv, sys.path[:]
    sys.argv = [target, *arguments]
    sys.path[:1] = [os.getcwd() if is_module else os.path.dirname(os.path.realpath(target))]
    # Job schedulers stop a run with SIGTERM, which by default would lose the report.
    handler = signal.signal(signal.SIGTERM, _exit_on_signal)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)
        sys.argv, sys.path[:] = argv, path


def run_main(target: str, is_module: bool) -> int:
    """Run the target, print its traceback if it raises, and return its exit code."""
    try:
        if is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(target), run_name="__main__")
    except StepLimitReached:
        pass
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    except BaseException as error:
        traceback = error.__traceback__
        while traceback and traceback.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            traceback = traceback.tb_next
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _exit_on_signal(number: int, frame: FrameType | None) -> None:
    raise SystemExit(128 + number)
