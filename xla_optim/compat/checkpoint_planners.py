"""Mends the two places where the planners of torch.distributed.checkpoint silently lose state.

They are mended where they are, so that scripts and checkpoint managers need no planner of ours.
"""

import dataclasses
import functools
import operator
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xla_optim import patches
from xla_optim.compat import spmd, spmd_uploads
from xla_optim.compat.tensors import is_xla
from xla_optim.imports import after_import
from xla_optim.patches import Patch

_TORCHS = "torch.distributed.checkpoint.default_planner"
_TORCH_XLAS = "torch_xla.experimental.distributed_checkpoint"

# Keys that only some checkpoints have, of the rules whose optimizers have made a state dict.
optional_keys: set[str] = set()


@functools.cache
def save_repeated_shards() -> None:
    """Under SPMD, has a tensor saved although several of this host's devices hold one shard.

    torch_xla takes a repeated shard for another host's, and drops every copy of it.
    """
    after_import(_TORCH_XLAS, lambda module: _mend_saving(module.SPMDSavePlanner))


def _mend_saving(planner: Any) -> None:
    original = planner.create_local_plan

    @functools.wraps(original)
    def create_local_plan(self: Any) -> Any:
        plan = original(self)
        once = {item.index: item for item in plan.items}  # Equal by name and offset.
        return dataclasses.replace(plan, items=list(once.values()))

    patches.apply(Patch.SAVE_PLANNER, planner, "create_local_plan", create_local_plan)


class Names(NamedTuple):
    """What our optimizers keep beside torch's keys."""

    counters: tuple[str, ...]  # In a group.
    options: tuple[str, ...]  # In a group, only while they are set.
    entries: tuple[str, ...]  # In a parameter's state, only under some options.
    codes: str  # The entry that shows that the moments have 8 bits.
    noise_count: str  # An entry that may start anywhere.


@functools.cache
def load_whole(names: Names, *, under_spmd: bool) -> None:
    """Has a planner ask for what the checkpoint has, so that `load_state_dict` gets to see it.

    A planner loads only the keys that a state dict already has, and refuses a checkpoint that lacks
    one. Always listing ours would shut out the checkpoints of torch.optim and of earlier releases.
    """
    home, name = (_TORCH_XLAS, "SPMDLoadPlanner") if under_spmd else (_TORCHS, "DefaultLoadPlanner")
    after_import(home, lambda module: _mend_loading(getattr(module, name), names, under_spmd))


