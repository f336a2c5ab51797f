"""Calls of every op that the shim overrides, valid and invalid, built from each op's schema."""

import itertools
import math
import re
from dataclasses import dataclass, replace

import torch

from xla_optim import build_cache, config

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
DTYPES = (*FLOATS, torch.int64, torch.int32, torch.bool, torch.complex64)
SHAPES = ((2, 3), (), (1,), (3,), (2, 1), (4,), (1, 2, 3), (0,), (2, 0))
SCALARS = (0.5, 2, 0, 1, -3, True, 1j, 1e30, math.inf, math.nan, 2**62, 2**63)
ARITHMETIC = ("add_", "sub_", "mul_", "div_")
# Each turns a tensor of shape (2, 3) into a view of that shape.
VIEWS = {
    "reshaped": lambda base: base.view(6).view(2, 3),
    "strided": lambda base: base.view(3, 2).t(),
    "detached": lambda base: base.detach(),
    "expanded": lambda base: base[:1].expand(2, 3),
}


@dataclass(frozen=True)
class Case:
    """One call. Every tensor operand is built alike, unless ``last_only`` is set."""

    shape: tuple = (2, 3)
    dtype: torch.dtype = torch.float32
    operand_shape: tuple = (2, 3)
    operand_dtype: torch.dtype = torch.float32
    scalar: object = 0.5
    view: str | None = None  # A key of VIEWS, or "row" for part of a larger tensor.
    device: str = "xla"
    operand: str = "xla"  # A device, "number", "target", "stale view" or "none".
    last_only: bool = False  # The other operands are like the target.
    lengths: tuple = (2, 2)  # Of the list of targets, and of the other lists.
    via_torch_ops: bool = False  # torch.ops boxes its arguments, and methods do not.


def listed_ops():
    """The ops named in native/ops.h that this version of torch has."""
    table = (build_cache.native_sources() / "ops.h").read_text()
    for name, overloads in re.findall(r'\{"(\w+)", \{(.*?)\}', table):
        packet = getattr(torch.ops.aten, name, None)
        for overload in re.findall(r'"(\w*)"', overloads):
            if op := getattr(packet, overload or "default", None):
                yield op


def executed_cases(op):
    """The cases whose values are computed too. The rest stop at the graph, to save compiles."""
    plain = Case(operand_shape=()) if _needs_0d_operand(op) else Case()
    return [plain, replace(plain, view="row", dtype=torch.bfloat16, operand_dtype=torch.bfloat16)]


def traced_cases(op, exhaustive):
    kinds = [str(argument.type) for argument in op._schema.arguments[1:]]
    tensor_count = sum("Tensor" in kind for kind in kinds)
    plain = executed_cases(op)[0]
    shapes = list(itertools.product(SHAPES, SHAPES if tensor_count else [()]))
    dtypes = list(itertools.product(DTYPES, DTYPES if tensor_count else [torch.float32]))
    if not exhaustive and tensor_count:
        shapes = [(a, b) for a, b in shapes if (2, 3) in (a, b) or a == b]
        dtypes = [(a, b) for a, b in dtypes if torch.float32 in (a, b) or a == b]

    cases = [replace(plain, shape=a, operand_shape=b) for a, b in shapes]
    cases += [replace(plain, dtype=a, operand_dtype=b) for a, b in dtypes]
    if exhaustive:
        cases += [
            Case(shape, dtype, operand_shape, operand_dtype)
            for shape, operand_shape in [((), ()), ((2, 3), ()), ((), (1,)), ((2, 3), (3,))]
            for dtype, operand_dtype in dtypes
        ]
    if tensor_count > 1:
        cases += [replace(case, last_only=True) for case in cases[:: 1 if exhaustive else 3]]
    cases += [replace(plain, view=view) for view in VIEWS]
    cases += [replace(plain, device="cpu"), replace(plain, via_torch_ops=True)]
    if op.__name__.split(".")[0] in ARITHMETIC and tensor_count:
        cases.append(replace(plain, dtype=torch.int64, operand="number"))

    for dtype in FLOATS if exhaustive else [torch.float16]:
        typed = replace(plain, dtype=dtype, operand_dtype=dtype)
        if any("number" in kind for kind in kinds):
            cases += [replace(typed, scalar=scalar) for scalar in SCALARS]
        if op.__name__.split(".")[0] in ARITHMETIC and tensor_count:
            cases += [replace(typed, operand="number", scalar=scalar) for scalar in SCALARS]
    if tensor_count:
        cases += [replace(plain, operand=kind) for kind in ("cpu", "target", "stale view")]
        cases += [
            replace(plain, operand="cpu", operand_shape=(), operand_dtype=dtype, last_only=True)
            for dtype in (DTYPES if exhaustive else (torch.float32, torch.float64, torch.bool))
        ]
    if any(kind.startswith("Optional") for kind in kinds):
        cases += [replace(plain, operand="none", last_only=last) for last in (False, True)]
    if op.__name__.startswith("_foreach"):
        cases += [replace(plain, lengths=lengths) for lengths in [(0, 0), (2, 1), (1, 2)]]
    return [case for case in cases if not _aborts_the_process(op, case)]


