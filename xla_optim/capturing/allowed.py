"""The Python that Dynamo may model. All else, and whatever a new torch adds, runs as real Python.

Each entry has a program in tests/capture/pieces/, whose values change between calls.
"""

import builtins
import collections
import functools
import inspect
import itertools
import math
import operator
import sys
import types
import typing
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch

from xla_optim import config
from xla_optim.compat import aten, xla_graphs, xla_marks
from xla_optim.compat.dynamo import functions, messages
from xla_optim.compat.dynamo.limits import AllowList
from xla_optim.source_files import TORCH, Owner, owner_of


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_CONTAINERS = _words("List ConstDict DefaultDict Set")
_ITERATORS = _words(
    "ListIterator RangeIterator Zip Map LocalGeneratorObject"
    " ContextlibContextManagerLocalGeneratorObject"
)
_OBJECTS = _words(
    "UserDefinedObject UserDefinedDict MutableMapping FrozenDataClass GenericContextWrapping"
    " UnspecializedNNModule UnspecializedBuiltinNNModule AutogradFunctionContext"
)
_CELLS = "Cell" if config.torch_release() > (2, 5) else "NewCell Closure InlinedClosure"
_VARIABLES = _words(f"NewGlobal {_CELLS}")
_DATA = _words(
    "Constant Enum Tensor Tuple NamedTuple Size Slice Range Frozenset DictKeys DictValues DictItems"
    " MappingProxy NNModuleHooksDict Exception Typing"
)
_CODE = _words(
    "PythonModule UserDefinedClass UserDefinedExceptionClass Super GetAttr Builtin BuiltinMethod"
    " Lambda UserFunction UserMethod NestedUserFunction FunctoolsPartial PolyfilledFunction"
    " LocalGeneratorFunction FunctionDecoratedByContextlibContextManager TorchInGraphFunction"
    " AutogradFunction"
)
_CONTEXTS = _words(
    "TorchCtxManagerClass GradMode AutocastMode NullContext WithExitFunction TorchFunctionMode"
    " Scope"
)
# These model nothing: they mark a gap, or a value that is not read until Python runs again.
_MARKERS = _words("LazyTracker Null Deleted Unknown SkipFunction")

VALUES = _CONTAINERS | _ITERATORS | _OBJECTS | _VARIABLES | _DATA | _CODE | _CONTEXTS | _MARKERS
CHANGED_IN_PLACE = _CONTAINERS | _words("ListIterator Zip Map")
ASSIGNED_TO = _OBJECTS | _VARIABLES | {"PythonModule"}
CONTAINER_METHODS = _words(
    "__getitem__ __setitem__ __delitem__ __contains__ __len__ __eq__ __iadd__ __or__ __sub__"
    " append extend insert pop clear copy index get items keys values update setdefault sort"
    " add discard union difference"
)

OPERATORS = frozenset(
    getattr(operator, name)
    for name in _words(
        "add sub mul truediv floordiv mod pow matmul neg pos invert and_ or_ xor lshift rshift"
        " iadd isub imul itruediv ifloordiv imod ipow iand ior ixor lt le eq ne ge gt"
        " getitem setitem"
    )
)
BUILTINS = (OPERATORS - {operator.setitem}) | {
    *(operator.is_, operator.is_not, operator.not_),
    operator.index,
    *(str.format, typing.cast, itertools.chain, itertools.islice, functools.reduce),
    sys.getrecursionlimit,
    *(
        getattr(builtins, name)
        for name in _words(
            "abs all any bool callable delattr dict divmod enumerate float format frozenset"
            " getattr hasattr id int isinstance issubclass iter len list map max min next pow range"
            " reversed round set setattr slice sorted str sum super tuple type zip"
        )
    ),
}
READS = {"item", "tolist", "numpy", "__bool__", bool, int, float, operator.not_}

