"""Lets a test call `swap_optimizers`, and undoes what that has patched."""

import contextlib
import sys

from xla_optim import config, patches
from xla_optim.patches import Patch
from xla_optim.swap import activation, checkpointing, constructors, forced, notices, unswapped

_OF_RUN = (Patch.CONSTRUCTORS, Patch.CLIPPING, Patch.TORCH_CHECKPOINT)


@contextlib.contextmanager
def isolated(monkeypatch):
    def apply(patch, owner, name, replacement):
        # Python cannot undo a `__new__`. It does nothing once `swapped` is cleared.
        is_undone = patch in _OF_RUN and name != "__new__"
        monkeypatch.setattr(owner, name, replacement) if is_undone else lasting(
            patch, owner, name, replacement
        )

    def if_imported(name, callback):
        return name in sys.modules and callback(sys.modules[name])

    lasting = patches.apply
    monkeypatch.setenv(config.SHIM_SWITCH, "0")
    monkeypatch.setenv("PYTHONPATH", "")
    monkeypatch.setenv("XLA_OPTIM_OPTIONS", "")
    monkeypatch.setattr(patches, "apply", apply)
    monkeypatch.setattr(activation, "after_import", if_imported)
    notices.notify_once.cache_clear()
    try:
        yield
    finally:
        constructors.swapped.clear()
        forced.OPTIONS.clear()
        checkpointing.swap.cache_clear()
        unswapped.watch().remove()
        unswapped.watch.cache_clear()
