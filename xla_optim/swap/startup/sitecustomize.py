"""Python imports this at start-up. It imports nothing heavy, so a script may still set up its
environment before torch reads it.
"""

import importlib
import importlib.util
import os
import sys
from typing import Any


def _load_alone(path: str) -> Any:
    """A module of ours, without the package, which would import torch."""
    spec: Any = importlib.util.spec_from_file_location("xla_optim_imports", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def _start() -> None:
    here = os.path.dirname(__file__)
    after_import = _load_alone(os.path.join(here, os.pardir, os.pardir, "imports.py")).after_import
    sys.path.remove(here)
    # A child process may belong to another environment.
    if importlib.util.find_spec("xla_optim") is not None:
        after_import("torch", lambda _: importlib.import_module("xla_optim"))
        after_import("xla_optim", lambda module: module.swap_optimizers())
    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__) is None:
        sys.modules[__name__] = ours
    else:  # The environment's own, which this one has hidden.
        importlib.import_module(__name__)


if __name__ == "sitecustomize":
    _start()
