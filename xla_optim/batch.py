"""The unit of work that back ends run, and the tensors that one step brings to it."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from xla_optim.tracing.program import Program
from xla_optim.tracing.settings import Number


@dataclass(eq=False)
class Member:
    """One parameter of a batch."""

    param: Tensor
    position: int  # Among all the optimizer's parameters, as in a checkpoint.
    label: str  # How error messages name it.
    draft: dict[str, Any]  # A copy of its state while a plan is made, and empty afterwards.

    @property
    def first_index(self) -> int:
        """Where its elements' indices start, so that each parameter gets its own noise."""
        return self.position * 0x9E3779B1 % 2**30


@dataclass(eq=False)
class Batch:
    """Parameters of one group, device and dtype that run one program, and share no memory."""

    group: int
    program: Program
    device: torch.device
    dtype: torch.dtype
    state_dtypes: dict[str, torch.dtype]
    backend: str = ""
    reason: str = ""
    members: list[Member] = field(default_factory=list)

    @functools.cached_property
    def positions(self) -> list[int]:
        return [member.position for member in self.members]


class Step:
    """One step's gradients, state and numbers. Plans keep none of them, so what a user drops is
    freed at once, and what a user puts in is what gets updated.
    """

    def __init__(self, grads: Sequence[Any], states: Sequence[Any]) -> None:
        self.all_grads, self.states = grads, states  # By `Member.position`.
        self.numbers: Sequence[Sequence[Number]] = ()  # By `Batch.group`.
        self.found: dict[object, Any] = {}  # What each runner's `fits` has worked out.
        self._columns: dict[tuple[Batch, str | None], list[Tensor]] = {}

    def grads(self, batch: Batch) -> list[Tensor]:
        if (batch, None) not in self._columns:
            self._columns[batch, None] = list(map(self.all_grads.__getitem__, batch.positions))
        return self._columns[batch, None]

    def entries(self, batch: Batch, key: str) -> list[Tensor]:
        """Each member's state of this name."""
        if (batch, key) not in self._columns:
            states = map(self.states.__getitem__, batch.positions)
            self._columns[batch, key] = list(map(operator.itemgetter(key), states))
        return self._columns[batch, key]