def _mend_loading(planner: Any, names: Names, under_spmd: bool) -> None:
    original = planner.set_up_planner

    @functools.wraps(original)
    def set_up_planner(
        self: Any, state_dict: Any, metadata: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        for root, stored in _optimizers_in(metadata).items():
            if isinstance(wanted := _find(state_dict, root), dict):
                _match(wanted, stored, names)
        original(self, state_dict, metadata, *args, **kwargs)
        if metadata is not None:
            flat = self.unsharded_state_dict if under_spmd else self.state_dict
            _check_flat_keys({*flat, *getattr(self, "sharded_state_dict", ())}, metadata, names)
            _leave_out_optional(flat, metadata.state_dict_metadata, names)

    patches.apply(Patch.LOAD_PLANNERS, planner, "set_up_planner", set_up_planner)


@functools.cache
def allow_flat_checkpoints_without(entry: str) -> None:
    """`set_optimizer_state_dict` wants every live entry from a flattened state dict."""
    after_import("torch.distributed.checkpoint.state_dict", lambda x: _default_to_zero(x, entry))


def _default_to_zero(module: Any, entry: str) -> None:
    original = module._unflatten_optim_state_dict

    class Lenient(dict[str, Any]):
        def __missing__(self, key: str) -> int:
            if not key.endswith(f".{entry}"):
                raise KeyError(key)
            return 0

        def __contains__(self, key: object) -> bool:
            return super().__contains__(key) or str(key).endswith(f".{entry}")

    def unflatten(optimizer: Any, flat: Any, *rest: Any) -> Any:
        return original(optimizer, Lenient(flat), *rest)

    patches.apply(Patch.FLAT_STATE_DICTS, module, "_unflatten_optim_state_dict", unflatten)


class _Stored(NamedTuple):
    """One optimizer in a checkpoint: by parameter or group, and then by key, how it is stored."""

    state: dict[Any, dict[str, Any]]
    param_groups: dict[Any, dict[str, Any]]  # Empty if they are pickled whole, and so load whole.


def _optimizers_in(metadata: Any) -> dict[tuple[Any, ...], _Stored]:
    named = getattr(metadata, "planner_data", None)
    paths = (
        {k: x for k, x in named.items() if isinstance(x, tuple)} if isinstance(named, dict) else {}
    )
    roots = {x[: x.index("param_groups")] for x in paths.values() if "param_groups" in x}
    found = {root: _Stored({}, {}) for root in roots}
    for name, path in paths.items():
        if len(path) > 2 and path[:-3] in found and path[-3] in _Stored._fields:
            part = getattr(found[path[:-3]], path[-3])
            part.setdefault(path[-2], {})[path[-1]] = metadata.state_dict_metadata[name]
    return found


def _match(wanted: dict[str, Any], stored: _Stored, names: Names) -> None:
    """Edits one optimizer's state dict."""
    gains_options = not stored.param_groups
    for index, group in enumerate(wanted.get("param_groups", ())):
        saved = stored.param_groups.get(index, {})
        for key in saved.keys() & {*names.counters, *names.options} - group.keys():
            group[key], gains_options = None, gains_options or key in names.options
        for key in {*names.options} - saved.keys() if saved else ():
            if isinstance(group.get(key), torch.dtype):  # torch would blank it.
                del group[key]
        for key in optional_keys - saved.keys() if saved else ():
            group.pop(key, None)
    states = wanted.get("state", {})
    for key, entries in list(states.items()):
        saved = stored.state.get(str(key), {})
        if saved and entries and isinstance(entries, dict):
            differing = saved.keys() ^ entries.keys()
            is_other_form = not differing.isdisjoint({*names.entries, *optional_keys})
            is_other_form |= torch.is_tensor(entries.get("step")) != _is_tensor(saved.get("step"))
            if is_other_form or gains_options:  # A new dictionary: the old one is the live state.
                nested = {k: x for k, x in entries.items() if isinstance(x, Mapping | list)}
                states[key] = nested | {k: _room(k, form, entries) for k, form in saved.items()}


def _is_tensor(form: Any) -> bool:
    return hasattr(form, "size")


def _room(key: str, form: Any, entries: Mapping[str, Any]) -> Tensor | None:
    """A tensor to load this entry into, which is sharded like the others of its shape."""
    if not _is_tensor(form):
        return None  # It is pickled.
    dtype, tensors = form.properties.dtype, [entries.get(key), *entries.values()]
    alike = [x for x in tensors if isinstance(x, Tensor) and x.shape == form.size]
    own = entries.get(key)
    if isinstance(own, Tensor) and (own.dtype is dtype or own.shape != form.size):
        return own  # torch refuses one of the wrong shape.
    if alike and not is_xla(alike[0]):
        return torch.zeros_like(alike[0], dtype=dtype)
    if alike and spmd.is_on() and (sharding := spmd.sharding_like(alike[0], form.size, None)):
        zeros = torch.zeros((), dtype=dtype, device="cpu").expand(form.size)
        return spmd_uploads.send(zeros, alike[0].device, dtype, sharding)
    return torch.zeros(form.size, dtype=dtype, device="cpu")


def _check_flat_keys(wanted: set[str], metadata: Any, names: Names) -> None:
    """From a flattened state dict, torch takes back only the keys that it has put there."""
    stored, paths = metadata.state_dict_metadata, metadata.planner_data or {}
    owners = {key.rpartition(".")[0] for key in wanted}
    telling = {
        *names.entries,
        *names.options,
        *(x for x in optional_keys if x.endswith("_codes")),
    } - {names.noise_count}
    for key in sorted(wanted ^ stored.keys()):
        owner, _, name = str(key).rpartition(".")
        is_lost = key in stored and owner in owners and name in telling
        is_flat = key in paths and str(paths[key][-1]).startswith(("state.", "param_groups."))
        if (is_lost and is_flat) or (
            name == names.codes and key in wanted and f"{owner}.step" in stored
        ):
            raise ValueError(
                f"Only one of the checkpoint and the optimizer has {key}. Give the optimizer the "
                "same options, or save and load without flatten_optimizer_state_dict."
            )


def _leave_out_optional(flat: dict[str, Any], stored: Collection[str], names: Names) -> None:
    """These keep their present values if the checkpoint lacks them. torch blanks a dtype."""
    for key in [key for key in flat if key not in stored]:
        owner, _, name = str(key).rpartition(".")
        is_in_group = "param_groups." in owner and name in (*names.options, *names.counters)
        if (is_in_group and flat[key] is not None) or name == names.noise_count:
            del flat[key]


def _find(state_dict: Any, path: tuple[Any, ...]) -> Any:
    try:
        return functools.reduce(operator.getitem, path, state_dict)
    except (LookupError, TypeError):  # This part is not being loaded.
        return None
