"""Runs an optimizer's steps, and plans again whenever anything but a number has changed."""

import contextlib
import itertools
import operator
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from xla_optim import batching, config, options, shards, xla_runtime
from xla_optim.backends import compiled
from xla_optim.backends.gate import FOUND_INF, SKIPPED, Gate, GateSpec
from xla_optim.backends.runner import Grads
from xla_optim.batch import Batch
from xla_optim.batching import Entry, Groups
from xla_optim.plan import Plan
from xla_optim.rule import Rule
from xla_optim.state.placement import place
from xla_optim.state.store import StateStore
from xla_optim.tensors import is_xla
from xla_optim.tracing import settings
from xla_optim.tracing.settings import Settings
from xla_optim.tracing.stages import GRAD_NORM, GRAD_SCALE

# These reach a program through the gate instead, or not at all.
_UNTRACED = frozenset({"grad_norm_type", "skip_nonfinite"})
_grad_of = operator.attrgetter("grad")


class Stepper:
    def __init__(self, owner: str, rule: Rule, defaults: Mapping[str, Any]) -> None:
        self._owner, self._rule, self._defaults = owner, rule, defaults
        self._wrapper = shards.constructing_wrapper()
        self._switched_on: set[tuple[int, str]] = set()
        self._warned_of_move = False
        self.grad_norm: Tensor | None = None
        self.skipped: Tensor | None = None

    def reset(self) -> None:
        """Forget which options have been non-zero, as for a new optimizer."""
        self._switched_on.clear()

    def last_plan(self, store: StateStore) -> Plan | None:
        """The store keeps the plan, so that state which a user drops is freed at once."""
        plan: Plan | None = store.derived.get(self, (None, None))[1]
        return plan

    def step(
        self,
        groups: Groups,
        store: StateStore,
        grad_scale: Tensor | None,
        found_inf: Tensor | None,
        *,
        compiling: bool,
    ) -> list[compiled.Work]:
        """Update the parameters. Under torch.compile, returns the part left for `finish`."""
        # `map` and `chain` loop in C, which is a measurable part of the step.
        params = list(itertools.chain.from_iterable([group["params"] for group in groups]))
        grads = list(map(_grad_of, params))
        read = [self.read(index, group) for index, group in enumerate(groups)]
        spec = _gate_spec(groups, grad_scale, found_inf)
        signature = (
            list(map(id, params)),
            list(map(type, grads)),
            [(len(group["params"]), r.structure) for group, r in zip(groups, read, strict=True)],
            (spec, compiling, config.backend()),
        )
        planned_for, plan = store.derived.get(self, (None, None))
        if planned_for != signature or not plan.fits(grads):
            del plan
            store.derived.clear()
            plan = self._make_plan(groups, store, grads, read, spec, compiling)
            store.derived[self] = signature, plan
        if plan.is_on_cuda and torch.cuda.is_current_stream_capturing():
            self._check_capturable(groups)

        given = {GRAD_SCALE: grad_scale, FOUND_INF: found_inf}
        launch = plan.launches_itself(compiling)
        with xla_runtime.one_execution(plan.xla_devices) if launch else contextlib.nullcontext():
            return self._run(plan, grads, read, given)

    def read(self, index: int, group: Mapping[str, Any]) -> Settings:
        found = {name: group.get(name, default) for name, default in self._defaults.items()}
        found.update({name: group[name] for name in options.DEFAULTS if name in group})
        for name in self._rule._switches:
            value = found[name]
            if (isinstance(value, Tensor) and not value.is_cpu) or value != 0:
                self._switched_on.add((index, name))
            found[f"_uses_{name}"] = (index, name) in self._switched_on
        for name in _UNTRACED:
            found.pop(name, None)
        return settings.read(found, self._rule.static)

    def batches(
        self,
        groups: Groups,
        state: Mapping[Tensor, Any],
        chosen: Sequence[Entry],
        shared: settings.Structure = (),
        *,
        complete: bool = False,
    ) -> tuple[list[Batch], list[Settings]]:
        """Checked batches outside a step, where there are no gradients."""
        read = [self.read(index, group) for index, group in enumerate(groups)]
        once = {id(entry.param): (entry, None) for entry in reversed(chosen)}
        ordered = sorted(once.values(), key=lambda item: item[0].position)
        structures = [r.structure + shared for r in read]
        found = batching.make_batches(
            self._owner, self._rule, groups, structures, ordered, state, complete=complete
        )
        return found, read

    def expected_batches(self, groups: Groups, store: StateStore) -> list[Batch]:
        """The last step's batches, or the next one's if every parameter gets a gradient."""
        if (plan := self.last_plan(store)) is not None:
            return plan.batches
        chosen = [entry for entry in batching.entries(groups) if entry.param.requires_grad]
        spec = _gate_spec(groups, None, None)
        gate = Gate(spec, [entry.param for entry in chosen]) if chosen and any(spec) else None
        return self.batches(groups, store, chosen, gate.structure if gate else ())[0]

    @torch.inference_mode(False)
    def skipped_on(self, device: torch.device) -> Tensor:
        """The count of skipped steps, moved to `device` if it is elsewhere."""
        count = (
            torch.zeros((), dtype=torch.int32, device="cpu")
            if self.skipped is None
            else self.skipped
        )
        if count.device != device:
            on_xla = device.type == "xla"
            count = xla_runtime.upload(count.cpu(), device) if on_xla else count.to(device)
        self.skipped = count
        return count

    def _run(
        self,
        plan: Plan,
        grads: Grads,
        read: Sequence[Settings],
        maybe_given: Mapping[str, Tensor | None],
    ) -> list[compiled.Work]:
        numbers = [r.numbers for r in read]
        results: dict[str, Tensor] = {}
        if plan.gate is not None:
            given = {name: tensor for name, tensor in maybe_given.items() if tensor is not None}
            if plan.gate.skips:
                given[SKIPPED] = self.skipped_on(plan.gate.device)
            with torch.no_grad():
                results = plan.gate.run(grads, given)
            shared = plan.gate.numbers(results)
            numbers = [own + shared for own in numbers]

        deferred = []
        for runner in plan.runners:
            with torch.set_grad_enabled(runner.differentiable):
                if isinstance(runner, compiled.CompiledRunner):
                    deferred.append(runner.defer(grads, numbers))
                else:
                    runner.run(grads, numbers)

        self.grad_norm = results.get(GRAD_NORM)
        if SKIPPED in results and self.skipped is not None:
            if is_xla(self.skipped):
                self.skipped = results[SKIPPED]
            else:
                self.skipped.copy_(results[SKIPPED])  # In place, for CUDA graphs.
        return deferred

    def _make_plan(
        self,
        groups: Groups,
        store: StateStore,
        grads: Grads,
        read: Sequence[Settings],
        spec: GateSpec,
        compiling: bool,
    ) -> Plan:
        for group in groups:
            options.check_group(group)
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            self._check_capturable(groups)
            raise RuntimeError(
                f"Take one ordinary {self._owner}.step() before capturing it in a CUDA graph, and "
                "again after changing its state, its groups or which parameters have gradients"
            )
        everything = list(batching.entries(groups))
        chosen = [(e, grads[e.position]) for e in everything if grads[e.position] is not None]
        self._warn_if_model_moved(everything, grads)
        gate = Gate(spec, grads) if chosen and any(spec) else None
        structures = [r.structure + (gate.structure if gate else ()) for r in read]

        rounds = []
        for some in batching.rounds(chosen):
            batches = batching.make_batches(
                self._owner, self._rule, groups, structures, some, store, compiling=compiling
            )
            shards.check(self._owner, self._wrapper, spec, batches)
            store_batches(batches, read, store, for_step=True)
            rounds.append(batches)
        with torch.inference_mode(False):
            return Plan(rounds, groups, grads, gate, compiling=compiling)

    def _warn_if_model_moved(self, entries: list[Entry], grads: Grads) -> None:
        """`model.to("xla")` makes new parameters, and leaves the optimizer with the old ones."""
        if self._warned_of_move or not xla_runtime.is_imported():
            return
        on_cpu = [e for e in entries if e.param.is_cpu and e.param.requires_grad]
        if any(grads[e.position] is not None for e in on_cpu):
            self._warned_of_move = True  # Parameters on the CPU are being trained.
        elif on_cpu:
            self._warned_of_move = True
            warnings.warn(
                f"None of the {len(on_cpu)} CPU parameters of {self._owner} has a gradient, so "
                "they are not being trained. If the model was moved to an XLA device after the "
                "optimizer was built, build the optimizer after model.to(device).",
                stacklevel=1,
            )

    def _check_capturable(self, groups: Groups) -> None:
        if not all(options.get(group, "capturable") for group in groups):
            raise RuntimeError(
                f"A CUDA graph is capturing {self._owner}.step(), which needs capturable=True"
            )


def store_batches(
    batches: Sequence[Batch], read: Sequence[Settings], store: StateStore, *, for_step: bool
) -> None:
    """Make and move all the batches' state, and only then hand any of it to the store."""
    with torch.inference_mode(False):
        for batch in batches:
            with torch.set_grad_enabled(bool(batch.program.options.get("differentiable"))):
                place(batch, read[batch.group].numbers, for_step=for_step)
    for batch in batches:
        for member in batch.members:
            store.write(member.param, member.state)


def _gate_spec(groups: Groups, grad_scale: Tensor | None, found_inf: Tensor | None) -> GateSpec:
    options.check_agreement(groups)
    for name, tensor in (("grad_scale", grad_scale), ("found_inf", found_inf)):
        if tensor is not None and not (isinstance(tensor, Tensor) and tensor.numel() == 1):
            raise ValueError(f"{name} must be a tensor with one element, not {tensor!r}")
    clips = options.get(groups[0], "max_grad_norm") is not None
    return GateSpec(
        float(options.get(groups[0], "grad_norm_type")) if clips else None,
        bool(options.get(groups[0], "skip_nonfinite")),
        grad_scale is not None,
        found_inf is not None,
    )
