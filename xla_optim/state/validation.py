"""Checks a parameter's state against a program, and changes nothing."""

import numbers
from typing import Any

from torch import Tensor

from xla_optim.batch import Member
from xla_optim.state.packs import Row
from xla_optim.tracing.precision import STATE_KEYS
from xla_optim.tracing.program import Program

# A rule with only a first moment would otherwise accept the state of one with both.
_SECOND_MOMENTS = frozenset({"exp_avg_sq", "exp_inf"})


def state_shape(program: Program, key: str, param: Tensor) -> tuple[int, ...]:
    dims = program.tensors[key].dims
    return tuple(param.shape) if dims is None else dims


def check(program: Program, member: Member, *, complete: bool = False) -> None:
    """Tidy the member's own copy of its state, and raise if that does not fit the program.

    With `complete`, state that has some of the rule's entries must have them all.
    """
    state = member.state
    for key in program.initial:
        if state.get(key) is None:
            state.pop(key, None)
    program.rule._repair(state, program.initial)
    if complete and "exp_avg" in program.initial:
        for key in _SECOND_MOMENTS:
            if key in state and _SECOND_MOMENTS.isdisjoint(program.initial):
                raise ValueError(f"The state of {member.label} has {key!r}: it is another rule's")
    for key in program.initial:
        if key not in state:
            if complete and key not in STATE_KEYS and not state.keys().isdisjoint(program.initial):
                raise ValueError(f"The state of {member.label} lacks {key!r}")
            continue
        shape = _shape_of(state[key])
        if key in program.scalars:
            fits = shape in ((), (1,)) or isinstance(state[key], numbers.Real)
            expected = "one number"
        else:
            fits = shape == state_shape(program, key, member.param)
            expected = f"shape {state_shape(program, key, member.param)}"
        if not fits:
            found = type(state[key]).__name__ if shape is None else f"shape {shape}"
            raise ValueError(
                f"State {key!r} of {member.label} does not fit: expected {expected}, found {found}"
            )


def _shape_of(slot: Any) -> tuple[int, ...] | None:
    if isinstance(slot, Row):
        return tuple(slot.pack.tensor.shape[1:])
    return tuple(slot.shape) if isinstance(slot, Tensor) else None
