"""Generates the Triton kernels for a program's loops.

In the generated text `b`, `r` and `c` count along a loop's three axes. For the last of these, `C`
is its size, `TC` a tile's size, `nC` the number of tiles and `tc` this tile's number.
"""

import functools
import os
import textwrap
from collections.abc import Iterator

import torch

from xla_optim.backends.fused import source
from xla_optim.backends.fused.loops import FIRST_INDEX, GRADIENT, ORDER, Loop, Memory, Nest
from xla_optim.ir.graph import Kind, Node
from xla_optim.ir.primitives import Op

_TYPES = {Kind.BOOL: "tl.int1", Kind.INT: "tl.int32", Kind.BITS: "tl.int32", Kind.FLOAT: "REAL"}
_MEMORY_TYPES = {
    torch.float64: "tl.float64",
    torch.float32: "tl.float32",
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.uint16",  # Converted by hand: Triton's interpreter would truncate.
    torch.int8: "tl.int8",
    torch.uint8: "tl.uint8",
    torch.int16: "tl.int16",
}
SPELLING = source.COMMON | {
    Op.NOT: "{0} == 0",
    Op.TO_FLOAT: "{0}.to(REAL)",
    Op.TO_INT: "{0}.to(tl.int32)",
    Op.SHR: "({0} >> {attr}) & ((1 << (32 - {attr})) - 1)",
    Op.WHERE: "tl.where({0}, {1}, {2})",
    Op.AS_BITS: "{0}.to(tl.int32, bitcast=True)",
    Op.FROM_BITS: "{0}.to(tl.float32, bitcast=True)",
    Op.POW: "power({0}, {1})",
    Op.NORM: "tl.abs({0})",
    Op.EXPM1: "expm1({0})",
    Op.ROUND_TO: "{0}.to(tl.{attr}).to(REAL)",
    **{op: f"tl.{op.name.lower()}({{0}})" for op in (Op.ABS, Op.SQRT, Op.EXP, Op.LOG, Op.FLOOR)},
}
# In float32 Triton's `/` and sqrt are approximations, and on NVIDIA GPUs even its exact functions
# flush subnormals to zero. So each op has its operands, a PTX instruction and a portable function.
_EXACT = {
    Op.DIV: ("{0} * ones, {1} * ones", '"div.rn.f32 $0, $1, $2;", "=f,f,f"', "tl.div_rn"),
    Op.SQRT: ("{0}", '"sqrt.rn.f32 $0, $1;", "=f,f"', "tl.sqrt_rn"),
    Op.FLOOR: ("{0}", '"cvt.rmi.f32.f32 $0, $1;", "=f,f"', "tl.floor"),
    **dict.fromkeys((Op.ABS, Op.NORM), ("{0}", '"abs.f32 $0, $1;", "=f,f"', "tl.abs")),
}
_STARTS = {"sum": "0.0", "norm": "0.0", "max": 'float("-inf")', "largest": "0.0"}
_HELPERS = """
@triton.jit
def from_bfloat16(bits):
    return (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)

@triton.jit
def to_bfloat16(x):
    bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
    return tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16)

@triton.jit
def expm1(x):
    grown = tl.exp(x)
    corrected = (grown - 1) * x / tl.log(grown)
    return tl.where(grown == 1, x, tl.where(tl.abs(x) < 1, corrected, grown - 1))

@triton.jit
def power(x, y):
    size = tl.where((y == 0) | (tl.abs(x) == 1), 1, tl.exp(y * tl.log(tl.abs(x))))
    signed = tl.where(tl.floor(y * 0.5) * 2 == y, size, -size)
    return tl.where(x < 0, tl.where(tl.floor(y) == y, signed, float("nan")), size)

@triton.jit
def join_sum(x, axis: tl.constexpr):
    return tl.sum(x, axis, keep_dims=True)

@triton.jit
def join_max(x, axis: tl.constexpr):
    largest = tl.max(tl.where(x != x, float("-inf"), x), axis, keep_dims=True)
    return largest + join_sum(tl.where(x != x, x, 0.0), axis)
"""
# `tl.multiple_of` lets the compiler load and store vectors. It is applied only in the branch that
# has found the addresses and lengths aligned, and only to values of that branch.
_LOOP = """
@triton.jit
def loop{number}(
    owners, extents, slots, grads, table, scratch,
    TB: tl.constexpr, TR: tl.constexpr, TC: tl.constexpr,
):
    t = tl.load(owners + tl.program_id(0)).to(tl.int64)
    if tl.load(grads + t) < 0:
        return
    own = slots + t * {slots}
    tile = tl.program_id(0) - tl.load(extents + t * 4)
    B = tl.load(extents + t * 4 + 1)
    R = tl.load(extents + t * 4 + 2)
    C = tl.load(extents + t * 4 + 3)
    nB = tl.cdiv(B, TB)
    nR = tl.cdiv(R, TR)
    nC = tl.cdiv(C, TC)
{setup}
    end = tl.minimum(C, tc * TC + TC)
    if ((({addresses}) & 15) | (({lengths}) & 7)) == 0:
        end = tl.multiple_of((end >> 3) * 8, 8)
{aligned}
    else:
{general}
"""
_FOLD = """
@triton.jit
def fold{number}_{place}(
    extents, slots, scratch, TB: tl.constexpr, TR: tl.constexpr, TC: tl.constexpr,
    RESULTS: tl.constexpr, TERMS: tl.constexpr,
):
    t = tl.program_id(1).to(tl.int64)
    own = slots + t * {slots}
    B = tl.load(extents + t * 4 + 1)
    R = tl.load(extents + t * 4 + 2)
    C = tl.load(extents + t * 4 + 3)
    {extents}
    i = tl.program_id(0).to(tl.int64) * RESULTS + tl.arange(0, RESULTS)[:, None]
    wanted = i < iB * iR * iC
    partials = ({partials}).to(tl.pointer_type({wide}))
    whole = tl.full((RESULTS, 1), {start}, {wide})
    done = t * 0
    while done < jB * jR * jC:
        j = done + tl.arange(0, TERMS)[None, :]
        b = i // iC // iR + j // jC // jR
        r = i // iC % iR + j // jC % jR
        at = (b * iR * jR + r) * iC * jC + i % iC + j % jC
        terms = tl.load(partials + at, mask=wanted & (j < jB * jR * jC), other={start})
        part = join_{join}(terms, 1)
        whole = {joined}
        done += TERMS
    {finish}
    tl.store(({result}).to(tl.pointer_type(REAL)) + i, whole.to(REAL), mask=wanted)
"""
# A norm that was summed in float64 must stay finite in float32 if all the elements are.
_CLAMP = """
    whole = tl.where((whole > {most!r}) & (whole < float("inf")), {most!r}, whole)"""


