"""`state_dtype`: chooses the codecs for the rule's state, and applies them around the rule."""

from collections.abc import Mapping
from typing import ClassVar, TypeVar, cast

import torch

from xla_optim.ir.graph import Value, is_tensor
from xla_optim.rule import NewState, Rule, State
from xla_optim.transforms.base import Group, Result, Transform
from xla_optim.transforms.codec import Codec, FloatCodec

_STATE_DTYPES = (None, torch.float16, torch.bfloat16, torch.float32, torch.float64)


_Entry = TypeVar("_Entry")


class Storage(Transform):
    defaults: ClassVar = {"state_dtype": None}
    keeps_idle_rows = True

    @classmethod
    def check(cls, group: Group) -> None:
        if (dtype := group["state_dtype"]) not in _STATE_DTYPES:
            raise ValueError(f"state_dtype must be one of {_STATE_DTYPES}, not {dtype!r}")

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
            trace.state_noise and trace.options["rounding"] != "nearest"
        )
        return state

    def codecs(self, keys: list[str]) -> list[Codec]:
        """For the rule's tensors. One that gets none has the parameter's dtype, or its user's."""
        trace, codecs = self.trace, list[Codec]()
        for key in keys:
            is_wide = key in trace.rule.wide_state and not trace.options["state_dtype"]
            if dtype := trace.dtype if is_wide else self._dtype():
                # Rounded to nearest, a bfloat16 average with a beta of 0.999 would never decay.
                rounds_from = trace.dtype if self._is_narrow(dtype) else None
                codecs.append(FloatCodec(key, dtype, rounds_from=rounds_from))
        return codecs

    def update(self, param: Value, grad: Value, state: State) -> Result:
        decoded = {key: x for codec in self._codecs for key, x in codec.decode(state).items()}
        param, new = self.inner.update(param, grad, {**state, **decoded})
        stream = 0  # That one is for the parameter.
        for codec in self._codecs:
            stream += codec.is_random
            dims = new[codec.entries[0]].node.dims
            noise = self.trace.random_bits(dims, stream) if codec.is_random else None
            new = _replaced(new, codec.entries, codec.encode(new, noise))
        return param, new

    def _dtype(self) -> torch.dtype | None:
        """What the options ask for. Averages of gradients leave float16's range at both ends."""
        trace = self.trace
        if dtype := trace.options["state_dtype"]:
            return cast(torch.dtype, dtype)
        if not trace.is_narrow:
            return None
        if trace.options["master_weights"] or trace.param_dtype is torch.float16:
            return trace.dtype
        return None if trace.options["rounding"] == "nearest" else trace.param_dtype

    def _is_narrow(self, dtype: torch.dtype) -> bool:
        return dtype.itemsize < self.trace.dtype.itemsize


def _replaced(
    state: Mapping[str, _Entry], keys: tuple[str, ...], new: Mapping[str, _Entry]
) -> dict[str, _Entry]:
    """Entries that keep their name also keep their place."""
    return {key: x for key, x in state.items() if key not in keys or key in new} | dict(new)


def underflows(group: Group, rule: Rule) -> bool:
    """Whether the group asks for float16 state that the rule divides by."""
    return rule.divides_by_state and group.get("state_dtype") is torch.float16