TENSOR_ATTRIBUTES = _words(
    "shape ndim dtype device requires_grad layout is_cuda is_sparse is_nested T mT __class__"
)
TENSOR_QUESTIONS = _words(
    "size dim ndimension numel nelement is_floating_point is_complex element_size __len__"
)
# Methods that torch spells without an ATen op of their name.
TENSOR_METHODS = _words(
    "float double half bfloat16 long int bool byte type new_tensor __getitem__ __setitem__"
    " __eq__ __ne__ __abs__ requires_grad_"
)
# Functions that Dynamo answers from what it guards. The math module's are allowed too.
QUESTIONS = {
    *(torch.is_tensor, torch.numel, torch.is_floating_point, torch.is_complex, torch.promote_types),
    *(torch.is_grad_enabled, torch.is_autocast_enabled, torch.get_autocast_dtype),
    *(torch.get_default_dtype, torch.jit.annotate),
    *(torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling, torch.cuda.is_available),
    *(torch.overrides.has_torch_function, torch.overrides.has_torch_function_variadic),
    *(torch.overrides.has_torch_function_unary, torch.onnx.is_in_onnx_export),
    torch.are_deterministic_algorithms_enabled,
    *aten.PRIVATE_QUESTIONS,
}
# Where torch's functions are that only check their arguments and call ATen.
_FUNCTIONAL_MODULES = ("torch.nn.functional", "torch.functional")
# Classes written in C whose state Dynamo models, or can reach only through guarded attributes.
C_CLASSES = (object, dict, collections.OrderedDict, types.SimpleNamespace, types.MethodType)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def allow_list(may_inline: Callable[[CodeType, type | None], bool]) -> AllowList:
    return AllowList(
        values=VALUES,
        changed_in_place=CHANGED_IN_PLACE,
        assigned_to=ASSIGNED_TO,
        container_methods=CONTAINER_METHODS,
        builtins=BUILTINS,
        tensor_attributes=TENSOR_ATTRIBUTES,
        tensor_questions=TENSOR_QUESTIONS,
        reads=READS,
        is_question=_is_question,
        is_op=is_op,
        has_known_layout=_has_known_layout,
        is_fixed_answer=_is_fixed_answer,
        may_inline=may_inline,
    )


def is_op(target: Any) -> bool:
    """Whether it only computes or overwrites values. Custom ops run on every call, as usual."""
    if isinstance(target, str):
        return target in TENSOR_METHODS or aten.computes_values(target)
    if (
        functions.is_application(target)
        or messages.is_message(target)
        or xla_marks.is_sharding_op(target)
    ):
        return True
    if inspect.isfunction(target):
        is_method = getattr(torch.Tensor, target.__name__, None) is target
        if is_method:
            return _is_torchs(target) and is_op(target.__name__)
        return target.__module__ in _FUNCTIONAL_MODULES and _is_torchs(target)
    if target in OPERATORS or target in (getattr, abs) or xla_graphs.is_library_op(target):
        return True
    return (name := aten.name_of(target)) is not None and is_op(name)


def _is_torchs(function: types.FunctionType) -> bool:
    """A wrapper can copy a function's name and module, but not its file."""
    return function.__code__.co_filename.startswith(TORCH)


def is_deterministic(target: object) -> bool:
    """Whether an op draws no random numbers."""
    name = target if isinstance(target, str) else aten.name_of(target)
    return target in OPERATORS or (name is not None and not aten.draws_random_numbers(name))


def _is_question(function: object) -> bool:
    return function in QUESTIONS or getattr(function, "__self__", None) is math


def _is_fixed_answer(function: types.FunctionType) -> bool:
    """Whether a cached function is one of a library's tests of what is installed."""
    is_predicate = function.__annotations__.get("return") in (bool, "bool")
    return is_predicate and owner_of(function.__code__.co_filename) is not Owner.USER


def _has_known_layout(kind: type) -> bool:
    return all(base in C_CLASSES or _is_written_in_python(base) for base in kind.__mro__)


def _is_written_in_python(kind: type) -> bool:
    is_open = kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    return is_open and type(kind) is not aten.PYBIND_CLASS
