"""`optimizer.state`: torch's dictionaries, over values that may be rows of a shared tensor."""

from collections import defaultdict
from collections.abc import Callable, ItemsView, Iterator, Mapping, MutableMapping, ValuesView
from typing import Any, TypeAlias

from torch import Tensor

from xla_optim.state.packs import Row, resolve

# What has been worked out from the state, and holds its tensors. Any assignment or deletion
# empties it. Shared downwards, so that the store has no reference cycle.
Derived: TypeAlias = dict[object, Any]


def _invalidating(method: Callable[..., Any]) -> Any:
    def invalidating(self: "ParamState | StateStore", *args: Any, **kwargs: Any) -> Any:
        self.derived.clear()
        return method(self, *args, **kwargs)

    return invalidating


class ParamState(dict[Any, Any]):
    """One parameter's state. Rows become tensors on the way out."""

    __slots__ = ("derived",)

    def __init__(self, derived: Derived, slots: Mapping[Any, Any]) -> None:
        super().__init__(slots)
        self.derived = derived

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
        self.derived.clear()
        return resolve(super().pop(*args))

    def popitem(self) -> tuple[Any, Any]:
        self.derived.clear()
        key, slot = super().popitem()
        return key, resolve(slot)

    def __setitem__(self, key: Any, value: Any) -> None:
        # `state[key] = state[key].to(device)` usually puts back what it took out.
        slot = super().get(key)
        if not (isinstance(slot, Row) and slot.pack.is_row(slot.index, value)):
            self.derived.clear()
            super().__setitem__(key, value)

    setdefault: Any = MutableMapping.setdefault
    __delitem__ = _invalidating(dict.__delitem__)
    __ior__ = _invalidating(dict.__ior__)
    clear = _invalidating(dict.clear)
    update: Any = MutableMapping.update


def slots(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """A copy of one parameter's state in which rows stay rows."""
    return dict(dict.items(state)) if isinstance(state, ParamState) else dict(state)


class StateStore(defaultdict[Any, Any]):
    def __init__(self, states: Mapping[Any, Any]) -> None:
        super().__init__(dict, states)
        self.derived: Derived = {}

    def __missing__(self, param: Any) -> ParamState:
        return dict.setdefault(self, param, ParamState(self.derived, {}))  # type: ignore[no-any-return]

    def write(self, param: Tensor, new_slots: Mapping[Any, Any]) -> None:
        """Replace a parameter's state, in the dictionary that users may already hold."""
        state = self.get(param)
        if isinstance(state, ParamState) and state.derived is self.derived:
            state.clear()
            state.update(new_slots)
        elif new_slots or state is not None:
            self[param] = ParamState(self.derived, new_slots)

    def copy(self) -> Any:
        return defaultdict(dict, self)

    __copy__ = copy

    def __reduce__(self) -> Any:
        return defaultdict, (dict,), None, None, iter(self.items())

    __setitem__ = _invalidating(dict.__setitem__)
    __delitem__ = _invalidating(dict.__delitem__)
    __ior__ = _invalidating(dict.__ior__)
    clear = _invalidating(dict.clear)
    update = _invalidating(dict.update)
    pop = _invalidating(dict.pop)
    popitem = _invalidating(dict.popitem)
    setdefault = _invalidating(dict.setdefault)
