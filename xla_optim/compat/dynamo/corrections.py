"""Where Dynamo's model of an allowed value differs from Python, mends it or breaks the graph."""

import contextlib
import inspect
import operator
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._dynamo import symbolic_convert
from torch._dynamo import variables as kinds
from torch._dynamo.variables import dicts, functions, tensor

from xla_optim.compat import aten
from xla_optim.compat.dynamo.breaks import Refusal, tested_value
from xla_optim.compat.dynamo.patching import around
from xla_optim.source_files import TORCH

_BLIND_TO_ORDER = (
    *(
        set,
        frozenset,
        sorted,
        len,
        bool,
        operator.not_,
        operator.contains,
        operator.eq,
        operator.ne,
    ),
    *(operator.and_, operator.or_, operator.sub, operator.xor, operator.ior, operator.isub),
)
_TORCH_METACLASSES = (type(Tensor), type(torch.nn.Parameter), type(torch.autograd.Function))
_COMPARISONS = (operator.is_, operator.is_not, operator.eq, operator.ne)
# Before torch 2.7, Dynamo runs a generator to its end as soon as it is made.
_GENERATOR = getattr(functions, "LocalGeneratorObjectVariable", None)


class _Corrections:
    def __init__(self) -> None:
        self._order_matters = True
        self._in_real_order: list[tuple[Any, list[Any]]] = []  # Sets, with their first items.

    def _call_minding_order(self, order_matters: bool, call: Any, *args: Any) -> Any:
        before, self._order_matters = self._order_matters, order_matters
        try:
            return call(*args)
        finally:
            self._order_matters = before

    def step(self, step: Any, translator: Any) -> Any:
        tested = tested_value(translator)
        if isinstance(tested, kinds.UserDefinedObjectVariable):
            _check_truth(tested.value_type)
        return self._call_minding_order(tested is None, step, translator)

    def call_builtin(self, call: Any, builtin: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        function, first = builtin.fn, args[0] if args else None
        if function is hasattr and isinstance(first, kinds.TensorVariable):
            if hasattr(Tensor, args[1].as_python_constant()):
                return kinds.ConstantVariable.create(True)
        if function in _COMPARISONS and all(classes := [_class_in(x) for x in args]):
            # Dynamo has several kinds of variable for classes, and takes any two for different.
            return kinds.ConstantVariable.create(function(*classes))
        if function is map:  # Dynamo would copy each sequence, and run a generator to its end.
            result = call(builtin, tx, [first, kinds.TupleVariable([])], kwargs)
            result.iterables = [_builtin(iter)(tx, [each], {}) for each in args[1:]]
            return result
        # A key may tie, and then sorting keeps the order.
        is_blind = function in _BLIND_TO_ORDER and "key" not in kwargs
        result = self._call_minding_order(not is_blind, call, builtin, tx, args, kwargs)
        if function is iter and isinstance(first, kinds.ListVariable):
            result.items = first.items  # Python's iterator sees later changes to the list.
        if function is zip:
            _mend_zip(result, args)
        if function is set and isinstance(first, kinds.BaseListVariable):
            self._put_in_real_order(result, first)
        return result

    def _put_in_real_order(self, made: Any, sequence: Any) -> None:
        if all(isinstance(x, kinds.ConstantVariable) for x in sequence.items):
            real = list(set([x.value for x in sequence.items]))  # noqa: C403
            made.items = dict(sorted(made.items.items(), key=lambda x: real.index(x[0].vt.value)))
            self._in_real_order.append((made, list(made.items)))

    def call_set_method(self, call: Any, variable: Any, tx: Any, name: str, *rest: Any) -> Any:
        if name == "pop":
            variable.unpack_var_sequence(tx)
        return self._call_minding_order(
            name in ("pop", "__iter__"), call, variable, tx, name, *rest
        )

    def unpack_set(self, unpack: Any, variable: Any, tx: Any) -> Any:
        """Dynamo walks a set in the order of insertion, and Python in that of the hashes."""
        is_known = any(x is variable and list(x.items) == keys for x, keys in self._in_real_order)
        if self._order_matters and len(variable.items) > 1 and not is_known:
            raise Refusal("a loop over a set")
        return unpack(variable, tx)


@contextlib.contextmanager
def applied() -> Iterator[None]:
    mend, translator = _Corrections(), symbolic_convert.InstructionTranslatorBase
    with (
        around(translator, "step", mend.step),
        around(kinds.BuiltinVariable, "call_function", mend.call_builtin),
        patch.dict(symbolic_convert.compare_op_handlers, _COMPARISON_HANDLERS),
        around(dicts.SetVariable, "call_method", mend.call_set_method),
        around(dicts.SetVariable, "unpack_var_sequence", mend.unpack_set),
        around(kinds.TorchInGraphFunctionVariable, "call_function", _call_torch),
        around(_GENERATOR, "reconstruct", _refuse_to_rebuild)
        if _GENERATOR
        else around(translator, "inline_user_function_return", _inline_unless_generator),
    ):
        yield


def _builtin(function: Any) -> Any:
    return lambda *args: kinds.BuiltinVariable(function).call_function(*args)


# Dynamo's own table was bound before any patch, so comparisons would escape all of ours.
_COMPARISON_HANDLERS = {sign: _builtin(x) for sign, x in tensor.supported_comparison_ops.items()}


def _mend_zip(zipped: Any, args: Any) -> None:
    if not isinstance(zipped.strict, bool):  # Dynamo takes any given `strict` for true.
        zipped.strict = bool(zipped.strict.as_python_constant())
    if any(isinstance(x, kinds.IteratorVariable) for x in args):
        # It would drain one iterator after the other, and they may be the same one.
        zipped.has_unpack_var_sequence = lambda _: False


def _class_in(variable: Any) -> type | None:
    if isinstance(variable, kinds.BaseListVariable | dicts.ConstDictVariable):
        return None  # Asking would make Dynamo read, and guard, all of its items.
    value = variable.as_python_constant() if variable.is_python_constant() else None
    return value if type(value) in (type, *_TORCH_METACLASSES) else None


def _check_truth(kind: type) -> None:
    """Dynamo takes an object for true unless a method that is written in Python says otherwise."""
    method = getattr(kind, "__bool__", None) or getattr(kind, "__len__", None)
    if not (method is None or inspect.isfunction(method)):
        raise Refusal(f"the truth of an object of type {kind.__name__}", kind)


def _call_torch(call: Any, function: Any, *args: Any) -> Any:
    if function.value is getattr(torch.compiler, "is_exporting", None):  # Dynamo says yes.
        return kinds.ConstantVariable.create(False)
    if function.value is aten.note_usage:
        return kinds.ConstantVariable.create(None)
    return call(function, *args)


def _refuse_to_rebuild(*_: Any) -> None:
    """Dynamo would run the rest of the generator now, and hand Python the list of its items."""
    raise Refusal("a generator that outlives the recording")


def _inline_unless_generator(inline: Any, translator: Any, function: Any, *args: Any) -> Any:
    code = function.get_code()
    if code.co_flags & inspect.CO_GENERATOR and not code.co_filename.startswith(TORCH):
        raise Refusal("a generator")
    return inline(translator, function, *args)
