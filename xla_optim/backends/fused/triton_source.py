"""Generates the Triton kernels for a program's loops."""

import functools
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
    Op.ROUND_TO: "round_to_{attr}({0}).to(REAL)",
    **{op: f"tl.{op.name.lower()}({{0}})" for op in (Op.ABS, Op.SQRT, Op.EXP, Op.LOG, Op.FLOOR)},
}
# In float32 Triton's `/` and sqrt are approximations.
_ROUNDED = {
    Op.DIV: "divide({0} * ones, {1} * ones)",
    Op.SQRT: "root({0})",
    Op.FLOOR: "round_down({0})",
    **dict.fromkeys((Op.ABS, Op.NORM), "magnitude({0})"),
}
# Triton's own forms flush subnormals to zero on NVIDIA GPUs, so these name the instruction.
_EXACT = {
    "divide": ("x, y", "div.rn.f32 $0, $1, $2;", "tl.div_rn"),
    "root": ("x", "sqrt.rn.f32 $0, $1;", "tl.sqrt_rn"),
    "round_down": ("x", "cvt.rmi.f32.f32 $0, $1;", "tl.floor"),
    "magnitude": ("x", "abs.f32 $0, $1;", "tl.abs"),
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
def round_to_bfloat16(x):
    return from_bfloat16(to_bfloat16(x))

@triton.jit
def round_to_float16(x):
    return x.to(tl.float16)

@triton.jit
def round_to_float32(x):
    return x.to(tl.float32)

@triton.jit
def round_to_float64(x):
    return x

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
# The hints that let the compiler load and store vectors are given only where the guard has found
# them true. Each is on a value of that branch alone.
_LOOP = """
@triton.jit
def loop{number}(
    owners, extents, slots, grads, table, scratch,
    TB: tl.constexpr, TR: tl.constexpr, TC: tl.constexpr,
):
    t = tl.load(owners + tl.program_id(0)).to(tl.int64)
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
# Finite if all the elements are.
_WIDE_ROOT = """whole = tl.sqrt(whole)
    whole = tl.where((whole > {most!r}) & (whole < float("inf")), {most!r}, whole)"""


def exact_helpers(*, in_ptx: bool) -> str:
    """The functions that `generate`'s text calls for IEEE's float32 results."""
    text = ""
    for name, (args, instruction, portable) in _EXACT.items():
        registers = "=f" + ",f" * len(args.split())
        ptx = f'"{instruction}", "{registers}", [{args}], tl.float32, True, 1'
        call = f"tl.inline_asm_elementwise({ptx})" if in_ptx else f"{portable}({args})"
        text += f"\n@triton.jit\ndef {name}({args}):\n    return {call}\n"
    return text


@functools.lru_cache(maxsize=1024)
def generate(nest: Nest) -> str:
    kernels = [_HELPERS]
    for number, loop in enumerate(nest.loops):
        kernels.append(_loop(nest, number))
        kernels += [_fold(nest, number, place) for place in range(len(loop.reductions))]
    return "".join(kernels).replace("REAL", _MEMORY_TYPES[nest.dtype])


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
    spelling = SPELLING | (_ROUNDED if nest.dtype is torch.float32 else {})
    for node, expression in source.assignments(loop, name, spelling, _literal):
        yield f"{name[node]} = {expression}"
    for node, memory in loop.stores:
        new = f"({name[node]}.to(REAL) * ones)"
        is_by_hand = memory.dtype is torch.bfloat16
        new = f"to_bfloat16{new}" if is_by_hand else f"{new}.to({_MEMORY_TYPES[memory.dtype]})"
        yield f"tl.store({pointers(memory, 'offset')}, {new}, mask=inside)"
    for place, (how, term, memory, _) in enumerate(loop.reductions):
        own, part = spanned(memory), f"part{place}"
        yield f"{part} = ({name[term]} * ones).to({_MEMORY_TYPES[memory.dtype]})"
        terms = {"norm": f"{part} * {part}", "largest": spelling[Op.ABS].format(part)}.get(
            how, part
        )
        terms = f"tl.where(inside, {terms}, {_STARTS[how]})"
        for axis in reversed([x for x in axes if x not in own]):
            terms = f"join_{_join(how)}({terms}, {axes.index(axis)})"
        yield f"tl.store({pointers(memory, _offset(axes, own))}, {terms}, mask={_mask(own)})"


def _fold(nest: Nest, number: int, place: int) -> str:
    """`i` counts the results, and `j` each one's partial results."""
    loop = nest.loops[number]
    how, _, partials, result = loop.reductions[place]
    extents = []
    for size, has in zip("BRC", loop.spans(partials), strict=True):
        extents.append(f"i{size} = {size if has else 1}")
        extents.append(f"j{size} = {1 if has else f'tl.cdiv({size}, T{size})'}")
    finish = "whole = root(whole)"
    if partials.dtype is torch.float64:
        is_wider = nest.dtype is not torch.float64
        most = torch.finfo(nest.dtype).max
        finish = _WIDE_ROOT.format(most=most) if is_wider else "whole = tl.sqrt(whole)"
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
