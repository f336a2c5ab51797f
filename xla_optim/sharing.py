"""Finds parameters whose updates touch the same memory. As in torch, they are stepped in turn."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from xla_optim.backends import xla_packs
from xla_optim.tensors import is_plain, is_xla, storage_id

_EVERYTHING = 2**63


def rounds(written: Sequence[Iterable[Any]]) -> list[int]:
    """For each update, given the objects that it writes, the round in which it can run."""
    spans: dict[object, list[tuple[int, int, int]]] = defaultdict(list)
    for update, objects in enumerate(written):
        for memory, start, end in map(_span, objects):
            spans[memory].append((start, end, update))
    waits_for: dict[int, set[int]] = defaultdict(set)
    for found in spans.values():
        reaching: list[tuple[int, int]] = []
        for start, end, update in sorted(found):
            reaching = [earlier for earlier in reaching if earlier[0] > start]
            for _, other in reaching:
                if other != update:
                    waits_for[max(update, other)].add(min(update, other))
            reaching.append((end, update))
    result = [0] * len(written)
    for update in sorted(waits_for):
        result[update] = 1 + max(result[earlier] for earlier in waits_for[update])
    return result


def _span(written: Any) -> tuple[object, int, int]:
    """The memory that it lies in, and from where to where."""
    if not (isinstance(written, Tensor) and is_plain(written) and written.layout is torch.strided):
        return id(written), 0, _EVERYTHING
    if is_xla(written):  # XLA tensors have no offsets or strides, so only rows can be told apart.
        row = xla_packs.row_of(written)
        return (storage_id(written), *((row.place, row.place + 1) if row else (0, _EVERYTHING)))
    last = sum(
        (size - 1) * step for size, step in zip(written.shape, written.stride(), strict=True)
    )
    start = written.data_ptr()
    end = start + (last + 1) * written.element_size() if written.numel() else start
    return storage_id(written) if written.is_meta else written.device, start, end
