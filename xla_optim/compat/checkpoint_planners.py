"""Mends the two places where the planners of torch.distributed.checkpoint silently lose state.

They are mended where they are, so that scripts and checkpoint managers need no planner of ours.
"""

import dataclasses
import functools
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
        paths = getattr(metadata, "planner_data", None)
        for path in paths.values() if isinstance(paths, Mapping) else ():
            _make_room(state_dict, path, keys)
        return original(self, state_dict, metadata, *args, **kwargs)

    planner.set_up_planner = set_up_planner


def _make_room(state_dict: Any, path: Any, keys: Collection[str]) -> None:
    is_in_a_group = isinstance(path, tuple) and len(path) > 2 and path[-3] == "param_groups"
    if not (is_in_a_group and path[-1] in keys):
        return
    group = state_dict
    for name in path[:-1]:
        try:
            group = group[name]
        except (LookupError, TypeError):
            return  # This optimizer is not being loaded.
    if isinstance(group, dict) and "params" in group:
        group.setdefault(path[-1], None)
