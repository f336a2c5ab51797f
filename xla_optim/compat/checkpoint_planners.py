"""Mends the two places where the planners of torch.distributed.checkpoint silently lose state.

They are mended where they are, so that scripts and checkpoint managers need no planner of ours.
"""

import contextlib
import dataclasses
import functools
import itertools
import operator
from collections.abc import Collection, Mapping
from typing import Any

import torch


@functools.cache
def save_repeated_shards() -> None:
    """Under SPMD, has a tensor saved although several of this host's devices hold one shard.

    torch_xla takes a repeated shard for another host's, and drops every copy of it.
    """
    if not torch.distributed.is_available():
        return
    from torch_xla.experimental.distributed_checkpoint import SPMDSavePlanner

    original = SPMDSavePlanner.create_local_plan

    @functools.wraps(original)
    def create_local_plan(self: Any) -> Any:
        plan = original(self)
        once = {item.index: item for item in plan.items}  # Equal by name and offset.
        return dataclasses.replace(plan, items=list(once.values()))

    SPMDSavePlanner.create_local_plan = create_local_plan


@functools.cache
def load_group_keys(keys: tuple[str, ...], *, spmd: bool) -> None:
    """Has these keys of an optimizer's groups loaded whenever the checkpoint has them.

    A planner loads only the keys that a state dict already has, and refuses a checkpoint that lacks
    one. Always listing ours would shut out the checkpoints of torch.optim and of earlier releases.
    """
    if not torch.distributed.is_available():
        return
    planner: Any
    if spmd:
        from torch_xla.experimental.distributed_checkpoint import SPMDLoadPlanner

        planner = SPMDLoadPlanner
    else:
        from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner

        planner = DefaultLoadPlanner
    original = planner.set_up_planner

    @functools.wraps(original)
    def set_up_planner(
        self: Any, state_dict: Any, metadata: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        stored = getattr(metadata, "planner_data", None)
        paths = set(stored.values()) if isinstance(stored, Mapping) else set()
        for path in (path for path in paths if isinstance(path, tuple) and len(path) > 2):
            with contextlib.suppress(LookupError, TypeError):  # This part is not being loaded.
                if path[-3] == "param_groups" and path[-1] in keys:
                    _find(state_dict, path[:-1]).setdefault(path[-1], None)
                _match_schedule_free(state_dict, path, paths)
        return original(self, state_dict, metadata, *args, **kwargs)

    planner.set_up_planner = set_up_planner


def _match_schedule_free(state_dict: Any, path: tuple[Any, ...], paths: Collection[Any]) -> None:
    """Asks for the entries that this checkpoint has, which depend on its mode and its release.

    Inside `combine`, 0.2.0 kept the counters only with each parameter.
    """

    def lacks(name: str) -> bool:
        return (*path[:-1], name) not in paths

    if (path[-3], path[-1]) == ("param_groups", "train_mode"):
        for name in filter(lacks, ("k", "weight_sum", "lr_max", "scheduled_lr")):
            _find(state_dict, path[:-1]).pop(name, None)
    elif (path[-3], path[-1]) == ("state", "z"):
        states = _find(state_dict, path[:-2])
        key = (
            path[-2]
            if path[-2] in states
            else next((x for x in states if str(x) == path[-2]), None)
        )
        entries = states[key] = dict(states[key])  # The original is the optimizer's live state.
        if lacks("train_weights"):
            entries.pop("train_weights", None)
        for name in itertools.filterfalse(lacks, ("weight_sum", "lr_max")):
            entries.setdefault(name, torch.zeros((), dtype=torch.float64, device="cpu"))


def _find(state_dict: Any, path: tuple[Any, ...]) -> Any:
    return functools.reduce(operator.getitem, path, state_dict)
