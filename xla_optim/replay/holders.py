"""The names under which a captured function may have found a tensor that no module owns."""

import gc
import weakref
from types import CellType
from typing import Any, NamedTuple

from torch import Tensor


class Holder(NamedTuple):
    """A global, an attribute, a dictionary's entry or a closure's variable."""

    container: dict[Any, Any] | CellType
    key: Any
    tensor: weakref.ref[Tensor]

    def is_unchanged(self) -> bool:
        """Only another tensor in its place counts: names that were passing by come and go."""
        if isinstance(self.container, dict):
            found = self.container.get(self.key)
        else:
            found = next(iter(gc.get_referents(self.container)), None)
        return found is self.tensor() or not isinstance(found, Tensor)


def holders_of(tensors: list[Tensor]) -> list[Holder]:
    ids, found = set(map(id, tensors)), []
    for referrer in gc.get_referrers(*tensors) if tensors else ():
        if isinstance(referrer, CellType):
            found.append(Holder(referrer, None, weakref.ref(referrer.cell_contents)))
            continue
        table = referrer if isinstance(referrer, dict) else getattr(referrer, "__dict__", {})
        found += [
            Holder(table, key, weakref.ref(x))
            for key, x in table.items()
            if isinstance(key, str) and id(x) in ids
        ]
    return found
