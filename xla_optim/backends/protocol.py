"""What every back end offers a plan."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor

from xla_optim.backends.batch import Batch, GlobalNumbers, Member, Step
from xla_optim.ir.graph import Total

PartialTotals = list[tuple[Total, Tensor]]
_Bound = TypeVar("_Bound")


class Runner(abc.ABC, Generic[_Bound]):
    """Updates a fixed set of parameters, step after step."""

    differentiable = False

    @abc.abstractmethod
    def bind(self, step: Step) -> _Bound | None:
        """Picks its tensors out of the step, and changes nothing.

        It returns None if one is no longer what it was planned for, as after `model.half()`.
        """

    @abc.abstractmethod
    def measure(self, bound: _Bound, global_numbers: GlobalNumbers, depth: int) -> PartialTotals:
        """Its share of the totals that wait for `depth` others. It writes nothing."""

    @abc.abstractmethod
    def update(self, bound: _Bound, global_numbers: GlobalNumbers) -> list[Any]:
        """Writes the new parameters and state. It returns the work that is left for Dynamo."""


def commit_whole(commit: Callable[[], None]) -> None:
    """Repeats a commit that Ctrl-C interrupts, because half of one would leave state behind."""
    try:
        commit()
    except BaseException:
        commit()
        raise


class Backend(abc.ABC):
    """One way to run programs."""

    name: ClassVar[str]

    @abc.abstractmethod
    def obstacle(self, batch: Batch) -> str | None:
        """Why it does not take this batch, or None if it does. Asking builds nothing."""

    def place(self, batch: Batch, members: Sequence[Member]) -> None:  # noqa: B027
        """Lays out the drafts that are not on the device yet, if it has a layout of its own."""

    @abc.abstractmethod
    def runners(
        self, batches: Sequence[Batch], step: Step, *, compiling: bool
    ) -> list[Runner[Any]]:
        """For placed batches that share no memory."""
