"""Generates and launches the Triton loop for a program."""

import contextlib
import functools
import hashlib
import importlib.util
import linecache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xla_optim.backends.fused import source
from xla_optim.backends.scalars import is_capturing
from xla_optim.ir.graph import Kind, Node
from xla_optim.ir.primitives import Op
from xla_optim.ir.program import Program

BLOCK = 1024
ADDRESSES_PER_LAUNCH = 64

_TYPES = {Kind.BOOL: "tl.int1", Kind.INT: "tl.int32", Kind.BITS: "tl.int32", Kind.FLOAT: "REAL"}
_MEMORY_TYPES = {
    torch.float64: "tl.float64",
    torch.float32: "tl.float32",
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.uint16",  # Converted by hand: Triton's interpreter would truncate.
}
SPELLING = source.INFIX | {
    Op.NOT: "{0} == 0",
    Op.TO_FLOAT: "{0}.to(REAL)",
    Op.TO_INT: "{0}.to(tl.int32)",
    Op.SHR: "({0} >> {attr}) & ((1 << (32 - {attr})) - 1)",
    Op.WHERE: "tl.where({0}, {1}, {2})",
    Op.AS_BITS: "{0}.to(tl.int32, bitcast=True)",
    Op.FROM_BITS: "{0}.to(tl.float32, bitcast=True)",
    Op.POW: "power({0}, {1})",
    Op.EXPM1: "expm1({0})",
    Op.ROUND_TO: "round_to_{attr}({0}).to(REAL)",
    **{op: f"tl.{op.name.lower()}({{0}})" for op in (Op.ABS, Op.SQRT, Op.EXP, Op.LOG, Op.FLOOR)},
}
# In float32 Triton's `/` and sqrt are approximations.
_ROUNDED = {
    Op.DIV: "tl.div_rn({0} * ones, {1} * ones)",
    Op.SQRT: "tl.sqrt_rn({0})",
}
_PRELUDE = """
import triton
import triton.language as tl
"""
_TEMPLATE = """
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
def update(owners, facts, grads, table, BLOCK: tl.constexpr):
    REAL: tl.constexpr = {real}
    t = tl.load(owners + tl.program_id(0)).to(tl.int64)
    row = facts + t * {facts_per_tensor}
    i = (tl.program_id(0) - tl.load(row)) * BLOCK + tl.arange(0, BLOCK)
    inside = i < tl.load(row + 1)
    ones = tl.full((BLOCK,), 1, REAL)
    {body}
"""


def is_available() -> bool:
    return importlib.util.find_spec("triton") is not None


