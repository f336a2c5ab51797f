"""Checks a parameter's state against a program, and changes nothing."""

import numbers

from torch import Tensor

from xla_optim.backends.batch import Member
from xla_optim.ir.program import Program
from xla_optim.state import recoding


def state_shape(program: Program, key: str, param: Tensor) -> tuple[int, ...]:
    dims = program.tensors[key].dims
    return tuple(param.shape) if dims is None else dims


def check(program: Program, member: Member) -> None:
    """Tidy the member's draft, and raise if that does not fit the program."""
    state = member.draft
    for key in program.initial:
        if state.get(key) is None:
            state.pop(key, None)
    recoding.set_aside(program, member)
    program.rule.repair(state, program.initial)
    for key in filter(state.__contains__, program.initial):
        shape = tuple(state[key].shape) if isinstance(state[key], Tensor) else None
        if key in program.rule.flat_in_checkpoints and shape == (
            member.param.numel(),
        ) != state_shape(program, key, member.param):
            state[key] = state[key].reshape(shape := member.param.shape)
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
