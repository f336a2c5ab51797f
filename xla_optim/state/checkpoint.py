"""State dicts in torch's format, both ways."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from xla_optim import options, xla_runtime
from xla_optim.batch import Batch
from xla_optim.state.packs import Row, compute_rows, resolve
from xla_optim.state.placement import host_scalar_dtype, read_scalars
from xla_optim.state.store import slots
from xla_optim.tensors import is_xla

SKIPPED_STEPS = "skipped_steps"

# Optimizers that have these store the same keys as others that do not.
_TELLTALE_OPTIONS = ("amsgrad", "momentum_decay", "decoupled_weight_decay")


def export_state(states: Mapping[Any, Any]) -> dict[Any, Any]:
    """Plain dictionaries. As in torch the tensors are live, but scalars on a device are copied."""
    exported = {key: slots(x) if isinstance(x, dict) else x for key, x in states.items()}
    rows = [
        (state, key, slot)
        for state in exported.values()
        if isinstance(state, dict)
        for key, slot in state.items()
        if isinstance(slot, Row)
    ]
    packs = list(dict.fromkeys(row.pack for _, _, row in rows))
    for pack in packs:
        pack.collect()
    launch_pending(pack.tensor for pack in packs)
    compute_rows([pack for pack in packs if not pack.holds_scalars])

    scalars = [item for item in rows if _needs_copy(item[2])]
    values = read_scalars([row for _, _, row in scalars])
    for (state, key, row), value in zip(scalars, values, strict=True):
        stored = row.pack.tensor.dtype
        dtype = stored if stored.is_floating_point else host_scalar_dtype([value], is_counter=True)
        state[key] = torch.tensor(value, dtype=dtype, device="cpu")
    for state, key, _ in rows:
        state[key] = resolve(state[key])
    return exported


def _needs_copy(row: Row) -> bool:
    """torch wants float scalars on the CPU."""
    tensor = row.pack.tensor
    return row.pack.holds_scalars and not (tensor.is_cpu and tensor.is_floating_point())


def gather_factored(state: dict[Any, Any], param: Tensor) -> None:
    """Puts sharded state that is smaller than its parameter on the CPU.

    It is replicated along the axes that it lacks, and torch_xla's SPMD planner silently leaves
    partly replicated tensors out of a checkpoint.
    """
    if is_xla(param) and xla_runtime.is_spmd():
        for key, value in state.items():
            if isinstance(value, Tensor) and is_xla(value) and value.shape != param.shape:
                launch_pending([value])
                state[key] = value.cpu()


def launch_pending(tensors: Iterable[Tensor]) -> None:
    """Reading a result of the step in flight would compile a part of its graph. Run it whole."""
    on_xla = [tensor for tensor in tensors if is_xla(tensor)]
    if on_xla and xla_runtime.is_pending(on_xla):
        for device in {tensor.device for tensor in on_xla}:
            xla_runtime.sync(device, wait=True)


def merge_groups(
    owner: str,
    defaults: Mapping[str, Any],
    groups: Sequence[dict[str, Any]],
    state_dict: Mapping[str, Any],
) -> list[dict[str, Any]]:
    """The checkpoint's groups, completed from the optimizer's own."""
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
        problem = f"The state dict is not from {owner}: its group {index}"
        for name in _TELLTALE_OPTIONS:
            if name in saved and name not in defaults:
                raise ValueError(f"{problem} has the option {name!r}")
        for name, default in defaults.items():
            # Flags are what later releases of torch add, and ZeRO saves only what it was given.
            optional = name in options.DEFAULTS or isinstance(default, bool | str | None)
            if name not in saved and not optional and state_dict["state"]:
                raise ValueError(f"{problem} lacks the option {name!r}")
        known = {name: group[name] for name in (*defaults, *options.DEFAULTS) if name in group}
        # How to run is this process's choice: the checkpoint may come from another device.
        theirs = {
            name: value
            for name, value in saved.items()
            if name not in options.EXECUTION_FLAGS and name != SKIPPED_STEPS
        }
        merged.append(known | theirs)
        options.check_group(merged[-1])
    options.check_agreement(merged)
    return merged


def take_ownership(batches: Sequence[Batch], current: Mapping[Tensor, Any]) -> None:
    """Replace the checkpoint's values in the batches by ones that nobody else holds."""
    from_xla = []
    values = (x for batch in batches for member in batch.members for x in member.state.values())
    launch_pending(value for value in values if isinstance(value, Tensor))
    for batch in batches:
        for member in batch.members:
            held = slots(current.get(member.param, {}))
            for key, value in member.state.items():
                if key not in batch.program.initial:
                    member.state[key] = _copy_extra(value, member.param)
                elif not isinstance(value, Tensor) or value is held.get(key):
                    pass  # torch.distributed.checkpoint loads into the tensors that we gave it.
                elif is_xla(value):
                    # On XLA a copy shares the buffer, which the original's next step donates.
                    from_xla.append((member.state, key))
                elif not is_xla(member.param):  # An upload is a copy.
                    member.state[key] = _copy_to(value, member.param.device)
    copies = xla_runtime.download([state[key] for state, key in from_xla])
    for (state, key), value in zip(from_xla, copies, strict=True):
        state[key] = value.detach()


def _copy_to(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.detach().to(device if tensor.ndim else tensor.device, copy=True)


def _copy_extra(value: Any, param: Tensor) -> Any:
    """An entry that the rule does not use is kept, on the parameter's device as in torch."""
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    return _copy_to(value.cpu() if is_xla(value) else value, param.device)
