"""Puts state on an XLA device, and finds it there again on every step."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xla_optim.backends.batch import Batch, Member
from xla_optim.backends.xla import packs, tuning
from xla_optim.backends.xla.computation import Ref
from xla_optim.compat import spmd, xla_runtime
from xla_optim.compat.tensors import storage_id

_form = operator.attrgetter("shape", "dtype", "is_xla")


def may_pack(batch: Batch, param: Tensor) -> bool:
    is_small = tuning.rows_per_pack(param.shape) > 1
    return is_small and not batch.program.has_products and _can_pack(batch)


def pack_new_state(batch: Batch, members: Sequence[Member]) -> None:
    """Packs the drafts of which a step could use none. The others stay as they are."""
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
    """One scalar of several members, as device tensors."""
    if not _can_pack(batch, scalars=True):
        return [xla_runtime.upload(number, batch.device) for number in column.unbind()]
    uniform = bool((column == column[0]).all())
    return packs.Packer(batch.device).pack(column, uniform=uniform)


def _can_pack(batch: Batch, *, scalars: bool = False) -> bool:
    """Rows are views, which need functionalization. Under SPMD any parameter may become sharded."""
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


class StateLayout:
    """Which device tensors hold a list of state entries. It keeps none of them alive."""

    def __init__(self, entries: list[Tensor], first_input: int) -> None:
        self.addresses = list(map(storage_id, entries))
        self.refs: list[Ref] = []
        # For each device tensor, an entry that leads to it, and whether that entry is a row.
        self.sources: list[tuple[int, bool]] = []
        self.sizes: dict[int, int] = {}  # Of the packs, by input.
        self._is_row: list[bool] = []
        self._stand_ins: list[Tensor] = []
        self._places: list[int] = []
        inputs: dict[int, int] = {}
        for number, entry in enumerate(entries):
            row = packs.row_of(entry)
            index = inputs.setdefault(id(row.pack if row else entry), first_input + len(inputs))
            if len(inputs) > len(self.sources):
                self.sources.append((number, row is not None))
            self.refs.append(Ref(index, row.place if row else None))
            self._is_row.append(row is not None)
            if row:
                self._stand_ins.append(packs.record(row.pack).stand_ins[row.place])
                self.sizes[index] = len(packs.record(row.pack).stand_ins)
                self._places.append(row.place)
        self._is_whole = [not is_row for is_row in self._is_row]
        self._forms = list(map(_form, itertools.compress(entries, self._is_whole)))

    def find(self, entries: list[Tensor]) -> tuple[list[Any], list[tuple[Tensor, Tensor]]] | None:
        """The device tensors, and the rows that have been used since the last step, with their
        stand-ins. None if the entries are no longer laid out like this.
        """
        if list(map(storage_id, entries)) != self.addresses:
            return None
        if list(map(_form, itertools.compress(entries, self._is_whole))) != self._forms:
            return None
        rows = list(itertools.compress(entries, self._is_row))
        changed = map(operator.is_not, map(xla_runtime.unwrap, rows), self._stand_ins)
        used = []
        for number in itertools.compress(itertools.count(), changed):
            row = packs.row_of(rows[number])
            if row is None or row.place != self._places[number]:
                return None
            used.append((rows[number], self._stand_ins[number]))
        tensors = []
        for number, is_row in self.sources:
            tensor = entries[number]._base if is_row else entries[number]
            if tensor is None or storage_id(tensor) != self.addresses[number]:
                return None
            tensors.append(tensor)
        return tensors, used
