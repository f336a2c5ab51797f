"""Completes totals over the ranks, with one collective for each mesh."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xla_optim.backends.protocol import PartialTotals
from xla_optim.compat import dtensors
from xla_optim.ir.graph import Total
from xla_optim.ir.primitives import Combine


class Share(NamedTuple):
    """This rank's part of a total, from tensors that these dimensions of a mesh cut."""

    total: Total
    value: Tensor
    mesh: Any
    mesh_dims: tuple[int, ...]


def completed(shares: Iterable[Share]) -> PartialTotals:
    """Each total over each mesh."""
    by_mesh: dict[Any, list[Share]] = defaultdict(list)
    for share in shares:
        by_mesh[share.mesh].append(share)
    return [found for mesh, own in by_mesh.items() for found in _over(mesh, own)]


def _over(mesh: Any, shares: list[Share]) -> PartialTotals:
    dims, place = sorted({dim for x in shares for dim in x.mesh_dims}), mesh.get_coordinate()
    if not dims:
        return [(x.total, x.value) for x in shares]
    rank = sum(place[dim] * math.prod(map(mesh.size, dims[:i])) for i, dim in enumerate(dims))
    # A column for each rank lets a sum carry largest values too, and every rank add up alike.
    totals, first = sorted({x.total for x in shares}, key=lambda x: x.name), shares[0].value
    table = first.new_zeros(len(totals), math.prod(map(mesh.size, dims)), dtype=torch.float64)
    for total, value, _, cutting in shares:
        if not any(place[dim] for dim in dims if dim not in cutting):  # Replicas count once.
            cell = table[totals.index(total), rank]
            _JOIN[total.combine](cell, value.to(cell), out=cell)
    dtensors.all_reduce(table, mesh, dims)
    is_wide = any(x.value.dtype is torch.float64 for x in shares)
    dtype = torch.float64 if is_wide else torch.float32
    return [(x, _joined(x.combine, row, dtype)) for x, row in zip(totals, table, strict=True)]


_JOIN: dict[Combine, Any] = {
    Combine.SUM: torch.add,
    Combine.NORM: torch.hypot,
    Combine.LARGEST: torch.maximum,
}


def _joined(combine: Combine, row: Tensor, dtype: torch.dtype) -> Tensor:
    if combine is not Combine.NORM:
        return (row.sum() if combine is Combine.SUM else row.max()).to(dtype)
    norm = row.norm()  # It must be finite if all elements are.
    return torch.where(norm.isinf(), norm, norm.clamp(max=torch.finfo(dtype).max)).to(dtype)
