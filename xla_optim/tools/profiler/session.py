"""`xla_optim.profile()`: profiles the steps of a block."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from xla_optim.tools.profiler.findings import fill_report
from xla_optim.tools.profiler.hooks import recording
from xla_optim.tools.profiler.recorder import Recorder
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

    It has these attributes:

    - `findings`, `advice`, `uncaptured` and `top_finding`. Each item has `kind`, `message`,
      `remedy`, `count`, `steps`, `file`, `line`, `origin` and a rough `saving_ms`.
    - `steps`. Each has `number`, `warmup`, `probed`, `forward_ms`, `backward_ms`, `optimizer_ms`,
      `sync_ms`, `read_ms` and the counts below.
    - `warmup` and `steady`, which sum `steps`, `compiles`, `compile_ms`, `executions`,
      `host_reads`, `fallbacks`, `captured_nodes` and `traced_ops`.
    - `median_ms`, of "forward", "backward", "optimizer", "sync" and "total".
    - `optimizer_share`, from 0 to 1.
    - `ops`. Each of the optimizer's has `name`, `calls`, `total_ms`, `meta_ms` and `where`.
    - `notes`, which say what the profiler could not see.

    Args:
        warmup: how many first steps may compile, and are left out of times and findings.
    """
    if isinstance(warmup, bool) or not isinstance(warmup, int):
        raise TypeError(f"warmup must be an integer, not {type(warmup).__name__}")
    if warmup < 0:
        raise ValueError(f"warmup must be 0 or more, not {warmup}")
    report = Report()
    with profile_into(report, Recorder(warmup)):
        yield report
    if not report.steps or not report.used_xla:
        # Otherwise a test of the findings would pass without having looked at anything.
        warnings.warn(f"xla_optim.profile: {report.notes[0]}", RuntimeWarning, stacklevel=3)


@contextmanager
def profile_into(report: Report, recorder: Recorder) -> Iterator[None]:
    """Records the block, and fills the report however the block ends."""
    try:
        with recording(recorder):
            yield
    finally:
        fill_report(report, recorder)
