"""Runs a script or module in this process as `python` would, and tells how it ended."""

import os
import runpy
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType, TracebackType

from xla_optim.profiler.recorder import StopRequested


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
    except StopRequested:
        pass
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    except BaseException as error:
        traceback = _without_our_frames(error.__traceback__)
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    entries = []
    while traceback is not None:
        entries.append(traceback)
        traceback = traceback.tb_next
    kept, callee_is_ours = None, False
    for entry in reversed(entries):
        module = str(entry.tb_frame.f_globals.get("__name__"))
        is_ours = module == "runpy" or module.startswith(f"{__package__}.")
        # Our wrappers are called through `torch.compiler.disable`.
        if not is_ours and not (callee_is_ours and module == "torch._dynamo.eval_frame"):
            kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
        callee_is_ours = is_ours
    return kept


def _exit_on_signal(number: int, frame: FrameType | None) -> None:
    raise SystemExit(128 + number)
