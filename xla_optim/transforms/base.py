"""What a transform is, and what it sees while a program is traced."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, TypeAlias

import torch

from xla_optim.ir.graph import Kind, Level, Value, leaf
from xla_optim.ir.primitives import Op
from xla_optim.rule import NewState, State

Group: TypeAlias = Mapping[str, Any]
Result: TypeAlias = tuple[Value, dict[str, Value]]


@dataclass
class Trace:
    """The program in the making, which all transforms share."""

    options: Mapping[str, Any]  # Numbers are values, as a rule sees them.
    given: frozenset[str]  # The facts that the caller of this step supplies.
    global_level: Level
    param_dtype: torch.dtype
    raw_grad: Value  # As it is in memory.
    index: Value
    effective_dtype: torch.dtype  # The dtype whose training these options follow.
    state_noise: float = 0.0  # The epsilon of state that is rounded stochastically.
    storage: dict[str, torch.dtype] = field(default_factory=dict)
    reports: dict[str, Value] = field(default_factory=dict)
    hints: dict[str, Value] = field(default_factory=dict)
    new_grad: Value | None = None

    @property
    def dtype(self) -> torch.dtype:
        """Of the arithmetic."""
        return torch.promote_types(self.param_dtype, torch.float32)

    @property
    def is_narrow(self) -> bool:
        return self.param_dtype is not self.dtype

    @property
    def state_dtype(self) -> torch.dtype:
        """Of the rule's tensors. Averages of gradients leave the range of float16 at both ends."""
        is_wide = self.options["master_weights"] or self.param_dtype is torch.float16
        asked: torch.dtype | None = self.options["state_dtype"]
        return asked or (self.dtype if is_wide else self.param_dtype)

    def global_number(self, name: str, kind: Kind = Kind.FLOAT) -> Value:
        """A number that is given for this step, or one of the whole optimizer's counters."""
        return leaf(Op.GLOBAL, name, kind, self.global_level)


class Inner(Protocol):
    """A rule, or a rule in some transforms."""

    def init(self, param: Value) -> NewState: ...

    def update(self, param: Value, grad: Value, state: State) -> Result: ...


class Transform:
    """A feature that wraps any rule. It owns its options, their checks, its state and its part of
    the graph.
    """

    defaults: ClassVar[Mapping[str, Any]] = {}
    """Its options. Those with a boolean default are flags."""
    static: ClassVar[tuple[str, ...]] = ()
    """Numeric options that shape the graph."""
    whole_optimizer: ClassVar[bool] = False
    """Whether all groups must agree on its options."""
    opt_in: ClassVar[bool] = False
    """Whether only the constructor can turn it on, as scripts may use its names in their groups."""
    counters: ClassVar[tuple[str, ...]] = ()
    """State of the whole optimizer. Each is read as a fact, and written as a report."""

    def __init__(self, inner: Inner, trace: Trace) -> None:
        self.inner, self.trace = inner, trace

    @classmethod
    def check(cls, group: Group) -> None:
        """Raise for a bad option. `group` has all of them."""

    @classmethod
    def applies(cls, trace: Trace) -> bool:
        raise NotImplementedError

    def is_idle(self) -> bool:
        """Whether `init` has shown that it changes nothing, so that no back end need decline it."""
        return False

    def init(self, param: Value) -> NewState:
        return self.inner.init(param)

    def with_own_state(self, inner: NewState, own: NewState) -> NewState:
        if taken := [key for key in own if key in inner]:
            raise ValueError(
                f"The rule has state named {taken[0]!r}, which {' and '.join(self.defaults)} "
                "needs for itself. Rename the rule's."
            )
        return {**inner, **own}

    def update(self, param: Value, grad: Value, state: State) -> Result:
        raise NotImplementedError

    def scaled_gradient(self, factor: Value) -> Value:
        """The gradient times this and all earlier factors, in one product."""
        hints = self.trace.hints
        hints["multiplier"] = hints["multiplier"] * factor if "multiplier" in hints else factor
        return self.trace.raw_grad * hints["multiplier"]
