"""Shows a script the numbers that its own class would keep in a group."""

import collections
from collections.abc import Mapping
from typing import Any, SupportsIndex

import torch

from xla_optim.state import counts

Group = dict[str, Any]


class GroupOfNumbers(collections.UserDict[str, Any], dict[str, Any]):  # type: ignore[misc]
    """Shows a group's state as the Python numbers that the script's class keeps there.

    They stay on the device until the script asks for one. The script's own dictionary holds them.
    """

    def __init__(self, group: Group, kinds: Mapping[str, type]) -> None:
        self.data, self._kinds = group, kinds
        dict.__setitem__(self, "params", None)  # json takes a dictionary with no entry for empty.

    def __getitem__(self, key: str) -> Any:
        value = self.data[key]
        if key in self._kinds and isinstance(value, torch.Tensor):
            return self._kinds[key](counts.read([value])[0])
        return value

    def copy(self) -> Any:
        return dict(self.items())

    __copy__ = copy

    def __or__(self, other: Any) -> Any:
        return self.copy() | other

    def __ror__(self, other: Any) -> Any:
        return other | self.copy()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return repr(self.copy())

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return dict, (), None, None, iter(self.items())


def raw(group: Group) -> Group:
    return group.data if isinstance(group, GroupOfNumbers) else group
