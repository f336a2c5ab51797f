"""Runs an optimizer's steps, and plans again whenever anything but a number has changed."""

import contextlib
import itertools
import operator
import warnings
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from xla_optim import batching, config, options, shards, xla_runtime
from xla_optim.backends import compiled, xla_state
from xla_optim.backends.gate import FOUND_INF, SKIPPED, Gate, GateSpec
from xla_optim.backends.selection import choose
from xla_optim.batch import Batch, Step
from xla_optim.batching import Batcher, Entry, Groups
from xla_optim.graph import Kind
from xla_optim.plan import Plan
from xla_optim.rule import Rule
from xla_optim.state import counts
from xla_optim.state.placement import place
from xla_optim.tensors import is_xla
from xla_optim.tracing import settings
from xla_optim.tracing.settings import Settings
from xla_optim.tracing.stages import GRAD_NORM, GRAD_SCALE

States: TypeAlias = MutableMapping[Any, Any]

# These reach a program through the gate instead, or not at all.
_UNTRACED = frozenset({"grad_norm_type", "skip_nonfinite"})
_grad_of = operator.attrgetter("grad")


class Stepper:
    def __init__(self, owner: str, rule: Rule, defaults: Mapping[str, Any]) -> None:
        self.owner, self.rule, self.defaults = owner, rule, defaults
        self._wrapper = shards.constructing_wrapper()
        self._switched_on: set[tuple[int, str]] = set()
        self._warned: set[str] = set()
        self._planned_for: object = None
        self._steps = 0
        self.plan: Plan | None = None
        self.grad_norm: Tensor | None = None
        self.skipped: Tensor | None = None

    def reset(self) -> None:
        """Forget which options have been non-zero, as for a new optimizer."""
        self._switched_on.clear()
        self._planned_for = self.plan = None

    def step(
        self,
        groups: Groups,
        state: States,
        grad_scale: Tensor | None,
        found_inf: Tensor | None,
        *,
        compiling: bool,
    ) -> list[compiled.Work]:
        """Update the parameters. Under torch.compile, returns the part left for `finish`."""
        if not groups:
            return []
        # `map` and `chain` loop in C, which is a measurable part of the step.
        params = list(itertools.chain.from_iterable([group["params"] for group in groups]))
        step = Step(list(map(_grad_of, params)), list(map(state.get, params)))
        read = [self.read(index, group) for index, group in enumerate(groups)]
        spec = _gate_spec(groups, grad_scale, found_inf)
        signature = (
            list(map(id, params)),
            list(map(type, step.all_grads)),
            [(len(group["params"]), r.structure) for group, r in zip(groups, read, strict=True)],
            (spec, compiling, config.backend()),
        )
        plan = self.plan
        if plan is None or self._planned_for != signature or not plan.fits(step):
            self._planned_for = self.plan = None
            rounds, gate = self._place(groups, state, params, step, read, spec, compiling)
            step = Step(step.all_grads, list(map(state.get, params)))
            with torch.inference_mode(False):
                plan = Plan(rounds, params, step, gate, compiling=compiling)
            self.plan, self._planned_for = plan, signature
        if plan.is_on_cuda and torch.cuda.is_current_stream_capturing():
            self._check_capturable(groups)

        given = {GRAD_SCALE: grad_scale, FOUND_INF: found_inf}
        launch = plan.launches_itself(compiling)
        with xla_runtime.one_execution(plan.xla_devices) if launch else contextlib.nullcontext():
            deferred = self._run(plan, step, read, given)
        self._steps += 1
        if self._steps % counts.STEPS_BETWEEN_AUDITS == 0:
            _audit_counts(plan, step)
        return deferred

    def read(self, index: int, group: Mapping[str, Any]) -> Settings:
        found = {name: group.get(name, default) for name, default in self.defaults.items()}
        found.update({name: group[name] for name in options.DEFAULTS if name in group})
        for name in self.rule._switches:
            value = found[name]
            if (isinstance(value, Tensor) and not value.is_cpu) or value != 0:
                self._switched_on.add((index, name))
            found[f"_uses_{name}"] = (index, name) in self._switched_on
        for name in _UNTRACED:
            found.pop(name, None)
        return settings.read(found, self.rule.static)

    def check_group(self, group: dict[str, Any], index: int) -> None:
        options.check_group(self.defaults, group, index)
        self.rule._check_group({**self.defaults, **group})
        for key, advice in self.rule._foreign_options.items():
            if key in group and key not in self.defaults:
                self._warn_once(f"{self.owner} ignores {key!r} in a parameter group. {advice}")
        if options.keeps_float16_state(group, divides_by_it=self.rule._divides_by_state):
            self._warn_once(
                f"{self.owner} would keep float16 state, which underflows: the square of a "
                "gradient below 0.0002 is zero, and dividing by it gives a huge step. Pass "
                "state_dtype=torch.bfloat16, which takes the same memory, or torch.float32."
            )

    def batches(
        self,
        groups: Groups,
        state: Mapping[Tensor, Any],
        chosen: Sequence[Entry],
        *,
        loading: bool = False,
    ) -> tuple[list[Batch], list[Settings]]:
        """Checked batches outside a step, where there are no gradients."""
        read = [self.read(index, group) for index, group in enumerate(groups)]
        batcher = Batcher(self.owner, self.rule, groups, [r.structure for r in read])
        rounds = batcher.rounds(_once_each(chosen), state, loading=loading)
        return list(itertools.chain.from_iterable(rounds)), read

    def expected_batches(self, groups: Groups, state: States) -> list[Batch]:
        """The last step's batches, or the next one's if every parameter gets a gradient."""
        if self.plan is not None or not groups:
            return self.plan.batches if self.plan else []
        chosen = [entry for entry in batching.entries(groups) if entry.param.requires_grad]
        spec, params = _gate_spec(groups, None, None), [entry.param for entry in chosen]
        shared = Gate(spec, params, params).structure if chosen and any(spec) else ()
        structures = [self.read(i, group).structure + shared for i, group in enumerate(groups)]
        batcher = Batcher(self.owner, self.rule, groups, structures)
        batcher.rounds(_once_each(chosen), state)
        for batch, traits in batcher.traits.items():
            batch.backend, batch.reason = choose(batch, traits, compiling=False)
        return list(batcher.traits)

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
        step: Step,
        read: Sequence[Settings],
        maybe_given: Mapping[str, Tensor | None],
    ) -> list[compiled.Work]:
        step.numbers = [r.numbers for r in read]
        results: dict[str, Tensor] = {}
        if plan.gate is not None:
            given = {name: tensor for name, tensor in maybe_given.items() if tensor is not None}
            if plan.gate.skips:
                given[SKIPPED] = self.skipped_on(plan.gate.device)
            with torch.no_grad():
                results = plan.gate.run(step.all_grads, given)
            shared = plan.gate.numbers(results)
            step.numbers = [r.numbers + shared for r in read]

        deferred = []
        for runner in plan.runners:
            with torch.set_grad_enabled(runner.differentiable):
                if isinstance(runner, compiled.CompiledRunner):
                    deferred.append(runner.defer(step))
                else:
                    runner.run(step)

        self.grad_norm = results.get(GRAD_NORM)
        if SKIPPED in results and self.skipped is not None:
            if is_xla(self.skipped):
                self.skipped = results[SKIPPED]
            else:
                self.skipped.copy_(results[SKIPPED])  # In place, for CUDA graphs.
        return deferred

    def _place(
        self,
        groups: Groups,
        state: States,
        params: list[Tensor],
        step: Step,
        read: Sequence[Settings],
        spec: GateSpec,
        compiling: bool,
    ) -> tuple[list[list[Batch]], Gate | None]:
        """Check everything, and only then complete the state."""
        for index, group in enumerate(groups):
            self.check_group(group, index)
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            self._check_capturable(groups)
            raise RuntimeError(
                f"Take one ordinary {self.owner}.step() before capturing it in a CUDA graph, and "
                "again after changing its state, its groups or which parameters have gradients"
            )
        everything, grads = list(batching.entries(groups)), step.all_grads
        chosen = [(e, grads[e.position]) for e in everything if grads[e.position] is not None]
        self._warn_if_model_moved(everything, grads)
        gate = Gate(spec, params, grads) if chosen and any(spec) else None
        structures = [r.structure + (gate.structure if gate else ()) for r in read]
        batcher = Batcher(self.owner, self.rule, groups, structures)
        rounds = batcher.rounds(chosen, state)
        for batch, traits in batcher.traits.items():
            batch.backend, batch.reason = choose(batch, traits, compiling=compiling)
        batches = list(itertools.chain.from_iterable(rounds))
        shards.check(self.owner, self._wrapper, spec, batches)
        store_batches(batches, read, state, for_step=True)
        return rounds, gate

    def _warn_if_model_moved(self, entries: list[Entry], grads: Sequence[Any]) -> None:
        """`model.to("xla")` makes new parameters, and leaves the optimizer with the old ones."""
        if "moved" in self._warned or not xla_runtime.is_imported():
            return
        on_cpu = [e for e in entries if e.param.is_cpu and e.param.requires_grad]
        if on_cpu:
            self._warned.add("moved")
        if on_cpu and all(grads[e.position] is None for e in on_cpu):
            self._warn_once(
                f"None of the {len(on_cpu)} CPU parameters of {self.owner} has a gradient, so "
                "they are not being trained. If the model was moved to an XLA device after the "
                "optimizer was built, build the optimizer after model.to(device)."
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=1)

    def _check_capturable(self, groups: Groups) -> None:
        if not all(options.get(group, "capturable") for group in groups):
            raise RuntimeError(
                f"A CUDA graph is capturing {self.owner}.step(), which needs capturable=True"
            )


