"""The classes that we match. `convert`, `run`, loading and the profiler all read this table."""

import importlib.metadata
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from packaging.version import Version

from xla_optim.libraries.bitsandbytes import Bitsandbytes
from xla_optim.libraries.habits import Habits
from xla_optim.libraries.lion import Lion
from xla_optim.libraries.torchao import Torchao


class Match(NamedTuple):
    module: str  # Where users import the class from.
    name: str
    ours: str
    # Without these, our constructor takes the class's arguments, and runs in place of its own.
    habits: Habits | None = None
    only_on_xla: bool = False  # It needs `habits`.
    prefix: str = ""  # Sets the name of the swapped class apart. Pickles hold that name.
    since: str | None = None  # The first release that computes what ours does.
    defined_in: str | None = None  # If `module` imports the class only on demand.

    @property
    def title(self) -> str:
        return f"{self.module}.{self.name}"

    @property
    def alias(self) -> str:
        return self.prefix + self.name if self.prefix else self.ours

    @property
    def home(self) -> str:
        return self.defined_in or self.module

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    def imported_class(self) -> Any:
        return getattr(sys.modules.get(self.home), "__dict__", {}).get(self.name)

    def obstacle(self) -> str | None:
        if self.since and Version(importlib.metadata.version(self.package)) < Version(self.since):
            return f"which computes something else before release {self.since}"
        return None


_TORCHS = "ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax Muon NAdam RAdam RMSprop Rprop SGD"
_BITSANDBYTES = Bitsandbytes()

MATCHES = [
    *(Match("torch.optim", name, name) for name in _TORCHS.split()),
    *(Match("torch_xla.amp.syncfree", x, x, prefix="Syncfree") for x in ("Adam", "AdamW", "SGD")),
    Match(
        "transformers", "Adafactor", "TransformersAdafactor", defined_in="transformers.optimization"
    ),
    Match("prodigyopt", "Prodigy", "Prodigy"),
    Match("schedulefree", "AdamWScheduleFree", "AdamWScheduleFree", since="1.4"),
    Match("lion_pytorch", "Lion", "Lion", Lion()),
    Match("torchao.optim", "Adam8bit", "Adam", Torchao(decoupled=False), True, "Torchao"),
    Match("torchao.optim", "AdamW8bit", "AdamW", Torchao(decoupled=True), True, "Torchao"),
    *(
        Match("bitsandbytes.optim", paged + rule + bits, "AdamW", _BITSANDBYTES, True, "Bnb")
        for paged in ("", "Paged")
        for rule in ("Adam", "AdamW")
        for bits in ("", "8bit", "32bit")
    ),
]
NOT_OFFERED = {
    "torch.optim.lbfgs": "its line search and stopping tests read values back and loop on them",
    "torch.optim.sparse_adam": "it needs sparse gradients, which XLA does not have",
}


def match_of(kind: type) -> Match | None:
    """The entry for this very class. A subclass or a namesake may compute something else."""
    return next(
        (x for x in MATCHES if x.name == kind.__name__ and x.imported_class() is kind), None
    )


def translated(state: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """A parameter's saved state with our names and in floats, if a library has its own form."""
    for habits in dict.fromkeys(match.habits for match in MATCHES):
        if habits and (found := habits.translated(state)) is not None:
            return found
    return None
