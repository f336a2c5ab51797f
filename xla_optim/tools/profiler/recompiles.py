"""Works out what changed when a step compiles after the warm-up."""

from itertools import zip_longest
from typing import Literal, NamedTuple

import torch

from xla_optim.optimizer import Optimizer
from xla_optim.tools.profiler.ledger import Transfer
from xla_optim.tools.profiler.loss_graphs import Novelty
from xla_optim.tools.profiler.probe import Call, Probe
from xla_optim.tools.profiler.sites import Site
from xla_optim.tools.profiler.tally import Tally

Reason = Literal[
    "no sync", "data shape", "shape", "constant", "branch", "new read", "hyperparameter", "unknown"
]
Hyperparameters = dict[str, object]
_MAX_CAUSES = 100


class Cause(NamedTuple):
    reason: Reason
    detail: str
    site: Site | None = None
    optimizer: type | None = None
    is_sure: bool = False  # A probe of other steps may then add a line, but no other reason.

    def refined_by(self, change: "Cause | None") -> "Cause":
        return change if change and (not self.is_sure or change.reason == self.reason) else self


_UNKNOWN = Cause("unknown", "the probed steps do not show what changed")


def hyperparameters(optimizer: torch.optim.Optimizer) -> Hyperparameters:
    """The Python numbers in the first groups. Reading a tensor would be a host read."""
    return {
        f"param_groups[{index}][{key!r}]": value
        for index, group in enumerate(optimizer.param_groups[:16])
        for key, value in group.items()
        if isinstance(value, int | float)
        or (isinstance(value, tuple) and all(isinstance(x, int | float) for x in value))
    }


class Recompiles:
    """Late compiles by cause.

    A compile is noticed only once its step is over. The next step is then probed and compared
    with the last probed one, which finds any change that lasts or repeats.
    """

    def __init__(self) -> None:
        self._causes: dict[tuple[Reason, Site | None], tuple[Cause, Tally]] = {}
        self._baseline: Probe | None = None
        self._unexplained: list[tuple[int, int, Cause]] = []
        self._ongoing_cause: Cause | None = None
        self._new_read: Cause | None = None  # In the last step.
        self._hyperparameters: Hyperparameters = {}
        self._transfers: set[Transfer] = set()

    def close_step(
        self,
        number: int,
        late_compiles: int,
        *,
        synced: bool,
        transfers: list[Transfer],
        settings: Hyperparameters,
        optimizer: type,
        probe: Probe | None,
        novelty: Novelty | None,
    ) -> bool:
        """File a step. Returns whether probing the next one would help."""
        guess = self._likely_cause(novelty, transfers, settings, optimizer)
        self._new_read = (
            guess if guess.reason == "new read" and guess is not self._new_read else None
        )
        if late_compiles:
            cause = _certain_cause(synced, transfers)
            if cause or self._ongoing_cause:
                self._file(number, late_compiles, cause or guess.refined_by(self._ongoing_cause))
            else:
                self._unexplained.append((number, late_compiles, guess))
        if probe is not None and probe.whole_step:
            change = _first_change(self._baseline, probe) if self._baseline else None
            if self._unexplained:
                self._ongoing_cause = change
                self.file_unexplained(change)
            self._baseline = probe
        if not late_compiles:
            self._ongoing_cause = None
        self._hyperparameters = settings
        self._transfers = {*transfers, *(transfer.without_line() for transfer in transfers)}
        return bool(self._unexplained)

    def file_unexplained(self, change: Cause | None = None) -> None:
        """Files the compiles that await a probe under the change it found, or else the guess."""
        for number, compiles, guess in self._unexplained:
            self._file(number, compiles, guess.refined_by(change))
        self._unexplained.clear()

    def tallies(self) -> list[tuple[Cause, Tally]]:
        self.file_unexplained()
        return list(self._causes.values())

    def _file(self, number: int, compiles: int, cause: Cause) -> None:
        if (cause.reason, cause.site) not in self._causes and len(self._causes) >= _MAX_CAUSES:
            cause = _UNKNOWN
        _, tally = self._causes.setdefault((cause.reason, cause.site), (cause, Tally()))
        tally.add(number, compiles)

    def _likely_cause(
        self,
        novelty: Novelty | None,
        transfers: list[Transfer],
        settings: Hyperparameters,
        optimizer: type,
    ) -> Cause:
        if novelty:
            return Cause(*novelty, is_sure=novelty.reason == "shape")
        for transfer in transfers:
            if transfer not in self._transfers:
                what = "host read" if transfer.kind == "sync" else f"fallback ({transfer.name})"
                detail = f"probably because a new {what} split the graph"
                return Cause(
                    "new read",
                    detail,
                    transfer.site,
                    transfer.optimizer,
                    is_sure=bool(transfer.purpose),
                )
        if self._new_read and self._new_read.is_sure:
            return (
                self._new_read
            )  # The Trainer resets what it has logged, which the next step adds to.
        changes = [
            f"{name} went from {_brief(self._hyperparameters[name])} to {_brief(value)}"
            for name, value in settings.items()
            if self._hyperparameters.get(name, value) != value
        ]
        if changes and not issubclass(optimizer, Optimizer):  # Ours compile for no number.
            detail = f"possibly because {' and '.join(changes[:2])}"
            return Cause("hyperparameter", detail, optimizer=optimizer)
        return _UNKNOWN


def _certain_cause(synced: bool, transfers: list[Transfer]) -> Cause | None:
    if not synced:
        return Cause("no sync", "nothing syncs after optimizer.step(), so the graph keeps growing")
    for transfer in transfers:
        if transfer.shape_from_data:
            detail = f"the shape of the result of {transfer.name} depends on the data"
            return Cause("data shape", detail, transfer.site, transfer.optimizer)
    return None


def _first_change(before: Probe, after: Probe) -> Cause | None:
    """The earliest difference between two probed steps that changes the graph."""
    steps = f"in step {before.step}", f"in step {after.step}"
    suspect = None
    for old, new in zip_longest(before.calls, after.calls):
        if old is None or new is None or (old.name, old.site) != (new.name, new.site):
            detail = f"different ops ran: {_named(old)} {steps[0]}, {_named(new)} {steps[1]}"
            return _blame("branch", detail, new or old)
        if old.shapes != new.shapes:
            was, now = _first_difference(old.shapes, new.shapes)
            return _blame("shape", f"{new.name} got shape {was} {steps[0]}, {now} {steps[1]}", new)
        if old.numbers != new.numbers:
            was, now = _first_difference(old.numbers, new.numbers)
            detail = f"a constant changed: {new.name} got {was} {steps[0]}, {now} {steps[1]}"
            suspect = _blame("constant", detail, new)
        # Most numbers are uploaded as data and may change freely. The hash tells which are not.
        if old.graph != new.graph:
            return suspect or _blame("unknown", f"the graph up to {new.name} changed", new)
        if new.graph is not None and old.numbers != new.numbers:
            suspect = None
    return None


def _blame(reason: Reason, detail: str, call: Call) -> Cause:
    return Cause(reason, detail, call.site, call.optimizer)


def _named(call: Call | None) -> str:
    if call is None:
        return "nothing more"
    return f"{call.name} at {call.site.innermost()}" if call.site else call.name


def _first_difference(old: tuple[object, ...], new: tuple[object, ...]) -> tuple[str, str]:
    was, now = next(pair for pair in zip_longest(old, new) if pair[0] != pair[1])
    return _brief(was), _brief(now)


def _brief(value: object) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_brief, value))})"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
