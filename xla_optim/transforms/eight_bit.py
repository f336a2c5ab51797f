"""The format of `state_bits=8`. Checkpoints hold it, so decoding may never change.

Each element is coded on its own, so the codes fuse into the update and shard like the parameter.
A code is a tiny unsigned float: an exponent, and the first bits of a float32's mantissa.

    second moment = scale * (the float whose code is c, less the one whose code is 0)
    first moment  = sign * (the same for its code) * about the root of the second moment's float

A uint8 holds the second moment's code. With a first moment, that code has a ninth and lowest bit.
An int8 holds it, times 64, plus the first moment's 6 bits, with the first moment's sign. One int16
would do, but gloo's collectives do not take that dtype. Zeros stand for moments of zero.

`scale` is one number for the tensor, between 1 and 2. It decays at the second moment's own rate,
and doubles whenever it reaches 1. So decay is exact, and only what a gradient adds is rounded.
Without it, rounding errors would add up for as long as the gradients stay small.
"""

import math
from typing import Any, NamedTuple

import torch

from xla_optim import ops
from xla_optim.ir.graph import Kind, Operand, Value, apply, as_node, reinterpret
from xla_optim.ir.primitives import Op
from xla_optim.rule import Rule, State
from xla_optim.transforms.codec import Codec

SECOND_CODES, FIRST_CODES, PHASE = "second_moment_codes", "first_moment_codes", "moment_phase"
# `scale` is stored as a whole number, which XLA_USE_BF16 cannot narrow. This many steps halve it.
_PHASES = 2**20
_NOISE_BITS = (
    11  # The first moment takes the lowest of the 32 random bits, and the second the rest.
)


class TinyFloat(NamedTuple):
    lowest_exponent: int
    mantissa_bits: int
    codes: int

    @property
    def lowest(self) -> float:
        return 2.0**self.lowest_exponent

    @property
    def dropped_bits(self) -> int:
        return 23 - self.mantissa_bits

    @property
    def _first_code(self) -> int:
        """Where code 0 lies among the float32 numbers that have no more mantissa bits."""
        return (127 + self.lowest_exponent) << self.mantissa_bits

    def float_of(self, code: Value) -> Value:
        return reinterpret(
            apply(Op.IMUL, apply(Op.IADD, code, self._first_code), 2**self.dropped_bits)
        )

    def code_of(self, size: Value, carry: Operand) -> Value:
        """Rounds up if `carry` overflows the dropped bits. NaN gets the last code."""
        octaves, steps = divmod(self.codes - 1, 2**self.mantissa_bits)
        largest = self.lowest * 2.0**octaves * (1 + steps / 2**self.mantissa_bits)
        shifted = size + self.lowest
        bits = apply(Op.IADD, reinterpret(ops.where(shifted < largest, shifted, largest)), carry)
        return apply(Op.IADD, apply(Op.SHR, bits, attr=self.dropped_bits), -self._first_code)


# They span gradients from about 1e-13 to 3e6, and a first moment of 0.0002 to 28 times their size.
_SECOND, _SECOND_ALONE = TinyFloat(-85, 2, 512), TinyFloat(-85, 1, 256)
_FIRST = TinyFloat(-11, 2, 64)
# Read with one more mantissa bit, the second moment's code is near its root. XLA:CPU would keep a
# true root in a temporary as large as float32 state.
_ROOT = TinyFloat(-42, 3, 512)


class EightBitCodec(Codec):
    is_random = True
    scalars = (PHASE,)

    def __init__(self, rule: Rule, decay: Operand = 1.0) -> None:
        """`decay` is the second moment's. It decides only how well the codes follow the moments."""
        assert rule.second_moment is not None
        self._first, self._second, self._decay = rule.first_moment, rule.second_moment, decay
        self._format = _SECOND if self._first else _SECOND_ALONE
        self.entries = (self._second, self._first) if self._first else (self._second,)
        self.stored = {SECOND_CODES: torch.uint8} | (
            {FIRST_CODES: torch.int8} if self._first else {}
        )

    def encode(self, values: State, noise: Value | None) -> dict[str, Any]:
        form, dropped = self._format, self._format.dropped_bits
        phase: Operand = 0
        carries: tuple[Operand, Operand] = 2 ** (dropped - 1), 2 ** (_FIRST.dropped_bits - 1)
        if noise is not None:
            phase = _advanced(values[PHASE], self._decay)
            spare = 2 ** (_FIRST.dropped_bits - _NOISE_BITS)
            low = apply(Op.IMUL, apply(Op.IAND, noise, 2**_NOISE_BITS - 1), spare)
            carries = apply(Op.SHR, noise, attr=32 - dropped), apply(Op.IADD, low, spare // 2)
        second = values[self._second] * (1 / _scale(phase))
        # Were it rounded to zero, the first moment could be divided by nothing but `eps`.
        smallest = form.lowest / 2**form.mantissa_bits
        second = ops.where((second > 0) & (second < smallest), smallest, second)
        code = form.code_of(second, carries[0])
        if not self._first:
            return {SECOND_CODES: as_float(code), PHASE: phase}
        first = values[self._first]
        ratio = _FIRST.code_of(abs(first) / _ROOT.float_of(code), carries[1])
        size = as_float(
            apply(Op.IADD, apply(Op.IMUL, apply(Op.IAND, code, 1), _FIRST.codes), ratio)
        )
        return {
            SECOND_CODES: as_float(apply(Op.SHR, code, attr=1)),
            FIRST_CODES: ops.where(first < 0, -size, size),
            PHASE: phase,
        }

    def decode(self, stored: State) -> dict[str, Value]:
        code, moments = Value(as_node(stored[SECOND_CODES], Kind.BITS)), {}
        if self._first:
            size = Value(as_node(abs(stored[FIRST_CODES]), Kind.BITS))
            ninth_bit = apply(Op.SHR, size, attr=(_FIRST.codes - 1).bit_length())
            code = apply(Op.IADD, apply(Op.IADD, code, code), ninth_bit)
            ratio = _FIRST.float_of(apply(Op.IAND, size, _FIRST.codes - 1)) - _FIRST.lowest
            first = ratio * _ROOT.float_of(code)
            moments[self._first] = ops.where(stored[FIRST_CODES] < 0, -first, first)
        second = self._format.float_of(code) - self._format.lowest
        return {self._second: second * _scale(stored[PHASE]), **moments}


def as_float(code: Value) -> Value:
    return Value(as_node(code, Kind.FLOAT))


def _scale(phase: Operand) -> Operand:
    return 2.0 ** (1 - phase / _PHASES)


def _advanced(phase: Value, decay: Operand) -> Value:
    steps = ops.where(decay > 0, ops.log(decay) * (-_PHASES / math.log(2)), 0)
    total = phase + apply(Op.FLOOR, steps + 0.5)
    return Value(as_node(total - apply(Op.FLOOR, total / _PHASES) * _PHASES, Kind.INT))
