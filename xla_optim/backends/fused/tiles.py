"""The tables that tell a kernel where a batch's tensors lie, and how they are cut into tiles.

Tiles depend on the shapes alone, so sums do not depend on the number of threads.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from xla_optim.backends.fused.loops import ABSENT, Loop, Memory, Nest

Tile = tuple[int, int, int]
Array = np.ndarray[Any, Any]

_SCRATCH_ALIGNMENT = 32


class Grid(NamedTuple):
    """One loop's tiles."""

    tile: Tile
    owners: Array  # For each tile, its tensor.
    extents: Array  # For each tensor, the number of its first tile and the loop's three sizes.


class Tables:
    def __init__(
        self,
        nest: Nest,
        device: torch.device,
        shapes: Sequence[Sequence[int]],
        slots: Sequence[Sequence[int]],
        tile_for: Callable[[Loop, Sequence[int]], Tile],
    ) -> None:
        """`slots` has a row for each tensor. The offsets into scratch memory are added here."""
        self.nest, self.device, self.shapes = nest, device, shapes
        self.grids: list[Grid] = []
        lengths = {x: sizes_of(shapes, [x.axes])[:, 0] for x in nest.scratch}
        for loop in nest.loops:
            sizes = sizes_of(shapes, loop.merged)
            tile = tile_for(loop, sizes[0].tolist())
            counts = -(-sizes // tile)
            tiles = counts.prod(1)
            owners = np.repeat(np.arange(len(shapes), dtype=np.int32), tiles)
            extents = np.column_stack([np.cumsum(tiles) - tiles, sizes])
            self.grids.append(Grid(tile, owners, extents))
            for x in loop.reductions:
                lengths[x.partials] = np.where(loop.spans(x.partials), sizes, counts).prod(1)
        self._offsets: dict[Memory, Array] = {}
        self._scratch_bytes = 0
        for memory in nest.scratch:
            own = lengths[memory] * memory.dtype.itemsize
            own = _aligned(own) if memory.axes else own  # Totals are read as one vector.
            self._offsets[memory] = self._scratch_bytes + np.cumsum(own) - own
            self._scratch_bytes += int(_aligned(own.sum()))
        self.slots = np.column_stack([np.array(slots, dtype=np.int64), *self._offsets.values()])

    def new_scratch(self, grads: list[int]) -> Tensor:
        """Parameters that are left out must add zeros to the totals."""
        dtype, make = self.nest.dtype, torch.zeros if ABSENT in grads else torch.empty
        return make(self._scratch_bytes // dtype.itemsize, dtype=dtype, device=self.device)

    def totals(self, scratch: Tensor) -> list[Tensor]:
        """For each total, every tensor's share."""
        starts = (int(self._offsets[x][0]) // x.dtype.itemsize for x in self.nest.totals)
        return [scratch[start : start + len(self.shapes)] for start in starts]


def sizes_of(shapes: Sequence[Sequence[int]], merged: Sequence[Sequence[int]]) -> Array:
    rows = [[math.prod(shape[axis] for axis in axes) for axes in merged] for shape in shapes]
    return np.array(rows, dtype=np.int64)


def _aligned(size: Any) -> Any:
    return size + -size % _SCRATCH_ALIGNMENT
