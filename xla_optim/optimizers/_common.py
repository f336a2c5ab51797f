"""Argument checks, with the messages that torch's have, and the pieces that rules share."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

from torch import Tensor

from xla_optim import ops
from xla_optim.ir.graph import Value
from xla_optim.options import check_number
from xla_optim.rule import Hyper, NewState, Rule, State

Scalar: TypeAlias = float | Tensor
Update: TypeAlias = tuple[Value, NewState]

_TITLES = {"lr": "learning rate", "eps": "epsilon value"}


class CheckedRule(Rule):
    """A rule that lists its options' ranges, and needs no `check_options` of its own."""

    non_negative: ClassVar[tuple[str, ...]] = ()
    has_betas: ClassVar[bool] = False

    def check_options(self, options: Mapping[str, Any]) -> None:
        check_non_negative(options, *self.non_negative)
        if self.has_betas:
            check_betas(options["betas"])


def check_non_negative(options: Mapping[str, Any], *names: str) -> None:
    for name in names:
        value = options[name]
        check_number(name, value)
        if not _read(value) >= 0:
            raise ValueError(f"Invalid {_TITLES.get(name, f'{name} value')}: {value}")


def check_bounds(*bounds: tuple[str, Scalar, str, float]) -> None:
    for title, value, relation, bound in bounds:
        check_number("lr" if title == "Learning rate" else title, value)
        if not (_read(value) >= bound if relation == ">=" else _read(value) <= bound):
            raise ValueError(f"{title} should be {relation} {bound} but is: {value}")


def check_betas(betas: Sequence[Scalar], count: int = 2) -> None:
    if len(betas) != count:
        raise ValueError(f"betas must be {'two' if count == 2 else count} numbers, not {betas}")
    for index, beta in enumerate(betas):
        check_number(f"betas[{index}]", beta)
        if not 0 <= _read(beta) < 1:
            raise ValueError(f"Invalid beta parameter at index {index}: {beta}")


def _read(value: Scalar) -> float:
    """Compared on the host, because comparing an XLA tensor would compile a program."""
    return value.detach().cpu().item() if isinstance(value, Tensor) else value


def own_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """A constructor's named arguments, from its `locals()`."""
    skipped = ("self", "params", "options", "__class__")
    return {name: value for name, value in arguments.items() if name not in skipped}


def counted(param: Value, *keys: str) -> dict[str, Value | float]:
    """A step counter, and a tensor of zeros for each key."""
    return {"step": 0, **{key: ops.zeros_like(param) for key in keys}}


def with_l2_penalty(grad: Value, param: Value, hyper: Hyper) -> Value:
    # Without the `where`, an infinite parameter would turn a decay of zero into NaN.
    return ops.where(hyper.weight_decay != 0, grad + hyper.weight_decay * param, grad)


def decayed(param: Value, hyper: Hyper) -> Value:
    return ops.where(hyper.weight_decay != 0, param * (1 - hyper.lr * hyper.weight_decay), param)


def with_weight_decay(param: Value, grad: Value, hyper: Hyper) -> tuple[Value, Value]:
    if hyper.decoupled_weight_decay:
        return decayed(param, hyper), grad
    return param, with_l2_penalty(grad, param, hyper)


def average_of_squares(average: Value, x: Value, decay: Value) -> Value:
    return decay * average + (1 - decay) * x * x


def rms(x: Value) -> Value:
    return ops.norm(x) / math.sqrt(x.numel())


def at_least(x: Value, floor: Value | float) -> Value:
    """NaN gives the floor, so that as in torch one NaN element does not spread to the rest."""
    return ops.where(x > floor, x, floor)


def adam_moments(grad: Value, state: State, hyper: Hyper) -> tuple[Value, Value, Value]:
    """The new `step`, `exp_avg` and `exp_avg_sq`."""
    beta1, beta2 = hyper.betas
    exp_avg = ops.lerp(state["exp_avg"], grad, 1 - beta1)
    return state["step"] + 1, exp_avg, average_of_squares(state["exp_avg_sq"], grad, beta2)