@functools.lru_cache(maxsize=1024)
def generate(nest: Nest) -> str:
    kernels = [_HELPERS]
    for number, loop in enumerate(nest.loops):
        kernels.append(_loop(nest, number))
        kernels += [_fold(nest, number, place) for place in range(len(loop.reductions))]
    return "".join(kernels).replace("REAL", _MEMORY_TYPES[nest.dtype])


def _spelling(dtype: torch.dtype) -> dict[Op, str]:
    if dtype is not torch.float32:
        return SPELLING
    # Neither Triton's interpreter nor an AMD GPU runs PTX.
    interprets = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
    if interprets or torch.version.hip:
        return SPELLING | {op: f"{function}({args})" for op, (args, _, function) in _EXACT.items()}
    return SPELLING | {
        op: f"tl.inline_asm_elementwise({ptx}, [{args}], tl.float32, True, 1)"
        for op, (args, ptx, _) in _EXACT.items()
    }


def _loop(nest: Nest, number: int) -> str:
    loop = nest.loops[number]
    axes, name = "brc"[-loop.rank :], source.names(nest, loop)
    setup = []
    for place, axis in reversed(list(enumerate(axes))):
        size, spread = axis.upper(), ", ".join(":" if x == axis else "None" for x in axes)
        setup += [f"t{axis} = tile % n{size}", f"tile = tile // n{size}"] * (place > 0)
        setup += [f"t{axis} = tile"] * (place == 0)
        setup.append(f"{axis} = (t{axis} * T{size} + tl.arange(0, T{size}))[{spread}]")
    shape = "".join(f"T{axis.upper()}, " for axis in axes)
    setup += [
        f"ones = tl.full(({shape}), 1, REAL)",
        f"zero = tl.zeros({(1,) * len(axes)}, tl.int64)",
    ]
    for node, entry in source.coefficients(nest, loop):
        setup.append(f"{name[node]} = {_as_kind(f'tl.load(table + {entry})', node.kind)}")
    setup += [f"at{i} = {_address(memory)}" for i, memory in enumerate(loop.memories)]
    along, general, aligned = [], [], ["C = tl.multiple_of((C >> 3) * 8, 8)"] * (loop.rank > 1)
    for i, memory in enumerate(loop.memories):
        pointer = f"at{i}.to(tl.pointer_type({_MEMORY_TYPES[memory.dtype]}))"
        general.append(f"p{i} = {pointer}")
        aligned.append(
            f"p{i} = tl.multiple_of({pointer}, 16)" if loop.spans(memory)[-1] else general[-1]
        )
        along += [f"at{i}"] * loop.spans(memory)[-1]
    body = list(_body(nest, loop, axes))
    return _LOOP.format(
        number=number,
        slots=nest.slots,
        setup=_block(setup, 1),
        addresses=" | ".join(along) or "0",
        lengths="end | C" if loop.rank > 1 else "end",
        aligned=_block([*aligned, *body], 2),
        general=_block([*general, *body], 2),
    )


