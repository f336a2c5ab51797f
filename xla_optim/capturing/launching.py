"""Launches what a captured function has traced, once its training step is whole."""

import contextlib
import threading
import weakref
from collections.abc import Iterator

import torch

from xla_optim.compat import xla_counters, xla_random


class Call:
    """One call of a captured function."""

    def __init__(self) -> None:
        self.device: torch.device | None = None
        self.passes: weakref.WeakSet[object] = weakref.WeakSet()  # Forward passes with gradients.
        self.has_run_backward = False

    def awaits_backward(self) -> bool:
        """If so, a launch would cut the step in two, and store every activation in between."""
        return bool(self.passes) and not self.has_run_backward


class _Calls(threading.local):
    """The calls of one thread, because replicas may be threads."""

    running: Call | None = None
    waiting: Call | None = None


calls = _Calls()


@contextlib.contextmanager
def launched() -> Iterator[Call]:
    """The block sets the call's device. A call inside another leaves the launch to that one."""
    if calls.running:
        yield Call()
        return
    # A loop that calls backward itself, and never syncs, is launched by its next call.
    earlier, calls.waiting = calls.waiting, None
    if earlier and earlier.device and not earlier.awaits_backward():
        xla_random.launch(earlier.device)
    before = xla_counters.count("CreateXlaTensor")  # It grows with each traced op.
    try:
        call = calls.running = Call()
        yield call
    finally:
        calls.running = None
    if call.awaits_backward():
        calls.waiting = call
    elif call.device and xla_counters.count("CreateXlaTensor") != before:
        xla_random.launch(call.device)
