"""Records a whole update as one IR node, which calls a cached computation."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from xla_optim import xla_runtime
from xla_optim.backends import xla_computation
from xla_optim.backends.runner import Grads, Numbers, Runner
from xla_optim.backends.scalars import HostStage
from xla_optim.backends.xla_computation import BatchRefs, Blueprint, MemberRefs, Ref
from xla_optim.batch import Batch
from xla_optim.graph import Level, Node
from xla_optim.state.packs import Pack, Row

# XLA's tuples cost time quadratic in their length, so very many parameters take several nodes.
MAX_PARAMS = 2048


class XlaRunner(Runner):
    """Runs batches that share a device and a dtype of arithmetic."""

    def __init__(self, batches: list[Batch], grads: Grads) -> None:
        self._batches = batches
        self._device = batches[0].device
        self._dtype = np.float64 if batches[0].program.dtype is torch.float64 else np.float32
        self._stages = [HostStage(batch, batch.program.uploads) for batch in batches]
        # XLA pairs donated inputs with outputs in order, and outputs are in order of creation.
        members = [member for batch in batches for member in batch.members]
        members.sort(key=lambda member: xla_runtime.tensor_id(member.param))
        self._params = [member.param for member in members]
        self._positions = [member.position for member in members]
        self._state: list[Tensor] = []
        self._packs: list[Pack] = []
        self._input_of = {id(param): index for index, param in enumerate(self._params)}
        self._device_numbers: list[tuple[int, Node]] = []
        self._refs = self._lay_out()
        self._writer = xla_runtime.ParamList(self._params)
        self._grad_dtypes = [grads[position].dtype for position in self._positions]
        self._computations: dict[object, xla_runtime.Computation] = {}

    def fits(self, grads: Grads) -> bool:
        dtypes = [grads[position].dtype for position in self._positions]
        return dtypes == self._grad_dtypes and self._writer.unchanged()

    def run(self, grads: Grads, numbers: Numbers) -> None:
        for pack in self._packs:
            pack.collect()
        results, uniform, uploads = [], [], []
        for batch, stage in zip(self._batches, self._stages, strict=True):
            values = stage.evaluate(numbers[batch.group])
            results.append(values)
            uniform.append(stage.is_uniform(values))
            if uniform[-1]:
                uploads += [values[node] for node in batch.program.uploads]
            else:
                for node in batch.program.uploads:
                    uploads += np.broadcast_to(values[node], len(batch.members)).tolist()
        live = [self._here(numbers[group][node.attr]) for group, node in self._device_numbers]
        # One vector: torch_xla would make constants of 0 and 1, and merge equal scalars.
        vector = torch.from_numpy(np.array(uploads, dtype=self._dtype))
        inputs = [grads[position] for position in self._positions]
        inputs += [*live, xla_runtime.upload(vector, self._device)]

        key = (*uniform, *[(number.dtype, number.shape) for number in live])
        if key not in self._computations:
            types = tuple(map(xla_runtime.device_type, [*self._params, *self._state, *inputs]))
            written = len(self._params) + len(self._state)
            blueprint = Blueprint(types, written, self._refs, tuple(uniform))
            self._computations = {key: xla_computation.computation(blueprint)}

        computation = self._computations[key]
        xla_runtime.update("xla::optimizer_step", computation, self._writer, self._state, inputs)
        for batch, stage, values, alike in zip(
            self._batches, self._stages, results, uniform, strict=True
        ):
            stage.commit(values)
            if batch.program.scalars_on_device:
                for column in stage.columns.values():
                    column.set_uniform(alike)

    def _here(self, number: Any) -> Tensor:
        if number.is_cpu:
            return xla_runtime.upload(number, self._device)
        on_device: Tensor = number if number.device == self._device else number.to(self._device)
        return on_device

    def _lay_out(self) -> tuple[BatchRefs, ...]:
        """Numbers the inputs: parameters, state, gradients, then options that are tensors."""
        state = {}
        for batch in self._batches:
            program = batch.program
            scalars = program.scalars if program.scalars_on_device else ()
            for member in batch.members:
                state[member] = [
                    tuple(self._ref(member.state[key]) for key in keys)
                    for keys in (program.tensors, scalars)
                ]
        first_grad = len(self._params) + len(self._state)
        first_number = first_grad + len(self._params)

        refs = []
        for batch in self._batches:
            members = []
            for member in batch.members:
                index, (tensors, scalar_refs) = self._input_of[id(member.param)], state[member]
                first_index = member.first_index if batch.program.uses_index else 0
                targets = (Ref(index), *tensors)
                members.append(
                    MemberRefs(Ref(first_grad + index), targets, scalar_refs, first_index)
                )
            live = []
            for node in batch.program.numbers:
                if node.level is Level.DEVICE:
                    live.append((node, first_number + len(self._device_numbers)))
                    self._device_numbers.append((batch.group, node))
            refs.append(BatchRefs(batch.program, tuple(members), tuple(live)))
        return tuple(refs)

    def _ref(self, slot: Row | Tensor) -> Ref:
        tensor = slot.pack.tensor if isinstance(slot, Row) else slot
        if id(tensor) not in self._input_of:
            self._input_of[id(tensor)] = len(self._params) + len(self._state)
            self._state.append(tensor)
            if isinstance(slot, Row):
                self._packs.append(slot.pack)
        return Ref(self._input_of[id(tensor)], slot.index if isinstance(slot, Row) else None)
