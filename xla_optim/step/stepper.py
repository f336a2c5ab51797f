"""Runs an optimizer's steps, and plans again whenever anything but a number has changed."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from xla_optim import config, options
from xla_optim.backends import choice
from xla_optim.backends.batch import Batch, Step
from xla_optim.backends.platforms import PLATFORMS, platform_of
from xla_optim.compat import dtensors
from xla_optim.ir.settings import Settings
from xla_optim.rule import Rule
from xla_optim.state import counts, weights
from xla_optim.state.placement import States, store
from xla_optim.state.shared import Shared
from xla_optim.step import group_scalars, shards
from xla_optim.step.batching import Batcher
from xla_optim.step.cuda_graphs import CudaGraphs
from xla_optim.step.gradients import Absences, DenseCopies
from xla_optim.step.group_reader import GroupReader
from xla_optim.step.groups import Groups, Recipe, entries
from xla_optim.step.plan import BoundStep, Outcome, Plan, check_totals
from xla_optim.step.sharded import gradients as sharded_gradients
from xla_optim.transforms.unscale import GRAD_SCALE

# On XLA, each pattern of parameters with gradients needs a plan, as it needs a graph.
KEPT_PLANS = 64

_AS_IT_IS = contextlib.nullcontext()
_grad_of = operator.attrgetter("grad")


class Stepper:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.group_recipes: list[Recipe] = []  # Only in a combined optimizer.
        self.refusal_of_groups: str | None = None  # Why no group may be added.
        self.state_sharding: Any = None
        self.shared = Shared()
        self.reports: dict[str, Tensor] = {}  # From the last step, such as `grad_norm`.
        self.zero_wrapper = shards.constructing_wrapper()
        self._reader = GroupReader()
        self._params: list[Tensor] = []  # Held, so that their ids stay valid.
        self._plans: list[tuple[object, Plan]] = []  # The last one used comes first.
        self._graphs = CudaGraphs()
        self._absences, self._dense_copies = Absences(), DenseCopies()
        self._has_dtensors = self._takes_sparse = False
        self._steps = 0

    @property
    def plan(self) -> Plan | None:
        return self._plans[0][1] if self._plans else None

    def restart(self, shared: Shared) -> None:
        """Takes on the counters of a checkpoint, and forgets all plans."""
        self.shared, self._reader, self._plans = shared, GroupReader(), []
        self._absences = Absences()

    def recipes(self, groups: Groups) -> list[Recipe]:
        """The recipe of each group."""
        if self.group_recipes and len(self.group_recipes) != len(groups):
            raise RuntimeError("The groups of a combined optimizer cannot be added or removed")
        return self.group_recipes or [self.recipe] * len(groups)

    def bind(
        self, groups: Groups, state: States, given: Mapping[str, Tensor], *, compiling: bool
    ) -> BoundStep:
        """Reads the optimizer into a step, and finds or makes the plan that fits it."""
        for name, tensor in given.items():
            if not (isinstance(tensor, Tensor) and tensor.numel() == 1):
                raise ValueError(f"{name} must be a tensor with one element, not {tensor!r}")
        options.check_agreement(groups)
        params = self._read_params(groups)
        if weights.is_reserved(params):
            raise RuntimeError("step() inside averaged() would train the average")
        read = self.read(groups)
        grads, numbers = self._gradients(groups, params, given), [own.numbers for own in read]
        step = Step(grads, list(map(state.get, params)), numbers, given)
        if type(None) in map(type, grads) and not compiling:
            filled = list(grads)
            if absent := self._absences.fill(filled):
                # Should anything be amiss with those parameters, the others can do without them.
                with contextlib.suppress(ValueError, TypeError, RuntimeError):
                    wider = step._replace(grads=filled, absent=absent)
                    return self._bind(groups, state, wider, read, compiling)
        return self._bind(groups, state, step, read, compiling)

    def _gradients(
        self, groups: Groups, params: list[Tensor], given: Mapping[str, Tensor]
    ) -> list[Any]:
        grads = list(map(_grad_of, params))
        is_rewritten = GRAD_SCALE in given  # A scaler's step leaves `.grad` unscaled.
        if (
            self._has_dtensors
            and (aligned := sharded_gradients.aligned(grads, params)) is not grads
        ):
            grads = aligned
            for param, grad in zip(params, grads, strict=True) if is_rewritten else ():
                param.grad = grad
        if self._takes_sparse and not is_rewritten:
            self._dense_copies.substitute(grads, groups, self.recipes(groups))
        return grads

    def _bind(
        self, groups: Groups, state: States, step: Step, read: list[Settings], compiling: bool
    ) -> BoundStep:
        kinds = list(map(type, step.grads))
        signature = (kinds, _structure(groups, read), tuple(step.given), compiling)
        plan = next((plan for planned_for, plan in self._plans if planned_for == signature), None)
        others = [item for item in self._plans if item[1] is not plan]
        # The checks of tensors give another answer in inference mode.
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else _AS_IT_IS:
            bound = plan.bind(step, groups) if plan else None
        if bound is None:
            if not all(map(step.states.__getitem__, step.absent & self._absences.stateful)):
                raise ValueError("Planning would bring back state that has been deleted")
            self._plans = others
            bound = self._plan(groups, state, step, read, compiling)
            self._absences.note(bound.plan, step.grads)
        self._plans = [(signature, bound.plan), *others[: KEPT_PLANS - 1]]
        return bound

    def run(self, bound: BoundStep) -> Outcome:
        """Takes the step. It decides nothing, and advances the optimizer's own counters."""
        plan, counters = bound.plan, self.shared.counters
        if plan.is_captured():
            self._graphs.check(self.recipe.owner, plan, counters)
        with plan.launching():
            old = {name: self.shared.counter(name, plan.device) for name in plan.counters}
            outcome = plan.run(bound, old)
            for name, count in old.items():
                counters[name] = platform_of(plan.device).overwrite(count, outcome.reports[name])
            self.reports = outcome.reports
            self._steps += 1
            if self._steps % counts.STEPS_BETWEEN_AUDITS == 0:
                counts.widen_on_device(plan.batches, bound.step)
        if plan.is_captured():
            self._graphs.keep(bound.step, plan, counters)
        return outcome

    def read(self, groups: Groups) -> list[Settings]:
        recipes = self.recipes(groups)
        return self._reader.read(
            group_scalars.with_optimizer_options(recipes, groups), recipes, self.shared.switches
        )

    def batches(
        self,
        groups: Groups,
        state: Mapping[Tensor, Any],
        wanted: Callable[[Tensor], bool],
        *,
        loading: bool = False,
    ) -> tuple[list[Batch], list[Settings]]:
        """Checked batches for making or loading state outside a step, without gradients."""
        once = {id(entry.param): entry for entry in reversed(list(entries(groups)))}
        chosen = [
            (entry, None)
            for entry in sorted(once.values(), key=operator.attrgetter("position"))
            if wanted(entry.param) and not torch.nn.parameter.is_lazy(entry.param)
        ]
        read = self.read(groups)
        rounds = Batcher(self.recipes(groups), groups, read, chosen).rounds(state, loading=loading)
        batches = list(itertools.chain.from_iterable(rounds))
        for batch in batches:
            batch.backend, batch.state_sharding = choice.for_state_alone(batch), self.state_sharding
        return batches, read

    def expected_batches(self, groups: Groups, state: States) -> list[Batch]:
        """The last step's batches, or the next one's if every parameter gets a gradient."""
        if self.plan is not None:
            return self.plan.batches
        batches, _ = self.batches(groups, state, lambda param: param.requires_grad)
        for batch in batches:
            batch.backend, batch.reason = choice.choose(batch, compiling=False)
        return batches

    def _read_params(self, groups: Groups) -> list[Tensor]:
        # `map` and `chain` loop in C, which is a measurable part of the step.
        params = list(itertools.chain.from_iterable([group["params"] for group in groups]))
        if len(params) != len(self._params) or any(map(operator.is_not, params, self._params)):
            self._plans, self._params, self._absences = [], params, Absences()
            self._has_dtensors = dtensors.kind() in map(type, params)
            rules = {type(recipe.rule) for recipe in self.recipes(groups)}
            self._takes_sparse = any(x.sparse_update is not Rule.sparse_update for x in rules)
        return params

    def _plan(
        self,
        groups: Groups,
        state: States,
        step: Step,
        read: Sequence[Settings],
        compiling: bool,
    ) -> BoundStep:
        """Checks everything, only then completes the state, and binds the step to a new plan."""
        recipes, owner, grads = self.recipes(groups), self.recipe.owner, step.grads
        for index, (group, recipe) in enumerate(zip(groups, recipes, strict=True)):
            recipe.check_group(group, index)
            group_scalars.check(recipe, group, index)
            recipe.rule.check_step({**recipe.defaults, **group})
        for platform in PLATFORMS if self._steps == 0 else ():
            if advice := platform.advice(owner, self._params, grads):
                self.recipe.warn_once(advice)
        chosen = [(e, grads[e.position]) for e in entries(groups) if grads[e.position] is not None]
        batcher = Batcher(recipes, groups, read, chosen, frozenset(step.given))
        rounds = batcher.rounds(state)
        batches = list(itertools.chain.from_iterable(rounds))
        for batch in batches:
            batch.backend, batch.reason = choice.choose(batch, compiling=compiling)
            batch.state_sharding = self.state_sharding
        shards.check(owner, self.zero_wrapper, batches)
        check_totals(batches)
        self._graphs.check_planning(owner, batches)
        store(batches, read, state, for_step=True)
        step = step._replace(states=list(map(state.get, self._params)))
        with torch.inference_mode(False):
            plan = Plan(rounds, batcher.group_scalars, step, groups, compiling=compiling)
            bound = plan.bind(step, groups)
        assert bound is not None
        return bound


def _structure(groups: Groups, read: Sequence[Settings]) -> object:
    return [len(x["params"]) for x in groups], [own.structure for own in read], config.backend()
