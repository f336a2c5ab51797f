"""Ranks the optimizer's ops by tracing time, each from the probed step where it ran fastest."""

from typing import NamedTuple

from xla_optim.tools.profiler.probe import OpTime, Probe
from xla_optim.tools.profiler.report import Op
from xla_optim.tools.profiler.sites import Site


class RankedOp(NamedTuple):
    op: Op
    optimizer: type
    site: Site | None
    has_shim: bool


class OpRanking:
    def __init__(self) -> None:
        self.steps: list[int] = []
        self.clipping: dict[Site, OpTime] = {}
        self.in_place: dict[Site, OpTime] = {}
        self.clips_for_trainer = False
        self._ops: dict[tuple[type, str, Site | None], OpTime] = {}

    def add(self, probe: Probe) -> None:
        # The first step also makes state and imports kernels, so any later one replaces it.
        if self.steps == [1]:
            self.steps.clear()
            self._ops.clear()
        self.steps.append(probe.step)
        self.clipping = probe.clipping or self.clipping
        self.clips_for_trainer |= probe.clips_for_trainer
        if probe.whole_step:  # What only the first steps do, such as set-up, drops out.
            self.in_place = probe.in_place
        for key, timing in probe.optimizer_ops.items():
            # The minimum, since a busy machine only ever adds time.
            self._ops[key] = min(timing, self._ops.get(key, timing), key=lambda op: op.seconds)

    def ranking(self) -> list[RankedOp]:
        sums: dict[str, tuple[OpTime, type, Site | None]] = {}
        slowest_first = sorted(self._ops.items(), key=lambda item: -item[1].seconds)
        for (optimizer, name, site), timing in slowest_first:
            sums.setdefault(name, (OpTime(), optimizer, site))[0].add(timing)
        ranked = []
        for name, (total, optimizer, site) in sums.items():
            where = site.innermost() if site else ""
            op = Op(name, total.calls, total.seconds * 1e3, total.meta_seconds * 1e3, where)
            ranked.append(RankedOp(op, optimizer, site, total.has_shim))
        return sorted(ranked, key=lambda entry: -entry.op.total_ms)
