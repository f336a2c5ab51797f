"""Completes the drafts of state: makes what is missing, and moves what a step could not use.

Whatever a step can use stays the very tensor that the user put there. Each draft goes to its
device before the next is made, so that the host never holds a model's worth of them.
"""

import itertools
from collections.abc import MutableMapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from xla_optim.backends.batch import Batch, Member
from xla_optim.backends.choice import BACKENDS
from xla_optim.backends.fused.axes import state_labels
from xla_optim.backends.platform import Axes
from xla_optim.backends.platforms import platform_of
from xla_optim.compat import checkpoint_planners
from xla_optim.compat.dtensors import Layout, is_dtensor, mesh_of, placements_of
from xla_optim.compat.tensors import as_real
from xla_optim.ir import interpreter
from xla_optim.ir.graph import Kind, Level, Node, schedule
from xla_optim.ir.primitives import SHAPED, Op
from xla_optim.ir.program import Program
from xla_optim.ir.settings import Number, Settings
from xla_optim.state import counts, recoding
from xla_optim.state.validation import state_shape
from xla_optim.transforms.noise import ROUNDING_STEP

States: TypeAlias = MutableMapping[Any, Any]


def store(
    batches: Sequence[Batch], read: Sequence[Settings], state: States, *, for_step: bool
) -> None:
    """Complete all the drafts, and only then put any into the user's own dictionaries."""
    with torch.inference_mode(False):
        for batch in batches:
            with torch.set_grad_enabled(bool(batch.program.options.get("differentiable"))):
                _place(batch, read, for_step)
    members = [member for batch in batches for member in batch.members]
    for member in members:
        if member.draft:
            # One call, so that an interrupt finds each state old or new, and never empty.
            state.setdefault(member.param, {}).update(member.draft)
    for member in members:
        for key in member.replaced:
            state[member.param].pop(key, None)
        member.draft, member.replaced = {}, {}


