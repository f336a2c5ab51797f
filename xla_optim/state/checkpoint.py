"""State dicts in torch's format, both ways."""

import math
import numbers
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from xla_optim import options, xla_runtime
from xla_optim.backends import xla_packs
from xla_optim.batch import Batch
from xla_optim.graph import Kind
from xla_optim.rule import Rule
from xla_optim.state import counts
from xla_optim.tensors import has_data, is_plain, is_xla
from xla_optim.tracing.precision import STATE_KEYS

SKIPPED_STEPS = "skipped_steps"


def make_readable(states: Mapping[Any, Any]) -> None:
    """Computes the state on XLA in bulk. Left to whoever saves it, each entry would compile."""
    entries = [x for state in states.values() if isinstance(state, dict) for x in state.values()]
    with torch.inference_mode(False):
        xla_packs.compute_rows([x for x in entries if type(x) is Tensor and is_xla(x)])


def gather_factored(state: dict[Any, Any], param: Tensor) -> dict[Any, Any]:
    """Puts sharded state that is smaller than its parameter on the CPU.

    It is replicated along the axes that it lacks, and torch_xla's SPMD planner silently leaves
    partly replicated tensors out of a checkpoint.
    """
    if not (is_xla(param) and xla_runtime.is_spmd()):
        return state
    factored = {
        key: value
        for key, value in state.items()
        if isinstance(value, Tensor) and is_xla(value) and value.ndim and value.shape != param.shape
    }
    xla_runtime.launch_if_pending(list(factored.values()))
    return state | {key: value.cpu() for key, value in factored.items()} if factored else state


def merge_groups(
    rule: Rule,
    defaults: Mapping[str, Any],
    groups: Sequence[dict[str, Any]],
    state_dict: Mapping[str, Any],
) -> list[dict[str, Any]]:
    """The checkpoint's groups, completed from the optimizer's own and checked."""
    for key in ("state", "param_groups"):
        if key not in state_dict:
            raise ValueError(f"The state dict has no {key!r}, so it is not an optimizer's")
    saved_groups = state_dict["param_groups"]
    if len(saved_groups) != len(groups):
        raise ValueError("loaded state dict has a different number of parameter groups")
    merged = []
    for index, (group, saved) in enumerate(zip(groups, saved_groups, strict=True)):
        if len(saved["params"]) != len(group["params"]):
            raise ValueError(
                "loaded state dict contains a parameter group that doesn't match the size of "
                f"optimizer's group: group {index} has {len(saved['params'])} parameters, not "
                f"{len(group['params'])}"
            )
        known = {name: group[name] for name in (*defaults, *options.DEFAULTS) if name in group}
        # How to run is this process's choice: the checkpoint may come from another device.
        theirs = {
            name: value
            for name, value in saved.items()
            if name not in options.EXECUTION_FLAGS and name != SKIPPED_STEPS
        }
        merged.append(known | theirs)
        options.check_group(defaults, merged[-1], index)
        _check_ranges(rule, {**defaults, **group}, {**defaults, **merged[-1]}, index)
    options.check_agreement(merged)
    return merged


def _check_ranges(rule: Rule, own: dict[str, Any], loaded: dict[str, Any], index: int) -> None:
    """The constructor's checks, which torch applies to neither groups nor schedulers."""
    if "initial_lr" in loaded and isinstance(loaded["lr"], numbers.Real):
        loaded["lr"] = abs(loaded["lr"])  # A decay can end just below zero.
    if (problem := _objection(rule, loaded)) and not _objection(rule, own):
        raise ValueError(f"Group {index} of the state dict cannot be used: {problem}")


def _objection(rule: Rule, group: Mapping[str, Any]) -> ValueError | None:
    try:
        rule._check_options(group)
    except ValueError as error:
        return error
    return None


