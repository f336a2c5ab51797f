"""Records a whole update as one IR node, which calls a cached computation."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xla_optim import xla_runtime
from xla_optim.backends import xla_computation, xla_packs
from xla_optim.backends.runner import Runner
from xla_optim.backends.scalars import HostStage
from xla_optim.backends.xla_computation import BatchRefs, Blueprint, MemberRefs, Ref
from xla_optim.backends.xla_state import StateLayout
from xla_optim.batch import Batch, Step
from xla_optim.graph import Level, Node

# XLA's tuples cost time quadratic in their length, so very many parameters take several nodes.
MAX_PARAMS = 2048


class XlaRunner(Runner):
    """Runs batches that share a device and a dtype of arithmetic."""

    def __init__(self, batches: list[Batch], step: Step) -> None:
        self._batches = batches
        self._device = batches[0].device
        self._dtype = np.float64 if batches[0].program.dtype is torch.float64 else np.float32
        self._stages = [HostStage(batch, step, batch.program.uploads) for batch in batches]
        # XLA pairs donated inputs with outputs in order, and outputs are in order of creation.
        members = [member for batch in batches for member in batch.members]
        members.sort(key=lambda member: xla_runtime.tensor_id(member.param))
        self._params = [member.param for member in members]
        self._positions = [member.position for member in members]
        self._writes_grads = batches[0].program.new_grad is not None
        self._columns = [(batch, key) for batch in batches for key in _keys_on_device(batch)]
        self._layout = StateLayout(self._entries(step), len(members))
        self._device_numbers: list[tuple[int, Node]] = []
        self._refs = self._lay_out()
        self._writer = xla_runtime.ParamList(self._params)
        self._grad_dtypes = [step.all_grads[position].dtype for position in self._positions]
        self._computations: dict[object, xla_runtime.Computation] = {}
        self._storages = {*self._writer.addresses, *self._layout.addresses}
        xla_runtime.keep_whole(self._storages)

    def fits(self, step: Step) -> bool:
        step.found[self] = found = self._layout.find(self._entries(step))
        return (
            found is not None
            and [step.all_grads[i].dtype for i in self._positions] == self._grad_dtypes
            and all(stage.fits(step) for stage in self._stages)
            and self._writer.unchanged()
        )

    def run(self, step: Step) -> None:
        found = step.found.get(self) or self._layout.find(self._entries(step))
        assert found is not None
        state, used_rows = found
        results, uniform, uploads, count_packs = [], [], [], []
        for batch, refs, stage in zip(self._batches, self._refs, self._stages, strict=True):
            values = stage.evaluate(step)
            results.append(values)
            packs = self._count_packs(refs, state)
            agree = packs is not None and all(map(xla_packs.is_uniform, packs))
            uniform.append(len(batch.members) == 1 or (agree and stage.is_uniform(values)))
            count_packs += packs if agree and packs else []
            if uniform[-1]:
                uploads += [values[node] for node in batch.program.uploads]
            else:
                for node in batch.program.uploads:
                    uploads += np.broadcast_to(values[node], len(batch.members)).tolist()
        live = [self._here(step.numbers[group][node.attr]) for group, node in self._device_numbers]
        # One vector: torch_xla would make constants of 0 and 1, and merge equal scalars.
        vector = torch.from_numpy(np.array(uploads, dtype=self._dtype))
        vector = vector.view(torch.int32) if xla_runtime.narrows_float32() else vector
        grads = list(map(step.all_grads.__getitem__, self._positions))
        inputs = [*state, *grads, *live, xla_runtime.upload(vector, self._device)]
        written = [*state, *grads] if self._writes_grads else state

        key = (*uniform, *[(number.dtype, number.shape) for number in live])
        if key not in self._computations:
            types = tuple(map(xla_runtime.device_type, [*self._params, *inputs]))
            count = len(self._params) + len(written)
            blueprint = Blueprint(types, count, self._refs, tuple(uniform))
            self._computations = {key: xla_computation.computation(blueprint)}
        computation = self._computations[key]
        new = xla_runtime.record_update("xla::optimizer_step", computation, self._writer, inputs)

        def commit() -> None:
            xla_runtime.commit_update(self._writer, written, new)
            for stage, values in zip(self._stages, results, strict=True):
                stage.commit(step, values)
            for pack in count_packs:
                xla_packs.set_uniform(pack, True)
            for row, stand_in in used_rows:
                xla_runtime.park(row, stand_in)

        try:
            commit()
        except KeyboardInterrupt:  # Half a commit would leave state behind its parameters.
            commit()
            raise

    def _entries(self, step: Step) -> list[Tensor]:
        return list(itertools.chain.from_iterable(itertools.starmap(step.entries, self._columns)))

    def _count_packs(self, refs: BatchRefs, state: list[Tensor]) -> list[Tensor] | None:
        """The packs that hold a batch's scalars, if each scalar is all of one pack."""
        packs = []
        for first, last in zip(refs.members[0].scalars, refs.members[-1].scalars, strict=True):
            if (
                first.row is None
                or first.input not in self._whole_packs
                or first.input != last.input
            ):
                return None
            packs.append(state[first.input - len(self._params)])
        return packs

    def _here(self, number: Any) -> Tensor:
        if number.is_cpu:
            return xla_runtime.upload(number, self._device)
        on_device: Tensor = number if number.device == self._device else number.to(self._device)
        return on_device

    def _lay_out(self) -> tuple[BatchRefs, ...]:
        """Numbers the inputs: parameters, state, gradients, then options that are tensors."""
        input_of = {id(param): index for index, param in enumerate(self._params)}
        first_grad = len(self._params) + len(self._layout.sources)
        first_number = first_grad + len(self._params)
        remaining = iter(self._layout.refs)
        self._whole_packs: set[int] = set()
        refs = []
        for batch in self._batches:
            program, count = batch.program, len(batch.members)
            columns = [list(itertools.islice(remaining, count)) for _ in _keys_on_device(batch)]
            tensors, scalars = columns[: len(program.tensors)], columns[len(program.tensors) :]
            for column in scalars:
                first = column[0].input
                if {x.input for x in column} == {first} and self._layout.sizes.get(first) == count:
                    self._whole_packs.add(first)
            members = []
            for place, member in enumerate(batch.members):
                index = input_of[id(member.param)]
                grad = Ref(first_grad + index)
                targets = (Ref(index), *(column[place] for column in tensors))
                members.append(
                    MemberRefs(
                        grad,
                        (*targets, grad) if self._writes_grads else targets,
                        tuple(column[place] for column in scalars),
                        member.first_index if program.uses_index else 0,
                    )
                )
            live = []
            for node in program.numbers:
                if node.level is Level.DEVICE:
                    live.append((node, first_number + len(self._device_numbers)))
                    self._device_numbers.append((batch.group, node))
            refs.append(BatchRefs(program, tuple(members), tuple(live)))
        return tuple(refs)


def _keys_on_device(batch: Batch) -> list[str]:
    program = batch.program
    return [*program.tensors, *(program.scalars if program.scalars_on_device else ())]
