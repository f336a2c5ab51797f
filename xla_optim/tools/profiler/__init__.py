"""Finds where the host time of a torch_xla training step goes, and names the remedy."""

from xla_optim.tools.profiler.session import profile
from xla_optim.tools.profiler.watcher import watch, watch_every_optimizer

__all__ = ["profile", "watch", "watch_every_optimizer"]
