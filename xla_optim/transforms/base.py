"""What a transform is, and what it sees while a program is traced."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, TypeAlias

import torch

from xla_optim.ir import passes
from xla_optim.ir.graph import Dims, Kind, Level, Operand, Value, leaf, total
from xla_optim.ir.primitives import Combine, Op
from xla_optim.rule import NewState, Rule, State

Group: TypeAlias = Mapping[str, Any]
Result: TypeAlias = tuple[Value, dict[str, Value]]


@dataclass
class Trace:
    """The program in the making, which all transforms share."""

    rule: Rule
    transforms: tuple[type["Transform"], ...]  # All of the optimizer's, whether they apply or not.
    options: Mapping[str, Any]  # Numbers are values, as a rule sees them.
    given: frozenset[str]  # The global numbers that the caller of this step supplies.
    global_level: Level
    param_dtype: torch.dtype
    index: Value  # Numbers the parameter's elements.
    training_dtype: torch.dtype  # This and the next are for `Hyper`.
    state_noise: float = 0.0
    has_wide_state: bool = False  # The user has put float32 state beside a 16-bit parameter.
    rule_keys: tuple[str, ...] = ()  # The names under which the rule's own state is stored.
    storage: dict[str, torch.dtype] = field(default_factory=dict)
    reports: dict[str, Value] = field(default_factory=dict)
    new_grad: Value | None = None  # What to leave in `param.grad`.
    # A transform asks for noise in `init`. In `update` it can then draw 32 random bits for each
    # element of a shape, from a stream whose number no other transform uses.
    needs_noise: bool = False
    noise: Callable[[Dims, int], Value] | None = None

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the arithmetic."""
        return torch.promote_types(self.param_dtype, torch.float32)

    @property
    def is_narrow(self) -> bool:
        return self.param_dtype is not self.dtype

    @property
    def rounding(self) -> str:
        """How the parameter is rounded. Autograd cannot follow the bits of a random rounding."""
        options = self.options
        is_lossy = self.is_narrow and not (options["master_weights"] or options["differentiable"])
        return str(options["rounding"] or ("stochastic" if is_lossy else "nearest"))

    @property
    def asks_for_rounding(self) -> bool:
        return self.options["rounding"] not in (None, "nearest")

    @property
    def is_lean(self) -> bool:
        """Whether noise and rounding take the fewest ops. bfloat16 steps are limited by those."""
        return self.param_dtype is torch.bfloat16 and self.rounding == "stochastic"

    def random_bits(self, dims: Dims, stream: int) -> Value:
        if self.noise is None:
            order = ", ".join(kind.__name__ for kind in self.transforms)
            raise ValueError(f"Noise must precede each transform that rounds at random: {order}")
        return self.noise(dims, stream)

    def global_number(self, name: str, kind: Kind = Kind.FLOAT) -> Value:
        """A number that is given for this step, or one of the whole optimizer's counters."""
        return leaf(Op.GLOBAL, name, kind, self.global_level)


class Inner(Protocol):
    """A rule, or a rule in some transforms."""

    def init(self, param: Value) -> NewState: ...

    def update(self, param: Value, grad: Value, state: State) -> Result: ...


class Transform:
    """A feature that wraps any rule. It owns its options, their checks, its state and its part of
    the graph. It knows nothing of its neighbours, and works on the gradient that it is given.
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
    """State of the whole optimizer. Each is read as a global number, and written as a report."""

    entries: ClassVar[tuple[str, ...]] = ()
    """Keys that show, in a parameter's state, that it is in use."""

    only_scales: ClassVar[bool] = False
    """Whether all it does to gradients is multiply every one of them by the same number."""

    keeps_idle_rows: ClassVar[bool] = False
    """Whether it may run on just the rows that a sparse gradient has."""

    def __init__(self, inner: Inner, trace: Trace) -> None:
        self.inner, self.trace = inner, trace

    @classmethod
    def check(cls, group: Group) -> None:
        """Raise for a bad option. `group` has all of them."""

    @classmethod
    def applies(cls, trace: Trace) -> bool:
        return True

    def init(self, param: Value) -> NewState:
        return self.inner.init(param)

    def update(self, param: Value, grad: Value, state: State) -> Result:
        raise NotImplementedError

    def norm_of_all(self, grad: Value, combine: Combine) -> Value:
        """The norm of the gradients that this transform is given, over all parameters."""
        place = self.trace.transforms.index(type(self))
        if not all(earlier.only_scales for earlier in self.trace.transforms[:place]):
            return total(f"{combine.name} in transform {place}", combine, grad)
        # One pass over the gradients in memory then serves every transform that wants a norm.
        factor, unscaled = passes.factor_of(grad.node)
        norm = total(f"{combine.name} of gradients", combine, Value(unscaled))
        return norm * abs(factor) if isinstance(factor, Value) else norm


def scaled(grad: Value, factor: Operand) -> Value:
    """`grad * factor`. Successive factors are joined first, so each element takes one product."""
    earlier, unscaled = passes.factor_of(grad.node)
    return grad * factor if unscaled is grad.node else Value(unscaled) * (earlier * factor)


def with_own_state(inner: NewState, own: NewState, option: str) -> NewState:
    if taken := [key for key in own if key in inner]:
        raise ValueError(
            f"The rule has state named {taken[0]!r}, which {option} needs for itself. Rename the "
            "rule's."
        )
    return {**inner, **own}
