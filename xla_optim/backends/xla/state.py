"""Puts state on an XLA device, and finds it there again on every step."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xla_optim.backends.batch import Batch, Member
from xla_optim.backends.xla import packs, tuning
from xla_optim.backends.xla.computation import Ref
from xla_optim.compat import spmd, xla_runtime, xla_writes
from xla_optim.compat.tensors import storage_id


def may_pack(batch: Batch, param: Tensor) -> bool:
    is_small = tuning.rows_per_pack(param.shape) > 1
    return is_small and not batch.program.has_products and _can_pack(batch)


def pack_new_state(batch: Batch, members: Sequence[Member]) -> None:
    """Packs small parameters' state, unless some of it is on the device and usable already."""
    keys, packer = list(batch.program.tensors), packs.Packer(batch.device)
    small: dict[tuple[int, ...], list[Member]] = defaultdict(list)
    for member in members:
        forms = ((member.draft[key], batch.state_dtypes[key]) for key in keys)
        is_new = keys and not any(x.device == batch.device and x.dtype is to for x, to in forms)
        if is_new and may_pack(batch, member.param):
            small[tuple(member.param.shape)].append(member)
    for shape, alike in small.items():
        rows = tuning.rows_per_pack(shape)
        for start, key in itertools.product(range(0, len(alike), rows), keys):
            drafts = [member.draft for member in alike[start : start + rows]]
            if len(drafts) > 1:
                stacked = torch.stack([x[key].detach().cpu() for x in drafts])
                stacked = stacked.to(batch.state_dtypes[key])
                for draft, row in zip(drafts, packer.pack(stacked), strict=True):
                    draft[key] = row


def upload_scalars(batch: Batch, column: Tensor) -> list[Tensor]:
    """Puts one scalar state entry of several members on the device, in a pack if possible."""
    if not _can_pack(batch, scalars=True):
        return [xla_runtime.upload(number, batch.device) for number in column.unbind()]
    uniform = bool((column == column[0]).all())
    return packs.Packer(batch.device).pack(column, uniform=uniform)


def _can_pack(batch: Batch, *, scalars: bool = False) -> bool:
    """Rows are views, so they need functionalization.

    Under SPMD only scalars are packed, because any parameter may be sharded later.
    """
    is_ours = batch.backend == "xla"
    has_views = xla_runtime.is_functional(batch.members[0].param)
    return is_ours and has_views and (scalars or not spmd.is_on())


def group_by_pack(batch: Batch) -> None:
    """Orders the members so that those of one pack are neighbours, as its rows are."""
    together: dict[object, list[tuple[int, Member]]] = defaultdict(list)
    for member in batch.members:
        rows = (packs.row_of(member.draft[key]) for key in batch.program.tensors)
        row = next(rows, None)
        together[id(row.pack) if row else member].append((row.place if row else 0, member))
    by_row = operator.itemgetter(0)
    batch.members = [x for found in together.values() for _, x in sorted(found, key=by_row)]


class FoundState(NamedTuple):
    tensors: list[Tensor]  # The entries that are not packed, and then the packs.
    used_rows: list[tuple[Tensor, Tensor]]  # Rows that need their stand-ins back, with those.


class StateLayout:
    """Which device tensors hold a list of state entries. It keeps none of them alive."""

    def __init__(self, entries: list[Tensor], first_input: int) -> None:
        found = list(map(packs.row_of, entries))
        rows = [row for row in found if row]
        self._is_row = [row is not None for row in found]
        self._is_whole = [row is None for row in found]
        self._row_addresses = [storage_id(row.pack) for row in rows]
        self._places = [row.place for row in rows]
        self._stand_ins = [packs.info(row.pack).stand_ins[row.place] for row in rows]
        # For each pack, the number of a row that leads to it.
        self._row_of_pack = {address: number for number, address in enumerate(self._row_addresses)}
        own_packs = [rows[number].pack for number in self._row_of_pack.values()]
        whole = list(itertools.compress(entries, self._is_whole))
        self.writer = xla_writes.StateWriter([*whole, *own_packs])
        input_of = dict(zip(self._row_of_pack, itertools.count(first_input + len(whole))))
        whole_inputs = itertools.count(first_input)
        self.refs = [
            Ref(input_of[storage_id(row.pack)], row.place) if row else Ref(next(whole_inputs))
            for row in found
        ]
        self.rows_in_pack = {input_of[storage_id(pack)]: len(pack) for pack in own_packs}

    def find(self, entries: list[Tensor]) -> FoundState | None:
        """Returns None if the entries are no longer laid out like this."""
        rows = list(itertools.compress(entries, self._is_row))
        if list(map(storage_id, rows)) != self._row_addresses:
            return None
        is_used = map(operator.is_not, map(xla_runtime.unwrap, rows), self._stand_ins)
        used_rows = []
        for number in itertools.compress(itertools.count(), is_used):
            row = packs.row_of(rows[number])
            if row is None or row.place != self._places[number]:
                return None
            used_rows.append((rows[number], self._stand_ins[number]))
        tensors: list[Any] = list(itertools.compress(entries, self._is_whole))
        tensors += [rows[number]._base for number in self._row_of_pack.values()]
        return FoundState(tensors, used_rows) if self.writer.fits(tensors) else None
