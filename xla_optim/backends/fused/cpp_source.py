"""Generates the C++ for a program's loops. `native/update_kernel.h` has the rest."""

import functools
import math

import torch

from xla_optim.backends.fused import source
from xla_optim.backends.fused.loops import FIRST_INDEX, GRADIENT, ORDER, Loop, Memory, Nest
from xla_optim.ir.graph import Kind, Node
from xla_optim.ir.primitives import Op
from xla_optim.transforms.stochastic import UPPER_HALF

_FORMATS = {
    torch.float64: "Plain<double>",
    torch.float32: "Plain<float>",
    torch.bfloat16: "BFloat16",
    torch.float16: "Float16",
    torch.int8: "Plain<int8_t>",
    torch.uint8: "Plain<uint8_t>",
    torch.int16: "Plain<int16_t>",
}
_TYPES = {Kind.BOOL: "int32_t", Kind.INT: "int32_t", Kind.BITS: "int32_t", Kind.FLOAT: "Real"}
SPELLING = source.COMMON | {
    Op.NOT: "!{0}",
    Op.TO_FLOAT: "Real({0})",
    Op.TO_INT: "int32_t({0})",
    Op.SHR: "int32_t(uint32_t({0}) >> {attr})",
    Op.WHERE: "xla_optim::select({0}, {1}, {2})",
    Op.AS_BITS: "bit_cast<int32_t>(float({0}))",
    Op.FROM_BITS: "bit_cast<float>({0})",
    Op.POW: "MATH(pow)({0}, {1})",
    Op.ROUND_TO: "round_to_{attr}({0})",
    **dict.fromkeys((Op.ABS, Op.NORM), "MATH(fabs)({0})"),
    **{
        op: f"MATH({op.name.lower()})({{0}})"
        for op in (Op.SQRT, Op.EXP, Op.EXPM1, Op.LOG, Op.FLOOR)
    },
}
_PRELUDE = """
using namespace xla_optim;
using Real = {real};
#define MATH(name) __builtin_##name{suffix}
"""
_PHASE = """
extern "C" void phase{number}(const Job* job, const int64_t* grads, const Real* table,
                              char* scratch, int threads) {{
#pragma omp parallel num_threads(threads)
  {{{loops}
  }}
}}
"""
_LOOP = """
    for_each_tile(job->grids[{number}], [=](const Tile& tile) {{
      const int64_t t = tile.tensor, *slots = job->slots + t * {slots};
      if (grads[t] < 0) return;
      const auto walk = [=](auto order) {{
        const int64_t begin = tile.begin[2], end = tile.end[2];
        const int32_t first_index = slots[{first_index}];
        {per_tile}
        for (int64_t b = tile.begin[0]; b < tile.end[0]; ++b) {{
          for (int64_t r = tile.begin[1]; r < tile.end[1]; ++r) {{
            const int64_t row = tile.row({{true, true, true}}, b, r);
            {per_row}
#pragma omp simd {clauses}
            for (int64_t c = begin; c < end; ++c) {{
              const int32_t place = row + c, index = first_index + order(row + c);
              {per_element}
            }}
            {after_row}
          }}
        }}
      }};
      if constexpr ({uses_index}) {{
        const auto* order = reinterpret_cast<const int32_t*>(slots[{order}]);
        if (order) return walk([=](int64_t i) {{ return order[i]; }});
      }}
      walk([](int64_t i) {{ return int32_t(i); }});
    }});{folds}"""
_FOLD = """
    for_each_tensor(*job, {number}, [=](const Tile& tile) {{
      const int64_t* slots = job->slots + tile.tensor * {slots};
      {calls}
    }});"""


@functools.lru_cache(maxsize=1024)
def generate(nests: tuple[Nest, ...]) -> str:
    wide = nests[0].dtype is torch.float64
    text = _PRELUDE.format(real="double" if wide else "float", suffix="" if wide else "##f")
    for number, nest in enumerate(nests):
        loops = "".join(_loop(nest, place) for place in range(len(nest.loops)))
        text += _PHASE.format(number=number, loops=loops)
    return text


