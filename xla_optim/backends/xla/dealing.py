"""Under SPMD, how a stack of equal matrices is dealt out whole over the devices."""

import math
from typing import NamedTuple

import numpy as np

from xla_optim.compat.spmd import Tiling

# A replicated stack is whole on every device. It may be this many times what one iterates on.
_REPLICATED_SHARE = 8


class Deal(NamedTuple):
    rows: int  # Of the stack, which is padded so that all hands are equal.
    steps: list[Tiling]  # From the parameters' own tiling to that of whole matrices.


def members_per_stack(tiling: Tiling | None, copies: int, elements: int, limit: int) -> int:
    """`limit` is how many elements one device may iterate on at once."""
    if tiling is None:
        return max(1, limit // max(1, elements))
    shards, elements = math.prod(tiling.tiles), max(1, elements)
    resident = max(1, _REPLICATED_SHARE * limit * shards // elements)
    hands = len(tiling.devices) // math.gcd(len(tiling.devices), copies)
    each = max(1, limit * len(tiling.devices) // (hands * elements))
    return max(min(hands * each, resident), shards // math.gcd(shards, copies))


def deal(tiling: Tiling, members: int, copies: int) -> Deal:
    """Shards trade their rows for whole matrices. Replicas each take a part of the stack.

    Independent copies along the parameter's first axis, such as experts, count as matrices.
    """
    tiles, replicas = list(tiling.tiles), len(tiling.devices) // math.prod(tiling.tiles)
    kept = tiles[0] if copies % tiles[0] == 0 and copies > 1 else 1
    others = math.prod(tiles) // kept
    across = math.gcd(copies // kept, others * replicas)  # More hands along the first axis.
    choices = [x for x in range(1, replicas + 1) if replicas % x == 0 and others * x % across == 0]
    # The fewest replicas that make the longest hand as short as it can be.
    used = min(choices, key=lambda x: (-(-members // (others * x // across)), x))
    hands = others * used // across
    grid = np.array(tiling.devices).reshape(kept, others, used, replicas // used)

    def ordered(devices: np.ndarray[tuple[int, ...], np.dtype[np.int64]]) -> tuple[int, ...]:
        return tuple(devices.ravel().tolist())

    steps = [Tiling((1, *tiles), tiling.devices)]
    # One axis at a time. Asked to trade two at once, XLA gathers the whole stack everywhere.
    places = np.moveaxis(grid.reshape(*tiles, used, -1), -2, 0)
    for axis in range(1 + (kept > 1), len(tiles) + 1):
        if hands % len(places) == 0:
            steps.append(Tiling(places.shape[:-1], ordered(places)))
        places = np.moveaxis(places, axis, 1)
        places = np.expand_dims(places.reshape(-1, *places.shape[2:]), axis)
    whole = grid.transpose(2, 1, 0, 3).reshape(hands, across, kept, -1).transpose(0, 2, 1, 3)
    steps.append(Tiling((hands, kept * across, *[1] * (len(tiles) - 1)), ordered(whole)))
    return Deal(-(-members // hands) * hands, list(dict.fromkeys(steps)))
