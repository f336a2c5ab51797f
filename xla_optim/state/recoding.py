"""Converts moments between floats and 8-bit codes, for state that has the other form."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from xla_optim.backends.batch import Member
from xla_optim.backends.platforms import platform_of
from xla_optim.compat.tensors import is_plain
from xla_optim.ir import interpreter
from xla_optim.ir.graph import Kind, Level, Node, leaf, schedule
from xla_optim.ir.primitives import Op
from xla_optim.ir.program import Program
from xla_optim.rule import Rule
from xla_optim.state import counts
from xla_optim.transforms.eight_bit import FIRST_CODES, PHASE, SECOND_CODES, EightBitCodec

_CODED = (FIRST_CODES, SECOND_CODES, PHASE)
_CHUNK = 2**18  # A conversion holds some thirty temporaries of this many elements.


def without_leftovers(
    rule: Rule, saved: Mapping[str, Any], held: Mapping[str, Any]
) -> Mapping[str, Any]:
    """torch's `set_optimizer_state_dict` lays a full checkpoint over the optimizer's own state.

    If their forms differ, the optimizer's old moments come back beside the checkpoint's.
    """
    if SECOND_CODES not in saved or rule.second_moment not in saved:
        return saved
    codec = EightBitCodec(rule)
    forms = codec.entries, (*codec.stored, PHASE)
    own = [keys for keys in forms if saved[keys[0]] is held.get(keys[0])]
    return {key: x for key, x in saved.items() if key not in own[0]} if len(own) == 1 else saved


def set_aside(program: Program, member: Member) -> None:
    """Takes moments in the other form out of the draft. Placement converts them one by one."""
    if program.rule.second_moment is None:
        return
    if SECOND_CODES not in program.initial and member.draft.keys().isdisjoint(_CODED):
        return
    codec, draft = EightBitCodec(program.rule), member.draft
    floats, codes = codec.entries, (*codec.stored, PHASE)
    wanted, other = (codes, floats) if SECOND_CODES in program.initial else (floats, codes)
    for key, dtype in codec.stored.items():
        if key in draft and getattr(draft[key], "dtype", None) is not dtype:
            raise ValueError(f"State {key!r} of {member.label} must be a {dtype} tensor")
    if SECOND_CODES in draft and floats[0] in draft:
        raise ValueError(
            f"The state of {member.label} has both {SECOND_CODES!r} and {floats[0]!r}, which are "
            "two forms of its moments. Delete the one that is out of date."
        )
    if wanted[0] in draft or not any(key in draft for key in other):
        return
    for key in other:
        if key not in draft:
            raise ValueError(f"The state of {member.label} lacks {key!r}")
        if key != PHASE and getattr(draft[key], "shape", None) != member.param.shape:
            raise ValueError(f"State {key!r} of {member.label} does not have its shape")
    member.replaced = {key: draft.pop(key) for key in other}
    member.replacements = wanted


def converted(rule: Rule, other_form: Mapping[str, Any], key: str) -> Tensor:
    """The tensor of this name, from the moments in their other form."""
    codec = EightBitCodec(rule)
    tensors = {name: x for name, x in other_form.items() if name != PHASE}
    inputs: dict[str, Any] = {
        name: leaf(Op.STATE, name, Kind.FLOAT, Level.TENSOR, None) for name in tensors
    }
    if key in codec.stored:
        output = codec.encode(inputs, None)[key]
    else:
        output = codec.decode({**inputs, PHASE: counts.read([other_form[PHASE]])[0]})[key]
    sources = [platform_of(x.device).draft_source(x) for x in tensors.values()]
    nodes = [value.node for value in inputs.values()]

    def convert(*parts: Tensor) -> Tensor:
        values: dict[Node, Tensor] = {node: x.float() for node, x in zip(nodes, parts, strict=True)}
        interpreter.run_on_torch(schedule([output.node], values), values, parts[0], torch.float32)
        return values[output.node].to(codec.stored.get(key, torch.float32))

    if not is_plain(sources[0]):
        return convert(*sources)
    chunks = (source.reshape(-1).split(_CHUNK) for source in sources)
    return torch.cat(list(map(convert, *chunks))).view(sources[0].shape)


def as_codes(rule: Rule, state: Mapping[str, Any]) -> Mapping[str, Any]:
    codec = EightBitCodec(rule)
    if not all(key in state for key in codec.entries):
        return state  # To be refused.
    floats = {key: state[key] for key in codec.entries}
    codes = {key: converted(rule, floats, key) for key in codec.stored}
    return {key: x for key, x in state.items() if key not in floats} | codes | {PHASE: 0}


def as_floats(rule: Rule, state: dict[str, Any], param: Tensor) -> dict[str, Any]:
    """A parameter's state as torch's own optimizers keep it."""
    if SECOND_CODES not in state:
        return state
    codec = EightBitCodec(rule)
    codes = {key: state[key] for key in (*codec.stored, PHASE)}
    floats = {key: converted(rule, codes, key) for key in codec.entries}
    rest = {key: x for key, x in state.items() if key not in codes}
    return {
        key: x if key == "step" else x.to(param.device, param.dtype)
        for key, x in (rest | floats).items()
    }
