"""`optimizer.state`: torch's dictionaries, over values that may be rows of a shared tensor."""

from collections import defaultdict
from collections.abc import Callable, ItemsView, Iterator, Mapping, MutableMapping, ValuesView
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from xla_optim import xla_runtime
from xla_optim.tensors import is_xla


class Pack:
    """One state entry of several parameters, stacked, so that a step handles one tensor."""

    def __init__(self, tensor: Tensor, *, holds_scalars: bool, uniform: bool = False) -> None:
        self.tensor, self.holds_scalars = tensor, holds_scalars
        self.size = len(tensor)
        self._views: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._fetched: list[Tensor] = []
        self.set_uniform(uniform)

    @property
    def uniform(self) -> bool:
        """Whether all rows are known to be equal, without reading them from the device."""
        return self._uniform_at == self.tensor._version

    def set_uniform(self, uniform: bool) -> None:
        self._uniform_at = self.tensor._version if uniform else None

    def row(self, index: int) -> Tensor:
        """A view, which edits the pack and sees its later updates."""
        if is_xla(self.tensor) and not self._fetched and not xla_runtime.is_pending([self.tensor]):
            Pack.fetch_rows([self])
        return self._view(index)

    def is_row(self, index: int, value: object) -> bool:
        return value is not None and self._views.get(index) is value

    @staticmethod
    def fetch_rows(packs: "list[Pack]") -> None:
        """Give the views of XLA packs their values, in one read.

        A view is otherwise a pending slice, which compiles when it is read, and changes the
        training graph while it is alive.
        """
        for pack, values in zip(
            packs, xla_runtime.download([p.tensor for p in packs]), strict=True
        ):
            pack._fetched = [pack._view(index) for index in range(pack.size)]
            for view, value in zip(pack._fetched, values, strict=True):
                xla_runtime.supply_value(view, value)

    def release_rows(self) -> None:
        """The pack is about to change."""
        self._fetched = []

    def _view(self, index: int) -> Tensor:
        view = self._views.get(index)
        if view is None:
            view = self._views[index] = self.tensor[index]
        return view

    def widen(self) -> None:
        if self.tensor.dtype is not torch.float64:
            self.tensor = self.tensor.double()
            self._views.clear()


@dataclass(frozen=True, eq=False)
class Row:
    pack: Pack
    index: int


def resolve(slot: Any) -> Any:
    return slot.pack.row(slot.index) if type(slot) is Row else slot


class Changes:
    """Counts assignments and deletions. Shared downwards, so the store has no reference cycle."""

    count = 0


def _counted(method: Callable[..., Any]) -> Any:
    def counted(self: "ParamState | StateStore", *args: Any, **kwargs: Any) -> Any:
        self.changes.count += 1
        return method(self, *args, **kwargs)

    return counted


class ParamState(dict[Any, Any]):
    """One parameter's state. Rows become tensors on the way out."""

    __slots__ = ("changes",)

    def __init__(self, changes: Changes, slots: Mapping[Any, Any]) -> None:
        super().__init__(slots)
        self.changes = changes

    def __getitem__(self, key: Any) -> Any:
        return resolve(super().__getitem__(key))

    def __iter__(self) -> Iterator[Any]:
        # Defining this makes `dict(state)` and `**state` go through `__getitem__`.
        return super().__iter__()

    def items(self) -> Any:
        return ItemsView(self)

    def values(self) -> Any:
        return ValuesView(self)

    def copy(self) -> dict[Any, Any]:
        return dict(self.items())

    def __reduce__(self) -> Any:
        return dict, (), None, None, iter(self.items())

    def __eq__(self, other: object) -> bool:
        return self.copy() == (other.copy() if isinstance(other, ParamState) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return repr(self.copy())

    def get(self, key: Any, default: Any = None) -> Any:
        return resolve(super().get(key, default))

    def pop(self, *args: Any) -> Any:
        self.changes.count += 1
        return resolve(super().pop(*args))

    def popitem(self) -> tuple[Any, Any]:
        self.changes.count += 1
        key, slot = super().popitem()
        return key, resolve(slot)

    def __setitem__(self, key: Any, value: Any) -> None:
        # `state[key] = state[key].to(device)` usually puts back what it took out.
        slot = super().get(key)
        if not (isinstance(slot, Row) and slot.pack.is_row(slot.index, value)):
            self.changes.count += 1
            super().__setitem__(key, value)

    setdefault: Any = MutableMapping.setdefault
    __delitem__ = _counted(dict.__delitem__)
    __ior__ = _counted(dict.__ior__)
    clear = _counted(dict.clear)
    update: Any = MutableMapping.update


def slots(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """A copy of one parameter's state in which rows stay rows."""
    return dict(dict.items(state)) if isinstance(state, ParamState) else dict(state)


class StateStore(defaultdict[Any, Any]):
    def __init__(self, states: Mapping[Any, Any]) -> None:
        super().__init__(dict, states)
        self.changes = Changes()

    def __missing__(self, param: Any) -> ParamState:
        return dict.setdefault(self, param, ParamState(self.changes, {}))  # type: ignore[no-any-return]

    def write(self, param: Tensor, new_slots: Mapping[Any, Any]) -> None:
        """Replace a parameter's state, in the dictionary that users may already hold."""
        state = self.get(param)
        if isinstance(state, ParamState) and state.changes is self.changes:
            state.clear()
            state.update(new_slots)
        elif new_slots or state is not None:
            self[param] = ParamState(self.changes, new_slots)

    def copy(self) -> Any:
        return defaultdict(dict, self)

    __copy__ = copy

    def __reduce__(self) -> Any:
        return defaultdict, (dict,), None, None, iter(self.items())

    __setitem__ = _counted(dict.__setitem__)
    __delitem__ = _counted(dict.__delitem__)
    __ior__ = _counted(dict.__ior__)
    clear = _counted(dict.clear)
    update = _counted(dict.update)
    pop = _counted(dict.pop)
    popitem = _counted(dict.popitem)
    setdefault = _counted(dict.setdefault)