def store_batches(
    batches: Sequence[Batch], read: Sequence[Settings], state: States, *, for_step: bool
) -> None:
    """Complete all the drafts, and only then put any into the user's own dictionaries."""
    with torch.inference_mode(False):
        for batch in batches:
            with torch.set_grad_enabled(bool(batch.program.options.get("differentiable"))):
                place(batch, read[batch.group].numbers, for_step=for_step)
            if batch.backend == "xla":
                xla_state.group_by_pack(batch)
    members = [member for batch in batches for member in batch.members]
    for member in members:
        if member.draft:
            # One call, so that an interrupt finds each state old or new, and never empty.
            state.setdefault(member.param, {}).update(member.draft)
    for member in members:
        member.draft = {}


def _once_each(chosen: Sequence[Entry]) -> list[tuple[Entry, Tensor | None]]:
    first = {id(entry.param): entry for entry in reversed(chosen)}
    return [(entry, None) for entry in chosen if first[id(entry.param)] is entry]


def _audit_counts(plan: Plan, step: Step) -> None:
    for batch in plan.batches:
        for key, node in batch.program.scalars.items():
            if batch.program.scalars_on_device and node.kind is Kind.INT:
                counts.widen_on_device([step.states[i] for i in batch.positions], key)


def _gate_spec(groups: Groups, grad_scale: Tensor | None, found_inf: Tensor | None) -> GateSpec:
    options.check_agreement(groups)
    for name, tensor in (("grad_scale", grad_scale), ("found_inf", found_inf)):
        if tensor is not None and not (isinstance(tensor, Tensor) and tensor.numel() == 1):
            raise ValueError(f"{name} must be a tensor with one element, not {tensor!r}")
    clips = options.get(groups[0], "max_grad_norm") is not None
    norm_type, skips = (options.get(groups[0], x) for x in ("grad_norm_type", "skip_nonfinite"))
    if not (isinstance(skips, bool) and norm_type == 2):
        options.check_features(groups[0], 0)
    return GateSpec(
        float(norm_type) if clips else None,
        bool(skips),
        grad_scale is not None,
        found_inf is not None,
    )
