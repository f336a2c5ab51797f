"""Everything about a step that stays the same from one step to the next."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from xla_optim.backends.batch import Batch, Step
from xla_optim.backends.choice import BACKENDS
from xla_optim.backends.platforms import lead_device, platform_of
from xla_optim.backends.protocol import Runner
from xla_optim.compat.tensors import lacks_memory
from xla_optim.ir.graph import Node, Total
from xla_optim.ir.primitives import Op
from xla_optim.state.shared import COUNTERS
from xla_optim.step import kernel_trial


class Plan:
    """The runners for placed batches, in the order in which they run."""

    def __init__(self, rounds: Sequence[Sequence[Batch]], step: Step, *, compiling: bool) -> None:
        self.batches = [batch for batches in rounds for batch in batches]
        for batch in self.batches:
            _check_memory(batch, step)
            kernel_trial.confirm(batch, step)
        self.runners: list[Runner] = [
            runner
            for batches in rounds
            for name, backend in BACKENDS.items()
            if (own := [batch for batch in batches if batch.backend == name])
            for runner in backend.runners(own, step, compiling=compiling)
        ]
        self._compiling = compiling
        devices = {batch.device for batch in self.batches}
        self.device = lead_device(devices or [torch.device("cpu")])
        self._platform = platform_of(self.device)
        programs = list(dict.fromkeys(batch.program for batch in self.batches))
        self._depths = sorted({depth for program in programs for depth in program.measures})
        dtypes = (program.dtype for program in programs)
        self._dtype = functools.reduce(torch.promote_types, dtypes, torch.float32)
        # All programs report the same.
        self._reports: dict[str, Node] = programs[0].expanded.reports if programs else {}
        self.counters = [name for name in self._reports if name in COUNTERS]

    def fits(self, step: Step) -> bool:
        try:
            return all(runner.fits(step) for runner in self.runners)
        except (KeyError, TypeError, AttributeError, RuntimeError):
            return False  # An entry is gone, or is no ordinary tensor. Planning will say which.

    def is_captured(self) -> bool:
        """Whether a CUDA graph is recording this step."""
        return self._platform.is_capturing(self.device)

    def launching(self) -> contextlib.AbstractContextManager[None]:
        return self._platform.launching(self.device, compiling=self._compiling)

    def run(self, step: Step) -> dict[str, Tensor]:
        """Measures, updates, and returns the reports."""
        with torch.no_grad():
            for depth in self._depths:
                step.facts.update(self._totals(step, depth))
            reports = self._report(step)
            for runner in self.runners:
                with torch.enable_grad() if runner.differentiable else contextlib.nullcontext():
                    prepared = runner.prepare(step)
                    runner.launch(step, prepared)
                    try:
                        runner.commit(step, prepared)
                    except BaseException:  # Half a commit would leave state behind.
                        runner.commit(step, prepared)
                        raise
        return reports

    def here(self, tensor: Tensor) -> Tensor:
        if tensor.device == self.device:
            return tensor
        return self._platform.transfer(tensor, self.device)

    def _totals(self, step: Step, depth: int) -> dict[str, Tensor]:
        found: dict[Total, list[Tensor]] = defaultdict(list)
        for runner in self.runners:
            for total, part in runner.measure(step, depth):
                found[total].append(self.here(part))
        return {
            name: self._platform.total(combine, parts, self._dtype) if parts[1:] else parts[0]
            for (name, combine), parts in found.items()
        }

    def _report(self, step: Step) -> dict[str, Tensor]:
        reports = {name: step.facts[n.attr] for name, n in self._reports.items() if n.op is Op.FACT}
        if computed := {name: n for name, n in self._reports.items() if name not in reports}:
            values = self._platform.evaluate(tuple(computed.values()), step.facts, self._dtype)
            reports.update(zip(computed, values, strict=True))
        return reports


def _check_memory(batch: Batch, step: Step) -> None:
    """Offloading frees a tensor's storage and leaves its shape, so an update would crash."""
    columns = {f"State {key!r}": step.entries(batch, key) for key in batch.program.initial}
    columns["The data"] = [member.param for member in batch.members]
    columns["The gradient"] = step.grads(batch)
    for name, tensors in columns.items():
        for member, tensor in zip(batch.members, tensors, strict=True):
            if lacks_memory(tensor):
                raise RuntimeError(
                    f"{name} of {member.label} has a storage that is too small for its shape. "
                    "If it is offloaded, resize and refill it before step()"
                )
