"""The per-parameter state of a state dict: checking it, taking it in, and handing it out."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from xla_optim.backends.batch import Batch, Member
from xla_optim.backends.platform import Platform
from xla_optim.backends.platforms import by_platform, platform_of
from xla_optim.backends.scalars import FLOAT32_COUNTS_TO
from xla_optim.compat.tensors import has_data, is_plain, storage_id
from xla_optim.ir.graph import Kind
from xla_optim.rule import Rule
from xla_optim.state import counts, placement

# For each rule whose checkpoints hold all that some other rule needs: an entry and an option that
# together give it away.
_SIGNS_OF_RULES = (
    ("AdEMAMix", "exp_avg_slow", "alpha"),
    ("Prodigy", "p0", "d0"),
    ("AdamWScheduleFree", "z", "weight_lr_power"),
    ("NAdam", "mu_product", "momentum_decay"),
    ("Adamax", "exp_inf", "betas"),
    ("Adam or a relative", "exp_avg_sq", "betas"),
    ("Adam or a relative", "first_moment_codes", "betas"),
    ("TransformersAdafactor", "exp_avg_sq_row", "decay_rate"),
    ("TransformersAdafactor", "exp_avg_sq", "decay_rate"),
    ("NorMuon", "second_momentum_buffer", "beta2"),
    ("Adadelta", "acc_delta", "rho"),
    ("RMSprop", "square_avg", "centered"),
    ("Adagrad", "sum", "lr_decay"),
    ("Rprop", "step_size", "etas"),
    ("ASGD", "ax", "lambd"),
)


def make_readable(states: Mapping[Any, Any]) -> None:
    entries = [x for state in states.values() if isinstance(state, dict) for x in state.values()]
    for platform, tensors in by_platform([x for x in entries if isinstance(x, Tensor)]):
        platform.make_readable(tensors)


def for_saving(rule: Rule, state: dict[Any, Any], param: Tensor) -> dict[Any, Any]:
    """A parameter's state as a state dict has it."""
    state = platform_of(param.device).for_saving(state, param)
    if not rule.flat_in_checkpoints:
        return state
    flat = {
        key: platform_of(state[key].device).flattened(state[key])
        for key in rule.flat_in_checkpoints
        if key in state and state[key].ndim != 1
    }
    return state | flat if flat else state


def check_keys(saved: Mapping[Any, Any], keys: Sequence[Any]) -> None:
    """Raises if state that is meant for parameters would reach none."""
    known = set(keys)
    strays = [key for key in saved if key not in known]
    if misspelled := [key for key in strays if key in map(str, known)]:
        raise ValueError(
            f"The state dict's keys {misspelled} are text, but its groups list numbers"
        )
    per_parameter = [
        key
        for key in strays
        if isinstance(saved[key], Mapping)
        and any(isinstance(value, Tensor) for value in saved[key].values())
    ]
    if per_parameter and known.isdisjoint(saved):
        raise ValueError(
            f"None of the state dict's keys, such as {per_parameter[0]!r}, is a parameter of its "
            "groups, so all of its state would be lost"
        )


def check_rule(batches: Sequence[Batch], saved_groups: Sequence[Mapping[str, Any]]) -> None:
    """Raises for another rule's checkpoint, whose rates would silently replace this one's."""
    for batch in batches:
        program = batch.program
        for member in batch.members:
            unused = member.draft.keys() - program.initial.keys()
            for name, entry, option in _SIGNS_OF_RULES if unused else ():
                # torch loads those that a rule lists as foreign, so they get only a warning.
                is_foreign = option in program.rule.foreign_options
                if entry in unused and option in saved_groups[member.group] and not is_foreign:
                    raise ValueError(
                        f"The state of {member.label} has {entry!r}, so the state dict is from "
                        f"{name}, and its options do not suit this optimizer"
                    )


