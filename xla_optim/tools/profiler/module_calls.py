"""Finds the models that a captured step still traces. A hook would make capture record again."""

import sys
from collections import Counter
from types import FrameType

from xla_optim.compat import modules, xla_counters


class ModuleCalls:
    """Watches the outermost calls of modules, through Python's profile hook."""

    def __init__(self) -> None:
        self.traced_ops: Counter[str] = Counter()  # By class, for those with nothing captured.
        self._open: tuple[FrameType, str, tuple[int, int]] | None = None
        from xla_optim.compat.dynamo import frames as dynamo  # Slow, unless capture has done it.

        self._is_in_dynamo = dynamo.is_running
        dynamo.never_compile(ModuleCalls._on_event)

    def set_active(self, active: bool) -> None:
        if sys.getprofile() in (None, self._on_event):
            sys.setprofile(self._on_event if active else None)

    def _on_event(self, frame: FrameType, event: str, _: object) -> None:
        if self._open is None:
            if event == "call" and frame.f_code is modules.CALL and not self._is_in_dynamo():
                self._open = frame, type(frame.f_locals["self"]).__name__, _counts()
        elif event == "return" and frame is self._open[0]:
            (_, name, (ops, nodes)), self._open = self._open, None
            if (now := _counts())[1] == nodes and now[0] > ops:
                self.traced_ops[name] += now[0] - ops


def _counts() -> tuple[int, int]:
    return xla_counters.samples("LazyTracing")[0], xla_counters.count(xla_counters.CAPTURED_NODES)
