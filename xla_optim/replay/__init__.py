"""Traces a whole training step once, and replays it."""

from xla_optim.replay.captured import capture

__all__ = ["capture"]
