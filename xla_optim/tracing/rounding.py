"""Rounding of float32 values to 16-bit grids.

It is spelled out in arithmetic because XLA and inductor delete a cast to bfloat16 and back.
"""

import torch

from xla_optim import ops
from xla_optim.graph import Operand, Value, apply, bits_of

_NOISE_BITS = 24
_SMALLEST_NORMAL = torch.finfo(torch.float32).tiny  # XLA flushes anything smaller to zero.


def nearest(x: Value, dtype: torch.dtype) -> Value:
    """`x` rounded as a cast to `dtype` would, ties to even."""
    spacing, below, fraction = _locate(x, dtype)
    odd = below != 2 * apply("floor", below * 0.5)
    return _finish(x, spacing, below, (fraction > 0.5) | ((fraction == 0.5) & odd))


def stochastic(x: Value, dtype: torch.dtype, noise: Value) -> Value:
    """One of the two neighbours of `x` in `dtype`, such that the expected result is `x`."""
    spacing, below, fraction = _locate(x, dtype)
    rounded = _finish(x, spacing, below, noise < fraction)
    if dtype is not torch.float16:
        return rounded
    # Just above the largest number, to nearest is finite and one of the neighbours is not.
    return ops.where(abs(x) > torch.finfo(dtype).max, x, rounded)


def random_bits(index: Value, step: Value) -> Value:
    """32 bits that depend only on an element's index and the step."""
    # In two parts, since coefficients travel as floats.
    low, high = bits_of(step, 0xFFFFFF), bits_of(step, 0x7F000000)
    return _mix(apply("xor", apply("xor", _mix(index), low), high))


def uniform(bits: Value, stream: int) -> Value:
    """A number in [0, 1). Each stream is independent of the others."""
    if stream:
        bits = _mix(apply("xor", bits, stream))
    return apply("shr", bits, attr=32 - _NOISE_BITS) * 2.0**-_NOISE_BITS


def is_finite(x: Operand) -> Value:
    return apply("abs", x) < float("inf")


def _locate(x: Value, dtype: torch.dtype) -> tuple[Value, Value, Value]:
    """The grid's spacing at `x`, the grid point below in those units, and the remainder."""
    info = torch.finfo(dtype)
    smallest = max(info.tiny * info.eps, _SMALLEST_NORMAL)
    spacing = ops.maximum(apply("binade", x) * info.eps, smallest)
    units = x / spacing
    below = apply("floor", units)
    return spacing, below, units - below


def _finish(x: Value, spacing: Value, below: Value, up: Value) -> Value:
    return ops.where(is_finite(x), (below + up) * spacing, x)


def _mix(bits: Value) -> Value:
    """A bijection on 32-bit integers in which every input bit affects every output bit."""
    for shift, multiplier in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        bits = apply("imul", apply("xor", bits, apply("shr", bits, attr=shift)), multiplier)
    return apply("xor", bits, apply("shr", bits, attr=15))
