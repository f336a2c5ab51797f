"""Keeps small updates from vanishing: in parameters under `rounding`, and in narrow state."""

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
        self._is_asked = trace.options["rounding"] != "nearest"
        if self._is_asked:
            trace.effective_dtype = trace.dtype
        self._param_mode = trace.options["rounding"] if trace.is_narrow else "nearest"
        # In every mode: rounded to nearest, a bfloat16 average with beta 0.999 never decays.
        if self._is_narrow(trace.state_dtype):
            trace.state_noise = torch.finfo(trace.state_dtype).eps
        self._counter: str | None = None  # The state that makes each step's noise new.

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
        if trace.options["rounding"] != "nearest" and trace.is_narrow:
            return True
        return (trace.options["state_dtype"] or trace.dtype).itemsize < trace.dtype.itemsize

    def is_idle(self) -> bool:
        return self._param_mode == "nearest" and self._counter is None

    def init(self, param: Value) -> NewState:
        trace, state = self.trace, dict(self.inner.init(param))
        tensors = [key for key, x in state.items() if is_tensor(x)]
        trace.storage.update({key: trace.storage.get(key, trace.state_dtype) for key in tensors})
        own: dict[str, Value | float] = {}
        if self._param_mode == "kahan":
            own[COMPENSATION] = ops.zeros_like(param)
            # The lost digits of a small float16 weight lie below the range of float16.
            is_short = trace.param_dtype is torch.float16
            trace.storage[COMPENSATION] = trace.dtype if is_short else trace.param_dtype
        if self._param_mode == "stochastic" or (trace.state_noise and (tensors or self._is_asked)):
            # torch.distributed.checkpoint refuses a checkpoint that lacks a key, so add none
            # where the rule's own count will do.
            if not self._is_asked and type(state.get("step")) is int:
                self._counter = "step"
            else:
                self._counter, own[ROUNDING_STEP] = ROUNDING_STEP, 0
        return self.with_own_state(state, own)

    def update(self, param: Value, grad: Value, state: State) -> Result:
        dtype, index = self.trace.param_dtype, self.trace.index
        if self._param_mode == "kahan":
            # Digits that are too large belong to weights that have since been replaced.
            digits, size, info = state[COMPENSATION], abs(param), torch.finfo(dtype)
            if dtype is torch.float16:  # Its subnormals are common, and evenly spaced.
                size = ops.maximum(size, info.tiny)
            param = ops.where(abs(digits) <= size * info.eps, param + digits, param)
        param, new = self.inner.update(param, grad, state)
        if self._counter:
            step, storage = state[self._counter], self.trace.storage
            rounded = _stochastic if self.trace.dtype is torch.float32 else _stochastic_from_float64
            moments = [key for key in new if key in storage and self._is_narrow(storage[key])]
            for stream, key in enumerate(moments, start=1):
                dims = new[key].node.dims
                bits = _random_bits(index if dims == index.node.dims else iota(dims), step)
                new[key] = rounded(new[key], storage[key], _stream(bits, stream))
            if self._param_mode == "stochastic":
                param = _stochastic(param, dtype, _stream(_random_bits(index, step), 0))
            if self._counter == ROUNDING_STEP:
                new[ROUNDING_STEP] = step + 1
        if self._param_mode == "kahan":
            new[COMPENSATION] = param - round_to(param, dtype)
            param = round_to(param, dtype)
        return param, new

    def _is_narrow(self, dtype: torch.dtype) -> bool:
        return dtype.itemsize < self.trace.dtype.itemsize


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
        rounded = (below + (_fraction(noise) < units - below)) * spacing
    # Just above the largest number, to nearest is finite and one of the neighbours is not.
    return ops.where(abs(x) <= info.max, rounded, x)


def _stochastic_from_float64(x: Value, dtype: torch.dtype, noise: Value) -> Value:
    """The same for a number whose bits do not fit the 32-bit primitives."""
    info, near = torch.finfo(dtype), round_to(x, dtype)
    # This is 0.625 to 1.25 times the gap on either side, so it rounds to the next number.
    stride = ops.maximum(abs(near), info.tiny) * (0.625 * info.eps)
    far = round_to(near + ops.where(x > near, stride, -stride), dtype)
    return ops.where(_fraction(noise) * abs(far - near) < abs(x - near), far, near)


def _fraction(noise: Value) -> Value:
    return apply(Op.SHR, noise, attr=8) * 2.0**-24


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
