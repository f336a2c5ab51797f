"""Converts moments between floats and 8-bit codes, for state that has the other form."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from xla_optim.backends.batch import Member
from xla_optim.backends.platforms import platform_of
from xla_optim.compat.tensors import is_plain
from xla_optim.ir import interpreter
from xla_optim.ir.graph import Dims, Kind, Level, Node, Value, leaf, schedule
from xla_optim.ir.primitives import Op
from xla_optim.ir.program import Program
from xla_optim.rule import Rule
from xla_optim.state import counts
from xla_optim.transforms.codec import Codec
from xla_optim.transforms.eight_bit import EightBitCodec
from xla_optim.transforms.storage import eight_bit_codec

_CHUNK = 2**18  # A conversion holds some thirty temporaries of this many elements.

_codec_of = functools.lru_cache(maxsize=256)(eight_bit_codec)


def _forms(codec: Codec) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The keys of the floats, and of the codes. The first of each has the parameter's shape."""
    return codec.entries, (*codec.stored, *codec.scalars)


def without_leftovers(
    rule: Rule, saved: Mapping[str, Any], held: Mapping[str, Any]
) -> Mapping[str, Any]:
    """torch's `set_optimizer_state_dict` lays a full checkpoint over the optimizer's own state.

    If their forms differ, the optimizer's old moments come back beside the checkpoint's.
    """
    if not (codec := _codec_of(rule)) or not all(keys[0] in saved for keys in _forms(codec)):
        return saved
    own = [keys for keys in _forms(codec) if saved[keys[0]] is held.get(keys[0])]
    return {key: x for key, x in saved.items() if key not in own[0]} if len(own) == 1 else saved


def set_aside(program: Program, member: Member) -> None:
    """Takes moments in the other form out of the draft. Placement converts them one by one."""
    if not (codec := _codec_of(program.rule)):
        return
    (floats, codes), draft = _forms(codec), member.draft
    if codes[0] not in program.initial and draft.keys().isdisjoint(codes):
        return
    wanted, other = (codes, floats) if codes[0] in program.initial else (floats, codes)
    for key, dtype in codec.stored.items():
        is_code = not dtype.is_floating_point
        if is_code and key in draft and getattr(draft[key], "dtype", None) is not dtype:
            raise ValueError(f"State {key!r} of {member.label} must be a {dtype} tensor")
    if codes[0] in draft and floats[0] in draft:
        raise ValueError(
            f"The state of {member.label} has both {codes[0]!r} and {floats[0]!r}, which are "
            "two forms of its moments. Delete the one that is out of date."
        )
    if wanted[0] in draft or not any(key in draft for key in other):
        return
    shapes = _shapes(codec, tuple(member.param.shape))
    for key in other:
        if key not in draft:
            raise ValueError(f"The state of {member.label} lacks {key!r}")
        if key in shapes and getattr(draft[key], "shape", None) != shapes[key]:
            raise ValueError(f"State {key!r} of {member.label} does not have its shape")
    member.replaced = {key: draft.pop(key) for key in other}
    member.replacements = wanted


@functools.lru_cache(maxsize=1024)
def _shapes(codec: Codec, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    floats = {key: _leaf(key, shape) for key in codec.entries}
    both = floats | codec.encode(floats, None)
    return {key: both[key].shape for key in (*floats, *codec.stored)}


def _leaf(key: str, dims: Dims) -> Value:
    return leaf(Op.STATE, key, Kind.FLOAT, Level.TENSOR, dims)


def converted(rule: Rule, other_form: Mapping[str, Any], key: str) -> Tensor:
    """The tensor of this name, from the moments in their other form."""
    codec = _codec_of(rule)
    assert codec is not None
    tensors = {name: x for name, x in other_form.items() if name not in codec.scalars}
    by_element = isinstance(codec, EightBitCodec)
    inputs: dict[str, Any] = {
        name: _leaf(name, None if by_element else tuple(x.shape)) for name, x in tensors.items()
    }
    if key in codec.stored:
        output = codec.encode(inputs, None)[key]
    else:
        numbers = {name: counts.read([other_form[name]])[0] for name in codec.scalars}
        output = codec.decode(inputs | numbers)[key]
    sources = [platform_of(x.device).draft_source(x) for x in tensors.values()]
    nodes = [value.node for value in inputs.values()]

    def convert(*parts: Tensor) -> Tensor:
        values: dict[Node, Tensor] = {node: x.float() for node, x in zip(nodes, parts, strict=True)}
        interpreter.run_on_torch(schedule([output.node], values), values, parts[0], torch.float32)
        return values[output.node].to(codec.stored.get(key, torch.float32))

    if not (by_element and is_plain(sources[0])):
        return convert(*sources)
    chunks = (source.reshape(-1).split(_CHUNK) for source in sources)
    return torch.cat(list(map(convert, *chunks))).view(sources[0].shape)


def as_codes(rule: Rule, state: Mapping[str, Any]) -> Mapping[str, Any]:
    if not (codec := _codec_of(rule)) or not all(key in state for key in codec.entries):
        return state  # To be refused.
    floats = {key: state[key] for key in codec.entries}
    codes = {key: converted(rule, floats, key) for key in codec.stored}
    rest = {key: x for key, x in state.items() if key not in floats}
    return rest | codes | dict.fromkeys(codec.scalars, 0)


def as_floats(rule: Rule, state: dict[str, Any], param: Tensor) -> dict[str, Any]:
    """A parameter's state as torch's own optimizers keep it."""
    if not (codec := _codec_of(rule)) or _forms(codec)[1][0] not in state:
        return state
    codes = {key: state[key] for key in _forms(codec)[1]}
    floats = {key: converted(rule, codes, key) for key in codec.entries}
    rest = {key: x for key, x in state.items() if key not in codes}
    return {
        key: x if key == "step" else x.to(param.device, param.dtype)
        for key, x in (rest | floats).items()
    }
