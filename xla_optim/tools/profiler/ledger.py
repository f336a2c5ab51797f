"""Keeps the host reads and CPU fallbacks of a run, by line.

The usual spellings of a read are wrapped, so their line is known in every step. Other reads
and fallbacks show their line only in a probed step. In the remaining steps they are counted,
and credited to the lines of a probed step that had the same number of them.
"""

import statistics
from collections import Counter, deque
from dataclasses import replace
from typing import Literal, NamedTuple

from xla_optim.tools.profiler.sites import Purpose, Site
from xla_optim.tools.profiler.tally import Tally

_MAX_ENTRIES, _KEPT_WAITS = 500, 25
_SHAPE_FROM_DATA = ("nonzero", "masked_select", "unique", "bincount", "repeat_interleave")


class Transfer(NamedTuple):
    """A host read (`name` is its spelling) or a fallback (`name` is the op)."""

    kind: Literal["sync", "fallback"]
    name: str
    optimizer: type | None
    site: Site | None
    purpose: Purpose = ""

    @property
    def shape_from_data(self) -> bool:
        return self.kind == "fallback" and any(op in self.name for op in _SHAPE_FROM_DATA)

    def without_line(self) -> "Transfer":
        """What the counters alone can tell of this transfer."""
        name = self.name if self.kind == "fallback" else ""
        return self._replace(name=name, site=None, purpose="")


class Ledger:
    def __init__(self) -> None:
        # The open step's transfers, by how their lines are known: from a wrapped read, from the
        # probe, or not at all.
        self.located: Counter[Transfer] = Counter()
        self.probed: Counter[Transfer] = Counter()
        self.counted: Counter[Transfer] = Counter()
        # Keyed by (transfer, warm-up or not, number per step if only counted, else 0).
        self._tallies: dict[tuple[Transfer, bool, int], Tally] = {}
        self._patterns: dict[tuple[Transfer, int], dict[Transfer, int]] = {}
        self._waits: dict[Transfer, deque[float]] = {}
        self.overflowed = False

    def add_wait(self, transfer: Transfer, milliseconds: float) -> None:
        if transfer in self._waits or len(self._waits) < _MAX_ENTRIES:
            self._waits.setdefault(transfer, deque(maxlen=_KEPT_WAITS)).append(milliseconds)

    def wait_ms(self, transfer: Transfer) -> float:
        """How long the host usually waits for one such transfer; 0 if none was timed."""
        return statistics.median(self._waits.get(transfer) or [0.0])

    def in_this_step(self) -> list[Transfer]:
        """The open step's transfers, with their lines where those are known."""
        guessed = [
            located
            for transfer, count in self.counted.items()
            for located in self._lines_of(transfer.without_line(), count)
        ]
        return [*self.located, *self.probed, *guessed]

    def close_step(self, number: int, warmup: bool) -> int | None:
        """File the open step. Returns a step worth probing, if some lines are still unknown."""
        self._learn_patterns()
        for transfer, count in (self.located + self.probed).items():
            self._tally(transfer, warmup, 0).add(number, count)
        due = None
        for transfer, count in self.counted.items():
            tally = self._tally(transfer, warmup, count)
            if not warmup and (transfer.without_line(), count) not in self._patterns:
                # Seen twice, it is probably periodic, as logging and evaluation are.
                due = number + (number - tally.last_step if tally.step_count else 1)
            tally.add(number, count)
        for pending in (self.located, self.probed, self.counted):
            pending.clear()
        return due

    def tallies(self, warmup: bool) -> dict[Transfer, Tally]:
        merged: dict[Transfer, Tally] = {}
        for (transfer, in_warmup, per_step), tally in self._tallies.items():
            if in_warmup != warmup:
                continue
            for located, share in self._lines_of(transfer, per_step).items():
                count = share * tally.step_count if per_step else tally.count
                merged.setdefault(located, Tally()).absorb(replace(tally, count=count))
        return merged

    def _lines_of(self, transfer: Transfer, count: int) -> dict[Transfer, int]:
        return self._patterns.get((transfer.without_line(), count), {transfer: count})

    def _learn_patterns(self) -> None:
        groups: dict[Transfer, dict[Transfer, int]] = {}
        for transfer, count in self.probed.items():
            groups.setdefault(transfer.without_line(), {})[transfer] = count
        for group, lines in groups.items():
            self._patterns[group, sum(lines.values())] = lines

    def _tally(self, transfer: Transfer, warmup: bool, per_step: int) -> Tally:
        key = (transfer, warmup, per_step)
        if key not in self._tallies and len(self._tallies) >= _MAX_ENTRIES:
            self.overflowed = True
            key = (transfer.without_line(), warmup, 0)
        return self._tallies.setdefault(key, Tally())
