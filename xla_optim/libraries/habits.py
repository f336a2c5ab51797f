"""What an optimizer with a constructor of its own does, told in the terms of our options."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


class Habits:
    """Reads an instance that its own library has constructed."""

    options: Mapping[str, Any] = {}
    """Those of our class's options that the library fixes, whatever its groups say."""

    def obstacle(self, optimizer: Any) -> str | None:
        """Why ours would compute something else, as a clause that starts with "which"."""
        return None

    def state_bits(self, optimizer: Any, group: int, place: int, param: Tensor) -> int | None:
        """8 or 32 if the library would store this parameter's moments so, and otherwise None."""
        return None

    def translated(self, state: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """A parameter's state from the library's checkpoint, or None if it is from another."""
        return None
