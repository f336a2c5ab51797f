"""Times the Python kernels that run inside one torch op: meta references and decompositions."""

import gc
import sys
import time
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

# Modes and tensor subclasses are also called from C, but only pass the op on.
_OVERRIDES = ("__torch_function__", "__torch_dispatch__")


class MetaTimer:
    """Runs an op and splits its time. Use one instance per call.

    A kernel is a Python frame entered while a C call is in progress. Python's profile hook
    spots the entry, but would slow the kernel severalfold if it stayed on. So it is switched
    off there, and the kernel's frame is given a token whose release marks the return.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self.meta_seconds = 0.0
        self._in_c_call = False
        self._running = False
        self._since = 0.0

    @staticmethod
    def available() -> bool:
        """False while another tool, such as cProfile, holds the profile hook."""
        return sys.getprofile() is None

    def run(self, op: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        # A collection would be charged to the op, and its finalizers taken for kernels.
        collecting = gc.isenabled()
        gc.disable()
        self._running = self.available()
        if self._running:
            sys.setprofile(self._on_event)
        self._since = time.perf_counter()
        try:
            return op(*args, **kwargs)
        finally:
            self.seconds += time.perf_counter() - self._since
            if self._running:
                self._running = False
                sys.setprofile(None)
            if collecting:
                gc.enable()

    def _on_event(self, frame: FrameType, event: str, _: object) -> None:
        if event.startswith("c_"):
            self._in_c_call = event == "c_call"
        elif event == "call" and frame.f_code.co_name in _OVERRIDES:
            self._in_c_call = False
        elif event == "call" and self._in_c_call:
            self.seconds += time.perf_counter() - self._since
            sys.setprofile(None)
            frame.f_trace = lambda *_: None  # The token is callable, since a debugger may call it.
            weakref.finalize(frame.f_trace, self._on_kernel_return)
            self._since = time.perf_counter()

    def _on_kernel_return(self) -> None:
        if not self._running:
            return  # A traceback kept the frame alive past the op.
        elapsed = time.perf_counter() - self._since
        self.seconds += elapsed
        self.meta_seconds += elapsed
        sys.setprofile(self._on_event)
        self._since = time.perf_counter()
        self._in_c_call = True  # The op is still running; the clock's call has just reset this.
