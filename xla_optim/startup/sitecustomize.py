"""Python imports this at start-up. It imports nothing heavy, so a script may still set up its
environment before torch reads it.
"""

import importlib
import importlib.util
import os
import sys


def _start() -> None:
    after_import = importlib.import_module("xla_optim_imports").after_import
    sys.path.remove(os.path.dirname(__file__))
    # A child process may belong to another environment.
    if importlib.util.find_spec("xla_optim") is not None:
        after_import("torch", lambda _: importlib.import_module("xla_optim"))
        for name in ("xla_optim", "transformers.optimization", "torch_xla"):
            after_import(name, lambda _: importlib.import_module("xla_optim").swap_optimizers())
    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__) is None:
        sys.modules[__name__] = ours
    else:  # The environment's own, which this one has hidden.
        importlib.import_module(__name__)


if __name__ == "sitecustomize":
    _start()
