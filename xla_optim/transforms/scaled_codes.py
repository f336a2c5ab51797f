"""The format of `state_bits=8` for a first moment alone. Checkpoints hold it: never change it.

With no second moment to tell its size, each row gets a scale: its largest element. An int8 then
holds the sign and a tiny float with 3 bits of exponent and 4 of mantissa. On real gradients, fewer
bits of exponent fail where some columns are far larger than others, and fewer of mantissa add
noise.
"""

import math
from typing import Any

import torch

from xla_optim import ops
from xla_optim.ir.graph import Kind, Node, Value, apply, as_node
from xla_optim.ir.primitives import Op
from xla_optim.rule import State
from xla_optim.transforms.codec import Codec
from xla_optim.transforms.eight_bit import TinyFloat, as_float

_SHARE = TinyFloat(-7, 4, 128)
_LARGEST_SHARE = 2 - 2**-4 - 2**-7  # What the last code stands for.
_SMALLEST_SCALE = 2.0**-100  # Its reciprocal is finite.


def _is_zero(node: Node) -> bool:
    return node.op is Op.FULL and node.args[0].op is Op.CONST and node.args[0].attr == 0


class ScaledCodec(Codec):
    is_random = True

    def __init__(self, moment: str) -> None:
        self._codes, self._scales = f"{moment}_codes", f"{moment}_scales"
        self.entries, self.stored = (
            (moment,),
            {self._codes: torch.int8, self._scales: torch.float32},
        )

    def encode(self, values: State, noise: Value | None) -> dict[str, Any]:
        moment = values[self.entries[0]]
        size = abs(moment)
        # One inf or NaN would otherwise spoil its whole row.
        finite = ops.where(size < math.inf, size, 0)
        axes = tuple(range(1, moment.ndim)) or None
        largest = ops.max(finite, axes) if moment.numel() else ops.sum(finite, axes)
        scales = largest / _LARGEST_SHARE
        if _is_zero(as_node(moment)):  # New state is then made without reading the parameter.
            return {self._codes: moment, self._scales: ops.zeros(scales.shape)}
        dropped = _SHARE.dropped_bits
        carry = 2 ** (dropped - 1) if noise is None else apply(Op.SHR, noise, attr=32 - dropped)
        codes = as_float(_SHARE.code_of(size * (1 / ops.maximum(scales, _SMALLEST_SCALE)), carry))
        return {self._codes: ops.where(moment < 0, -codes, codes), self._scales: scales}

    def decode(self, stored: State) -> dict[str, Value]:
        codes = stored[self._codes]
        share = _SHARE.float_of(Value(as_node(abs(codes), Kind.BITS))) - _SHARE.lowest
        return {self.entries[0]: ops.where(codes < 0, -share, share) * stored[self._scales]}
