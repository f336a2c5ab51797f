"""lion_pytorch's Lion."""

from typing import Any

from xla_optim.libraries.habits import Habits


class Lion(Habits):
    def obstacle(self, optimizer: Any) -> str | None:
        if getattr(optimizer, "decoupled_wd", False):
            return "which divides its weight decay by the first learning rate"
        if not optimizer.update_fn.__module__.startswith("lion_pytorch."):
            return "which has been given another update_fn"
        return None