def entry_point(op, case):
    name, overload = op.__name__.split(".")
    # The arithmetic methods turn a number into a tensor, and so never reach their Scalar overload.
    if case.via_torch_ops or (name in ARITHMETIC and overload == "Scalar"):
        return op
    return getattr(torch if name.startswith("_foreach") else torch.Tensor, name)


def build_call(op, case):
    """Returns the arguments, the keyword arguments, and every tensor that the call could touch."""
    touched = []

    def tensor(shape, dtype, device):
        values = _values(shape, dtype, len(touched))
        touched.append(values.clone() if device == "cpu" else values.to(device))
        return touched[-1]

    def target():
        if case.view == "row":
            touched.append(tensor((2, *case.shape), case.dtype, case.device)[1])
        elif case.view:
            touched.append(VIEWS[case.view](tensor(case.shape, case.dtype, case.device)))
        else:
            tensor(case.shape, case.dtype, case.device)
        return touched[-1]

    def operand(kind, is_varied):
        if kind.startswith("List"):
            return [operand(kind[5:-1], is_varied) for _ in range(case.lengths[1])]
        if kind == "bool":
            return False
        if kind.startswith("Optional") and case.operand == "none" and is_varied:
            return None
        if "number" in kind:
            return 2 if case.operand == "number" else case.scalar
        if not is_varied:
            return tensor(case.shape, case.dtype, "xla")
        if case.operand == "number":
            return case.scalar
        if case.operand == "target":
            return touched[0]
        if case.operand == "stale view":
            base = tensor(case.operand_shape, case.operand_dtype, "xla")
            view = base.view(base.shape)
            base.copy_(base + 1)
            return view
        return tensor(case.operand_shape, case.operand_dtype, case.operand)

    first, *rest = op._schema.arguments
    is_foreach = str(first.type).startswith("List")
    args = [[target() for _ in range(case.lengths[0])] if is_foreach else target()]
    kwargs = {}
    variable = [a.name for a in rest if re.search("Tensor|Optional", str(a.type))]
    for argument in rest:
        value = operand(str(argument.type), not case.last_only or argument.name == variable[-1])
        if argument.kwarg_only:
            kwargs[argument.name] = value
        else:
            args.append(value)
    return args, kwargs, touched


def _aborts_the_process(op, case):
    """Calls on which torch_xla before 2.9 dies, with or without the shim."""
    if config.torch_release() >= (2, 9):
        return False
    if "lerp" in op.__name__:
        return case.dtype == torch.bool
    takes_tensor = any("Tensor" in str(argument.type) for argument in op._schema.arguments[1:])
    if takes_tensor and re.search("clamp_m|maximum|minimum", op.__name__):
        same_rank = len(case.operand_shape) in (0, len(case.shape))
        return case.operand_dtype != case.dtype or not same_rank
    return False


def _needs_0d_operand(op):
    return op.__name__.startswith("_foreach") and op.__name__.endswith(".Tensor")


_VALUES = {}


def _values(shape, dtype, seed):
    key = shape, dtype, seed
    if key not in _VALUES:
        uniform = torch.rand(shape, generator=torch.Generator().manual_seed(seed))
        _VALUES[key] = (1 + 3 * uniform).to(dtype)
    return _VALUES[key]
