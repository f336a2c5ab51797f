"""Runs a script or module in this process as `python` would, and tells how it ended."""

import os
import runpy
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FrameType, TracebackType

from xla_optim.tools.profiler import remedies
from xla_optim.tools.profiler.recorder import StopRequested

# Job schedulers and closed terminals stop a run with these, which would lose the report.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


@contextmanager
def as_main_program(target: str, arguments: Sequence[str], is_module: bool) -> Iterator[list[int]]:
    """Give the block the `sys.argv` and `sys.path` that `python` would give the target.

    Yields a list that gains the exit code of each stop signal, even if the target catches it.
    """

    def exit_on_signal(number: int, frame: FrameType | None) -> None:
        signalled.append(128 + number)
        raise SystemExit(128 + number)

    argv, path, signalled = sys.argv, sys.path[:], list[int]()
    sys.argv = [target, *arguments]
    remedies.program[:] = ["-m", *sys.argv] if is_module else sys.argv
    sys.path[:1] = [os.getcwd() if is_module else os.path.dirname(os.path.realpath(target))]
    heeded = [x for x in STOP_SIGNALS if signal.getsignal(x) is not signal.SIG_IGN]  # As by nohup.
    handlers = {number: signal.signal(number, exit_on_signal) for number in heeded}
    try:
        yield signalled
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        sys.argv, sys.path[:] = argv, path
        remedies.program.clear()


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
        with suppress(Exception):  # The script may have closed the stream.
            print(request.code, file=sys.stderr)
        return 1
    except BaseException as error:
        traceback = _without_our_frames(error.__traceback__)
        with suppress(BaseException):  # Its own hook may raise, or exit.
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