def warn_of_overrides(
    groups: Sequence[Mapping[str, Any]], loaded: Sequence[Mapping[str, Any]]
) -> None:
    """torch's options are expected to come from the checkpoint. Ours change how training works."""
    changes = {
        f"{name}={options.get(new, name)!r} in place of {old[name]!r}": None
        for old, new in zip(groups, loaded, strict=True)
        for name in options.FEATURES
        if options.is_set(old, name) and not options.same(old[name], options.get(new, name))
    }
    if changes:
        warnings.warn(
            f"The state dict sets {', '.join(changes)}. To keep your own value, set it in "
            "optimizer.param_groups after loading.",
            stacklevel=1,
        )


def skipped_steps(state_dict: Mapping[str, Any]) -> int:
    groups = state_dict["param_groups"]
    count = groups[0].get(SKIPPED_STEPS, 0) if groups else 0
    count = count.item() if isinstance(count, Tensor) and count.numel() == 1 else count
    if not (isinstance(count, int | float) and 0 <= count < 2**31 and count == int(count)):
        raise ValueError(f"{SKIPPED_STEPS} in the state dict must be a count, not {count!r}")
    return int(count)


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


def check_state(batches: Sequence[Batch]) -> None:
    """Raises unless training can go on from the drafts."""
    unrecognised, recognised = None, False
    for batch in batches:
        needed = [key for key in batch.program.initial if key not in STATE_KEYS]
        for member in batch.members:
            missing = [key for key in needed if key not in member.draft]
            if missing and missing != needed:
                raise ValueError(f"The state of {member.label} lacks {missing[0]!r}")
            if missing and member.draft.keys() - STATE_KEYS:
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


def adopt(batch: Batch, current: Mapping[Tensor, Any]) -> None:
    """Brings the checkpoint's values in the drafts into the form that this optimizer keeps.

    As in torch, a tensor that has that form is shared with the checkpoint. XLA gets copies, which
    can be packed, of all but the tensors that the optimizer already holds.
    """
    program, from_xla = batch.program, []
    for member in batch.members:
        param, draft, held = member.param, member.draft, current.get(member.param, {})
        for key, value in draft.items():
            if key not in program.initial:
                draft[key] = extra_entry(value, param)
            elif not isinstance(value, Tensor) or (is_xla(value) and value is held.get(key)):
                pass  # torch.distributed.checkpoint loads into the tensors that we gave it.
            elif is_xla(value):
                from_xla.append((draft, key))
            elif key in program.tensors:
                draft[key] = _laid_out_like(value, param, batch.state_dtypes[key])
            elif has_data(value):
                draft[key] = _scalar(value, batch, held.get(key))
    tensors = [draft[key] for draft, key in from_xla]
    xla_packs.compute_rows(tensors)
    xla_runtime.launch_if_pending(tensors)
    for (draft, key), value in zip(from_xla, xla_runtime.download(tensors), strict=True):
        draft[key] = value.item() if key in program.scalars else value.detach()


def _scalar(value: Tensor, batch: Batch, held: Any) -> Tensor | float:
    """A number, unless the tensor can stay."""
    if batch.device.type == "xla":
        return value if value is held else value.item()
    home = batch.device if batch.program.scalars_on_device else torch.device("cpu")
    is_full = value.dtype is torch.float32 and value.item() >= counts.FLOAT32_COUNTS_TO // 2
    stays = value.device == home and value.dtype in (torch.float32, torch.float64) and not is_full
    return value if stays else value.item()


def _laid_out_like(tensor: Tensor, param: Tensor, dtype: torch.dtype) -> Tensor:
    """Fused kernels walk the parameter and its state through memory together."""
    if is_xla(param) or tensor.layout is not torch.strided or tensor.shape != param.shape:
        return tensor
    if is_plain(param) and tensor.stride() != param.stride():
        like_param = torch.empty_like(param.detach(), dtype=dtype)
        if like_param.stride() != tensor.stride():
            return like_param.copy_(tensor)
    return tensor


def extra_entry(value: Any, param: Tensor) -> Any:
    """An entry that the rule does not use is kept, on the parameter's device as in torch."""

    def moved(tensor: Tensor) -> Tensor:
        if is_xla(param) and tensor.ndim:
            return tensor.detach().cpu().to(param.device)
        return tensor.to(param.device) if tensor.ndim else tensor

    return tree_map_only(Tensor, moved, value)
