"""The unit of work that back ends run, and the tensors that one step brings to it."""

import functools
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from xla_optim.compat.dtensors import Layout
from xla_optim.compat.tensors import is_plain, walk_together
from xla_optim.ir.program import Program
from xla_optim.ir.settings import Number

_T = TypeVar("_T")


class Traits(NamedTuple):
    """What the choice of a back end needs to know about a parameter, its gradient and its state."""

    plain: bool
    sparse: bool
    dense: bool  # Whether the parameter and its gradient fill their memory in the same order.
    state_follows: bool  # Whether the state does too.
    row_major: bool  # False if the program depends on the shape and the parameter is permuted.
    grad_dtype: torch.dtype

    @classmethod
    def of(
        cls, program: Program, param: Tensor, grad: Tensor | None, entries: Sequence[Any]
    ) -> "Traits":
        state = [entry for entry in entries if entry is not None]
        plain = all(is_plain(x) for x in (param, grad, *state) if x is not None)
        sparse = grad is not None and grad.layout is not torch.strided
        dense = not sparse and (not plain or walk_together(param, grad, ()))
        follows = not (plain and dense) or walk_together(param, None, state)
        row_major = not (plain and dense and program.param.dims) or param.is_contiguous()
        return cls(
            plain, sparse, dense, follows, row_major, (param if grad is None else grad).dtype
        )


@dataclass(eq=False)
class Member:
    """One parameter of a batch."""

    param: Tensor
    group: int
    position: int  # Among all the optimizer's parameters, as in a checkpoint.
    label: str  # How error messages name it.
    draft: dict[str, Any]  # A copy of its state while a plan is made, and empty afterwards.
    # Meanwhile, entries that are stored in another form, and the names that they will have.
    replaced: dict[str, Any] = field(default_factory=dict)
    replacements: tuple[str, ...] = ()
    # For a shard: the index of its first element in the whole tensor, or else those of all.
    start: int = 0
    order: Tensor | None = None

    @property
    def first_index(self) -> int:
        """Where its elements' indices start, so that each parameter gets its own noise."""
        return self.position * 0x9E3779B1 % 2**30 + self.start

    def indices(self, offset: int = 0, like: Tensor | None = None) -> int | Tensor:
        """The index of its first element or, if they do not count up from that, of each.

        With `like`, it is for a piece that starts at `offset`.
        """
        if self.order is None:
            return self.first_index + offset
        like = self.order if like is None else like
        return (
            self.order.view(-1)[offset : offset + like.numel()].view(like.shape) + self.first_index
        )


@dataclass(eq=False)
class Batch:
    """Parameters of one device and dtype that run one program, and share no memory.

    They may come from several groups, if those differ only in their numbers.
    """

    program: Program
    device: torch.device
    dtype: torch.dtype
    state_dtypes: dict[str, torch.dtype]
    traits: Traits
    is_repeat: bool = False  # Its parameters are listed twice, and totals have counted them.
    layout: Layout | None = None  # For DTensors that are stepped through their shards.
    state_sharding: Any = None  # From `Platform.sharding_over`.
    backend: str = ""
    reason: str = ""
    members: list[Member] = field(default_factory=list)

    @property
    def may_skip_members(self) -> bool:
        """Whether its runner can leave out members that have no gradient in some step."""
        is_ordinary = self.traits.plain and self.traits.dense and self.layout is None
        is_recorded = self.program.options.get("differentiable")
        return is_ordinary and not is_recorded and self.device.type in ("cpu", "cuda")

    @functools.cached_property
    def positions(self) -> list[int]:
        return [member.position for member in self.members]

    @functools.cached_property
    def groups(self) -> list[int]:
        """Each once, in the order of the members."""
        return list(dict.fromkeys(member.group for member in self.members))


# The numbers that hold for a whole step, by name: a scaler's `found_inf`, the gradient norm, ...
GlobalNumbers: TypeAlias = Mapping[str, Tensor]


class Operands(NamedTuple):
    """One batch's share of a step."""

    grads: list[Tensor]
    state: Mapping[str, list[Tensor]]  # For each name in the state, every member's entry.
    numbers: Sequence[Sequence[Number]]  # By `Member.group`.
    present: list[bool] | None = None  # Which members have a gradient, unless all have.

    def only_present(self, column: Iterable[_T]) -> list[_T]:
        return list(column if self.present is None else itertools.compress(column, self.present))


class Step(NamedTuple):
    """What one call of `step()` finds in the optimizer.

    Plans keep none of it, so what a user drops is freed at once, and what a user puts in is what
    gets updated.
    """

    grads: Sequence[Any]  # By `Member.position`, with None for a parameter that has none.
    states: Sequence[Any]  # Likewise.
    numbers: Sequence[Sequence[Number]]  # The values of the options, by `Member.group`.
    given: GlobalNumbers  # What the caller supplies: a scaler's `found_inf` and `grad_scale`.
    absent: frozenset[int] = frozenset()  # Positions whose entry in `grads` must not be read.

    def operands(self, batch: Batch) -> Operands:
        states = list(map(self.states.__getitem__, batch.positions))
        columns = {
            key: list(map(operator.itemgetter(key), states)) for key in batch.program.initial
        }
        grads = list(map(self.grads.__getitem__, batch.positions))
        if not self.absent or self.absent.isdisjoint(batch.positions):
            return Operands(grads, columns, self.numbers)
        present = [position not in self.absent for position in batch.positions]
        return Operands(grads, columns, self.numbers, present)
