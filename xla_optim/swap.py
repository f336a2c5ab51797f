"""Makes torch.optim's classes, and transformers' Adafactor, construct ours.

The classes keep their names and places, so imports, subclasses and `isinstance` are as before. Only
calling the very class gives an instance of a subclass that is ours.
"""

import functools
import inspect
import itertools
import re
import sys
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MethodType, ModuleType
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves

from xla_optim import config, optimizers, options, run_options, shim, startup
from xla_optim.clipping import swap_clipping
from xla_optim.compat import step_hooks
from xla_optim.conversion import equivalent
from xla_optim.notices import notify, notify_once
from xla_optim.optimizer import Optimizer, groups_of
from xla_optim.stand_in import StandIn
from xla_optim.startup.xla_optim_imports import after_import
from xla_optim.state.shared import COUNTERS

# torch puts these into every group, but reads them from the constructor alone.
_UNGROUPED = {"initial_accumulator_value"}

_stand_ins: dict[type, type[StandIn]] = {}
_checked: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
_TORCHS_TABLES = ("state", "param_groups")


def swap_optimizers(*, capture: bool = False, options: Mapping[str, Any] | None = None) -> None:
    """From now on, constructing one of torch.optim's optimizers, a syncfree one, transformers'
    Adafactor or Prodigy gives ours, here and in child processes. It also swaps torch's gradient
    clipping and turns the shim on. `xla-optim run` does this.

    `capture` captures the models that are trained. `options`, such as `{"rounding": "stochastic"}`,
    apply to every swapped optimizer.
    """
    if not isinstance(capture, bool):
        raise TypeError(f"capture must be True or False, not {capture!r}")
    export_settings(capture=capture, texts=run_options.as_texts(options or {}))
    run_options.forced.update(run_options.parse([config.run_options()]))
    if run_options.forced:
        _watch_other_optimizers()
    shim.apply_environment()
    for name in optimizers.BY_NAME:
        _swap(getattr(torch.optim, name, None))
    # A half-imported transformers lacks the class. The start-up hook then calls this again.
    after_import("transformers.optimization", lambda module: _swap(vars(module).get("Adafactor")))
    after_import("prodigyopt.prodigy", lambda module: _swap(vars(module).get("Prodigy")))
    after_import("torch_xla.amp.syncfree", _swap_syncfree)
    swap_clipping()
    after_import("torch_xla", _after_torch_xla)


def export_settings(*, capture: bool, texts: Sequence[str]) -> None:
    """Checks the options, which win over the environment's, and hands them to child processes."""
    chosen = run_options.parse([config.run_options()]) | run_options.parse(texts)
    joined = ",".join(run_options.as_texts(chosen))
    run_options.parse([joined])
    config.export_for_swap(Path(startup.__file__).parent, capture=capture, options=joined)


def is_active() -> bool:
    return bool(_stand_ins)


def _swap_syncfree(module: ModuleType) -> None:
    for name in ("Adam", "AdamW", "SGD"):
        _swap(vars(module).get(name))


def _after_torch_xla(_: ModuleType) -> None:
    swap_clipping()
    if config.capture():
        from xla_optim.capturing import automatic  # Only now, since Dynamo is slow to import.

        automatic.capture_trained_models(notify)


@functools.cache
def _watch_other_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_any_step)


def _before_any_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not isinstance(optimizer, StandIn):
        _check_forced_options(optimizer)


@_disable_dynamo
def _check_forced_options(optimizer: torch.optim.Optimizer) -> None:
    if optimizer in _checked:
        return
    inside = tree_leaves([x for key, x in vars(optimizer).items() if key not in _TORCHS_TABLES])
    if not any(isinstance(x, torch.optim.Optimizer) for x in inside):  # A wrapper passes it on.
        groups = optimizer.param_groups if isinstance(optimizer, Optimizer) else [{}]
        own = [name for name in run_options.forced if any(name in group for group in groups)]
        run_options.check_unswapped(optimizer, "which is not swapped", apart_from=own)
    _checked.add(optimizer)


class _StepUnlessPatched:
    """Our `step`, or the script's class's own once the script has patched any part of that."""

    def __init__(self, kind: Any, ours: Any) -> None:
        self._kind, self._ours = kind, ours
        self._parts = _parts_of_step(kind)
        self._known: list[Any] = []
        self._is_patched = False

    def is_patched(self) -> bool:
        parts = list(itertools.starmap(getattr, self._parts))
        if parts != self._known:
            self._known, self._is_patched = parts, any(map(_is_patched, parts))
        return self._is_patched

    def __get__(self, optimizer: Any, owner: type | None = None) -> Any:
        if optimizer is None:
            return self._ours
        if torch.compiler.is_compiling():
            return functools.partial(self._ours, optimizer)  # Dynamo cannot bind a method.
        if not self.is_patched():
            return MethodType(self._ours, optimizer)
        notify_once(f"going back to {self._kind.__name__}'s own step, which has been patched")
        patched = self._kind.step.__get__(optimizer, owner)
        if not run_options.forced:
            return patched

        @functools.wraps(self._ours)
        def step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            why = "whose step has been patched since it was made"
            idle = [x for x in run_options.forced if all(x not in y for y in groups_of(optimizer))]
            run_options.check_unswapped(optimizer, why, apart_from=idle, is_strict=True)
            return patched(*args, **kwargs)

        return MethodType(step, optimizer)


