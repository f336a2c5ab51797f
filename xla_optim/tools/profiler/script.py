"""Runs a script or module in this process as `python` would, and tells how it ended."""

import os
import runpy
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType, TracebackType
from unittest import mock

from xla_optim.tools.profiler.recorder import StopRequested

# Job schedulers and closed terminals stop a run with these, which would lose the report.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


@contextmanager
def exiting_on_signals() -> Iterator[list[int]]:
    """Yields a list that gains the exit code of each stop signal, even if the script catches it."""
    exit_codes: list[int] = []

    def exit_on_signal(number: int, frame: FrameType | None) -> None:
        exit_codes.append(128 + number)
        raise SystemExit(128 + number)

    with ExitStack() as stack:
        for number in STOP_SIGNALS:
            if signal.getsignal(number) is not signal.SIG_IGN:  # `nohup` ignores hang-ups.
                stack.callback(signal.signal, number, signal.signal(number, exit_on_signal))
        yield exit_codes


def run_main(argv: list[str], is_module: bool) -> int:
    """Runs `argv[0]`, prints its traceback if it raises, and returns its exit code."""
    folder = os.getcwd() if is_module else os.path.dirname(os.path.realpath(argv[0]))
    try:
        with mock.patch.multiple(sys, argv=argv[:], path=[folder, *sys.path[1:]]):
            if is_module:
                runpy.run_module(argv[0], run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(os.path.abspath(argv[0]), run_name="__main__")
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
