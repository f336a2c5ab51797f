"""Sorts parameters into batches, and refuses the ones that cannot be updated. Changes nothing."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from xla_optim import options
from xla_optim.backends.batch import Batch, Member, Traits
from xla_optim.backends.platforms import lead_device, platform_of
from xla_optim.compat import dtensors
from xla_optim.compat.dtensors import Layout
from xla_optim.ir.graph import Level
from xla_optim.ir.program import Program
from xla_optim.ir.settings import Settings
from xla_optim.state import validation
from xla_optim.state.counts import is_on_a_device
from xla_optim.step import sharing
from xla_optim.step.cuda_graphs import counts_only_for_noise
from xla_optim.step.group_scalars import GroupScalars, kinds
from xla_optim.step.groups import (
    Entry,
    Groups,
    Recipe,
    asks_for_device_scalars,
    entries,
    with_float_state,
)
from xla_optim.step.sharded.programs import localized
from xla_optim.step.tracing import Request, trace

# Lists and tuples cost some back ends time quadratic in their length.
MAX_MEMBERS = 2048


class Batcher:
    """Batches the chosen parameters, each with its gradient or, outside a step, with None."""

    def __init__(
        self,
        recipes: Sequence[Recipe],
        groups: Groups,
        read: Sequence[Settings],
        chosen: Sequence[tuple[Entry, Tensor | None]],
        given: frozenset[str] = frozenset(),
    ) -> None:
        self._recipes, self._groups, self._chosen = recipes, groups, chosen
        # The groups' scalars stay on the parameters' device in a step that has no gradients.
        present = [entry for entry, _ in chosen] or entries(groups)
        self.device = lead_device({x.param.device for x in present} or {torch.device("cpu")})
        # The host reads a CPU tensor for nothing, and so can go on keeping the counts.
        is_capturable = any(options.get(group, "capturable") for group in groups)
        level = Level.HOST if self.device.type == "cpu" and not is_capturable else Level.DEVICE
        self._requests = [
            Request(x.rule, x.transforms, own.structure, kinds(x, group), given, level)
            for x, group, own in zip(recipes, groups, read, strict=True)
        ]
        self.group_scalars = GroupScalars(recipes, groups, self._requests, self.device)
        self._with_float_state = with_float_state(groups)
        self._programs: dict[object, Program] = {}

    def rounds(self, state: Mapping[Tensor, Any], *, loading: bool = False) -> list[list[Batch]]:
        """Batches with checked drafts of the state. Those of one round share no memory."""
        chosen = self._chosen
        drafts: dict[int, dict[str, Any]] = {}
        members, programs, written = [], [], []
        for entry, grad in chosen:
            own = state.get(entry.param)
            draft = drafts.setdefault(id(entry.param if own is None else own), dict(own or {}))
            member = Member(entry.param, entry.group, entry.position, entry.label, draft)
            program = self._program(entry)
            if own and not loading:
                on_device = any(is_on_a_device(draft.get(key)) for key in program.scalars)
                narrows_all = platform_of(entry.param.device).needs_integer_counts()
                is_wide = not narrows_all and _has_wide_state(program, draft)
                program = self._program(entry, on_device, is_wide)
            platform_of(entry.param.device).check(program, grad, entry.label)
            if grad is not None:
                self._check_gradient(entry, grad)
            validation.check(program, member)
            members.append(member)
            programs.append(program)
            tensors = [draft[key] for key in program.initial if isinstance(draft.get(key), Tensor)]
            written.append([entry.param, draft, *tensors])

        is_step = any(grad is not None for _, grad in chosen)
        turns = sharing.rounds(written) if is_step else [0] * len(chosen)
        result: list[list[Batch]] = [[] for _ in range(max(turns, default=-1) + 1)]
        open_batches: dict[object, Batch] = {}
        seen: set[int] = set()
        for (_, grad), member, program, turn in zip(chosen, members, programs, turns, strict=True):
            param = member.param
            dtypes = {key: _state_dtype(program, key, member, loading) for key in program.tensors}
            tensors = [param, grad, *map(member.draft.get, dtypes)]
            if layout := _layout(program, param, grad):
                tensors = list(map(dtensors.local, tensors))
            traits = Traits.of(program, tensors[0], tensors[1], tensors[2:])
            is_dealt = bool(layout) and program.has_products
            if is_dealt:  # All ranks must make the same stacks, whatever their shards are like.
                traits = traits._replace(dense=False, state_follows=False, row_major=False)
            is_repeat = id(param) in seen
            seen.add(id(param))
            key = (
                turn,
                program,
                param.device,
                param.dtype,
                traits,
                is_repeat,
                layout and (layout, is_dealt or not tensors[0].numel()),
                *dtypes.values(),
            )
            batch = open_batches.get(key)
            if batch is None or len(batch.members) == MAX_MEMBERS:
                batch = Batch(program, param.device, param.dtype, dtypes, traits, is_repeat, layout)
                open_batches[key] = batch
                result[turn].append(batch)
            batch.members.append(member)
        return result

    def _program(
        self, entry: Entry, counts_on_device: bool = False, is_wide: bool = False
    ) -> Program:
        param = entry.param
        flags = counts_on_device, is_wide, id(param) in self._with_float_state
        form = (entry.group, param.dtype, param.shape, param.device, *flags)
        if form not in self._programs:
            self._programs[form] = self._trace(entry, counts_on_device, is_wide)
        return self._programs[form]

    def _trace(self, entry: Entry, counts_on_device: bool, is_wide: bool) -> Program:
        param, group, recipe = entry.param, self._groups[entry.group], self._recipes[entry.group]
        if not (param.is_complex() or (param.is_floating_point() and param.dtype.itemsize > 1)):
            raise TypeError(
                f"{recipe.owner} needs floating-point parameters of 16 bits or more, but "
                f"{entry.label} is {param.dtype}"
            )
        platform = platform_of(param.device)
        on_device = counts_on_device or asks_for_device_scalars(group, param.device)
        dtype = platform.dtype_on_device(param).to_real()
        level = Level.DEVICE if on_device else Level.HOST
        request = self._requests[entry.group]._replace(
            dtype=dtype, scalar_level=level, has_wide_state=is_wide
        )
        if id(param) in self._with_float_state:
            kept = [option for option in request.structure if option[0] != "state_bits"]
            kept += [("state_dtype", torch.float32)] * (dtype.itemsize == 2)
            request = request._replace(structure=tuple(kept))
        if request.group_scalars:
            request = request._replace(group_level=self.group_scalars.level)
        program = trace(request, tuple(param.shape))
        if platform.replays_steps(param.device) and counts_only_for_noise(program):
            # torch's class would need no `capturable`, and a replay must draw new noise.
            program = trace(request._replace(scalar_level=Level.DEVICE), tuple(param.shape))
        if program.measures and options.get(group, "differentiable"):
            raise ValueError(
                f"{recipe.owner} sums over all parameters, which is not differentiable"
            )
        if param.is_complex():
            if not program.elementwise:
                raise RuntimeError(f"{recipe.owner} does not support complex parameters")
            if {program.dtype, *program.storage.values()} != {dtype}:
                raise ValueError(
                    f"{entry.label} is {param.dtype}, which takes no 16-bit or state_dtype option, "
                    "nor state_bits"
                )
        return program

    def _check_gradient(self, entry: Entry, grad: Tensor) -> None:
        param, recipe = entry.param, self._recipes[entry.group]
        is_sparse = grad.layout is not torch.strided
        if is_sparse and recipe.rule.sparse_update(self._groups[entry.group]) is None:
            raise RuntimeError(f"{recipe.owner} does not support sparse gradients ({entry.label})")
        if (grad.shape, grad.device) != (param.shape, param.device):
            raise RuntimeError(
                f"{entry.label} has shape {tuple(param.shape)} on {param.device}, but its "
                f"gradient has shape {tuple(grad.shape)} on {grad.device}"
            )


def _has_wide_state(program: Program, draft: Mapping[str, Any]) -> bool:
    """Whether the default rounding would narrow a tensor of the user's."""
    if program.param_dtype is not torch.bfloat16 or program.options.get("rounding"):
        return False
    narrow = (key for key, dtype in program.storage.items() if dtype is torch.bfloat16)
    return any(getattr(draft.get(key), "dtype", None) is torch.float32 for key in narrow)


def _layout(program: Program, param: Tensor, grad: Tensor | None) -> Layout | None:
    """That of a DTensor that can be stepped through its shard."""
    layout = Layout.of(param)
    if layout is None or program.options.get("differentiable"):
        return None
    if grad is not None and Layout.of(grad) != layout:
        return None
    is_empty = not dtensors.local_of(param).numel()
    return layout if localized(program, layout, is_empty=is_empty) else None


def _state_dtype(program: Program, key: str, member: Member, loading: bool) -> torch.dtype:
    """The dtype that the options ask for. Without one, a user's own tensor keeps its dtype."""
    param, entry = member.param, member.draft.get(key)
    is_free = not (key in program.storage or loading or param.is_complex())
    if is_free and isinstance(entry, Tensor) and entry.is_floating_point() and entry.itemsize > 1:
        return entry.dtype
    stored = program.stored_as(key)
    return param.dtype if stored is program.param_dtype else stored
