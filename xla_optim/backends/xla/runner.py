"""Records each phase of an update as one IR node, which calls a cached computation."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from xla_optim.backends.batch import Batch, GlobalNumbers, Member, Operands, Step
from xla_optim.backends.protocol import Backend, PartialTotals, Runner, commit_whole
from xla_optim.backends.scalars import HostStage, Values, device_number
from xla_optim.backends.xla import computation, packs, state, tuning
from xla_optim.backends.xla.computation import Blueprint, MemberRefs, Part, Ref, scalar_nodes
from xla_optim.compat import xla_runtime, xla_writes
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


class _Share(NamedTuple):
    """A batch's share of one phase, as far as it is the same on every step."""

    batch: Batch
    phase: Phase
    host: HostStage
    uploads: tuple[Node, ...]
    members: tuple[MemberRefs, ...]
    live: tuple[Node, ...]
    count_packs: tuple[int, ...] | None  # The packs of scalar state, if each is all of one.


@dataclass
class _Call:
    """One phase for all batches."""

    shares: list[_Share]
    used: list[int]  # The tensors that it reads.
    writes: bool
    computations: dict[object, Computation] = field(default_factory=dict)


class _Bound(NamedTuple):
    """A step as this runner reads it."""

    operands: dict[Batch, Operands]
    tensors: list[Tensor]  # The parameters, the state, then the gradients.
    used_rows: list[tuple[Tensor, Tensor]]  # Rows of packs that need their stand-ins back.


