"""Every lasting change that we make to torch, torch_xla or another library. `doctor` lists them."""

import enum
from typing import Any


class Patch(enum.Enum):
    """What is changed, when, and why."""

    PARTIAL_SYNCS = (
        "torch_xla's sync of some tensors",
        "at the first step on XLA",
        "it would free buffers that the optimizer's state still needs",
    )
    STALE_VIEWS = (
        "torch_xla 2.5's saving of tensors",
        "when state is first packed",
        "it would save an old value of a view",
    )
    SEEDS = (
        "torch_xla's seeding and its sync",
        "when capture, checkpointing or the profiler first needs the generator",
        "it cannot otherwise move the generator without seeding it",
    )
    LOAD_PLANNERS = (
        "the load planners of distributed checkpoints",
        "after a state_dict(), once they are imported",
        "they would drop the entries that only the checkpoint has",
    )
    SAVE_PLANNER = (
        "torch_xla's SPMD save planner",
        "when there is state under SPMD, once it is imported",
        "it would drop shards that several devices hold",
    )
    FLAT_STATE_DICTS = (
        "torch's reader of flattened state dicts",
        "when state is rounded at random, once it is imported",
        "it would refuse a checkpoint that has no count for the noise",
    )
    XLA_CHECKPOINT = (
        "torch_xla's gradient checkpointing",
        "at the first captured call",
        "its second forward pass would not be captured",
    )
    CONSTRUCTORS = (
        "the optimizer classes that we match",
        "under run, once they are imported",
        "they give our optimizers",
    )
    CLIPPING = ("torch's gradient clipping", "under run", "it is traced as one node")
    TORCH_CHECKPOINT = (
        "torch.utils.checkpoint and torch.random.fork_rng",
        "under run, where torch_xla is installed",
        "torch's gradient checkpointing does not know XLA",
    )
    XLA_DEVICE_MODULE = (
        "the new attribute torch.xla",
        "when torch's checkpointing first runs on XLA",
        "torch looks for the generator there",
    )
    AUTOCAST_ATTENTION = (
        "attention under XLA's autocast",
        "under run, once torch_xla is imported",
        "it would refuse the mixed dtypes that CUDA's autocast takes",
    )
    ACCELERATE_STATE = (
        "accelerate's loader for XLA, and safetensors' search for shared tensors",
        "under run, once they are imported",
        "save_state and load_state would fail on XLA",
    )
    MODULE_CALLS = (
        "the call of every nn.Module",
        "under run --capture",
        "it finds the models to capture",
    )


applied: set[Patch] = set()


def apply(patch: Patch, owner: object, name: str, replacement: Any) -> None:
    setattr(owner, name, replacement)
    applied.add(patch)
