"""Runs batches of DTensors on the usual back ends."""

import dataclasses
import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xla_optim.backends import choice
from xla_optim.backends.batch import Batch, GlobalNumbers, Member, Operands, Step
from xla_optim.backends.protocol import PartialTotals, Runner
from xla_optim.compat import dtensors
from xla_optim.compat.dtensors import Box, Layout, local_of
from xla_optim.step.sharded import totals
from xla_optim.step.sharded.programs import LocalProgram, localized

RunnerMaker = Callable[[Sequence[Batch], Step, bool], list[Runner[Any]]]


class _Part(NamedTuple):
    """One batch, as this rank runs it."""

    batch: Batch
    layout: Layout
    local: LocalProgram
    params: list[Tensor]
    stages: list[Batch]
    added: dict[str, list[Any]]  # The state that only its stages have.


class _LocalStep(Step):
    """Shows the local batches their shards."""

    found: dict[Batch, Operands]

    def operands(self, batch: Batch) -> Operands:
        return self.found[batch]


class _Exchange(NamedTuple):
    values: Tensor  # The cuts of all parameters are views of this.
    mesh: Any
    mesh_dims: tuple[int, ...]
    how: str


_Bound = dict[Runner[Any], Any]


class ShardedRunner(Runner[_Bound]):
    """Takes all such batches together, so that they share their collectives."""

    def __init__(
        self, batches: Sequence[Batch], step: Step, make: RunnerMaker, *, compiling: bool
    ) -> None:
        self._parts = list(map(_part, batches))
        self._params = [member.param for batch in batches for member in batch.members]
        self._shards = list(map(local_of, self._params))
        self._exchanges = _lay_out_cuts(self._parts)
        local = self._local(step)
        self._stages: dict[int, list[Runner[Any]]] = defaultdict(list)
        self._last: list[tuple[_Part, Runner[Any]]] = []
        for part in self._parts:
            *earlier, last = part.stages
            for number, stage in enumerate(earlier):
                self._stages[number] += make([stage], local, False)
            self._last += [(part, runner) for runner in make([last], local, compiling)]
            part.batch.backend, part.batch.reason = last.backend, last.reason
        self._runners = [x for runners in self._stages.values() for x in runners]
        self._runners += [runner for _, runner in self._last]

    def bind(self, step: Step) -> _Bound | None:
        if any(map(operator.is_not, map(local_of, self._params), self._shards)):
            return None
        local = self._local(step)
        bound = {runner: runner.bind(local) for runner in self._runners}
        return bound if all(bound.values()) else None

    def measure(self, bound: _Bound, global_numbers: GlobalNumbers, depth: int) -> PartialTotals:
        return totals.completed(
            totals.Share(total, value, part.layout.mesh, part.local.totals[total])
            for part, runner in self._last
            for total, value in runner.measure(bound[runner], global_numbers, depth)
        )

    def update(self, bound: _Bound, global_numbers: GlobalNumbers) -> list[Any]:
        for number in sorted(self._stages):
            for runner in self._stages[number]:
                runner.update(bound[runner], global_numbers)
            for exchange in self._exchanges[number]:
                dtensors.all_reduce(*exchange)
        deferred = [
            x for _, runner in self._last for x in runner.update(bound[runner], global_numbers)
        ]
        torch.autograd.graph.increment_version(self._params)
        return deferred

    def _local(self, step: Step) -> Step:
        local = _LocalStep(*step)
        local.found = {}
        for part in self._parts:
            grads, state, numbers, _ = step.operands(part.batch)
            shards = {key: list(map(local_of, state[key])) for key in part.batch.program.tensors}
            operands = Operands(
                list(map(local_of, grads)), {**state, **shards, **part.added}, numbers
            )
            local.found.update(dict.fromkeys(part.stages, operands))
        return local


def _part(batch: Batch) -> _Part:
    layout, program = batch.layout, batch.program
    params = [local_of(member.param) for member in batch.members]
    is_empty = not params[0].numel()
    local = localized(program, layout, is_empty=is_empty)
    assert layout and local
    number = functools.cache(functools.partial(_numbered, device=batch.device))
    members = []
    for member, shard in zip(batch.members, params, strict=True):
        start, order = 0, None
        if program.update.uses_index and not is_empty:
            shape = member.param.shape
            start, order = _place_of_shard(shape, layout.box(shape), number)
        members.append(dataclasses.replace(member, param=shard, start=start, order=order))
    added: dict[str, list[Any]] = {cut.key: [None] * len(params) for cut in local.cuts}
    for key, (dims, labels) in local.iotas.items():
        indices = number(dims, layout.following(labels).box(dims or ()))
        added[key] = [indices.to(program.dtype)] * len(params)
    dtypes = batch.state_dtypes | dict.fromkeys(added, program.dtype)
    stages = [
        dataclasses.replace(batch, program=x, members=members, state_dtypes=dtypes, layout=None)
        for x in local.stages
    ]
    for stage in () if program.elementwise else stages:
        if stage.program.has_products:
            stage.backend, stage.reason = "foreach", "whole matrices are dealt out over the ranks"
        elif is_empty:
            stage.backend, stage.reason = "tensor", "this rank's shard is empty"
        else:
            stage.backend, stage.reason = choice.choose(stage, compiling=False)
    return _Part(batch, layout, local, params, stages, added)


def _place_of_shard(
    shape: Sequence[int], box: Box, number: Callable[..., Tensor]
) -> tuple[int, Tensor | None]:
    """The global index of its first element if the others follow that, or else those of all."""
    if list(map(len, box[1:])) == list(shape[1:]):
        return (box[0].start * math.prod(shape[1:]) if box else 0), None
    return 0, number(shape, box)


def _numbered(shape: Sequence[int], box: Box, device: torch.device) -> Tensor:
    index = torch.zeros((), dtype=torch.int32, device=device)
    for size, part in zip(shape, box, strict=True):
        own = torch.arange(part.start, part.start + len(part), dtype=torch.int32, device=device)
        index = index[..., None] * size + own
    return index


def _lay_out_cuts(parts: Sequence[_Part]) -> dict[int, list[_Exchange]]:
    """Ranks may batch their shards differently, so the order is that of the parameters."""
    members: list[tuple[Member, int, _Part]] = [
        (member, place, part) for part in parts for place, member in enumerate(part.batch.members)
    ]
    together: dict[Any, list[tuple[list[Any], int, Any]]] = defaultdict(list)
    for _, place, part in sorted(members, key=lambda item: item[0].position):
        form = (part.batch.program.dtype, part.batch.device)
        for cut in part.local.cuts:
            key = (cut.stage, form, part.layout.mesh, cut.mesh_dims, cut.how)
            together[key].append((part.added[cut.key], place, cut.dims))
    exchanges: dict[int, list[_Exchange]] = defaultdict(list)
    for (stage, (dtype, device), *route), cuts in together.items():
        sizes = [math.prod(dims) for *_, dims in cuts]
        values = torch.zeros(sum(sizes), dtype=dtype, device=device)
        for (column, place, dims), view in zip(cuts, values.split(sizes), strict=True):
            column[place] = view.view(dims)
        exchanges[stage].append(_Exchange(values, *route))
    return exchanges
