"""Builds and calls the C++ loops for a program."""

import array
import ctypes
import functools
import math
import platform
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from xla_optim import build_cache
from xla_optim.backends.fused import cpp_source
from xla_optim.backends.fused.loops import Loop, Nest
from xla_optim.backends.fused.memory import survive_forks
from xla_optim.backends.fused.tiles import Array, Grid, Tables, Tile

_IS_X86 = platform.machine() in ("x86_64", "AMD64")
# Without fused multiply-adds, an element's result does not depend on its place in a vector.
_FLAGS = (
    *("-std=c++17", "-O3", "-fopenmp", "-fwrapv"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
    *(("-march=native", "-mprefer-vector-width=512") if _IS_X86 else ("-mcpu=native",)),
)
_TILE_ELEMENTS = 2**16
_TILE_OVERHEAD = 200  # Starting a tile costs as much as this many elements.
# A sum down the columns keeps a partial row for each tile, so tiles must not be too flat.
_TILE_ROWS = 64
# Below this many elements for each thread, waking a thread costs more than it saves.
_ELEMENTS_PER_THREAD = 2**14


class Launcher:
    def __init__(self, nests: tuple[Nest, ...], tables: Tables) -> None:
        """It runs the phase that `tables` describes. All of `nests` are built as one library."""
        self._run = getattr(load(cpp_source.generate(nests)), f"phase{nests.index(tables.nest)}")
        self._run.argtypes, self._run.restype = [*[ctypes.c_void_p] * 4, ctypes.c_int], None
        self._tables, shapes = tables, tables.shapes
        self._most_threads = sum(map(math.prod, shapes)) // _ELEMENTS_PER_THREAD + 1
        if self._most_threads > 1:
            survive_forks()
        self._work = list(map(_work_before, self._tables.grids))
        grids = [
            [*(y.ctypes.data for y in (x.owners, x.extents, work)), len(x.owners), *x.tile]
            for x, work in zip(self._tables.grids, self._work, strict=True)
        ]
        # As the header's `Job` and `Grid` are laid out.
        self._grids = np.array(grids, dtype=np.int64)
        pointers = [x.ctypes.data for x in (self._grids, self._tables.slots)]
        self._job = array.array("q", [len(shapes), *pointers])

    def __call__(self, grads: list[int], table: Tensor) -> list[Tensor]:
        """Returns each tensor's share of the phase's totals."""
        addresses = array.array("q", grads)
        scratch = self._tables.new_scratch(grads) if self._tables.nest.scratch else table
        self._run(
            self._job.buffer_info()[0],
            addresses.buffer_info()[0],
            table.data_ptr(),
            scratch.data_ptr(),
            min(torch.get_num_threads(), self._most_threads),
        )
        return self._tables.totals(scratch)


def _work_before(grid: Grid) -> Array:
    """The running cost of the tiles, by which threads take equal shares."""
    elements, tiles = grid.extents[grid.owners, 1:].prod(1), np.bincount(grid.owners)[grid.owners]
    return np.concatenate([[0], np.cumsum(elements // tiles + _TILE_OVERHEAD)])


def tile_for(loop: Loop, sizes: Sequence[int]) -> Tile:
    if loop.rank == 1:
        return 1, 1, _TILE_ELEMENTS
    _, rows, columns = (max(size, 1) for size in sizes)
    columns = min(columns, _TILE_ELEMENTS // 16)
    rows = min(rows, max(_TILE_ROWS, _TILE_ELEMENTS // columns))
    return max(1, _TILE_ELEMENTS // (rows * columns)), rows, columns


@functools.lru_cache(maxsize=256)
def load(text: str) -> ctypes.CDLL:
    header = (build_cache.native_sources() / "update_kernel.h").read_text()
    return build_cache.load_library("update", header + text, _FLAGS, key=[_cpu_features()])


@functools.cache
def _cpu_features() -> str:
    """Part of the cache key: the binary is tuned to this CPU, and home folders are shared."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return f"{platform.node()} {platform.processor()}"
    return "\n".join(sorted({x for x in lines if x.startswith(("flags", "Features", "CPU part"))}))
