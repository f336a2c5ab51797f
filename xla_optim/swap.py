"""Makes torch.optim's classes, and transformers' Adafactor, construct ours.

The classes keep their names and places, so imports, subclasses and `isinstance` are as before. Only
calling the very class gives an instance of a subclass that is ours.
"""

import contextlib
import functools
import inspect
import operator
import sys
from pathlib import Path
from typing import Any, SupportsIndex

import torch

from xla_optim import config, optimizers, options, shim, startup
from xla_optim.conversion import equivalent
from xla_optim.optimizer import Optimizer
from xla_optim.startup.xla_optim_imports import after_import
from xla_optim.state import checkpoint
from xla_optim.state.shared import COUNTERS

_stand_ins: dict[type, type["StandIn"]] = {}


def swap_optimizers() -> None:
    """From now on, constructing one of torch.optim's optimizers or transformers' Adafactor gives
    ours, here and in child processes. It also turns the shim on. `xla-optim run` does this.
    """
    reach_child_processes()
    shim.apply_environment()
    for name in optimizers.BY_NAME:
        _swap(getattr(torch.optim, name, None))
    # It lacks the class while it is half imported, and then the start-up hook calls again.
    after_import("transformers.optimization", lambda module: _swap(vars(module).get("Adafactor")))


def reach_child_processes() -> None:
    config.prefer_shim()
    config.put_first_on_python_path(Path(startup.__file__).parent)


class StandIn(Optimizer):
    """Ours, for a program that does not know of us."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A pickle names the program's own class, and so loads without us."""
        if (kind := vars(type(self)).get("_xla_optim_replaces")) is None:  # A script's subclass.
            return super().__reduce_ex__(protocol)
        checkpoint.make_readable(self.state)
        state = torch.optim.Optimizer.__getstate__(self)
        return operator.methodcaller("__new__", kind), (kind,), state


def _swap(kind: Any) -> None:
    ours: Any = isinstance(kind, type) and equivalent(kind)
    if not ours or kind in _stand_ins:
        return
    theirs = inspect.signature(kind.__init__).parameters.keys()
    # In a script's groups and calls, these are not meant for us.
    hidden = frozenset({*options.DEFAULTS, *ours.rule.extra_options, *COUNTERS} - theirs)
    accepted = {*inspect.signature(ours).parameters, *options.DEFAULTS} - hidden
    bases = (StandIn, ours) if issubclass(ours, kind) else (StandIn, ours, kind)
    members = {"_xla_optim_replaces": kind, "_xla_optim_hidden": hidden, "__module__": __name__}
    # As a global too, for a script that pickles `type(optimizer)`.
    _stand_ins[kind] = globals()[ours.__name__] = type(ours.__name__, bases, members)
    library = "torch.optim" if issubclass(ours, kind) else "transformers"

    @functools.wraps(kind.__init__)  # Scripts look in the signature for `fused`.
    def new(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        if cls is kind and kind in _stand_ins:
            if unknown := sorted(kwargs.keys() - accepted):
                _say(f"keeping {library}.{kind.__name__}, which was given {unknown[0]}=")
            elif _is_patched(kind.step) or _is_patched(kind.__init__):
                _say(f"keeping {library}.{kind.__name__}, whose methods have been replaced")
            else:
                _say(f"using xla_optim.{ours.__name__} in place of {library}.{kind.__name__}")
                cls = _stand_ins[kind]
        return object.__new__(cls)

    kind.__new__ = staticmethod(new)


def _is_patched(method: Any) -> bool:
    """Whether code from outside its own library, which ours would leave out, is part of it."""
    home = getattr(method, "__globals__", {}).get("__name__", "")
    if not home.startswith(("torch.", "transformers.")):
        return True
    return hasattr(method, "__wrapped__") and _is_patched(method.__wrapped__)


@functools.cache
def _say(message: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # The script may have closed the stream.
        print(f"xla-optim: {message}", file=sys.stderr)
