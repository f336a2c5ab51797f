"""Copies a chunk's tensors into one, so that any op on them is a single launch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xla_optim.backends.batch import Batch
from xla_optim.backends.in_place import element_orders


class Joined:
    """For an element-wise program, on tensors that fill their memory in the same order."""

    def __init__(self, batch: Batch) -> None:
        params = [member.param for member in batch.members]
        self._device, self._sizes = batch.device, list(map(Tensor.numel, params))
        self._firsts = [member.first_index for member in batch.members]
        self._orders = element_orders(batch.members, batch.program)

    @staticmethod
    def inputs(
        columns: list[list[Tensor]], coefficients: list[Any]
    ) -> tuple[list[list[Tensor]], list[Any]]:
        """Joins each column. A number for each piece is repeated for that piece's elements."""
        sizes = list(map(Tensor.numel, columns[0]))
        return [[torch.cat(list(map(_flat, column)))] for column in columns], [
            [torch.cat(list(map(Tensor.expand, x, sizes)))] if isinstance(x, list) else x
            for x in coefficients
        ]

    def index(self, places: Sequence[int]) -> Tensor:
        sizes = [self._sizes[place] for place in places]
        counting = torch.arange(max(sizes), dtype=torch.int32, device=self._device)
        orders = [
            counting[:size] if (order := self._orders[place]) is None else _flat(order)
            for place, size in zip(places, sizes, strict=True)
        ]
        return torch.cat(torch._foreach_add(orders, [self._firsts[place] for place in places]))

    @staticmethod
    def scatter(result: Tensor, targets: list[Tensor]) -> None:
        parts = result.to(targets[0].dtype).split(list(map(Tensor.numel, targets)))
        torch._foreach_copy_(list(map(_flat, targets)), parts)


def _flat(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,))