class Launcher:
    def __init__(
        self,
        program: Program,
        device: torch.device,
        sizes: list[int],
        first_indices: list[int],
        orders: list[int],
        targets: list[int],
    ) -> None:
        self._device, self._update = device, load(program)
        blocks = -(-np.array(sizes) // BLOCK)
        owners = np.repeat(np.arange(len(sizes), dtype=np.int32), blocks)
        addresses = np.array(targets).reshape(len(sizes), -1)
        facts = np.column_stack(
            [np.cumsum(blocks) - blocks, sizes, first_indices, orders, addresses]
        )
        self._owners, self._facts = (torch.from_numpy(x).to(device) for x in (owners, facts))
        self._last_grads: tuple[list[int], Tensor] | None = None

    def __call__(self, grads: list[int], table: Tensor) -> None:
        if not len(self._owners):
            return
        on_gpu = self._device.type == "cuda"
        with torch.cuda.device(self._device) if on_gpu else contextlib.nullcontext():
            if is_capturing(self._device):
                addresses = self._write_addresses(grads)
            else:
                if self._last_grads is None or self._last_grads[0] != grads:
                    self._last_grads = grads, self._write_addresses(grads)
                addresses = self._last_grads[1]
            grid = (len(self._owners),)
            self._update[grid](self._owners, self._facts, addresses, table, BLOCK=BLOCK)

    def _write_addresses(self, addresses: list[int]) -> Tensor:
        """Passed as kernel arguments, because a CUDA graph cannot hold a copy from the host."""
        padded = addresses + [0] * (-len(addresses) % ADDRESSES_PER_LAUNCH)
        written = torch.empty(len(padded), dtype=torch.int64, device=self._device)
        for start in range(0, len(padded), ADDRESSES_PER_LAUNCH):
            address_writer()[(1,)](written[start:], *padded[start : start + ADDRESSES_PER_LAUNCH])
        return written


@functools.lru_cache(maxsize=256)
def load(program: Program) -> Any:
    return _define(generate(program), "update")


@functools.cache
def address_writer() -> Any:
    names = [f"a{i}" for i in range(ADDRESSES_PER_LAUNCH)]
    lines = [
        f"@triton.jit(do_not_specialize={names})",
        f"def write(out, {', '.join(f'{name}: tl.int64' for name in names)}):",
        *(f"    tl.store(out + {i}, {name})" for i, name in enumerate(names)),
    ]
    return _define("\n".join(lines) + "\n", "write")


def generate(program: Program) -> str:
    name, dtypes = source.names(program), source.stored_dtypes(program)
    body = _read("grad", "grads + t", dtypes[0])
    for i, dtype in enumerate(dtypes):
        body += _read(f"x{i}", f"row + {4 + i}", dtype)
    if program.update.uses_index:
        body += [
            "order = tl.load(row + 3)",
            "places = tl.load(order.to(tl.pointer_type(tl.int32)) + i, mask=inside & (order != 0))",
            "index = (tl.load(row + 2) + tl.where(order != 0, places, i)).to(tl.int32)",
        ]
    for i, node in enumerate(program.update.coefficients):
        entry = f"tl.load(table + t * {len(program.update.coefficients)} + {i})"
        cast = " != 0" if node.kind is Kind.BOOL else f".to({_TYPES[node.kind]})"
        body.append(f"{name[node]} = {entry}{cast}")
    spelling = SPELLING | (_ROUNDED if program.dtype is torch.float32 else {})
    body += [f"{x} = {text}" for _, x, text in source.assignments(program, spelling, _literal)]
    targets = [*(f"x{i}" for i in range(len(dtypes))), "grad"]
    for target, dtype, node in zip(
        targets, [*dtypes, dtypes[0]], program.update.outputs, strict=False
    ):
        new = f"({name[node]} * ones)"
        new = (
            f"to_bfloat16{new}" if dtype is torch.bfloat16 else f"{new}.to({_MEMORY_TYPES[dtype]})"
        )
        body.append(f"tl.store({target}_at, {new}, mask=inside)")
    return _TEMPLATE.format(
        real=_MEMORY_TYPES[program.dtype],
        facts_per_tensor=4 + len(dtypes),
        body="\n    ".join(body),
    )


def _read(name: str, address: str, dtype: torch.dtype) -> list[str]:
    loaded = f"tl.load({name}_at, mask=inside)"
    if dtype is torch.bfloat16:
        loaded = f"from_bfloat16({loaded})"
    return [
        f"{name}_at = tl.load({address}).to(tl.pointer_type({_MEMORY_TYPES[dtype]})) + i",
        f"{name} = {loaded}.to(REAL)",
    ]


def _literal(node: Node) -> str:
    value = f'float("{node.attr!r}")' if node.kind is Kind.FLOAT else int(node.attr)
    return f"tl.full((BLOCK,), {value}, {_TYPES[node.kind]})"


def _define(text: str, function: str) -> Any:
    """Triton reads a kernel's source with `inspect`, which looks in the line cache."""
    text = _PRELUDE + text
    module = f"xla_optim_kernel_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    filename = f"{module}.py"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"__name__": module}
    exec(compile(text, filename, "exec", dont_inherit=True), namespace)
    return namespace[function]
