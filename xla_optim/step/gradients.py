"""Turns the parameters' gradients into those that a plan takes."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xla_optim import options
from xla_optim.compat.tensors import listed_indices
from xla_optim.step.groups import Groups, Recipe, entries
from xla_optim.step.plan import Plan

# After so many steps in a row without the same gradients, their parameters leave the plan.
_PATIENCE = 16


class DenseCopies:
    """Keeps a dense tensor for each sparse gradient whose update touches every row anyway.

    Rewriting its few rows costs far less than making a new one.
    """

    def __init__(self) -> None:
        self._kept: dict[int, tuple[Tensor, tuple[Tensor, ...]]] = {}  # With their rows in use.

    def substitute(self, grads: list[Any], groups: Groups, recipes: Sequence[Recipe]) -> None:
        if not any(grad is not None and grad.is_sparse for grad in grads):
            return
        for entry in entries(groups):
            grad, group, recipe = grads[entry.position], groups[entry.group], recipes[entry.group]
            if grad is None or not grad.is_sparse or not (grad.is_cpu or grad.is_cuda):
                continue
            kind = recipe.rule.sparse_update(group)
            is_dense = kind == "dense" or (kind and recipe.opted_in)
            if is_dense and type(grad) is Tensor and not options.get(group, "differentiable"):
                grads[entry.position] = self._filled(entry.position, grad)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _filled(self, position: int, grad: Tensor) -> Tensor:
        dense, used = self._kept.pop(position, (None, ()))
        if dense is None or _form(dense) != _form(grad):
            dense = torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
        else:
            dense[used] = 0
        self._kept[position] = dense, tuple(listed_indices(grad).clone())
        return dense.add_(grad)


_form = operator.attrgetter("shape", "dtype", "device")


class Absences:
    """Lets one plan serve steps in which some of its parameters have no gradient, as experts do.

    Each gets a blank: a tensor that looks like its gradient did, has no memory and is never read.
    """

    def __init__(self) -> None:
        self._forms: dict[int, tuple[Any, ...]] = {}
        self._blanks: dict[int, Tensor] = {}
        self._latest: frozenset[int] = frozenset()
        self._streak = 0
        self.stateful: set[int] = set()  # The positions that had state.

    def note(self, plan: Plan, grads: Sequence[Any]) -> None:
        """Remembers the gradients of those of a new plan's parameters that can be left out."""
        batches = [batch for batch in plan.batches if batch.may_skip_members]
        found = {position: grads[position] for batch in batches for position in batch.positions}
        self._forms = {i: (x.shape, x.stride(), x.dtype, x.device) for i, x in found.items()}
        self.stateful = {i for batch in batches if batch.program.initial for i in batch.positions}
        self._blanks = {}

    def fill(self, grads: list[Any]) -> frozenset[int]:
        """Puts in the blanks, and returns their positions."""
        absent = frozenset([position for position in self._forms if grads[position] is None])
        self._streak = self._streak + 1 if absent == self._latest else 0
        self._latest = absent
        if self._streak >= _PATIENCE or len(absent) == len(self._forms):
            return frozenset()
        for position in absent:
            if position not in self._blanks:
                self._blanks[position] = _blank(*self._forms[position])
            grads[position] = self._blanks[position]
        return absent


@torch.inference_mode(False)
def _blank(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, device: Any) -> Tensor:
    blank = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    blank.untyped_storage().resize_(0)
    return blank
