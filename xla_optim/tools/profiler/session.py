"""`xla_optim.profile()`: profiles the steps of a block."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from xla_optim.tools.profiler.findings import fill_report
from xla_optim.tools.profiler.hooks import Function, recording, wrapped
from xla_optim.tools.profiler.recorder import Recorder, StopRule
from xla_optim.tools.profiler.report import Report

DEFAULT_WARMUP = 2


@contextmanager
def profile(*, warmup: int = DEFAULT_WARMUP) -> Iterator[Report]:
    """Profile the training steps that this thread runs inside the block.

    The report is filled in when the block ends, also by an exception::

        with xla_optim.profile() as report:
            for batch in batches:
                train_step(batch)
        assert not report.findings, report

    Args:
        warmup: how many first steps may compile, and are left out of times and findings.
    """
    if isinstance(warmup, bool) or not isinstance(warmup, int):
        raise TypeError(f"warmup must be an integer, not {type(warmup).__name__}")
    if warmup < 0:
        raise ValueError(f"warmup must be 0 or more, not {warmup}")
    report = Report()
    with profile_into(report, warmup):
        yield report
    if not report.steps or not report.used_xla:
        # Otherwise a test of the findings would pass without having looked at anything.
        warnings.warn(f"xla_optim.profile: {report.notes[0]}", RuntimeWarning, stacklevel=3)


@contextmanager
def profile_into(
    report: Report,
    warmup: int,
    should_stop: StopRule | None = None,
    before_exit: Callable[[int], int] | None = None,
) -> Iterator[None]:
    """`before_exit` is for a process that ends inside the block, by `os._exit` or because its
    script goes on after it was stopped. It finds the report filled, and returns the exit code.
    """
    recorder, process = Recorder(warmup, should_stop), os.getpid()

    def reporting(exit_now: Function) -> Function:
        def report_and_exit(status: int) -> None:
            if before_exit is not None and os.getpid() == process:
                recorder.finish()
                fill_report(report, recorder)
                status = before_exit(status)
            exit_now(status)

        return report_and_exit

    if before_exit is not None:
        recorder.on_stop_ignored = lambda: os._exit(0)
    try:
        with wrapped(os, "_exit", reporting) if before_exit else nullcontext(), recording(recorder):
            yield
    finally:
        fill_report(report, recorder)
