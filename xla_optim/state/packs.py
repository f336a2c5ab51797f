"""State entries of several parameters stacked in one tensor, so that a step handles fewer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from xla_optim import xla_runtime
from xla_optim.tensors import is_xla, storage_id

# Packing trades a device copy for host time, which only pays for small tensors.
PACKED_ELEMENTS = 2**14
# Up to here, as for biases and norms, the copy costs next to nothing.
SHORT_ROW_ELEMENTS = 2**10

_on_xla: "WeakValueDictionary[int, Pack]" = WeakValueDictionary()


def rows_per_pack(shape: Sequence[int]) -> int:
    """XLA compiles equal kernels once, so several short packs compile faster than one long one."""
    elements = math.prod(shape)
    return 32 if elements <= SHORT_ROW_ELEMENTS else 8 if elements <= PACKED_ELEMENTS else 1


class Pack:
    def __init__(self, tensor: Tensor, *, holds_scalars: bool, uniform: bool = False) -> None:
        self.tensor, self.holds_scalars, self.size = tensor, holds_scalars, len(tensor)
        self._views: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._lent: dict[int, Tensor] = {}  # The views handed out since the last step.
        self._fetched = False
        self.set_uniform(uniform)
        if is_xla(tensor):
            _on_xla[storage_id(tensor)] = self

    @property
    def uniform(self) -> bool:
        """Whether all rows are known to be equal, without reading them from the device."""
        return self._uniform_at is not None and self._uniform_at == self._stamp()

    def set_uniform(self, uniform: bool) -> None:
        self._uniform_at = self._stamp() if uniform else None

    def row(self, index: int) -> Tensor:
        """A view, which edits the pack and sees its later updates."""
        if not is_xla(self.tensor):
            self.set_uniform(False)  # An edit through `.data` would leave no trace.
        elif not self._fetched and not xla_runtime.is_pending([self.tensor]):
            self._fetch_rows()
        return self._lend(index)

    def is_row(self, index: int, value: object) -> bool:
        return value is not None and self._views.get(index) is value

    def collect(self) -> None:
        """Take back the views that were handed out, with whatever `view.data = x` put in them."""
        if not self._lent:
            return
        for index, view in list(self._lent.items()):
            if storage_id(view) != storage_id(self.tensor):
                with torch.no_grad():
                    self.tensor[index].copy_(view)
                del self._views[index]
            del self._lent[index]
        self._fetched = False

    def widen(self) -> None:
        if self.tensor.dtype is not torch.float64:
            self.tensor = self.tensor.double()
            self._views.clear()

    def _fetch_rows(self) -> None:
        """Gives all the views their values through the host, which compiles nothing.

        A view is otherwise a pending slice, which compiles when it is read, and changes the
        training graph while it is alive.
        """
        self._fetched = True
        for index, value in enumerate(xla_runtime.download([self.tensor])[0]):
            xla_runtime.supply_value(self._lend(index), value)

    def _lend(self, index: int) -> Tensor:
        view = self._views.get(index)
        if view is None:
            view = self._views[index] = self.tensor[index]
        self._lent[index] = view
        return view

    def _stamp(self) -> int:
        """Changes with every edit."""
        tensor = self.tensor
        on_xla = is_xla(tensor) and xla_runtime.is_functional(tensor)
        return xla_runtime.tensor_id(tensor) if on_xla else tensor._version


@dataclass(frozen=True, eq=False)
class Row:
    pack: Pack
    index: int


def resolve(slot: Any) -> Any:
    return slot.pack.row(slot.index) if type(slot) is Row else slot


def compute_rows(packs: list[Pack]) -> None:
    """Gives all the views of XLA packs their values with one small program, and reads nothing."""
    views = [pack._lend(index) for pack in packs for index in range(pack.size)]
    if views and xla_runtime.is_pending(views):
        xla_runtime.compute(views)
    for pack in packs:
        pack._fetched = True


def reclaim(slot: Any) -> Any:
    """For a view of an XLA pack that a user put into the state: its row, or else a CPU copy.

    As an entry of its own it would be overwritten whenever its pack is.
    """
    if not (isinstance(slot, Tensor) and is_xla(slot)):
        return slot
    pack = _on_xla.get(storage_id(slot))
    if pack is None:
        return slot
    rows = [Row(pack, index) for index in range(pack.size) if pack.is_row(index, slot)]
    return rows[0] if rows else slot.cpu()
