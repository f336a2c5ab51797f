"""The names under which a captured function may have found a tensor that no module owns."""

import gc
import weakref
from types import CellType
from typing import Any, NamedTuple

from torch import Tensor


class Holder(NamedTuple):
    """A global, an attribute, an entry of a list or a dictionary, or a closure's variable."""

    container: Any
    key: Any
    tensor: weakref.ref[Tensor]

    def is_unchanged(self) -> bool:
        try:
            is_cell = isinstance(self.container, CellType)
            found = self.container.cell_contents if is_cell else self.container[self.key]
        except (LookupError, ValueError):
            return False
        return found is self.tensor()


def holders_of(tensors: tuple[Tensor, ...]) -> list[Holder]:
    ids, found = set(map(id, tensors)), []
    for referrer in gc.get_referrers(*tensors) if tensors else ():
        if isinstance(referrer, CellType):
            found.append(Holder(referrer, None, weakref.ref(referrer.cell_contents)))
            continue
        table = referrer if isinstance(referrer, dict | list) else getattr(referrer, "__dict__", {})
        entries = enumerate(table) if isinstance(table, list) else table.items()
        found += [Holder(table, key, weakref.ref(x)) for key, x in entries if id(x) in ids]
    return found
