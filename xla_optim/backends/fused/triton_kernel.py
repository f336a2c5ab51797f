"""Launches the Triton kernels for a program."""

import contextlib
import functools
import hashlib
import importlib.util
import linecache
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xla_optim.backends.fused import triton_source
from xla_optim.backends.fused.loops import Loop, Nest
from xla_optim.backends.fused.tiles import Tables, Tile, sizes_of
from xla_optim.backends.platforms import platform_of

BLOCK = 1024
ADDRESSES_PER_LAUNCH = 64

_TILE_COLUMNS = 64


def is_available() -> bool:
    return importlib.util.find_spec("triton") is not None


class Launcher:
    def __init__(self, nests: tuple[Nest, ...], tables: Tables) -> None:
        self._tables, self._device, self._nest = tables, tables.device, tables.nest
        self._kernels = load(triton_source.generate(tables.nest))
        self._slots = torch.from_numpy(tables.slots).to(self._device)
        self._grids = [
            [torch.from_numpy(x).to(self._device) for x in (grid.owners, grid.extents)]
            for grid in tables.grids
        ]
        self._shape = tables.shapes[0]  # Read only by programs that are traced for one shape.
        self._last_grads: tuple[list[int], Tensor] | None = None

    def __call__(self, grads: list[int], table: Tensor) -> list[Tensor]:
        """Returns each tensor's share of the phase's totals."""
        on_gpu = self._device.type == "cuda"
        with torch.cuda.device(self._device) if on_gpu else contextlib.nullcontext():
            if platform_of(self._device).is_capturing(self._device):
                addresses = self._write_addresses(grads)
            else:
                if self._last_grads is None or self._last_grads[0] != grads:
                    sent = torch.from_numpy(np.array(grads, dtype=np.int64))
                    self._last_grads = grads, sent.to(self._device, non_blocking=True)
                addresses = self._last_grads[1]
            scratch = self._tables.new_scratch(grads)
            for number in range(len(self._nest.loops)):
                self._run_loop(number, addresses, table, scratch)
        return self._tables.totals(scratch)

    def _run_loop(self, number: int, grads: Tensor, table: Tensor, scratch: Tensor) -> None:
        (owners, extents), tile = self._grids[number], self._tables.grids[number].tile
        if len(owners):
            kernel = self._kernels[f"loop{number}"][(len(owners),)]
            kernel(owners, extents, self._slots, grads, table, scratch, *tile)
        for place, reduction in enumerate(self._nest.loops[number].reductions):
            kept = reduction.result.axes
            at_once = _TILE_COLUMNS if kept else 1
            if blocks := -(-math.prod(self._shape[axis] for axis in kept) // at_once):
                kernel = self._kernels[f"fold{number}_{place}"][(blocks, len(self._tables.shapes))]
                kernel(extents, self._slots, scratch, *tile, at_once, BLOCK // at_once)

    def _write_addresses(self, addresses: list[int]) -> Tensor:
        """Sends them as a kernel's arguments, because a CUDA graph cannot copy from the host."""
        padded = addresses + [0] * (-len(addresses) % ADDRESSES_PER_LAUNCH)
        written = torch.empty(len(padded), dtype=torch.int64, device=self._device)
        for start in range(0, len(padded), ADDRESSES_PER_LAUNCH):
            address_writer()[(1,)](written[start:], *padded[start : start + ADDRESSES_PER_LAUNCH])
        return written


def build_key(nests: Sequence[Nest], shape: Sequence[int]) -> object:
    """Equal where the same compiled kernels run. Triton builds anew for each size of tile."""
    loops = [loop for nest in nests for loop in nest.loops]
    tiles = (tile_for(loop, sizes_of([shape], loop.merged)[0].tolist()) for loop in loops)
    return tuple(map(triton_source.generate, nests)), tuple(tiles)


def tile_for(loop: Loop, sizes: Sequence[int]) -> Tile:
    if loop.rank == 1:
        return 1, 1, BLOCK
    _, rows, columns = (1 << (max(size, 1) - 1).bit_length() for size in sizes)
    columns = min(columns, _TILE_COLUMNS)
    rows = BLOCK // columns if loop.rank == 2 else min(rows, BLOCK // columns)
    return BLOCK // (rows * columns), rows, columns


@functools.cache
def address_writer() -> Any:
    names = [f"a{i}" for i in range(ADDRESSES_PER_LAUNCH)]
    lines = [
        f"@triton.jit(do_not_specialize={names})",
        f"def write(out, {', '.join(f'{name}: tl.int64' for name in names)}):",
        *(f"    tl.store(out + {i}, {name})" for i, name in enumerate(names)),
    ]
    return load("\n".join(lines) + "\n")["write"]


@functools.lru_cache(maxsize=256)
def load(text: str) -> dict[str, Any]:
    """Triton reads a kernel's source with `inspect`, which looks in the line cache."""
    text = "import triton\nimport triton.language as tl\n" + text
    module = f"xla_optim_kernel_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    filename = f"{module}.py"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"__name__": module}
    exec(compile(text, filename, "exec", dont_inherit=True), namespace)
    return namespace
