"""Records each phase of an update as one IR node, which calls a cached computation."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from xla_optim import config
from xla_optim.backends.batch import Batch, GlobalNumbers, Member, Operands, Step
from xla_optim.backends.protocol import Backend, PartialTotals, Runner, commit_whole
from xla_optim.backends.scalars import HostStage, Values, device_numbers
from xla_optim.backends.xla import computation, packs, state, tuning
from xla_optim.backends.xla.computation import Blueprint, MemberRefs, Part, Ref, scalar_nodes
from xla_optim.compat import spmd, xla_runtime, xla_writes
from xla_optim.compat.xla_builder import Computation
from xla_optim.ir.graph import Level, Node, schedule
from xla_optim.ir.primitives import Op
from xla_optim.ir.program import Phase

# XLA's tuples cost time quadratic in their length, so very many parameters take several nodes.
MAX_PARAMS = 2048


class XlaBackend(Backend):
    name = "xla"

    def obstacle(self, batch: Batch) -> str | None:
        if batch.device.type != "xla":
            return f"it is on {batch.device}"
        return None if batch.traits.plain else "the parameters are a tensor subclass"

    def place(self, batch: Batch, members: Sequence[Member]) -> None:
        state.pack_new_state(batch, members)
        state.group_by_pack(batch)

    def runners(
        self, batches: Sequence[Batch], step: Step, *, compiling: bool
    ) -> list[Runner[Any]]:
        shared: dict[object, list[list[Batch]]] = defaultdict(lambda: [[]])
        for batch in batches:
            lists = shared[batch.device, batch.program.dtype]
            if lists[-1] and sum(len(b.members) for b in [*lists[-1], batch]) > MAX_PARAMS:
                lists.append([])
            lists[-1].append(batch)
        return [XlaRunner(some, step) for lists in shared.values() for some in lists]


class _BatchPhase(NamedTuple):
    """What stays the same from step to step about one phase of one batch."""

    batch: Batch
    phase: Phase
    host: HostStage
    members: tuple[MemberRefs, ...]
    host_numbers: tuple[Node, ...]  # The host computes these, and uploads them.
    device_numbers: tuple[Node, ...]  # Options and global numbers that are tensors already.
    # The inputs that hold its scalar state, or None unless each entry fills one pack exactly.
    scalar_packs: tuple[int, ...] | None


class _JointPhase(NamedTuple):
    """One phase of all batches, which becomes one IR node."""

    parts: list[_BatchPhase]
    inputs: list[int]  # The numbers of the tensors that it reads.
    computations: dict[object, Computation]


class _Bound(NamedTuple):
    """A step as this runner reads it."""

    operands: dict[Batch, Operands]
    tensors: list[Tensor]  # The parameters, the state, then the gradients.
    used_rows: list[tuple[Tensor, Tensor]]  # Rows of packs that need their stand-ins back.


class _Agreement(NamedTuple):
    """Which of a batch's parameters have equal scalar state, and so can share coefficients."""

    on_device: bool  # The scalar state on the device is the same for all of them.
    within_groups: bool  # So is that on the host, for those of each group.


class _Recorded(NamedTuple):
    results: list[Tensor]
    host_values: list[Values]  # By batch.
    agreements: list[_Agreement]  # By batch.


