"""Launches what a captured function has traced, once its training step is whole."""

import contextlib
import threading
import weakref
from collections.abc import Iterator

import torch

from xla_optim.compat import xla_graphs, xla_random


class Call:
    """One call of a captured function."""

    def __init__(self) -> None:
        self.device: torch.device | None = None
        self.passes: weakref.WeakSet[object] = weakref.WeakSet()  # Forward passes with gradients.
        self.has_run_backward = False

    def awaits_backward(self) -> bool:
        """A launch would then cut the step in two, and store every activation in between."""
        return bool(self.passes) and not self.has_run_backward


class _Calls(threading.local):
    """Replicas may be threads, each with a device."""

    running: Call | None = None
    waiting: Call | None = None


_calls = _Calls()


def running_call() -> Call | None:
    return _calls.running


@contextlib.contextmanager
def launched() -> Iterator[Call]:
    """The block sets the call's device. A call inside another leaves the launch to that one."""
    if _calls.running:
        yield Call()
        return
    # A loop that calls backward itself, and never syncs, is launched by its next call.
    earlier, _calls.waiting = _calls.waiting, None
    if earlier and earlier.device and not earlier.awaits_backward():
        xla_random.launch(earlier.device)
    before = xla_graphs.tensors_made()
    try:
        call = _calls.running = Call()
        yield call
    finally:
        _calls.running = None
    if call.awaits_backward():
        _calls.waiting = call
    elif call.device and xla_graphs.tensors_made() != before:
        xla_random.launch(call.device)
