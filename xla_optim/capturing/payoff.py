"""Finds the captured calls that cost more than they save.

It goes by counts and not by the clock, because every host must build the same program.
"""

import threading
from dataclasses import dataclass

# What each costs the host, in units of the time that tracing one op takes. From
# profiling/tpu_models.py, with a margin in favour of leaving a call alone.
_COST_OF_A_REPLAY, _COST_OF_A_GRAPH, _COST_OF_A_FRAME = 3.0, 1.0, 0.25
# So many calls in a row must lose. A change of mind costs one compile, so there is only one.
PATIENCE = 24


@dataclass
class Counts:
    recorded_ops: int = 0
    replays: int = 0
    graphs: int = 0
    frames: int = 0  # Those that Dynamo asked about, and that then ran as Python.

    def pays(self) -> bool:
        costs = (
            self.replays * _COST_OF_A_REPLAY,
            self.graphs * _COST_OF_A_GRAPH,
            self.frames * _COST_OF_A_FRAME,
        )
        return self.recorded_ops >= sum(costs)


class _Running(threading.local):
    def __init__(self) -> None:
        self.counts = Counts()


running = _Running()


class Judge:
    """Follows the calls of one module or function."""

    def __init__(self) -> None:
        self._losses = 0

    @property
    def has_given_up(self) -> bool:
        return self._losses >= PATIENCE

    def note(self, counts: Counts) -> None:
        self._losses = 0 if counts.pays() else self._losses + 1