def check_state(batches: Sequence[Batch]) -> None:
    """Raises unless training can go on from the drafts."""
    unrecognised, recognised = None, False
    for batch in batches:
        needed = list(batch.program.rule_keys)
        for member in batch.members:
            missing = [key for key in needed if key not in (*member.draft, *member.replacements)]
            if missing and missing != needed:
                raise ValueError(f"The state of {member.label} lacks {missing[0]!r}")
            if missing and member.draft.keys() - batch.program.initial.keys():
                found = list(member.draft)
                unrecognised = f"The state of {member.label} has {found}, but none of {needed}"
            recognised |= bool(needed) and not missing
        for key, node in batch.program.scalars.items():
            members = [m for m in batch.members if has_data(m.draft.get(key))]
            values = counts.read([member.draft[key] for member in members])
            for member, value in zip(members, values, strict=True):
                if node.kind is Kind.INT and not 0 <= value < math.inf:
                    raise ValueError(f"State {key!r} of {member.label} is {value}, not a count")
    # On its own, such a state may be a wrapper's, for a parameter that has yet to be stepped.
    if unrecognised and not recognised:
        raise ValueError(unrecognised)


def adopt(batches: Sequence[Batch], current: Mapping[Tensor, Any]) -> None:
    """Brings the checkpoint's values in the drafts into the form that this optimizer keeps.

    Tensors that the optimizer already holds stay: torch.distributed.checkpoint loads into them.
    """
    to_copy: dict[Platform, list[tuple[Batch, Member, str]]] = defaultdict(list)
    values = [x for batch in batches for member in batch.members for x in member.draft.values()]
    users = Counter(map(_memory, values))
    for platform, tensors in by_platform(x for x in values if isinstance(x, Tensor)):
        platform.make_readable(tensors)
        platform.settle(tensors)  # Or what was loaded into them would join the training graph.
    to_read: list[tuple[dict[str, Any], str]] = []
    for batch in batches:
        program = batch.program
        for member in batch.members:
            param, draft, held = member.param, member.draft, current.get(member.param, {})
            for key, value in draft.items():
                if key not in program.initial:
                    draft[key] = value if value is held.get(key) else _extra_entry(value, param)
                elif not (isinstance(value, Tensor) and has_data(value)) or value is held.get(key):
                    pass
                elif key in program.scalars:
                    to_read += [] if _can_stay(value, batch) else [(draft, key)]
                elif not platform_of(value.device).shares_checkpoints:
                    to_copy[platform_of(value.device)].append((batch, member, key))
                elif platform_of(param.device).shares_checkpoints and users[_memory(value)] == 1:
                    draft[key] = _laid_out_like(value, param, batch.state_dtypes[key])
    numbers = counts.read([draft[key] for draft, key in to_read])
    for (draft, key), number in zip(to_read, numbers, strict=True):
        draft[key] = number
    for platform, found in to_copy.items():
        tensors = [member.draft[key] for _, member, key in found]
        copies = platform.copy_for_loading(tensors, [member.param for _, member, _ in found])
        for batch, member, key in found:
            member.draft[key] = placement.placed(batch, member.param, key, next(copies))


def _memory(entry: Any) -> int:
    is_ordinary = isinstance(entry, Tensor) and is_plain(entry) and entry.layout is torch.strided
    return storage_id(entry) if is_ordinary else id(entry)


def _can_stay(scalar: Tensor, batch: Batch) -> bool:
    home = batch.device if batch.program.scalars_on_device else torch.device("cpu")
    if not (platform_of(batch.device).shares_checkpoints and scalar.device == home):
        return False
    is_exact = scalar.dtype is torch.float32 and scalar.item() < FLOAT32_COUNTS_TO // 2
    return is_exact or scalar.dtype is torch.float64


def _laid_out_like(tensor: Tensor, param: Tensor, dtype: torch.dtype) -> Tensor:
    """Fused kernels walk the parameter and its state through memory together."""
    is_comparable = (
        is_plain(param) and tensor.layout is torch.strided and tensor.shape == param.shape
    )
    if is_comparable and tensor.stride() != param.stride():
        like_param = torch.empty_like(param.detach(), dtype=dtype)
        if like_param.stride() != tensor.stride():
            return like_param.copy_(tensor)
    return tensor


def _extra_entry(value: Any, param: Tensor) -> Any:
    """An entry that the rule does not use is kept, on the parameter's device as in torch."""

    def moved(tensor: Tensor) -> Tensor:
        (own,) = platform_of(tensor.device).copy_for_loading([tensor], [param])
        if own.ndim and own.is_cpu and own.layout is torch.strided:
            # Under SPMD, `to` would keep a copy on the host until somebody uses the tensor.
            own = platform_of(param.device).place(own, param, own.dtype, None)
        return own.to(param.device if tensor.ndim else tensor.device)

    return tree_map_only(Tensor, moved, value)
