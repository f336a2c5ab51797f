"""The unit of work that back ends and the state store share."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from xla_optim.state.packs import resolve
from xla_optim.tracing.program import Program


@dataclass(eq=False)
class Member:
    """One parameter, with its state as stored: each value is a tensor or a row of a pack."""

    param: Tensor
    position: int  # Among all the optimizer's parameters, as in a checkpoint.
    label: str  # How error messages name it.
    state: dict[str, Any]

    @property
    def first_index(self) -> int:
        """Where its elements' indices start, so that each parameter gets its own noise."""
        return self.position * 0x9E3779B1 % 2**30


@dataclass(eq=False)
class Batch:
    """Parameters of one group, device and dtype that run one program."""

    group: int
    program: Program
    device: torch.device
    dtype: torch.dtype
    backend: str
    reason: str
    members: list[Member] = field(default_factory=list)

    def tensors(self, member: Member) -> list[Tensor]:
        """What the program's outputs replace: the parameter, then its state."""
        return [member.param, *(resolve(member.state[key]) for key in self.program.tensors)]
