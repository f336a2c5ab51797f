"""Sorts parameters into batches, and refuses the ones that cannot be updated. Changes nothing."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xla_optim import options, sharing, xla_runtime
from xla_optim.backends import xla
from xla_optim.backends.selection import Traits
from xla_optim.batch import Batch, Member
from xla_optim.rule import Rule
from xla_optim.state import validation
from xla_optim.tensors import is_xla
from xla_optim.tracing.program import Program, trace
from xla_optim.tracing.settings import Structure

Groups = Sequence[dict[str, Any]]


class Entry(NamedTuple):
    group: int
    position: int
    param: Tensor
    label: str


def entries(groups: Groups) -> Iterator[Entry]:
    position = 0
    for index, group in enumerate(groups):
        names = group.get("param_names") or ()
        for place, param in enumerate(group["params"]):
            name = repr(names[place]) if place < len(names) else f"{place} of group {index}"
            yield Entry(index, position, param, f"parameter {name}")
            position += 1


class Batcher:
    def __init__(
        self, owner: str, rule: Rule, groups: Groups, structures: Sequence[Structure]
    ) -> None:
        self._owner, self._rule, self._groups, self._structures = owner, rule, groups, structures
        self._programs: dict[object, Program] = {}
        self.traits: dict[Batch, Traits] = {}

    def rounds(
        self,
        chosen: Sequence[tuple[Entry, Tensor | None]],
        state: Mapping[Tensor, Any],
        *,
        loading: bool = False,
    ) -> list[list[Batch]]:
        """Batches for the chosen parameters and their gradients, with checked drafts of the
        state. Those of one round share no memory.
        """
        drafts: dict[int, dict[str, Any]] = {}
        members, programs, written = [], [], []
        for entry, grad in chosen:
            own = state.get(entry.param)
            draft = drafts.setdefault(id(entry.param if own is None else own), dict(own or {}))
            member = Member(entry.param, entry.position, entry.label, draft)
            program = self._program(entry, counts_on_device=False)
            if not loading and any(_is_on_a_device(draft.get(key)) for key in program.scalars):
                program = self._program(entry, counts_on_device=True)
            if grad is not None:
                self._check_gradient(entry, grad)
            validation.check(program, member)
            members.append(member)
            programs.append(program)
            tensors = [draft[key] for key in program.initial if isinstance(draft.get(key), Tensor)]
            written.append([entry.param, draft, *tensors])

        turns = sharing.rounds(written)
        result: list[list[Batch]] = [[] for _ in range(max(turns, default=-1) + 1)]
        open_batches: dict[object, Batch] = {}
        for (entry, grad), member, program, turn in zip(
            chosen, members, programs, turns, strict=True
        ):
            param = entry.param
            dtypes = {key: _state_dtype(program, key, member, loading) for key in program.tensors}
            traits = Traits.of(param, grad, [member.draft.get(key) for key in dtypes])
            key = (turn, entry.group, program, traits, *dtypes.values())
            batch = open_batches.get(key)
            if batch is None or (is_xla(param) and len(batch.members) == xla.MAX_PARAMS):
                batch = Batch(entry.group, program, param.device, param.dtype, dtypes)
                open_batches[key], self.traits[batch] = batch, traits
                result[turn].append(batch)
            batch.members.append(member)
        return result

    def _program(self, entry: Entry, *, counts_on_device: bool) -> Program:
        param = entry.param
        form = (entry.group, param.dtype, param.shape, param.device, counts_on_device)
        if form not in self._programs:
            self._programs[form] = self._trace(entry, counts_on_device)
        return self._programs[form]

    def _trace(self, entry: Entry, counts_on_device: bool) -> Program:
        param, group = entry.param, self._groups[entry.group]
        if not (param.is_complex() or (param.is_floating_point() and param.dtype.itemsize > 1)):
            raise TypeError(
                f"{self._owner} needs floating-point parameters of 16 bits or more, but "
                f"{entry.label} is {param.dtype}"
            )
        # As torch places them. XLA has no CUDA graphs, and is faster with the counts on the host.
        fused = options.get(group, "fused") and not (param.is_cpu or param.is_meta)
        as_in_torch = (options.get(group, "capturable") or fused) and not is_xla(param)
        on_device = bool(counts_on_device or as_in_torch or options.get(group, "differentiable"))
        dtype = (xla_runtime.device_type(param)[0] if is_xla(param) else param.dtype).to_real()
        structure = self._structures[entry.group]
        program = trace(
            self._rule, structure, dtype, tuple(param.shape), scalars_on_device=on_device
        )
        if param.is_complex():
            if not program.elementwise:
                raise RuntimeError(f"{self._owner} does not support complex parameters")
            if program.precision.state_dtype is not dtype or dtype is not program.dtype:
                raise ValueError(
                    f"{entry.label} is {param.dtype}, which takes no 16-bit or state_dtype option"
                )
        wants_float32 = torch.float32 in map(program.precision.storage, program.tensors)
        if is_xla(param) and wants_float32 and dtype.itemsize < 4 and xla_runtime.narrows_float32():
            raise ValueError(
                "master_weights and state_dtype need float32, which XLA_USE_BF16 or "
                'XLA_DOWNCAST_BF16 turns into bfloat16. Use rounding="stochastic" or "kahan".'
            )
        return program

    def _check_gradient(self, entry: Entry, grad: Tensor) -> None:
        param = entry.param
        if grad.layout is not torch.strided:
            if is_xla(param):
                raise RuntimeError(
                    f"XLA does not support sparse gradients, and {entry.label} has one. Build the "
                    "embedding with sparse=False."
                )
            if self._rule._sparse_update(self._groups[entry.group]) is None:
                raise RuntimeError(
                    f"{self._owner} does not support sparse gradients ({entry.label})"
                )
        if (grad.shape, grad.device) != (param.shape, param.device):
            raise RuntimeError(
                f"{entry.label} has shape {tuple(param.shape)} on {param.device}, but its "
                f"gradient has shape {tuple(grad.shape)} on {grad.device}"
            )


def _is_on_a_device(entry: Any) -> bool:
    return isinstance(entry, Tensor) and not entry.is_cpu


def _state_dtype(program: Program, key: str, member: Member, loading: bool) -> torch.dtype:
    """What the options ask for. If they ask for nothing, a user's own tensor keeps its dtype."""
    precision, param, entry = program.precision, member.param, member.draft.get(key)
    asked = (
        precision.master or precision.rounding != "nearest" or program.options.get("state_dtype")
    )
    is_free = not (asked or loading or param.is_complex())
    if is_free and isinstance(entry, Tensor) and entry.is_floating_point() and entry.itemsize > 1:
        return entry.dtype
    stored = precision.storage(key)
    return param.dtype if stored is precision.param_dtype else stored
