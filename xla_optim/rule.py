"""The interface that every optimizer's maths is written against."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, TypeAlias

import torch

from xla_optim.ir.graph import Operand, Value
from xla_optim.ir.settings import Marker

State: TypeAlias = Mapping[str, Value]
NewState: TypeAlias = Mapping[str, Operand]


class Hyper:
    """A parameter group's options, as attributes.

    Numbers are run-time values. Booleans, strings, None and the options in the rule's `static`
    are plain Python objects.
    """

    training_dtype: torch.dtype
    """The dtype of the arithmetic, or the parameter's if that is rounded to nearest."""

    state_noise: float
    """The epsilon of the state's dtype if the state is rounded stochastically, and otherwise 0."""

    def __init__(
        self, options: Mapping[str, Any], training_dtype: torch.dtype, state_noise: float = 0.0
    ) -> None:
        self.training_dtype, self.state_noise = training_dtype, state_noise
        self._untraceable = [key for key, x in options.items() if x is Marker.UNTRACEABLE]
        self.__dict__.update({key: x for key, x in options.items() if key not in self._untraceable})

    def has_used(self, switch: str) -> bool:
        """Whether one of the rule's `switches` is, or has ever been, non-zero."""
        return bool(getattr(self, f"_uses_{switch}"))

    def __getattr__(self, name: str) -> Any:
        if name in self.__dict__.get("_untraceable", ()):
            raise TypeError(f"Option {name!r} must be a number, a flag or a tuple of those")
        hidden = ("_", "training_dtype", "state_noise")
        known = ", ".join(sorted(key for key in self.__dict__ if not key.startswith(hidden)))
        raise AttributeError(f"The optimizer has no option {name!r}. It has: {known}")


class Rule:
    """One optimizer's update, as a pure function that is traced once and run on any back end."""

    static: ClassVar[tuple[str, ...]] = ()
    """Numeric options that shape the computation, such as a loop count. A change recompiles."""

    switches: ClassVar[tuple[str, ...]] = ()
    """Numeric options that bring state with them, and do not compile at every zero.

    See `Hyper.has_used`.
    """

    optimizer_options: ClassVar[tuple[str, ...]] = ()
    """Options that all groups take from the first, as the state of the whole optimizer needs."""

    extra_options: ClassVar[Mapping[str, Any]] = {}
    """Keyword options, with their defaults, that a group holds only when they are set."""

    foreign_options: ClassVar[Mapping[str, str]] = {}
    """Other libraries' options that would change the maths, each with what to use instead."""

    self_checked: ClassVar[tuple[str, ...]] = ()
    """Options that may have another type than their default. `check_group` must check them."""

    wide_state: ClassVar[tuple[str, ...]] = ()
    """Tensors to keep in float32 for 16-bit parameters, and numbers to keep in float64."""

    exact_state: ClassVar[tuple[str, ...]] = ()
    """Tensors that `state_dtype` must not make less exact than their parameter."""

    flat_in_checkpoints: ClassVar[tuple[str, ...]] = ()
    """Tensors that another library keeps flattened. State dicts have them so, unless sharded."""

    repaired_keys: ClassVar[tuple[str, ...]] = ()
    """Keys of a group or of a parameter's state that `repair_group` adds to some checkpoints."""

    start_markers: ClassVar[tuple[str, ...]] = ()
    """Counts that only mark the first step, so that a CUDA graph need not advance them."""

    divides_by_state: ClassVar[bool] = True
    """Whether state that underflows to zero gives a huge step, so that float16 is refused."""

    first_moment: ClassVar[str | None] = None
    """The name of the average of the gradient, for `state_bits` to store."""

    second_moment: ClassVar[str | None] = None
    """The same for the average of its square."""

    too_fine_for_8_bits: ClassVar[tuple[str, ...]] = ()
    """Flags under which `state_bits` is refused."""

    def second_moment_decay(self, hyper: Hyper) -> Operand:
        """The factor by which the second moment shrinks in a step without a gradient.

        It is `betas[1]` unless a rule says otherwise.
        """
        decay: Operand = hyper.betas[1]
        return decay

    def init(self, param: Value, hyper: Hyper) -> NewState:
        """A parameter's state before its first step: tensors, floats and integer counters."""
        return {}

    def init_group(self, options: Mapping[str, Any]) -> Mapping[str, float]:
        """Numbers that the parameters of a group share, before the first step.

        They are entries of the group, and `update` gets and returns them with the other state.
        """
        return {}

    def init_optimizer(self, options: Mapping[str, Any]) -> Mapping[str, float]:
        """The same for numbers that all parameters share. Each group shows a copy."""
        return {}

    def update(
        self, param: Value, grad: Value, state: State, hyper: Hyper
    ) -> tuple[Value, NewState]:
        """The parameter and its state after one step."""
        raise NotImplementedError(f"{type(self).__name__} must define update()")

    def check_options(self, options: Mapping[str, Any]) -> None:
        """Raise for a value out of range, in the constructor or in a checkpoint."""

    def check_group(self, group: Mapping[str, Any]) -> None:
        """Raise if `update` cannot take this group, with its parameters."""

    def check_step(self, group: Mapping[str, Any]) -> None:
        """Raise if no step may be taken while the group's flags are like this."""

    def sparse_update(self, group: Mapping[str, Any]) -> Literal["rows", "dense"] | None:
        """How a sparse gradient is applied: to its own rows, as a dense one, or not at all.

        "rows" is right only if a zero gradient changes nothing.
        """
        return None

    def repair_group(self, group: dict[str, Any], states: list[dict[str, Any]]) -> None:
        """Mend a saved group and the states of its parameters, in place, before they are loaded."""

    def repair(self, state: dict[str, Any], expected: Mapping[str, object]) -> None:
        """Add or remove entries of a state that is valid for torch but not for `update`."""
