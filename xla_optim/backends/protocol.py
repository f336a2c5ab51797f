"""What every back end offers the engine."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor

from xla_optim.backends.batch import Batch, Member, Step
from xla_optim.ir.graph import Total
from xla_optim.ir.primitives import Op

Partials = list[tuple[Total, Tensor]]


class Runner(abc.ABC):
    """Updates a fixed set of parameters, step after step."""

    differentiable = False

    @abc.abstractmethod
    def fits(self, step: Step) -> bool:
        """False if a tensor has changed under it, as `model.half()` or `p.data = x` does."""

    @abc.abstractmethod
    def measure(self, step: Step, depth: int) -> Partials:
        """Its share of the totals that wait for `depth` others. It writes nothing."""

    @abc.abstractmethod
    def prepare(self, step: Step) -> Any:
        """Does the update's host work, and changes nothing."""

    @abc.abstractmethod
    def launch(self, step: Step, prepared: Any) -> None:
        """Hands the update to the device."""

    @abc.abstractmethod
    def commit(self, step: Step, prepared: Any) -> None:
        """Stores what the launch has not stored. It is safe to repeat."""


class Backend(abc.ABC):
    """One way to run programs."""

    name: ClassVar[str]
    primitives: ClassVar[frozenset[Op]]
    """Those that it spells itself."""
    declines: ClassVar[frozenset[Op]] = frozenset()
    """Those for which it takes no program. It expands the rest."""

    @abc.abstractmethod
    def obstacle(self, batch: Batch) -> str | None:
        """Why it does not take this batch, or None if it does. Asking builds nothing."""

    def place(self, batch: Batch, members: Sequence[Member]) -> None:  # noqa: B027
        """Lays out the drafts that are not on the device yet, if it has a layout of its own."""

    @abc.abstractmethod
    def runners(self, batches: Sequence[Batch], step: Step, *, compiling: bool) -> list[Runner]:
        """For placed batches that share no memory."""
