"""Turns a state dict into groups and state that are ready to be installed, or raises."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from xla_optim import options
from xla_optim.backends.batch import Batch
from xla_optim.libraries import table
from xla_optim.rule import Rule
from xla_optim.state import checkpoint, recoding, shared
from xla_optim.state.placement import States, store
from xla_optim.step import group_scalars
from xla_optim.step.groups import Groups, Recipe, entries, with_float_state
from xla_optim.step.stepper import Stepper
from xla_optim.transforms.average import is_averaged


class Loaded(NamedTuple):
    groups: list[dict[str, Any]]  # Their parameters are still the checkpoint's keys.
    state: dict[Any, Any]
    shared: shared.Shared


def load(
    stepper: Stepper, groups: Groups, current: States, state_dict: Mapping[str, Any]
) -> Loaded:
    recipes = stepper.recipes(groups)
    opted_in = [recipe.opted_in for recipe in recipes]
    try:
        return _load(stepper, groups, current, state_dict)
    except BaseException as error:
        for recipe, names in zip(recipes, opted_in, strict=True):
            recipe.opted_in = names
        if isinstance(error, TypeError):
            raise ValueError(f"The state dict cannot be used: {error}") from error
        raise


def _load(
    stepper: Stepper, groups: Groups, current: States, state_dict: Mapping[str, Any]
) -> Loaded:
    for key in ("state", "param_groups"):
        if key not in state_dict:
            raise ValueError(f"The state dict has no {key!r}, so it is not an optimizer's")
    saved_groups, recipes = state_dict["param_groups"], stepper.recipes(groups)
    if len(saved_groups) != len(groups):
        raise ValueError("loaded state dict has a different number of parameter groups")
    states = {
        key: dict(x) if isinstance(x, Mapping) else x for key, x in state_dict["state"].items()
    }
    # torch.distributed.checkpoint puts what is no tensor under the key's text.
    for number in [key for key in states if isinstance(key, int) and str(key) in states]:
        states[number] |= states.pop(str(number))
    merged = [
        _merge(recipe, own, saved, states, index)
        for index, (recipe, own, saved) in enumerate(
            zip(recipes, groups, saved_groups, strict=True)
        )
    ]
    options.check_agreement(merged)
    # A copy does the work, so that a refused checkpoint leaves the real stepper as it was.
    trial = copy.copy(stepper)
    trial.restart(shared.Shared.load(saved_groups))
    state = _state(trial, groups, merged, saved_groups, current, states)
    _warn_of_overrides(recipes, groups, merged)
    trial.shared.note_counts(merged)
    return Loaded(merged, state, trial.shared)


def _merge(
    recipe: Recipe,
    own: dict[str, Any],
    saved: Mapping[str, Any],
    states: Mapping[Any, Any],
    index: int,
) -> dict[str, Any]:
    """The checkpoint's group, completed from the optimizer's own and checked."""
    if len(saved["params"]) != len(own["params"]):
        raise ValueError(
            "loaded state dict contains a parameter group that doesn't match the size of "
            f"optimizer's group: group {index} has {len(saved['params'])} parameters, not "
            f"{len(own['params'])}"
        )
    known = {
        name: own[name]
        for name in (*recipe.known_options(), *options.DEFAULTS, options.FLOAT_STATE)
        if name in own
    }
    # How to run is this process's choice: the checkpoint may come from another device.
    # Our counters are loaded apart, unless the live group has a key of that name too.
    ignored = [*options.EXECUTION_FLAGS, *(key for key in shared.KEYS if key not in own)]
    # Moments are converted to the form that this optimizer was asked for.
    ignored += ["state_bits", "state_dtype"] if own.get("state_bits") else ["state_bits"]
    ignored.append(options.FLOAT_STATE)
    merged = known | {name: value for name, value in saved.items() if name not in ignored}
    recipe.migrate(merged)
    started = [x for x in map(states.get, saved["params"]) if x and isinstance(x, dict)]
    recipe.rule.repair_group(merged, started)
    if merged.get("ema_decay") is not None and any(map(is_averaged, started)):
        recipe.opted_in |= {"ema_decay"}  # Or the old average would later pass for current.

    group_scalars.check(recipe, merged, index)
    recipe.check_group({**merged, "params": own["params"]}, index)
    # torch checks only the constructor's values, so a group is refused only for what is new in it.
    values = {**recipe.defaults, **merged}
    for name, value in values.items():  # A schedule can end just below zero.
        is_scheduled = name == "lr" and "initial_lr" in values
        if name in ("lr", "weight_decay") and isinstance(value, float):
            values[name] = abs(value) if is_scheduled or value > -1e-9 else value
    problem = _objection(recipe.rule, values)
    if problem and not _objection(recipe.rule, {**recipe.defaults, **own}):
        raise ValueError(f"Group {index} of the state dict cannot be used: {problem}")
    return merged


def _objection(rule: Rule, group: Mapping[str, Any]) -> ValueError | None:
    try:
        rule.check_options(group)
    except ValueError as error:
        return error
    return None


def _warn_of_overrides(recipes: Sequence[Recipe], groups: Groups, loaded: Groups) -> None:
    """Users expect `lr` to come from a checkpoint, but not that it turns their clipping off."""
    changes: dict[str, None] = {}
    for recipe, *both in zip(recipes, groups, loaded, strict=True):
        old, new = (options.in_force(group, recipe.opted_in) for group in both)
        for name in options.FEATURES:
            if options.is_set(old, name) and not options.same(old[name], new[name]):
                changes[f"{name}={new[name]!r} in place of {old[name]!r}"] = None
    if changes:
        warnings.warn(
            f"The state dict sets {', '.join(changes)}. To keep your own value, set it in "
            "optimizer.param_groups after loading.",
            stacklevel=1,
        )


def _state(
    stepper: Stepper,
    own_groups: Groups,
    merged: Groups,
    saved_groups: Groups,
    current: States,
    saved: Mapping[Any, Any],
) -> dict[Any, Any]:
    groups = [
        {"param_names": own.get("param_names"), **theirs, "params": own["params"]}
        for own, theirs in zip(own_groups, merged, strict=True)
    ]
    keys = [key for group in merged for key in group["params"]]
    checkpoint.check_keys(saved, keys)
    known, recipes = set(keys), stepper.recipes(groups)
    state = {key: value for key, value in saved.items() if key not in known}
    in_floats = with_float_state(groups)
    for entry in entries(groups):
        if (own := saved.get(keys[entry.position])) is None:
            continue
        if not isinstance(own, Mapping):
            raise ValueError(
                f"The state of {entry.label} is {type(own).__name__}, not a dictionary"
            )
        rule, held = recipes[entry.group].rule, current.get(entry.param, {})
        if (floats := table.translated(own)) is not None:
            # Coded one by one, so that all moments are never in memory as floats.
            is_coded = groups[entry.group].get("state_bits") and id(entry.param) not in in_floats
            own = recoding.as_codes(rule, floats) if is_coded else floats
        # A lazy parameter has no shape to check yet, and keeps this until the first step.
        state[entry.param] = recoding.without_leftovers(rule, own, held)
    batches, read = stepper.batches(groups, state, lambda p: bool(state.get(p)), loading=True)
    checkpoint.check_state(batches)
    checkpoint.check_rule(batches, saved_groups)
    with torch.inference_mode(False):
        checkpoint.adopt(batches, current)
    state.update((member.param, {}) for batch in batches for member in batch.members)
    store([batch for batch in batches if _keep_started(batch, state)], read, state, for_step=False)
    return state


def _keep_started(batch: Batch, state: dict[Any, Any]) -> bool:
    """Drops the members whose state has only a wrapper's entries, which are loaded unchanged."""
    keys = batch.program.initial.keys()
    idle = {m for m in batch.members if keys.isdisjoint(m.draft) and not m.replaced}
    state.update((member.param, member.draft) for member in idle)
    batch.members = [member for member in batch.members if member not in idle]
    return bool(batch.members)
