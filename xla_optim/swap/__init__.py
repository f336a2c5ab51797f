"""`xla-optim run`: all that a script gets without asking for it. `activation` turns it on."""

import importlib

from xla_optim.libraries.table import MATCHES


def __getattr__(name: str) -> type:
    """Pickles look for a swapped class here."""
    for match in MATCHES:
        if match.alias == name:
            importlib.import_module(match.home)
            stand_in = importlib.import_module("xla_optim.swap.stand_in")
            return stand_in.class_for(match)  # type: ignore[no-any-return]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