def _is_in_place(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> bool:
    return tensor.dtype is dtype and tensor.device == device and tensor.layout is torch.strided


def _on_mesh(batch: Batch, param: Tensor, key: str, tensor: Tensor) -> Tensor:
    """The state of a DTensor is cut along the axes that it shares with its parameter."""
    if not is_dtensor(param):
        return tensor
    layout = batch.layout or Layout.of(param)
    if layout and tensor.shape == param.shape:
        return layout.impose(tensor, param.device)
    if batch.layout:
        labels = state_labels(batch.program, key) if tensor.ndim else ()
        return batch.layout.following(labels).impose(tensor, param.device)
    if is_dtensor(tensor):
        return tensor
    whole = Layout(mesh_of(param), placements_of(param)).following(()).impose(tensor, param.device)
    if tensor.shape != param.shape:
        return whole
    return torch.empty_like(param, dtype=tensor.dtype).copy_(whole)


def placed(batch: Batch, param: Tensor, key: str, tensor: Tensor) -> Tensor:
    """Puts the tensor on the device, unless it is small and will be stacked with others."""
    platform = platform_of(param.device)
    tensor = tensor if tensor.layout is torch.strided else tensor.to_dense()
    if platform.may_pack(batch, param):
        return tensor
    axes = _axes(batch.program, key, param)
    return platform.place(tensor, param, batch.state_dtypes[key], batch.state_sharding, axes)


def _axes(program: Program, key: str, param: Tensor) -> Axes:
    """Which axes of the parameter a smaller entry follows, judged by how the rule reshapes it."""
    node = program.tensors[key]
    if node.dims is None:
        return None
    reshapes = (x for x in program.update.nodes if x.op is Op.RESHAPE and x.args[0] is node)
    for shape in itertools.chain([node.dims], (x.dims or () for x in reshapes)):
        long = [dim for dim, size in enumerate(shape) if size != 1]
        if len(shape) == param.ndim and [shape[d] for d in long] == [
            n for n in node.dims if n != 1
        ]:
            shared = (dim if shape[dim] == param.shape[dim] else None for dim in long)
            return tuple(None if size == 1 else next(shared) for size in node.dims)
    return None


def _place(batch: Batch, read: Sequence[Settings], for_step: bool) -> None:
    program, platform = batch.program, platform_of(batch.device)
    if ROUNDING_STEP in program.initial:
        checkpoint_planners.allow_flat_checkpoints_without(ROUNDING_STEP)
    groups = {member.group for member in batch.members}
    initial = {group: _Initial(program, read[group].numbers) for group in groups}
    members = list({id(member.draft): member for member in batch.members}.values())
    is_ordinary = not platform.is_lazy and batch.traits.plain and not batch.layout
    for key in program.initial:  # In torch's order of keys.
        for member in members:
            draft, param = member.draft, member.param
            if key in program.scalars:
                if key not in draft:
                    draft[key] = initial[member.group].number(program.initial[key])
                continue
            dtype = batch.state_dtypes[key]
            if key in member.replacements:
                values = recoding.converted(program.rule, member.replaced, key)
                draft[key] = (
                    values if is_dtensor(param) else platform.draft_with(values, param, dtype)
                )
            elif key not in draft:
                draft[key] = initial[member.group].tensor(key, param, dtype)
            if not (is_ordinary and _is_in_place(draft[key], batch.device, dtype)):
                draft[key] = placed(batch, param, key, _on_mesh(batch, param, key, draft[key]))
    BACKENDS[batch.backend].place(batch, members)
    for member in members:
        for key in program.tensors if platform.may_pack(batch, member.param) else ():
            dtype = batch.state_dtypes[key]
            member.draft[key] = platform.place(member.draft[key], member.param, dtype, None)
    # Outside a step, scalars go to the device only where torch would put them there.
    on_device = program.scalars_on_device and (for_step or platform.has_graphs)
    for key in program.scalars:
        _place_scalars(batch, members, key, batch.device if on_device else None)


class _Initial:
    """Evaluates the rule's `init` on demand."""

    def __init__(self, program: Program, numbers: Sequence[Number]) -> None:
        self._program, self._numbers = program, numbers
        self._values: dict[Node, Any] = {}
        self._fills: dict[Node, float | None] = {}

    def number(self, node: Node) -> float:
        if node not in self._values:
            order = schedule([node])
            given = [n for n in order if n.op is Op.NUMBER]
            self._values.update((n, np.float64(float(self._numbers[n.attr]))) for n in given)
            interpreter.on_host([n for n in order if n not in given], self._values)
        return float(self._values[node])

    def tensor(self, key: str, param: Tensor, dtype: torch.dtype) -> Tensor:
        node, platform = self._program.initial[key], platform_of(param.device)
        shape = state_shape(self._program, key, param)
        if (number := self._fill(node)) is not None:
            fill = complex(number, number) if dtype.is_complex else number
            return platform.new_draft(param, shape, fill, dtype)
        made = self._evaluate(node, as_real(platform.draft_source(param)))
        made = torch.view_as_complex(made) if dtype.is_complex else made
        return platform.draft_with(made.expand(shape), param, dtype)

    def _fill(self, node: Node) -> float | None:
        """The value of all elements, if they are equal. The parameter then need not be read."""
        if node not in self._fills:
            is_full = node.op is Op.FULL and node.args[0].level is not Level.TENSOR
            if is_full:
                self._fills[node] = self.number(node.args[0])
            elif any(x.op is Op.PARAM or x.op in SHAPED for x in schedule([node])):
                self._fills[node] = None
            else:
                made = self._evaluate(node, torch.zeros((), device="cpu")).flatten()
                self._fills[node] = float(made[:1].sum())
        return self._fills[node]

    def _evaluate(self, node: Node, param: Tensor) -> Tensor:
        scalars = (x for x in schedule([node]) if x.level < Level.TENSOR)
        values: dict[Node, Any] = {x: interpreter.as_python(x, self.number(x)) for x in scalars}
        values[self._program.param] = param.to(self._program.dtype)
        interpreter.run_on_torch(schedule([node], values), values, param, self._program.dtype)
        result: Tensor = values[node]
        return result


def _place_scalars(
    batch: Batch, members: list[Member], key: str, device: torch.device | None
) -> None:
    def is_placed(entry: Any) -> bool:
        return isinstance(entry, Tensor) and device in (None, entry.device)

    drafts = [member.draft for member in members if not is_placed(member.draft[key])]
    if not drafts:
        return
    values = counts.read([draft[key] for draft in drafts])
    is_counter = batch.program.scalars[key].kind is Kind.INT
    dtype = counts.dtype_for(values, is_counter=is_counter, device=device)
    if device is None:
        dtype = torch.float64 if key in batch.program.rule.wide_state else dtype
        made = [torch.tensor(value, dtype=dtype, device="cpu") for value in values]
    else:
        column = torch.tensor(values, dtype=torch.float64, device="cpu").to(dtype)
        made = platform_of(device).place_scalars(batch, column)
    for draft, tensor in zip(drafts, made, strict=True):
        draft[key] = tensor