def _parts_of_step(kind: Any) -> list[tuple[Any, str]]:
    """The methods, and the functions of torch.optim, that the class's own step may call."""
    classes = kind.__mro__[: kind.__mro__.index(torch.optim.Optimizer)]
    methods = {name for each in classes for name in vars(each) if re.match("_[a-z]", name)}
    parts = [(kind, name) for name in ("step", *sorted(methods))]
    for module in {sys.modules[each.__module__] for each in classes}:
        if module.__name__.startswith("torch.optim."):
            parts += [(module, name) for name in vars(module)]
    return [(owner, name) for owner, name in parts if inspect.isfunction(getattr(owner, name))]


def _swap(kind: Any) -> None:
    ours: Any = isinstance(kind, type) and equivalent(kind)
    if not ours or kind in _stand_ins:
        return
    theirs = inspect.signature(kind.__init__).parameters.keys()
    # If a script's groups or calls use these names, they are the script's own, not our options.
    hidden = frozenset({*options.DEFAULTS, *ours.rule.extra_options, *COUNTERS} - theirs)
    accepted = {*inspect.signature(ours).parameters, *options.DEFAULTS} - hidden
    defaults = {x.name: x.default for x in inspect.signature(ours).parameters.values()}
    flags = [*options.FLAGS, *(name for name, x in defaults.items() if isinstance(x, bool))]
    bases = (StandIn, ours) if issubclass(ours, kind) else (StandIn, ours, kind)
    hooked: Any = Optimizer.profile_hook_step(inspect.unwrap(ours.step))
    hooked.hooked = True
    step = _StepUnlessPatched(kind, hooked)
    members = {
        "_xla_optim_mirrors": kind,
        "_xla_optim_hidden": hidden,
        "_xla_optim_ungrouped": frozenset(theirs & _UNGROUPED),
        "step": step,
        "__module__": __name__,
    }
    library = re.sub(r"\.\w+$", "", kind.__module__)
    # The class is also made a global of this module, so that `type(optimizer)` can be pickled.
    alias = f"Syncfree{ours.__name__}" if "syncfree" in library else ours.__name__
    _stand_ins[kind] = globals()[alias] = type(
        ours.__name__, bases, members | {"__qualname__": alias}
    )

    @functools.wraps(kind.__init__)  # Scripts look in the signature for `fused`.
    def new(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        if cls is kind and kind in _stand_ins:
            if unknown := sorted(kwargs.keys() - accepted):
                notify_once(f"keeping {library}.{kind.__name__}, which was given {unknown[0]}=")
            elif text := [x for x in flags if isinstance(kwargs.get(x), str)]:
                notify_once(
                    f"keeping {library}.{kind.__name__}, which was given text for {text[0]}="
                )
            elif "fsdp_in_use" in theirs and (kwargs.get("fsdp_in_use") or _may_use_fsdp()):
                notify_once(f"keeping {library}.{kind.__name__}, which may have to serve FSDP")
            elif step.is_patched() or _is_patched(kind.__init__):
                notify_once(f"keeping {library}.{kind.__name__}, whose methods have been replaced")
            else:
                extras = "".join(
                    f", with {text}" for text in run_options.as_texts(run_options.forced)
                )
                notify_once(
                    f"using xla_optim.{ours.__name__} in place of {library}.{kind.__name__}{extras}"
                )
                step_hooks.install_on(kind)  # A later patch of `step` must still run the hooks.
                cls = _stand_ins[kind]
        return object.__new__(cls)

    kind.__new__ = staticmethod(new)


def _may_use_fsdp() -> bool:
    """prodigyopt adds up its sums over the ranks of torch's first FSDP, which runs only on CUDA.

    After a bare `init_process_group()` the back end reads "undefined", and may be NCCL.
    """
    distributed = torch.distributed
    return (
        distributed.is_available()
        and distributed.is_initialized()
        and distributed.get_backend() not in ("gloo", "xla")
    )


def _is_patched(method: Any) -> bool:
    """Whether the method is, or wraps, code from outside its library, which we would not run."""
    home = getattr(method, "__globals__", {}).get("__name__", "")
    if not home.startswith(("torch.", "torch_xla.", "transformers.", "prodigyopt.", "typing")):
        return True
    return hasattr(method, "__wrapped__") and _is_patched(method.__wrapped__)
