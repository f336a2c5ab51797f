"""Makes the classes that we match give ours.

They keep their names and places, so imports, subclasses and `isinstance` are as before. Only an
instance of the very class becomes a stand-in.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from xla_optim import optimizers, options, patches
from xla_optim.compat import step_hooks
from xla_optim.compat.tensors import is_xla
from xla_optim.libraries.table import Match
from xla_optim.patches import Patch
from xla_optim.swap import forced, stand_in, steps, unswapped
from xla_optim.swap.notices import notify_once

swapped: set[type] = set()


def is_active() -> bool:
    return bool(swapped)


def swap(match: Match) -> None:
    if (kind := match.imported_class()) not in swapped:
        swapped.add(kind)
        (_adopt_instances if match.habits else _construct_ours)(match, kind)


def _construct_ours(match: Match, kind: Any) -> None:
    """For a class whose arguments are ours."""
    ours = stand_in.class_for(match)

    @functools.wraps(kind.__init__)  # Scripts look in the signature for `fused`.
    def new(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        if cls is not kind or kind not in swapped:
            return object.__new__(cls)
        if why := _obstacle(match) or _obstacle_in_arguments(match, kwargs):
            return unswapped.kept(object.__new__(cls), why)
        _announce(match)
        step_hooks.install_on(kind)  # A later patch of `step` must still run the hooks.
        return object.__new__(ours)

    patches.apply(Patch.CONSTRUCTORS, kind, "__new__", staticmethod(new))


def _adopt_instances(match: Match, kind: Any) -> None:
    """For a class with arguments of its own. Its instance becomes ours when it first can, since
    accelerate moves the parameters to XLA only after the constructor.
    """
    step_hooks.install_on(kind)  # Now, or torch would put its hooks around ours.

    def adopting(name: str) -> Callable[..., Any]:
        original = getattr(kind, name)

        @functools.wraps(original)
        def method(optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
            if name == "__init__":
                original(optimizer, *args, **kwargs)
            if type(optimizer) is kind and kind in swapped:
                _adopt_if_possible(match, optimizer)
            if name == "__init__":
                return None
            # A scheduler goes on calling the `step` that it found.
            is_ours = isinstance(optimizer, stand_in.StandIn)
            return (getattr(type(optimizer), name) if is_ours else original)(
                optimizer, *args, **kwargs
            )

        return method

    for name in ("__init__", "step", "load_state_dict"):
        patches.apply(Patch.CONSTRUCTORS, kind, name, adopting(name))


def _adopt_if_possible(match: Match, optimizer: Any) -> None:
    assert match.habits is not None
    params = (param for group in optimizer.param_groups for param in group["params"])
    if unswapped.is_kept(optimizer) or (match.only_on_xla and not all(map(is_xla, params))):
        return
    if why := _obstacle(match) or match.habits.obstacle(optimizer):
        unswapped.kept(optimizer, why)
    else:
        stand_in.adopt(match, optimizer)
        _announce(match)


def _obstacle(match: Match) -> str | None:
    originals = steps.originals_of(match)
    if originals.are_patched() or originals.is_foreign(match.imported_class().__init__):
        return "whose methods have been replaced"
    return match.obstacle()


def _obstacle_in_arguments(match: Match, given: Mapping[str, Any]) -> str | None:
    own = _parameters_of(optimizers.BY_NAME[match.ours])
    accepted = {*own, *options.DEFAULTS} - stand_in.class_for(match)._xla_optim_hidden
    flags = [*options.FLAGS, *(name for name, x in own.items() if isinstance(x.default, bool))]
    if unknown := sorted(given.keys() - accepted):
        return f"which was given {unknown[0]}="
    if text := [name for name in flags if isinstance(given.get(name), str)]:
        return f"which was given text for {text[0]}="
    takes_fsdp = "fsdp_in_use" in _parameters_of(match.imported_class().__init__)
    if takes_fsdp and (given.get("fsdp_in_use") or _may_use_fsdp()):
        return "which may have to serve FSDP"
    return None


@functools.cache
def _parameters_of(function: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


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


def _announce(match: Match) -> None:
    extras = "".join(f", with {text}" for text in forced.as_texts(forced.OPTIONS))
    notify_once(f"using xla_optim.{match.ours} in place of {match.title}{extras}")