class XlaRunner(Runner[_Bound]):
    """Runs batches that share a device and a dtype of arithmetic.

    Its tensors are numbered: the parameters, the state, then the gradients.
    """

    def __init__(self, batches: list[Batch], step: Step) -> None:
        self._batches, self._device = batches, batches[0].device
        self._dtype = np.float64 if batches[0].program.dtype is torch.float64 else np.float32
        # XLA pairs donated inputs with outputs in order, and outputs are in order of creation.
        members = [member for batch in batches for member in batch.members]
        members.sort(key=lambda member: xla_runtime.tensor_id(member.param))
        self.params = [member.param for member in members]
        self._positions = [member.position for member in members]
        self._writes_grads = batches[0].program.writes_grad
        self._columns = [(batch, key) for batch in batches for key in _keys_on_device(batch)]
        operands = {batch: step.operands(batch) for batch in batches}
        self._layout = state.StateLayout(self._entries(operands), len(members))
        self._first_grad = len(members) + len(self._layout.writer.addresses)
        refs = self._member_refs(batches)
        self._update = self._join(operands, [(b, b.program.expanded.update) for b in batches], refs)
        measured: dict[int, list[tuple[Batch, Phase]]] = defaultdict(list)
        for batch in batches:
            for depth, phase in batch.program.expanded.measures.items():
                measured[depth] += [] if batch.is_repeat else [(batch, phase)]
        self._measures = {d: self._join(operands, own, refs) for d, own in measured.items() if own}
        self._writer = xla_writes.ParamWriter(self.params)
        self._grad_dtypes = [step.grads[position].dtype for position in self._positions]
        self._storages = {*self._writer.addresses, *self._layout.writer.addresses}
        xla_writes.sync_together(self._storages)

    def bind(self, step: Step) -> _Bound | None:
        operands = {batch: step.operands(batch) for batch in self._batches}
        grads = list(map(step.grads.__getitem__, self._positions))
        found = self._layout.find(self._entries(operands))
        if (
            found is None
            or [grad.dtype for grad in grads] != self._grad_dtypes
            or not all(part.host.fits(operands[part.batch]) for part in self._update.parts)
            or not self._writer.fits(self.params)
        ):
            return None
        return _Bound(operands, [*self.params, *found.tensors, *grads], found.used_rows)

    def measure(self, bound: _Bound, global_numbers: GlobalNumbers, depth: int) -> PartialTotals:
        joint = self._measures.get(depth)
        if joint is None:
            return []
        totals = dict.fromkeys(total for part in joint.parts for total in part.phase.totals)
        return list(zip(totals, self._record(joint, bound, global_numbers).results, strict=True))

    def update(self, bound: _Bound, global_numbers: GlobalNumbers) -> list[Any]:
        recorded = self._record(self._update, bound, global_numbers)
        commit_whole(lambda: self._commit(bound, recorded))
        return []

    def _record(self, joint: _JointPhase, bound: _Bound, numbers: GlobalNumbers) -> _Recorded:
        """Computes the host's numbers and adds the IR node. It changes no tensor."""
        host_values, agreements, extra = [], [], list[Tensor]()
        uploads: list[float] = []
        for part in joint.parts:
            operands = bound.operands[part.batch]
            values = part.host.evaluate(operands, numbers)
            agreement = _agreement(part, values, bound.tensors)
            by_group = agreement.within_groups
            chosen = part.host.first_of_each_group if by_group else range(len(part.members))
            for value in map(values.__getitem__, part.host_numbers):
                uploads += value[chosen].tolist() if value.ndim else [float(value)] * len(chosen)
            for node in part.device_numbers:
                extra += map(self._on_device, device_numbers(node, part.batch, operands, numbers))
            host_values.append(values)
            agreements.append(agreement)
        key = (*agreements, *[(number.dtype, number.shape) for number in extra])
        if uploads:
            extra.append(self._upload(uploads))
        if key not in joint.computations:
            blueprint = self._blueprint(joint, agreements, bound.tensors, extra)
            joint.computations[key] = computation.computation(blueprint)
        built = joint.computations[key]
        if joint is self._update:
            results = xla_writes.record("xla::optimizer_step", built, bound.tensors + extra)
        else:
            inputs = [*map(bound.tensors.__getitem__, joint.inputs), *extra]
            results = xla_runtime.call("xla::step_measure", built, inputs[::-1])
        return _Recorded(results, host_values, agreements)

    def _commit(self, bound: _Bound, recorded: _Recorded) -> None:
        tensors, (results, host_values, agreements) = bound.tensors, recorded
        first_state, first_grad = len(self.params), self._first_grad
        self._writer.write(self.params, results[:first_state])
        self._layout.writer.write(tensors[first_state:first_grad], results[first_state:first_grad])
        if self._writes_grads:
            xla_writes.replace(tensors[first_grad:], results[first_grad:])
        for part, values, agreed in zip(self._update.parts, host_values, agreements, strict=True):
            part.host.commit(bound.operands[part.batch], values)
            for index in part.scalar_packs or ():
                packs.set_uniform(tensors[index], agreed.on_device)
        for row, stand_in in bound.used_rows:
            xla_writes.set_bare_tensor(row, stand_in)

    def _upload(self, numbers: list[float]) -> Tensor:
        """As separate scalars, torch_xla would merge equal ones and make constants of 0 and 1."""
        vector = torch.from_numpy(np.array([*numbers, 1.0], dtype=self._dtype))
        vector = vector.view(torch.int32) if xla_runtime.narrows_float32() else vector
        return xla_runtime.upload(vector, self._device)

    def _blueprint(
        self,
        joint: _JointPhase,
        agreements: list[_Agreement],
        tensors: list[Tensor],
        extra: list[Tensor],
    ) -> Blueprint:
        types = list(map(xla_runtime.device_type, [*tensors, *extra]))
        passed = (*joint.inputs, *range(len(tensors), len(types)))
        if not any(part.host_numbers for part in joint.parts):
            types.append((torch.float32, (0,)))
        extra_inputs, parts = itertools.count(len(tensors)), []
        for part, (on_device, by_group) in zip(joint.parts, agreements, strict=True):
            sets = part.host.group_places.tolist() if by_group else range(len(part.members))
            numbers = []
            for node in part.device_numbers:
                count = 1 if node.op is Op.GLOBAL else len(part.batch.groups)
                inputs = list(itertools.islice(extra_inputs, count))
                places = range(count) if by_group or count == 1 else part.host.group_places
                numbers.append((node, tuple(inputs[place] for place in places)))
            program = part.batch.program.expanded
            is_dealt = program.has_products and spmd.is_on() and not config.converts_to_shardy()
            tilings = tuple(spmd.tiling_of(x.param) for x in part.batch.members if is_dealt)
            parts.append(
                Part(
                    program,
                    part.phase,
                    part.members,
                    tuple(numbers),
                    tuple(sets),
                    on_device,
                    tilings,
                )
            )
        written = len(tensors) if self._writes_grads else self._first_grad
        written = written if joint is self._update else 0
        return Blueprint(tuple(types), passed, written, tuple(parts), tuning.current())

    def _entries(self, operands: dict[Batch, Operands]) -> list[Tensor]:
        columns = [operands[batch].state[key] for batch, key in self._columns]
        return list(itertools.chain.from_iterable(columns))

    def _on_device(self, number: Tensor) -> Tensor:
        if number.is_cpu:
            return xla_runtime.upload(number, self._device)
        return number if number.device == self._device else number.to(self._device)

    def _member_refs(self, batches: list[Batch]) -> dict[Batch, tuple[MemberRefs, ...]]:
        """Where each member's parameter, gradient and state are among the numbered tensors."""
        input_of = {id(param): index for index, param in enumerate(self.params)}
        remaining, refs = iter(self._layout.refs), {}
        for batch in batches:
            program, count = batch.program, len(batch.members)
            columns = [list(itertools.islice(remaining, count)) for _ in _keys_on_device(batch)]
            uses_index = any(phase.uses_index for phase in program.phases)
            members = []
            for place, member in enumerate(batch.members):
                index, own = input_of[id(member.param)], [column[place] for column in columns]
                inputs = (Ref(index), Ref(self._first_grad + index), *own[: len(program.tensors)])
                scalars = tuple(own[len(program.tensors) :])
                members.append(MemberRefs(inputs, scalars, member.first_index * uses_index))
            refs[batch] = tuple(members)
        return refs

    def _join(
        self,
        operands: dict[Batch, Operands],
        phases: list[tuple[Batch, Phase]],
        refs: dict[Batch, tuple[MemberRefs, ...]],
    ) -> _JointPhase:
        updates, parts = not phases[0][1].totals, []
        inputs = set(range(self._first_grad + len(self.params)) if updates else ())
        for batch, phase in phases:
            program, members = batch.program.expanded, refs[batch]
            results, from_host = scalar_nodes(program, phase)
            read = schedule([*phase.outputs, *results])
            on_device = tuple(
                x for x in read if x.op in (Op.NUMBER, Op.GLOBAL) and x.level is Level.DEVICE
            )
            host = HostStage(batch, program, operands[batch], from_host, updates=updates)
            own_packs = self._scalar_packs(members)
            parts.append(_BatchPhase(batch, phase, host, members, from_host, on_device, own_packs))
            is_read = [node in read for node in (*program.inputs, *program.scalars.values())]
            for member in members:
                own = itertools.compress((*member.inputs, *member.scalars), is_read)
                inputs.update(ref.input for ref in own)
        return _JointPhase(parts, sorted(inputs), {})

    def _scalar_packs(self, members: tuple[MemberRefs, ...]) -> tuple[int, ...] | None:
        found = []
        for column in zip(*(member.scalars for member in members), strict=True):
            pack, *others = {ref.input for ref in column}
            if others or self._layout.rows_in_pack.get(pack) != len(column):
                return None
            found.append(pack)
        return tuple(found)


def _agreement(part: _BatchPhase, values: Values, tensors: list[Tensor]) -> _Agreement:
    on_device = len(part.members) == 1 or (
        part.scalar_packs is not None
        and not part.host.scalars_vary_by_group  # They would agree on the first step alone.
        and all(packs.is_uniform(tensors[index]) for index in part.scalar_packs)
    )
    return _Agreement(on_device, on_device and part.host.agrees_within_groups(values))


def _keys_on_device(batch: Batch) -> list[str]:
    program = batch.program
    return [*program.tensors, *(program.scalars if program.scalars_on_device else ())]
