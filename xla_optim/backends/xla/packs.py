"""A pack stacks the state of several small parameters in one XLA tensor, so that a step handles
fewer tensors. `optimizer.state` holds lasting views of the rows, and only they keep a pack alive.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xla_optim.compat import xla_runtime, xla_writes
from xla_optim.compat.tensors import is_xla, storage_id

_INFO = "_xla_optim_pack"


@dataclass(eq=False)
class PackInfo:
    """What is known about a pack. It is an attribute of the stacked tensor.

    A row that has been used holds a pending slice, which would be an output of the next graph.
    So each step puts a placeholder, its stand-in, back into the row's wrapper. Any use of the row
    rebuilds it from the pack first, so a row that still holds its stand-in is untouched.
    """

    stand_ins: list[Tensor]
    uniform_at: int | None = None  # The id that the pack had when its rows were known to be equal.


class Row(NamedTuple):
    pack: Tensor
    place: int


class Packer:
    """Makes packs. Those of one shape share their stand-ins."""

    def __init__(self, device: torch.device) -> None:
        xla_writes.refresh_views_for_saving()
        self._device = device
        self._stand_ins: dict[object, list[Tensor]] = {}

    def pack(self, stacked: Tensor, *, uniform: bool = False) -> list[Tensor]:
        """Uploads a CPU tensor as a pack, and returns its rows."""
        stand_ins = self._stand_ins.setdefault((stacked.shape[1:], stacked.dtype), [])
        # A stand-in is never read. If it were, it should not pass for a value.
        poison = torch.full_like(stacked[0], math.nan if stacked.is_floating_point() else -1)
        stand_ins += xla_runtime.upload_bare(
            [poison] * (len(stacked) - len(stand_ins)), self._device
        )
        pack = xla_runtime.upload(stacked, self._device)
        setattr(pack, _INFO, PackInfo(stand_ins[: len(stacked)]))
        with xla_runtime.lazily():
            rows = [pack[place] for place in range(len(stacked))]
        xla_writes.commit_to_views(pack)
        for row, stand_in in zip(rows, stand_ins, strict=False):
            xla_writes.set_bare_tensor(row, stand_in)
        set_uniform(pack, uniform)
        return rows


def info(pack: Tensor) -> PackInfo:
    found: PackInfo = getattr(pack, _INFO)
    return found


def is_uniform(pack: Tensor) -> bool:
    """Whether all rows are known to be equal, without reading them. Every edit changes the id."""
    return info(pack).uniform_at == xla_runtime.tensor_id(pack)


def set_uniform(pack: Tensor, uniform: bool) -> None:
    info(pack).uniform_at = xla_runtime.tensor_id(pack) if uniform else None


def row_of(entry: Any) -> Row | None:
    """The row that a state entry is, unless it is another tensor or has been reshaped."""
    pack = entry._base if type(entry) is Tensor and is_xla(entry) else None
    if pack is None or not hasattr(pack, _INFO) or storage_id(entry) != storage_id(pack):
        return None
    held = xla_runtime.unwrap(entry)
    for place, stand_in in enumerate(info(pack).stand_ins):
        if held is stand_in:
            return Row(pack, place)
    # The row has been used. Taking the same view of a numbered tensor shows which row it is.
    numbered = torch.arange(pack.numel(), dtype=torch.int32, device="cpu").view(pack.shape)
    picked = xla_writes.replay_view(entry, numbered)
    if entry.dtype is not pack.dtype or picked.shape != pack.shape[1:]:
        return None
    place = int(picked.reshape(-1)[0]) // picked.numel()
    return Row(pack, place) if torch.equal(picked, numbered[place]) else None


def is_row(entry: Tensor) -> bool:
    return hasattr(entry._base, _INFO)


def compute_rows(entries: list[Tensor]) -> None:
    """Gives the rows their values with one small program. Read one by one, each would compile."""
    packs = {id(x._base): x._base for x in entries if is_row(x)}
    rows = [entry for entry in entries if id(entry._base) in packs]
    xla_runtime.launch_if_pending([pack for pack in packs.values() if pack is not None])
    if rows and xla_runtime.is_pending(rows):
        xla_runtime.compute(rows)