class _Prepared(NamedTuple):
    values: list[Values]
    layout: tuple[tuple[bool, bool], ...]  # By batch: whether counts agree on host and device.
    vector: Tensor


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
        refs = self._lay_out(batches)
        self._update = self._call(operands, [(b, b.program.expanded.update) for b in batches], refs)
        measured: dict[int, list[tuple[Batch, Phase]]] = defaultdict(list)
        for batch in batches:
            for depth, phase in batch.program.expanded.measures.items():
                measured[depth] += [] if batch.is_repeat else [(batch, phase)]
        self._measures = {d: self._call(operands, own, refs) for d, own in measured.items() if own}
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
            or not all(share.host.fits(operands[share.batch]) for share in self._update.shares)
            or not self._writer.fits(self.params)
        ):
            return None
        return _Bound(operands, [*self.params, *found[0], *grads], found[1])

    def measure(self, bound: _Bound, global_numbers: GlobalNumbers, depth: int) -> PartialTotals:
        call = self._measures.get(depth)
        if call is None:
            return []
        totals = dict.fromkeys(total for share in call.shares for total in share.phase.totals)
        prepared = self._prepare(bound, global_numbers, call)
        return list(zip(totals, self._record(bound, global_numbers, call, prepared), strict=True))

    def update(self, bound: _Bound, global_numbers: GlobalNumbers) -> None:
        prepared = self._prepare(bound, global_numbers, self._update)
        results = self._record(bound, global_numbers, self._update, prepared)
        commit_whole(lambda: self._commit(bound, prepared, results))

    def _commit(self, bound: _Bound, prepared: _Prepared, results: list[Tensor]) -> None:
        tensors = bound.tensors
        count, end = len(self.params), self._first_grad
        self._writer.write(self.params, results[:count])
        self._layout.writer.write(tensors[count:end], results[count:end])
        if self._writes_grads:
            xla_writes.replace(tensors[end:], results[end:])
        for share, values, (_, agree) in zip(
            self._update.shares, prepared.values, prepared.layout, strict=True
        ):
            share.host.commit(bound.operands[share.batch], values)
            for index in share.count_packs or ():
                # Numbers of different groups may have gone into the scalars.
                packs.set_uniform(tensors[index], agree and not share.host.scalars_vary_by_group)
        for row, stand_in in bound.used_rows:
            xla_writes.set_bare_tensor(row, stand_in)

    def _prepare(self, bound: _Bound, global_numbers: GlobalNumbers, call: _Call) -> _Prepared:
        tensors = bound.tensors
        results, layout = [], []
        uploads: list[float] = []
        for share in call.shares:
            values = share.host.evaluate(bound.operands[share.batch], global_numbers)
            count_packs = share.count_packs
            on_device = len(share.members) == 1 or (
                count_packs is not None and all(packs.is_uniform(tensors[i]) for i in count_packs)
            )
            by_group = on_device and share.host.agrees_within_groups(values)
            results.append(values)
            layout.append((by_group, on_device))
            chosen = share.host.first_of_each_group if by_group else range(len(share.members))
            for value in map(values.__getitem__, share.uploads):
                uploads += value[chosen].tolist() if value.ndim else [value] * len(chosen)
        # One vector: torch_xla would make constants of 0 and 1, and merge equal scalars.
        vector = torch.from_numpy(np.array([*uploads, 1.0] if uploads else [], dtype=self._dtype))
        vector = vector.view(torch.int32) if xla_runtime.narrows_float32() else vector
        return _Prepared(results, tuple(layout), vector)

    def _record(
        self, bound: _Bound, global_numbers: GlobalNumbers, call: _Call, prepared: _Prepared
    ) -> list[Tensor]:
        tensors = bound.tensors
        extra = [
            self._here(
                device_number(node, share.batch, bound.operands[share.batch], global_numbers)
            )
            for share in call.shares
            for node in share.live
        ]
        key = (prepared.layout, *[(number.dtype, number.shape) for number in extra])
        if len(prepared.vector):
            extra.append(xla_runtime.upload(prepared.vector, self._device))
        if key not in call.computations:
            blueprint = self._blueprint(call, prepared, tensors, extra)
            call.computations[key] = computation.computation(blueprint)
        if call.writes:
            return xla_writes.record("xla::optimizer_step", call.computations[key], tensors + extra)
        inputs = [*map(tensors.__getitem__, call.used), *extra]
        return xla_runtime.call("xla::step_measure", call.computations[key], inputs[::-1])

    def _blueprint(
        self, call: _Call, prepared: _Prepared, tensors: list[Tensor], extra: list[Tensor]
    ) -> Blueprint:
        types = list(map(xla_runtime.device_type, [*tensors, *extra]))
        used = (*call.used, *range(len(tensors), len(types)))
        types += [] if len(prepared.vector) else [(torch.float32, (0,))]
        places, parts = itertools.count(len(tensors)), []
        for share, (by_group, agree) in zip(call.shares, prepared.layout, strict=True):
            sets = share.host.group_places.tolist() if by_group else range(len(share.members))
            live = tuple((node, next(places)) for node in share.live)
            program = share.batch.program.expanded
            parts.append(Part(program, share.phase, share.members, live, tuple(sets), agree))
        written = len(tensors) if self._writes_grads else self._first_grad
        return Blueprint(
            tuple(types), used, written if call.writes else 0, tuple(parts), tuning.current()
        )

    def _entries(self, operands: dict[Batch, Operands]) -> list[Tensor]:
        columns = [operands[batch].state[key] for batch, key in self._columns]
        return list(itertools.chain.from_iterable(columns))

    def _here(self, number: Tensor) -> Tensor:
        if number.is_cpu:
            return xla_runtime.upload(number, self._device)
        return number if number.device == self._device else number.to(self._device)

    def _lay_out(self, batches: list[Batch]) -> dict[Batch, tuple[MemberRefs, ...]]:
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

    def _call(
        self,
        operands: dict[Batch, Operands],
        phases: list[tuple[Batch, Phase]],
        refs: dict[Batch, tuple[MemberRefs, ...]],
    ) -> _Call:
        writes, shares = not phases[0][1].totals, []
        used: set[int] = set()
        for batch, phase in phases:
            program, members = batch.program.expanded, refs[batch]
            results, uploads = scalar_nodes(program, phase)
            read = schedule([*phase.outputs, *results])
            live = [n for n in read if n.op in (Op.NUMBER, Op.GLOBAL) and n.level is Level.DEVICE]
            host = HostStage(batch, program, operands[batch], uploads, updates=writes)
            count_packs = self._count_packs(members)
            shares.append(_Share(batch, phase, host, uploads, members, tuple(live), count_packs))
            is_read = [node in read for node in (*program.inputs, *program.scalars.values())]
            for member in members:
                own = itertools.compress((*member.inputs, *member.scalars), is_read)
                used.update(ref.input for ref in own)
        everything = range(self._first_grad + len(self.params))
        return _Call(shares, list(everything) if writes else sorted(used), writes)

    def _count_packs(self, members: tuple[MemberRefs, ...]) -> tuple[int, ...] | None:
        found = []
        for column in zip(*(member.scalars for member in members), strict=True):
            first = column[0].input
            if {x.input for x in column} != {first} or self._layout.rows_in_pack.get(first) != len(
                column
            ):
                return None
            found.append(first)
        return tuple(found)


def _keys_on_device(batch: Batch) -> list[str]:
    program = batch.program
    return [*program.tensors, *(program.scalars if program.scalars_on_device else ())]
