"""Codecs: the ways in which a rule's state tensors are stored. A rule sees only decoded values."""

import abc
from collections.abc import Mapping

import torch

from xla_optim.ir.graph import Value
from xla_optim.rule import State
from xla_optim.transforms.stochastic import Rounder


class Codec(abc.ABC):
    """Stores one or several of the rule's tensors as one or several others.

    A tensor of an integer dtype is, in the graph, a float that holds whole numbers.
    """

    entries: tuple[str, ...]  # The rule's names for what it stores.
    stored: Mapping[str, torch.dtype]  # Its tensors in `optimizer.state`.
    scalars: tuple[str, ...] = ()  # Its numbers there.
    is_random: bool = False

    @abc.abstractmethod
    def encode(self, values: State, noise: Value | None) -> dict[str, Value]:
        """`noise` has 32 random bits for each element. Without it, round to nearest.

        During a step, `values` also has the stored entries that the result replaces.
        """

    @abc.abstractmethod
    def decode(self, stored: State) -> dict[str, Value]: ...


class FloatCodec(Codec):
    """Keeps a tensor under its own name, in a float dtype."""

    def __init__(self, key: str, dtype: torch.dtype, rounder: Rounder | None = None) -> None:
        """With a `rounder`, it rounds stochastically."""
        self.entries, self.stored, self.is_random = (key,), {key: dtype}, bool(rounder)
        self._round = rounder

    def encode(self, values: State, noise: Value | None) -> dict[str, Value]:
        if noise is None or self._round is None:
            return {key: values[key] for key in self.stored}
        return {key: self._round(values[key], dtype, noise) for key, dtype in self.stored.items()}

    def decode(self, stored: State) -> dict[str, Value]:
        return {key: stored[key] for key in self.entries}
