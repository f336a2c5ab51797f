"""An optimizer's part in a captured call: fresh coefficients in, new parameters and state out."""

import operator
import weakref
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from xla_optim.backends.batch import Step
from xla_optim.backends.xla.runner import Prepared, XlaRunner
from xla_optim.compat import step_hooks, xla_runtime
from xla_optim.engine.plan import Plan
from xla_optim.optimizer import Optimizer, groups_of
from xla_optim.replay.obstacles import Obstacle


class RecordedStep:
    """One `step()`. Its inputs and outputs are lists, in the same order on every call."""

    def __init__(self, optimizer: Optimizer, plan: Plan, step: Step) -> None:
        self.optimizer, self._stepper = optimizer, optimizer._xla_optim_stepper
        self._plan = weakref.ref(plan)
        is_on_xla = all(isinstance(runner, XlaRunner) for runner in plan.runners)
        if not is_on_xla or plan.round_count > 1:
            cause = (
                "parameters that share memory" if is_on_xla else "parameters off the xla back end"
            )
            raise Obstacle(f"{type(optimizer).__name__} has {cause}", "Step it outside the call.")
        self._signature = self._stepper.signature_of(plan)
        self._grads = [x if x is None else SimpleNamespace(dtype=x.dtype) for x in step.all_grads]
        self._live = _tensors_among(step)
        step.uploads = []
        self._traced: Step | None = step
        state = self._state(step)
        self.input_ids = list(map(xla_runtime.tensor_id, state))
        self._prepared: list[Prepared] = []

    def finish(self) -> list[Tensor]:
        """After the traced call. Returns the outputs."""
        step, self._traced = self._traced, None
        assert step is not None and step.uploads is not None
        self.input_ids += [xla_runtime.tensor_id(vector) for _, _, vector in step.uploads]
        self._uploads = [(runner, depth) for runner, depth, _ in step.uploads]
        self._layouts = [step.found[runner, "layout"] for runner in self._runners()]
        self._reports = list(self._stepper.reports)
        return [*self._written(step), *self._counters(), *self.reports()]

    def reports(self) -> list[Tensor]:
        return list(self._stepper.reports.values())

    def donors(self, outputs: list[Tensor]) -> dict[int, int]:
        """By the id of each new state tensor, the id that it had. Those of parameters last."""
        params = set(map(id, self.owned()))
        new = [xla_runtime.tensor_id(x) for x in outputs if id(x) not in params]
        return dict(zip(new[: len(new) - len(self._reports)], self.input_ids, strict=False))

    def owned(self) -> list[Tensor]:
        """The parameters that it writes itself."""
        return [param for runner in self._runners() for param in runner.params]

    def is_alive(self) -> bool:
        return self._plan() is not None

    def begin(self) -> Step | None:
        """None if anything has changed but numbers."""
        plan, optimizer = self._plan(), self.optimizer
        step = plan and self._stepper.resume(
            plan, self._signature, groups_of(optimizer), optimizer.state, self._grads
        )
        if not step:
            return None
        live = _tensors_among(step)
        is_same = len(live) == len(self._live) and all(map(operator.is_, live, self._live))
        return step if is_same and self._prepare(step) else None

    def _prepare(self, step: Step) -> bool:
        """False if counts that agreed no longer do, which takes another graph."""
        self._prepared = [runner.prepare(step) for runner in self._runners()]
        return [prepared.layout for prepared in self._prepared] == self._layouts

    def inputs(self, step: Step) -> list[Tensor] | None:
        if step_hooks.has_any(self.optimizer):  # They may have set a rate just now.
            step.numbers = [own.numbers for own in self._stepper.read(groups_of(self.optimizer))]
            if not self._prepare(step):
                return None
        runners = self._runners()
        updates = dict(zip(runners, self._prepared, strict=True))
        vectors = [
            runner.upload(updates[runner] if depth is None else runner.prepare_measure(step, depth))
            for runner, depth in self._uploads
        ]
        return [*self._state(step), *vectors]

    def commit(
        self, step: Step, results: Iterator[Tensor], wrap: Callable[[Tensor], Tensor]
    ) -> None:
        for runner, prepared in zip(self._runners(), self._prepared, strict=True):
            prepared.results = [
                next(results) for _ in range(len(runner.params) + len(runner.state(step)))
            ]
            runner.commit(step, prepared)
        plan = self._plan()
        assert plan is not None
        reports = {name: wrap(next(results)) for name in [*self._counted(), *self._reports]}
        self._stepper.finish(plan, step, reports)

    def _runners(self) -> list[Any]:
        plan = self._plan()
        return plan.runners if plan else []

    def _counted(self) -> list[str]:
        plan = self._plan()
        return plan.counters if plan else []

    def _counters(self) -> list[Tensor]:
        plan = self._plan()
        return [self._stepper.shared.counter(x, plan.device) for x in plan.counters] if plan else []

    def _state(self, step: Step) -> list[Tensor]:
        return [*(x for runner in self._runners() for x in runner.state(step)), *self._counters()]

    def _written(self, step: Step) -> list[Tensor]:
        return [x for runner in self._runners() for x in (*runner.params, *runner.state(step))]


def _tensors_among(step: Step) -> list[Tensor]:
    return [
        number
        for numbers in step.numbers
        for number in numbers
        if type(number) is not float and isinstance(number, Tensor)
    ]


def mark_options(optimizer: Optimizer) -> None:
    """Makes each float a new object, so that even assigning an equal one shows."""
    for group in optimizer.param_groups:
        group.update({name: x * 1.0 for name, x in group.items() if type(x) is float})


def options_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    """By identity for floats, and for tensors, which cannot be compared without a read."""

    def mark(name: str, value: Any) -> object:
        if isinstance(value, Tensor) or name == "params":
            return id(value)
        return (id(value), value) if type(value) is float else value

    return [{name: mark(name, x) for name, x in group.items()} for group in optimizer.param_groups]