def _body(nest: Nest, loop: Loop, axes: str) -> Iterator[str]:
    name = source.names(nest, loop)

    def spanned(memory: Memory) -> str:
        return "".join(x for x, has in zip("brc", loop.spans(memory), strict=True) if has)

    def pointers(memory: Memory, offset: str) -> str:
        return f"p{loop.memories.index(memory)} + {offset}"

    yield f"inside = {_mask(axes)}"
    yield f"offset = {_offset(axes, axes)}"
    yield "place = offset.to(tl.int32)"
    if loop.uses(Op.INDEX):
        yield f"order = tl.load(own + {ORDER})"
        yield "ordered = order.to(tl.pointer_type(tl.int32)) + offset"
        yield "index = place"
        yield "if order != 0:"
        yield "    index = tl.load(ordered, mask=inside)"
        yield f"index += tl.load(own + {FIRST_INDEX}).to(tl.int32)"
    for node, memory in loop.loads:
        own = spanned(memory)
        value = f"tl.load({pointers(memory, _offset(own, own))}, mask={_mask(own)})"
        value = f"from_bfloat16({value})" if memory.dtype is torch.bfloat16 else value
        yield f"{name[node]} = {_as_kind(value, node.kind)}"
    spelling = _spelling(nest.dtype)
    for node, expression in source.assignments(loop, name, spelling, _literal):
        if node.op is Op.ROUND_TO and node.attr is torch.bfloat16:
            expression = f"from_bfloat16(to_bfloat16({name[node.args[0]]})).to(REAL)"
        yield f"{name[node]} = {expression}"
    for node, memory in loop.stores:
        new = f"({name[node]}.to(REAL) * ones)"
        is_by_hand = memory.dtype is torch.bfloat16
        new = f"to_bfloat16{new}" if is_by_hand else f"{new}.to({_MEMORY_TYPES[memory.dtype]})"
        yield f"tl.store({pointers(memory, 'offset')}, {new}, mask=inside)"
    for place, (how, term, memory, _) in enumerate(loop.reductions):
        own, part = spanned(memory), f"part{place}"
        yield f"{part} = ({name[term]} * ones).to({_MEMORY_TYPES[memory.dtype]})"
        each = {"norm": "{0} * {0}", "largest": spelling[Op.ABS]}.get(how, "{0}").format(part)
        terms = f"tl.where(inside, {each}, {_STARTS[how]})"
        for axis in reversed([x for x in axes if x not in own]):
            terms = f"join_{_join(how)}({terms}, {axes.index(axis)})"
        yield f"tl.store({pointers(memory, _offset(axes, own))}, {terms}, mask={_mask(own)})"


def _fold(nest: Nest, number: int, place: int) -> str:
    """Joins the tiles' partial results. `i` counts the results, and `j` the parts of each."""
    loop = nest.loops[number]
    how, _, partials, result = loop.reductions[place]
    extents = []
    for size, has in zip("BRC", loop.spans(partials), strict=True):
        extents.append(f"i{size} = {size if has else 1}")
        extents.append(f"j{size} = {1 if has else f'tl.cdiv({size}, T{size})'}")
    finish = f"whole = {_spelling(partials.dtype)[Op.SQRT].format('whole')}"
    if partials.dtype is not nest.dtype:
        finish += _CLAMP.format(most=torch.finfo(nest.dtype).max)
    larger = "tl.where((whole > part) | (whole != whole), whole, part)"
    return _FOLD.format(
        number=number,
        place=place,
        slots=nest.slots,
        extents="\n    ".join(extents),
        partials=_address(partials),
        result=_address(result),
        wide=_MEMORY_TYPES[partials.dtype],
        start=_STARTS[how],
        join=_join(how),
        joined="whole + part" if _join(how) == "sum" else larger,
        finish=finish if how == "norm" else "",
    )


def _join(how: str) -> str:
    return "sum" if how in ("sum", "norm") else "max"


def _offset(axes: str, whole: str) -> str:
    """Memory has every place along the `whole` axes, and one for each tile along the rest."""
    text = "zero"
    for axis in axes:
        size, place = (axis.upper(), axis) if axis in whole else (f"n{axis.upper()}", f"t{axis}")
        text = f"(zero + {place})" if text == "zero" else f"({text} * {size} + {place})"
    return text


def _mask(axes: str) -> str:
    limits = {"b": "B", "r": "R", "c": "end"}
    return " & ".join(f"({axis} < {limits[axis]})" for axis in axes) or "None"


def _address(memory: Memory) -> str:
    slot = "grads + t" if memory.slot == GRADIENT else f"own + {memory.slot}"
    return f"tl.load({slot})" + " + scratch.to(tl.int64)" * memory.is_scratch


def _as_kind(value: str, kind: Kind) -> str:
    return f"{value} != 0" if kind is Kind.BOOL else f"{value}.to({_TYPES[kind]})"


def _block(lines: list[str], depth: int) -> str:
    return textwrap.indent("\n".join(lines), "    " * depth)


def _literal(node: Node) -> str:
    value = f'float("{node.attr!r}")' if node.kind is Kind.FLOAT else int(node.attr)
    return f"tl.full(ones.shape, {value}, {_TYPES[node.kind]})"
