"""`rounding`: keeps small updates from vanishing in 16-bit parameters and state."""

from typing import ClassVar

import torch

from xla_optim import ops
from xla_optim.ir.graph import Value, apply, iota, is_tensor, reinterpret, round_to, seed_from
from xla_optim.ir.primitives import Op
from xla_optim.rule import NewState, State
from xla_optim.transforms.base import Group, Inner, Result, Trace, Transform

COMPENSATION, ROUNDING_STEP = "kahan_compensation", "rounding_step"

_MODES = ("nearest", "kahan", "stochastic")
_EXPONENT = 0x7F800000  # Of a float32.


class Rounding(Transform):
    defaults: ClassVar = {"rounding": "nearest"}

    def __init__(self, inner: Inner, trace: Trace) -> None:
        super().__init__(inner, trace)
        trace.effective_dtype = trace.dtype
        self._param_mode = trace.options["rounding"] if trace.is_narrow else "nearest"
        self._state_dtype = trace.options["state_dtype"] or trace.param_dtype
        # Under Kahan too: rounded to nearest, a bfloat16 average with beta 0.999 never decays.
        self._noisy_state = self._state_dtype.itemsize < 4 and trace.dtype is torch.float32

    @classmethod
    def check(cls, group: Group) -> None:
        if (mode := group["rounding"]) not in _MODES:
            raise ValueError(f"rounding must be one of {_MODES}, not {mode!r}")
        if group["master_weights"] and mode != "nearest":
            raise ValueError(
                f"master_weights=True and rounding={mode!r} are two remedies for the same lost "
                "digits. Choose one."
            )

    @classmethod
    def applies(cls, trace: Trace) -> bool:
        narrowest = min(
            (trace.options["state_dtype"] or trace.dtype).itemsize, trace.param_dtype.itemsize
        )
        return (
            trace.options["rounding"] != "nearest" and narrowest < 4 and trace.dtype.itemsize == 4
        )

    def init(self, param: Value) -> NewState:
        state, storage = dict(self.inner.init(param)), self.trace.storage
        storage.update(
            {k: storage.get(k, self._state_dtype) for k, x in state.items() if is_tensor(x)}
        )
        own: dict[str, Value | float] = {}
        if self._param_mode == "kahan":
            own[COMPENSATION] = ops.zeros_like(param)
            storage[COMPENSATION] = self.trace.param_dtype
        if self._param_mode == "stochastic" or self._noisy_state:
            own[ROUNDING_STEP] = 0
        return self.with_own_state(state, own)

    def update(self, param: Value, grad: Value, state: State) -> Result:
        dtype, index = self.trace.param_dtype, self.trace.index
        if self._param_mode == "kahan":
            # Digits that are too large belong to weights that have since been replaced.
            digits = state[COMPENSATION]
            fits = abs(digits) <= abs(param) * torch.finfo(dtype).eps
            param = ops.where(fits, param + digits, param)
        param, new = self.inner.update(param, grad, state)
        if ROUNDING_STEP in state:
            step = state[ROUNDING_STEP]
            storage = self.trace.storage
            moments = [key for key in new if key in storage and storage[key].itemsize < 4]
            for stream, key in enumerate(moments, start=1):
                dims = new[key].node.dims
                bits = _random_bits(index if dims == index.node.dims else iota(dims), step)
                new[key] = _stochastic(new[key], storage[key], _stream(bits, stream))
            if self._param_mode == "stochastic":
                param = _stochastic(param, dtype, _stream(_random_bits(index, step), 0))
            new[ROUNDING_STEP] = step + 1
        if self._param_mode == "kahan":
            new[COMPENSATION] = param - round_to(param, dtype)
            param = round_to(param, dtype)
        return param, new


def _stochastic(x: Value, dtype: torch.dtype, noise: Value) -> Value:
    """One of the two neighbours of `x` in `dtype`, such that the expected result is `x`.

    It is the upper one if `noise`, as a fraction of 1, is below the share of the way to it.
    """
    info, bits = torch.finfo(dtype), reinterpret(x)
    if dtype is torch.bfloat16:  # The upper half of a float32, so a carry rounds away from zero.
        carry = apply(Op.XOR, apply(Op.XOR, noise, -1), apply(Op.SIGN_MASK, bits))
        carried = apply(Op.IADD, bits, apply(Op.SHR, carry, attr=16))
        rounded = reinterpret(apply(Op.IAND, carried, -(2**16)))
    else:
        binade = reinterpret(apply(Op.IAND, bits, _EXPONENT))
        spacing = ops.where(binade > info.tiny, binade, info.tiny) * info.eps
        # The reciprocal of a power of two has the opposite exponent.
        units = x * reinterpret(apply(Op.IADD, apply(Op.XOR, reinterpret(spacing), -1), 0x7F000001))
        below = apply(Op.FLOOR, units)
        fraction = apply(Op.SHR, noise, attr=8) * 2.0**-24
        rounded = (below + (fraction < units - below)) * spacing
    # Just above the largest number, to nearest is finite and one of the neighbours is not.
    return ops.where(abs(x) <= info.max, rounded, x)


def _random_bits(index: Value, step: Value) -> Value:
    """32 bits that depend only on an element's index and the step."""
    return _mix(apply(Op.XOR, _mix(index), seed_from(step)))


def _stream(bits: Value, stream: int) -> Value:
    """Each stream is independent of the others."""
    return _mix(apply(Op.XOR, bits, stream)) if stream else bits


def _mix(bits: Value) -> Value:
    """A bijection on 32-bit integers in which every input bit affects every output bit."""
    for shift, multiplier in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        bits = apply(Op.IMUL, apply(Op.XOR, bits, apply(Op.SHR, bits, attr=shift)), multiplier)
    return apply(Op.XOR, bits, apply(Op.SHR, bits, attr=15))
