"""Sorts parameters into batches, and refuses the ones that cannot be updated. Changes nothing."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xla_optim import options
from xla_optim.backends import xla
from xla_optim.backends.selection import Traits, choose
from xla_optim.batch import Batch, Member
from xla_optim.rule import Rule
from xla_optim.state import validation
from xla_optim.state.store import slots
from xla_optim.tensors import is_plain, is_xla, storage_id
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


def program_for(
    owner: str, rule: Rule, group: Mapping[str, Any], structure: Structure, entry: Entry
) -> Program:
    param = entry.param
    if not (param.is_complex() or (param.is_floating_point() and param.dtype.itemsize > 1)):
        raise TypeError(
            f"{owner} needs floating-point parameters of 16 bits or more, but {entry.label} is "
            f"{param.dtype}"
        )
    # XLA has no CUDA graphs, and is faster with the counts on the host.
    capturable = options.get(group, "capturable") and not is_xla(param)
    on_device = bool(capturable or options.get(group, "differentiable"))
    dtype = param.dtype.to_real()
    program = trace(rule, structure, dtype, tuple(param.shape), scalars_on_device=on_device)
    if param.is_complex():
        if not program.elementwise:
            raise RuntimeError(f"{owner} does not support complex parameters")
        if program.precision.state_dtype is not dtype or dtype is not program.dtype:
            raise ValueError(
                f"{entry.label} is {param.dtype}, which takes no 16-bit or state_dtype option"
            )
    return program


def make_batches(
    owner: str,
    rule: Rule,
    groups: Groups,
    structures: Sequence[Structure],
    chosen: Sequence[tuple[Entry, Tensor | None]],
    state: Mapping[Tensor, Any],
    *,
    compiling: bool = False,
    complete: bool = False,
) -> list[Batch]:
    """Batches for the chosen parameters and their gradients, with checked copies of the state."""
    batches: list[Batch] = []
    open_batches: dict[object, Batch] = {}
    programs: dict[object, Program] = {}
    for entry, grad in chosen:
        group, param = groups[entry.group], entry.param
        form = (entry.group, param.dtype, param.shape, is_xla(param))
        if form not in programs:
            programs[form] = program_for(owner, rule, group, structures[entry.group], entry)
        program, traits = programs[form], Traits.of(param, grad)
        if grad is not None:
            _check_gradient(owner, rule, group, entry, grad)
        member = Member(param, entry.position, entry.label, slots(state.get(param, {})))
        validation.check(program, member, complete=complete)

        key = (entry.group, program, traits)
        batch = open_batches.get(key)
        if batch is None or (is_xla(param) and len(batch.members) == xla.MAX_PARAMS):
            backend, reason = choose(program, traits, compiling=compiling)
            batch = Batch(entry.group, program, param.device, param.dtype, backend, reason)
            batches.append(batch)
            open_batches[key] = batch
        batch.members.append(member)
    return batches


def rounds(chosen: Sequence[tuple[Entry, Tensor]]) -> list[list[tuple[Entry, Tensor]]]:
    """Splits off repeats: as in torch, memory that two parameters share is stepped twice."""
    seen: Counter[object] = Counter()
    result: list[list[tuple[Entry, Tensor]]] = []
    for item in chosen:
        memory = _memory_of(item[0].param)
        repeat = seen[memory]
        seen[memory] += 1
        if repeat == len(result):
            result.append([])
        result[repeat].append(item)
    return result


def _memory_of(param: Tensor) -> object:
    if not is_plain(param) or param.layout is not torch.strided:
        return id(param)
    return storage_id(param), param.storage_offset(), param.numel()


def _check_gradient(
    owner: str, rule: Rule, group: Mapping[str, Any], entry: Entry, grad: Tensor
) -> None:
    if grad.layout is not torch.strided:
        if is_xla(entry.param):
            raise RuntimeError(
                f"XLA does not support sparse gradients, and {entry.label} has one. Build the "
                "embedding with sparse=False."
            )
        if rule._sparse_update(group) is None:
            raise RuntimeError(f"{owner} does not support sparse gradients ({entry.label})")
    if (grad.shape, grad.device) != (entry.param.shape, entry.param.device):
        raise RuntimeError(
            f"{entry.label} has shape {tuple(entry.param.shape)} on {entry.param.device}, but its "
            f"gradient has shape {tuple(grad.shape)} on {grad.device}"
        )