def _loop(nest: Nest, number: int) -> str:
    loop = nest.loops[number]
    name = source.names(nest, loop)
    row = {memory: f"row{i}" for i, memory in enumerate(loop.memories)}
    partials = {reduction.partials for reduction in loop.reductions}
    per_tile = [
        f"const {_TYPES[node.kind]} {name[node]} = table[{place}];"
        for node, place in source.coefficients(nest, loop)
    ]
    per_row, per_element, after_row, clauses, folds = (list[str]() for _ in range(5))
    for memory, variable in row.items():
        per_tile.append(f"auto* const {variable}_0 = {_address(memory)};")
        offset = f"tile.{'partials' if memory in partials else 'row'}({_spans(loop, memory)}, b, r)"
        per_row.append(f"auto* const {variable} = {variable}_0 + {offset};")
    for node, memory in loop.loads:
        along = loop.spans(memory)[-1]
        value = f"{_FORMATS[memory.dtype]}::load({row[memory]}[{'c' if along else 0}])"
        (per_element if along else per_row).append(
            f"const {_TYPES[node.kind]} {name[node]} = {value};"
        )
    for node, expression in source.assignments(loop, name, SPELLING, _literal):
        per_element.append(f"const {_TYPES[node.kind]} {name[node]} = {expression};")
    for node, memory in loop.stores:
        is_exact = memory.dtype is torch.bfloat16 and _fits_bfloat16(node, loop)
        store = f"{_FORMATS[memory.dtype]}::{'store_exact' if is_exact else 'store'}"
        per_element.append(f"{row[memory]}[c] = {store}({name[node]});")
    for how, term, memory, result in loop.reductions:
        kind = f"{how.title()}<{_FORMATS[memory.dtype]}::Stored>"
        spans, at = _spans(loop, memory), row[memory]
        per_tile.append(f"tile.clear({spans}, {at}_0, {kind}::kStart);")
        target = f"{at}[c]" if loop.spans(memory)[-1] else f"{at}_sum"
        per_element.append(f"{target} = {kind}::join({target}, {kind}::term({name[term]}));")
        if not loop.spans(memory)[-1]:
            per_row.append(f"auto {target} = {kind}::kStart;")
            clauses.append(f"reduction({'+' if how in ('sum', 'norm') else 'larger'}: {target})")
            after_row.append(f"*{at} = {kind}::join(*{at}, {target});")
        folds.append(f"tile.fold<{kind}>({spans}, {_address(memory)}, {_address(result)});")
    common = {"number": number, "slots": nest.slots}
    return _LOOP.format(
        **common,
        first_index=FIRST_INDEX,
        order=ORDER,
        uses_index=str(loop.uses(Op.INDEX)).lower(),
        per_tile="\n        ".join(per_tile),
        per_row="\n            ".join(per_row),
        per_element="\n              ".join(per_element),
        after_row="\n            ".join(after_row),
        clauses=" ".join(clauses),
        folds=_FOLD.format(**common, calls="\n      ".join(folds)) if folds else "",
    )


def _fits_bfloat16(node: Node, loop: Loop) -> bool:
    """Whether storing it needs no rounding."""
    if node.op is Op.WHERE:
        return all(_fits_bfloat16(branch, loop) for branch in node.args[1:])
    if node.op is Op.FROM_BITS and node.args[0].op is Op.IAND:
        return bool(node.args[0].args[1].attr == UPPER_HALF)
    is_loaded = any(x is node and memory.dtype is torch.bfloat16 for x, memory in loop.loads)
    return is_loaded or (node.op is Op.ROUND_TO and node.attr is torch.bfloat16)


def _address(memory: Memory) -> str:
    slot = "grads[t]" if memory.slot == GRADIENT else f"slots[{memory.slot}]"
    base = "scratch + " * memory.is_scratch
    return f"reinterpret_cast<{_FORMATS[memory.dtype]}::Stored*>({base}{slot})"


def _spans(loop: Loop, memory: Memory) -> str:
    return "{" + ", ".join(map(str, loop.spans(memory))).lower() + "}"


def _literal(node: Node) -> str:
    if node.kind is not Kind.FLOAT:
        return str(int(node.attr))
    if math.isfinite(node.attr):
        return float(node.attr).hex()
    return f"{node.attr}".replace("inf", "__builtin_inf()").replace("nan", '__builtin_nan("")')
