"""Finds parameters whose updates touch the same memory. As in torch, they are stepped in turn."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xla_optim.backends.platform import WHOLE, Span
from xla_optim.backends.platforms import platform_of
from xla_optim.compat.tensors import are_contiguous_memory, is_plain, nbytes_of


def rounds(written: Sequence[Iterable[Any]]) -> list[int]:
    """For each update, given the objects that it writes, the round in which it can run."""
    if _are_apart([x for objects in written for x in objects]):
        return [0] * len(written)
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


def _are_apart(objects: list[Any]) -> bool:
    """A quick proof for the usual case."""
    tensors = [x for x in objects if isinstance(x, Tensor)]
    if len(set(map(id, objects))) < len(objects) or not are_contiguous_memory(tensors):
        return False
    starts, sizes = (np.array(list(map(x, tensors))) for x in (Tensor.data_ptr, nbytes_of))
    order = np.argsort(starts)
    return bool(((starts + sizes)[order[:-1]] <= starts[order[1:]]).all())


def _span(written: Any) -> Span:
    if isinstance(written, Tensor) and is_plain(written) and written.layout is torch.strided:
        return platform_of(written.device).span(written)
    return (id(written), *WHOLE)
