"""`state_dtype` and `state_bits`: chooses codecs for the rule's state, and applies them."""

import numbers
from collections.abc import Mapping
from typing import ClassVar, TypeVar, cast

import torch

from xla_optim.ir.graph import Value, is_tensor
from xla_optim.rule import Hyper, NewState, Rule, State
from xla_optim.transforms import stochastic
from xla_optim.transforms.base import Group, Result, Transform
from xla_optim.transforms.codec import Codec, FloatCodec
from xla_optim.transforms.eight_bit import SECOND_CODES, EightBitCodec
from xla_optim.transforms.scaled_codes import ScaledCodec

_STATE_DTYPES = (None, torch.float16, torch.bfloat16, torch.float32, torch.float64)


_Entry = TypeVar("_Entry")


class Storage(Transform):
    defaults: ClassVar = {"state_dtype": None, "state_bits": None}
    static = ("state_bits",)
    entries = (SECOND_CODES,)
    keeps_idle_rows = True

    @classmethod
    def check(cls, group: Group) -> None:
        if (dtype := group["state_dtype"]) not in _STATE_DTYPES:
            raise ValueError(f"state_dtype must be one of {_STATE_DTYPES}, not {dtype!r}")
        if (bits := group["state_bits"]) is None:
            return
        if not (isinstance(bits, numbers.Real) and bits == 8):
            raise ValueError(
                f"state_bits must be the number 8 or None, not {bits!r}. For 16 bits, pass "
                "state_dtype=torch.bfloat16."
            )
        if dtype is not None:
            raise ValueError("state_bits and state_dtype both say how state is stored. Choose one.")

    def init(self, param: Value) -> NewState:
        trace, dtype = self.trace, self._dtype()
        if dtype and self._is_narrow(dtype):
            trace.state_noise = torch.finfo(dtype).eps
        state = dict(self.inner.init(param))
        tensors = {key: x for key, x in state.items() if isinstance(x, Value) and is_tensor(x)}
        self._codecs = self.codecs(list(tensors))
        for codec in self._codecs:
            state = _replaced(state, codec.entries, codec.encode(tensors, None))
            trace.storage.update(codec.stored)
        trace.rule_keys = tuple(state)
        # Checkpoints have the count under `rounding` even if the rule has no tensor to round.
        trace.needs_noise |= any(codec.is_random for codec in self._codecs) or bool(
            trace.state_noise and trace.asks_for_rounding
        )
        return state

    def codecs(self, keys: list[str]) -> list[Codec]:
        """For the rule's tensors. One that gets none has the parameter's dtype, or its user's."""
        trace, codecs = self.trace, list[Codec]()
        if trace.options["state_bits"]:
            if trace.dtype is not torch.float32:
                raise ValueError("state_bits=8 is not for float64 parameters. Use state_dtype.")
            hyper = Hyper(trace.options, trace.training_dtype)
            codecs += filter(None, [eight_bit_codec(trace.rule, hyper)])
            keys = [key for key in keys if key not in codecs[0].entries]
        for key in keys:
            is_wide = key in trace.rule.wide_state and not trace.options["state_dtype"]
            if dtype := trace.dtype if is_wide else self._dtype():
                if key in trace.rule.exact_state and dtype.itemsize <= trace.param_dtype.itemsize:
                    dtype = trace.param_dtype
                # Rounded to nearest, a bfloat16 average with a beta of 0.999 would never decay.
                rounder = stochastic.rounder(trace, dtype) if self._is_narrow(dtype) else None
                codecs.append(FloatCodec(key, dtype, rounder))
        return codecs

    def update(self, param: Value, grad: Value, state: State) -> Result:
        decoded = {key: x for codec in self._codecs for key, x in codec.decode(state).items()}
        param, new = self.inner.update(param, grad, {**state, **decoded})
        stream = 0  # That one is for the parameter.
        for codec in self._codecs:
            stream += codec.is_random
            dims = new[codec.entries[0]].node.dims
            noise = self.trace.random_bits(dims, stream) if codec.is_random else None
            new = _replaced(new, codec.entries, codec.encode({**state, **new}, noise))
        return param, new

    def _dtype(self) -> torch.dtype | None:
        """What the options ask for. Averages of gradients leave float16's range at both ends."""
        trace = self.trace
        if dtype := trace.options["state_dtype"]:
            return cast(torch.dtype, dtype)
        if trace.options["state_bits"]:  # For the tensors besides the two moments.
            return torch.bfloat16
        if not trace.is_narrow:
            return None
        is_asked = trace.options["master_weights"] or trace.has_wide_state
        if is_asked or trace.param_dtype is torch.float16:
            return trace.dtype
        return None if trace.rounding == "nearest" else trace.param_dtype

    def _is_narrow(self, dtype: torch.dtype) -> bool:
        return dtype.itemsize < self.trace.dtype.itemsize


def eight_bit_codec(rule: Rule, hyper: Hyper | None = None) -> Codec | None:
    """None if the rule names no moment. A step needs `hyper`, and a conversion does not."""
    if rule.second_moment:
        return EightBitCodec(rule, rule.second_moment_decay(hyper) if hyper else 1.0)
    return ScaledCodec(rule.first_moment) if rule.first_moment else None


def _replaced(
    state: Mapping[str, _Entry], keys: tuple[str, ...], new: Mapping[str, _Entry]
) -> dict[str, _Entry]:
    """Entries that keep their name also keep their place."""
    return {key: x for key, x in state.items() if key not in keys or key in new} | dict(new)


def check_rule(group: Group, rule: Rule, owner: str, index: int) -> None:
    """Raises if the group asks for storage that this rule cannot work with."""
    if underflows(group, rule):
        raise ValueError(
            f"{owner} divides by its state, so group {index} cannot have "
            "state_dtype=torch.float16: the square of a gradient below 0.0002 would be zero, "
            "and the step huge. Pass torch.bfloat16, which takes the same memory, or leave "
            "state_dtype unset."
        )
    if group.get("state_bits") and not eight_bit_codec(rule):
        raise ValueError(
            f"{owner} does not take state_bits, which is for averages of the gradient or of its "
            "square. To "
            "halve its state, pass state_dtype=torch.bfloat16."
        )
    # A maximum or a difference of coarse averages would turn their rounding noise into a bias.
    for flag in filter(group.get, rule.too_fine_for_8_bits if group.get("state_bits") else ()):
        raise ValueError(
            f"state_bits=8 is too coarse for {flag}=True. To halve the state, pass "
            "state_dtype=torch.bfloat16 instead."
        )


def underflows(group: Group, rule: Rule) -> bool:
    """Whether the group asks for float16 state that the rule divides by."""
    return rule.divides_by_state and group.get("state_dtype") is torch.float16
