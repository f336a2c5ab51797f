"""The interface that every optimizer's maths is written against."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, TypeAlias

from xla_optim.ir.graph import Operand, Value
from xla_optim.ir.settings import Marker

State: TypeAlias = Mapping[str, Value]
NewState: TypeAlias = Mapping[str, Operand]


class Hyper:
    """A parameter group's options, as attributes.

    Numbers are run-time values. Booleans, strings, None and the options in the rule's `static`
    are plain Python objects.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._untraceable = [key for key, x in options.items() if x is Marker.UNTRACEABLE]
        self.__dict__.update({key: x for key, x in options.items() if key not in self._untraceable})

    def __getattr__(self, name: str) -> Any:
        if name in self.__dict__.get("_untraceable", ()):
            raise TypeError(f"Option {name!r} must be a number, a flag or a tuple of those")
        known = ", ".join(sorted(key for key in self.__dict__ if not key.startswith("_")))
        raise AttributeError(f"The optimizer has no option {name!r}. It has: {known}")


class Rule:
    """One optimizer's update, as a pure function that is traced once and run on any back end."""

    static: ClassVar[tuple[str, ...]] = ()
    """Numeric options that shape the computation, such as a loop count. A change recompiles."""

    # Numeric options that bring state with them. `hyper._uses_<name>` is true once the option has
    # been non-zero, and stays true, so a schedule that passes through zero does not recompile.
    _switches: ClassVar[tuple[str, ...]] = ()

    # Other libraries' options that would change the maths, each with what to use instead.
    _foreign_options: ClassVar[Mapping[str, str]] = {}
    # Whether state that underflows to zero gives a huge step, as a second moment does.
    _divides_by_state: ClassVar[bool] = True

    def init(self, param: Value, hyper: Hyper) -> NewState:
        """A parameter's state before its first step: tensors, floats and integer counters."""
        return {}

    def update(
        self, param: Value, grad: Value, state: State, hyper: Hyper
    ) -> tuple[Value, NewState]:
        """The parameter and its state after one step."""
        raise NotImplementedError(f"{type(self).__name__} must define update()")

    def _check_options(self, options: Mapping[str, Any]) -> None:
        """Raise for a value out of range, in the constructor or in a checkpoint."""

    def _check_group(self, group: Mapping[str, Any]) -> None:
        """Raise if `update` cannot take this group, with its parameters."""

    def _sparse_update(self, group: Mapping[str, Any]) -> Literal["rows", "dense"] | None:
        """How a sparse gradient is applied: to its own rows, as a dense one, or not at all."""
        return None

    def _repair(self, state: dict[str, Any], expected: Mapping[str, object]) -> None:
        """Add or remove entries of a state that is valid for torch but not for `update`."""
