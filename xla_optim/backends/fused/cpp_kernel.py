"""Generates, builds and calls the C++ loop for a program."""

import array
import ctypes
import functools
import math
import platform
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from xla_optim import build_cache
from xla_optim.backends.fused import source
from xla_optim.ir.graph import Kind, Node
from xla_optim.ir.primitives import Op
from xla_optim.ir.program import Program

# No fast-math. Without contraction the result does not depend on how threads split a tensor.
_FLAGS = (
    *("-std=c++17", "-O3", "-fopenmp", "-fwrapv"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
    "-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native",
)
_FORMATS = {
    torch.float64: "Plain<double>",
    torch.float32: "Plain<float>",
    torch.bfloat16: "BFloat16",
    torch.float16: "Float16",
}
_TYPES = {Kind.BOOL: "int32_t", Kind.INT: "int32_t", Kind.BITS: "int32_t", Kind.FLOAT: "Real"}
SPELLING = source.INFIX | {
    Op.NOT: "!{0}",
    Op.TO_FLOAT: "Real({0})",
    Op.TO_INT: "int32_t({0})",
    Op.SHR: "int32_t(uint32_t({0}) >> {attr})",
    Op.WHERE: "xla_optim::select({0}, {1}, {2})",
    Op.AS_BITS: "bit_cast<int32_t>(float({0}))",
    Op.FROM_BITS: "bit_cast<float>({0})",
    Op.POW: "MATH(pow)({0}, {1})",
    Op.ABS: "MATH(fabs)({0})",
    Op.ROUND_TO: "round_to_{attr}({0})",
    **{
        op: f"MATH({op.name.lower()})({{0}})"
        for op in (Op.SQRT, Op.EXP, Op.EXPM1, Op.LOG, Op.FLOOR)
    },
}
_TEMPLATE = """
using namespace xla_optim;
using Real = {real};
#define MATH(name) __builtin_##name{suffix}

extern "C" void update(int64_t tensors, const int64_t* sizes, const int64_t* first_indices,
                       const int32_t* const* orders, void* const* targets, void* const* grads,
                       const Real* table, int threads) {{
  for_each_span(tensors, sizes, threads, [=](int64_t t, int64_t begin, int64_t end) {{
    const int32_t first_index = first_indices[t];
    {setup}
    const auto loop = [=](auto place) {{
#pragma omp simd
      for (int64_t i = begin; i < end; ++i) {{
        const int32_t index = first_index + place(i);
        {body}
      }}
    }};
    if constexpr ({uses_index}) {{
      if (const int32_t* order = orders[t]) return loop([=](int64_t i) {{ return order[i]; }});
    }}
    loop([](int64_t i) {{ return int32_t(i); }});
  }});
}}
"""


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
        self._update = load(program)
        self._fixed = [
            array.array("q", numbers) for numbers in (sizes, first_indices, orders, targets)
        ]

    def __call__(self, grads: list[int], table: Tensor) -> None:
        arrays = [*self._fixed, array.array("q", grads)]
        addresses = [numbers.buffer_info()[0] for numbers in arrays]
        self._update(len(grads), *addresses, table.data_ptr(), torch.get_num_threads())


@functools.lru_cache(maxsize=256)
def load(program: Program) -> Any:
    text = (build_cache.native_sources() / "update_kernel.h").read_text() + generate(program)
    update = build_cache.load_library("update", text, _FLAGS, key=[_cpu_features()]).update
    update.argtypes = [ctypes.c_int64, *[ctypes.c_void_p] * 6, ctypes.c_int]
    update.restype = None
    return update


def generate(program: Program) -> str:
    name = source.names(program)
    formats = [_FORMATS[dtype] for dtype in source.stored_dtypes(program)]
    setup = [f"auto* grad_memory = static_cast<{formats[0]}::Stored*>(grads[t]);"]
    body = [f"const Real grad = {formats[0]}::load(grad_memory[i]);"]
    for i, form in enumerate(formats):
        pointer = f"targets[t * {len(formats)} + {i}]"
        setup.append(f"auto* memory{i} = static_cast<{form}::Stored*>({pointer});")
        body.append(f"const Real x{i} = {form}::load(memory{i}[i]);")
    for i, node in enumerate(program.update.coefficients):
        entry = f"table[t * {len(program.update.coefficients)} + {i}]"
        setup.append(f"const {_TYPES[node.kind]} {name[node]} = {entry};")
    for node, variable, expression in source.assignments(program, SPELLING, _literal):
        body.append(f"const {_TYPES[node.kind]} {variable} = {expression};")
    for i, (form, node) in enumerate(zip(formats, program.update.outputs, strict=False)):
        body.append(f"memory{i}[i] = {form}::store({name[node]});")
    if program.writes_grad:
        body.append(f"grad_memory[i] = {formats[0]}::store({name[program.update.outputs[-1]]});")
    wide = program.dtype is torch.float64
    return _TEMPLATE.format(
        real="double" if wide else "float",
        suffix="" if wide else "##f",
        uses_index=str(program.update.uses_index).lower(),
        setup="\n    ".join(setup),
        body="\n      ".join(body),
    )


def _literal(node: Node) -> str:
    if node.kind is not Kind.FLOAT:
        return str(int(node.attr))
    if math.isfinite(node.attr):
        return float(node.attr).hex()
    return f"{node.attr}".replace("inf", "__builtin_inf()").replace("nan", '__builtin_nan("")')


@functools.cache
def _cpu_features() -> str:
    """Part of the cache key: the binary is tuned to this CPU, and home folders are shared."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return f"{platform.node()} {platform.processor()}"
    return "\n".join(sorted({x for x in lines if x.startswith(("flags", "Features", "CPU part"))}))
