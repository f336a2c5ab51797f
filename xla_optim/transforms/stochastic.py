"""Rounds to a narrow float dtype at random, so that small changes add up on average."""

from collections.abc import Callable
from typing import TypeAlias

import torch

from xla_optim import ops
from xla_optim.ir.graph import Value, apply, reinterpret, round_to
from xla_optim.ir.primitives import Op
from xla_optim.transforms.base import Trace

_EXPONENT = 0x7F800000  # The bits of a float32 that hold its exponent.
UPPER_HALF = -(2**16)  # Those that a bfloat16 has.

Rounder: TypeAlias = Callable[[Value, torch.dtype, Value], Value]


def rounder(trace: Trace, dtype: torch.dtype) -> Rounder:
    """The function that takes this program's numbers to `dtype`."""
    if trace.dtype is torch.float64:
        return from_float64
    return _by_truncation if trace.is_lean and dtype is torch.bfloat16 else from_float32


def _by_truncation(x: Value, dtype: torch.dtype, noise: Value) -> Value:
    """Adds noise below the last place of a bfloat16, and cuts those bits off."""
    noisy = reinterpret(apply(Op.IADD, reinterpret(x), apply(Op.SHR, noise, attr=16)))
    kept = ops.where(abs(x) <= torch.finfo(dtype).max, noisy, x)  # A NaN could carry to zero.
    return reinterpret(apply(Op.IAND, reinterpret(kept), UPPER_HALF))


def from_float32(x: Value, dtype: torch.dtype, noise: Value) -> Value:
    """One of the two neighbours of `x` in `dtype`, such that the expected result is `x`.

    It is the upper one if `noise`, as a fraction of 1, is below the share of the way to it.
    """
    info, bits = torch.finfo(dtype), reinterpret(x)
    if dtype is torch.bfloat16:  # The upper half of a float32, so a carry rounds away from zero.
        carry = apply(Op.XOR, apply(Op.XOR, noise, -1), apply(Op.SIGN_MASK, bits))
        carried = apply(Op.IADD, bits, apply(Op.SHR, carry, attr=16))
        rounded = reinterpret(apply(Op.IAND, carried, UPPER_HALF))
    else:
        binade = reinterpret(apply(Op.IAND, bits, _EXPONENT))
        spacing = ops.where(binade > info.tiny, binade, info.tiny) * info.eps
        # The reciprocal of a power of two has the opposite exponent.
        units = x * reinterpret(apply(Op.IADD, apply(Op.XOR, reinterpret(spacing), -1), 0x7F000001))
        below = apply(Op.FLOOR, units)
        rounded = (below + (fraction(noise) < units - below)) * spacing
    # Just above the largest number, to nearest is finite and one of the neighbours is not.
    return ops.where(abs(x) <= info.max, rounded, x)


def from_float64(x: Value, dtype: torch.dtype, noise: Value) -> Value:
    """The same for a number whose bits do not fit the 32-bit primitives."""
    info, near = torch.finfo(dtype), round_to(x, dtype)
    # This is 0.625 to 1.25 times the gap on either side, so it rounds to the next number.
    stride = ops.maximum(abs(near), info.tiny) * (0.625 * info.eps)
    far = round_to(near + ops.where(x > near, stride, -stride), dtype)
    return ops.where(fraction(noise) * abs(far - near) < abs(x - near), far, near)


def fraction(noise: Value) -> Value:
    """Random bits as a number from 0 up to 1."""
    return apply(Op.SHR, noise, attr=8) * 2.0**-24
