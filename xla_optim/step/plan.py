"""Everything about a step that stays the same from one step to the next."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xla_optim.backends.batch import Batch, GlobalNumbers, Step
from xla_optim.backends.choice import BACKENDS
from xla_optim.backends.platforms import lead_device, platform_of
from xla_optim.backends.protocol import Runner
from xla_optim.compat.tensors import lacks_memory, surely_have_memory
from xla_optim.ir.graph import Node, Total, schedule
from xla_optim.ir.primitives import Op
from xla_optim.state.shared import COUNTERS
from xla_optim.step import kernel_trial
from xla_optim.step.group_scalars import GroupScalars, Updates
from xla_optim.step.groups import Groups
from xla_optim.step.sharded.runner import ShardedRunner


class Outcome(NamedTuple):
    global_numbers: dict[str, Tensor]  # Those that were given, and the totals.
    reports: dict[str, Tensor]
    group_updates: Updates
    deferred: list[Any]  # Work that is left for Dynamo.


class BoundStep(NamedTuple):
    """A step that has passed every check, and that nothing has run yet."""

    plan: "Plan"
    step: Step
    shares: tuple[Any, ...]  # What each of the plan's runners has bound.


class Plan:
    """The runners for batches whose state is in place, in the order in which they run."""

    def __init__(
        self,
        rounds: Sequence[Sequence[Batch]],
        group_scalars: GroupScalars,
        step: Step,
        groups: Groups,
        *,
        compiling: bool,
    ) -> None:
        self.group_scalars = group_scalars
        step = step._replace(numbers=group_scalars.bind(groups, step.numbers) or ())
        self.batches = [batch for batches in rounds for batch in batches]
        self.runners = [x for batches in rounds for x in _runners(batches, step, compiling)]
        self._compiling = compiling
        devices = {batch.device for batch in self.batches}
        self.device = lead_device(devices or [torch.device("cpu")])
        self._platform = platform_of(self.device)
        programs = list(dict.fromkeys(batch.program for batch in self.batches))
        self._depths = sorted({depth for program in programs for depth in program.measures})
        dtypes = (program.dtype for program in programs)
        self._dtype = functools.reduce(torch.promote_types, dtypes, torch.float32)
        # Reports come from options on which all groups agree, so any program's will do.
        self._reports: dict[str, Node] = programs[0].expanded.reports if programs else {}
        self._report_inputs = [x for x in schedule(self._reports.values()) if x.op is Op.GLOBAL]
        self.counters = [name for name in self._reports if name in COUNTERS]

    def bind(self, step: Step, groups: Groups) -> BoundStep | None:
        """None if the step's tensors are not those that it was made for. It changes nothing."""
        try:
            if (numbers := self.group_scalars.bind(groups, step.numbers)) is None:
                return None
            step = Step(step.grads, step.states, numbers, step.given, step.absent)
            shares = tuple([runner.bind(step) for runner in self.runners])
        except (KeyError, TypeError, ValueError, AttributeError, RuntimeError):
            return None  # An entry is gone, or is no ordinary tensor. Planning will say which.
        return BoundStep(self, step, shares) if all(shares) else None

    def is_captured(self) -> bool:
        """Whether a CUDA graph is recording this step."""
        return self._platform.is_capturing(self.device)

    def launching(self) -> contextlib.AbstractContextManager[None]:
        return self._platform.launching(self.device, compiling=self._compiling)

    def run(self, bound: BoundStep, counters: GlobalNumbers) -> Outcome:
        """Measures the totals, and then updates."""
        numbers = {name: self._here(x) for name, x in {**bound.step.given, **counters}.items()}
        deferred = []
        with torch.no_grad():
            for depth in self._depths:
                numbers.update(self._totals(bound, numbers, depth))
            reports = self._report(numbers)
            for runner, share in zip(self.runners, bound.shares, strict=True):
                with torch.enable_grad() if runner.differentiable else contextlib.nullcontext():
                    deferred += runner.update(share, numbers)
            updates = self.group_scalars.advance(bound.step.numbers, numbers)
        return Outcome(numbers, reports, updates, deferred)

    def _here(self, tensor: Tensor) -> Tensor:
        if tensor.device == self.device:
            return tensor
        return self._platform.transfer(tensor, self.device)

    def _totals(self, bound: BoundStep, numbers: GlobalNumbers, depth: int) -> dict[str, Tensor]:
        found: dict[Total, list[Tensor]] = defaultdict(list)
        for runner, share in zip(self.runners, bound.shares, strict=True):
            for total, part in runner.measure(share, numbers, depth):
                found[total].append(self._here(part))
        return {
            name: self._platform.total(combine, parts, self._dtype) if parts[1:] else parts[0]
            for (name, combine), parts in found.items()
        }

    def _report(self, numbers: GlobalNumbers) -> dict[str, Tensor]:
        reports = {name: numbers[n.attr] for name, n in self._reports.items() if n.op is Op.GLOBAL}
        if computed := {name: n for name, n in self._reports.items() if name not in reports}:
            inputs = {node: numbers[node.attr] for node in self._report_inputs}
            values = self._platform.evaluate(
                tuple(computed.values()), inputs, self.device, self._dtype
            )
            reports.update(zip(computed, values, strict=True))
        return reports


def _runners(batches: Sequence[Batch], step: Step, compiling: bool) -> list[Runner[Any]]:
    whole = [batch for batch in batches if not batch.layout]
    for batch in whole:
        _check_memory(batch, step)
        kernel_trial.confirm(batch, step)
    runners = [
        runner
        for name, backend in BACKENDS.items()
        if (own := [batch for batch in whole if batch.backend == name])
        for runner in backend.runners(own, step, compiling=compiling)
    ]
    if sharded := [batch for batch in batches if batch.layout]:
        runners.append(ShardedRunner(sharded, step, _runners, compiling=compiling))
    return runners


def check_totals(batches: Sequence[Batch]) -> None:
    """A total is complete after one phase, so all programs must measure it in the same one."""
    depths: dict[Total, int] = {}
    for program in {batch.program for batch in batches}:
        for depth, phase in program.measures.items():
            for total in phase.totals:
                if depths.setdefault(total, depth) != depth:
                    raise ValueError(
                        f"The {total.name} over all parameters waits for other sums in some "
                        "groups, and not in others"
                    )


def _check_memory(batch: Batch, step: Step) -> None:
    """Offloading frees a tensor's storage and leaves its shape, so an update would crash."""
    operands = step.operands(batch)
    columns = {f"State {key!r}": column for key, column in operands.state.items()}
    columns["The data"] = [member.param for member in batch.members]
    columns["The gradient"] = operands.grads
    for name, tensors in columns.items():
        if surely_have_memory(tensors):
            continue
        for member, tensor in zip(batch.members, tensors, strict=True):
            if lacks_memory(tensor) and not (
                tensors is operands.grads and member.position in step.absent
            ):
                raise RuntimeError(
                    f"{name} of {member.label} has a storage that is too small for its shape. "
                    "If it is offloaded, resize and refill it before step()"
                )
