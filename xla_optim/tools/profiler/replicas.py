"""Follows a script into the processes that `torch_xla.launch` starts."""

import functools
import pickle
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from xla_optim.compat.xla_runtime import LAUNCHER, LAUNCHER_MODULE
from xla_optim.imports import after_import
from xla_optim.tools.profiler.hooks import Function, wrapped
from xla_optim.tools.profiler.recorder import Recorder, StopRequested
from xla_optim.tools.profiler.report import Report
from xla_optim.tools.profiler.script import STOP_SIGNALS
from xla_optim.tools.profiler.session import profile_into

_STOP_FILE = "stop"


@contextmanager
def profile_replicas(reports: list[Report], warmup: int, step_limit: int | None) -> Iterator[None]:
    """Add to `reports` one report for each replica launched inside the block."""

    def follow(launch: Function) -> Function:
        def launch_profiled(function: Function, *args: Any, **kwargs: Any) -> Any:
            # Reports travel as files because a replica that raises returns nothing.
            with tempfile.TemporaryDirectory(prefix="xla-optim-") as folder:
                try:
                    replica = functools.partial(
                        _run_replica, function, Path(folder), warmup, step_limit
                    )
                    with _touch_on_interrupt(Path(folder, _STOP_FILE)):
                        result = launch(replica, *args, **kwargs)
                finally:
                    found = [pickle.loads(p.read_bytes()) for p in Path(folder).glob("*.report")]
                    reports.extend(sorted(found, key=lambda report: report.replica))
            if step_limit and any(r.warmup.steps + r.steady.steps >= step_limit for r in found):
                raise StopRequested
            return result

        return launch_profiled

    with ExitStack() as stack:

        def hook(module: ModuleType) -> None:
            stack.enter_context(wrapped(module, LAUNCHER, follow))

        stack.callback(after_import(LAUNCHER_MODULE, hook))
        yield


def _run_replica(
    function: Function, folder: Path, warmup: int, limit: int | None, *args: Any
) -> Any:
    import torch_xla.runtime

    report = Report()
    report.replica = torch_xla.runtime.global_ordinal()
    recorder = Recorder(warmup, lambda done: done == limit or (folder / _STOP_FILE).exists())
    try:
        with suppress(StopRequested), profile_into(report, recorder):
            return function(*args)
    finally:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # The script may have deleted it.
        # The file is renamed when whole, in case the launcher kills this process meanwhile.
        draft = folder / f"{report.replica}.draft"
        draft.write_bytes(pickle.dumps(report))
        draft.rename(draft.with_suffix(".report"))


@contextmanager
def _touch_on_interrupt(path: Path) -> Iterator[None]:
    """Replicas run on threads, which no signal reaches: they look for this file instead."""

    def touch_then_handle(handler: Function, number: int, frame: FrameType | None) -> None:
        path.touch()
        handler(number, frame)

    is_main = threading.current_thread() is threading.main_thread()
    with ExitStack() as stack:
        for number in (signal.SIGINT, *STOP_SIGNALS):
            if is_main and callable(handler := signal.getsignal(number)):
                signal.signal(number, functools.partial(touch_then_handle, handler))
                stack.callback(signal.signal, number, handler)
        yield
