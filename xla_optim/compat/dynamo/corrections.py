"""Where Dynamo's objects and tensors differ from Python's, mends them or breaks the graph."""

import abc
import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx
from torch._dynamo import guards, output_graph, source, symbolic_convert
from torch._dynamo import variables as kinds
from torch._dynamo.variables import dicts, tensor

from xla_optim.compat import aten, xla_runtime
from xla_optim.compat.dynamo.breaks import Refusal, tested_value
from xla_optim.compat.dynamo.patching import around, call_builtin

_TORCH_METACLASSES = (type(Tensor), type(torch.nn.Parameter), type(torch.nn.Buffer))
_METACLASSES = (type, type(torch.autograd.Function), *_TORCH_METACLASSES)
_INSTANCE_CHECKS = [kind.__instancecheck__ for kind in (type, abc.ABCMeta, *_TORCH_METACLASSES)]
# Dynamo's own table was bound before any patch, so comparisons would escape all of ours.
_COMPARISONS = {
    sign: functools.partial(call_builtin, x) for sign, x in tensor.supported_comparison_ops.items()
}


@contextlib.contextmanager
def applied(ask: Callable[[Callable[[], object]], object]) -> Iterator[None]:
    with (
        around(symbolic_convert.InstructionTranslatorBase, "step", _step),
        around(kinds.BuiltinVariable, "call_function", _call_builtin),
        patch.dict(symbolic_convert.compare_op_handlers, _COMPARISONS),
        around(kinds.TorchInGraphFunctionVariable, "call_function", _call_torch),
        around(kinds.TensorVariable, "call_method", _call_method),
        around(output_graph.SubgraphTracer, "create_proxy", functools.partial(_add_op, ask)),
    ):
        yield


def requires_grad(variable: Any) -> bool:
    """Dynamo's own copy of the flag misses what an in-place op does to it."""
    return bool(_example(variable.as_proxy().node).requires_grad)


def _step(step: Any, translator: Any) -> Any:
    """Dynamo takes an object for true unless a method that is written in Python says otherwise."""
    if isinstance(tested := tested_value(translator), kinds.UserDefinedObjectVariable):
        kind = tested.value_type
        method = getattr(kind, "__bool__", None) or getattr(kind, "__len__", None)
        if not (method is None or inspect.isfunction(method)):
            raise Refusal(f"the truth of an object of type {kind.__name__}", kind)
    return step(translator)


def _call_builtin(call: Any, builtin: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    function, answer = builtin.fn, None
    are_tensors = [isinstance(x, kinds.TensorVariable) for x in args[:2]]
    if function in (getattr, hasattr) and are_tensors[0]:
        answer = _attribute_of_tensor(function, args[0], args[1].as_python_constant())
    elif function in (operator.is_, operator.is_not) and all(are_tensors):
        _check_identity(*(x.as_proxy().node for x in args))
    elif function in (operator.is_, operator.is_not, operator.eq, operator.ne):
        # Dynamo has several kinds of variable for classes, and takes any two for different.
        classes = list(map(_constant_in, args))
        answer = function(*classes) if all(type(x) in _METACLASSES for x in classes) else None
    elif function is isinstance:
        _check_classes(args[1])
    return (
        call(builtin, tx, args, kwargs) if answer is None else kinds.ConstantVariable.create(answer)
    )


def _call_torch(call: Any, function: Any, *args: Any) -> Any:
    if function.value is getattr(torch.compiler, "is_exporting", None):  # Dynamo says yes.
        return kinds.ConstantVariable.create(False)
    if function.value is aten.note_usage:
        return kinds.ConstantVariable.create(None)
    return call(function, *args)


def _call_method(call: Any, variable: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Dynamo cannot turn a gradient on, as transformers does for frozen embeddings."""
    if name != "requires_grad_":
        return call(variable, tx, name, args, kwargs)
    node, given = variable.as_proxy().node, [*args, *kwargs.values()]
    is_new = all(_example(x) is not _example(node) for x in node.graph.find_nodes(op="placeholder"))
    if not all(x.as_python_constant() is True for x in given):
        raise Refusal("turning a gradient off")
    if not requires_grad(variable):
        if not (is_new and _example(node).is_floating_point()):
            raise Refusal("requires_grad_ on a tensor from outside")
        proxy = tx.output.create_proxy("call_method", name, (variable.as_proxy(),), {})
        proxy.node.meta["example_value"] = _example(node).requires_grad_()
        variable.requires_grad = True
    return variable


def _add_op(
    ask: Any,
    add: Any,
    tracer: Any,
    kind: str,
    target: Any,
    args: Any,
    kwargs: Any,
    *rest: Any,
    **more: Any,
) -> Any:
    """Dynamo would take "xla", with no index, for another device than the tensors'."""

    def indexed(value: Any) -> Any:
        if isinstance(value, str | torch.device) and str(value) == "xla":
            return torch.device(ask(xla_runtime.bindings()._xla_get_default_device))
        return value

    args = tuple(map(indexed, args)) if target == "to" else args
    kwargs = {name: indexed(x) if name == "device" else x for name, x in kwargs.items()}
    return add(tracer, kind, target, args, kwargs, *rest, **more)


def _attribute_of_tensor(function: Any, variable: Any, name: str) -> bool | None:
    """The answer, where Dynamo's would be wrong."""
    if hasattr(Tensor, name):
        if function is hasattr:  # Dynamo says no for a method.
            return True
        return requires_grad(variable) if name == "requires_grad" else None
    for node in _possible_selves(variable.as_proxy().node)[1:]:
        if given := node.meta.get("grapharg"):
            if hasattr(given.example, name):
                raise Refusal(f"the attribute {name} of a tensor that an op may have passed on")
            origin = source.AttrSource(given.source, name)
            guards.install_guard(origin.make_guard(guards.GuardBuilder.HASATTR))
    return None


def _check_identity(first: fx.Node, second: fx.Node) -> None:
    if first is not second and set(_possible_selves(first)) & set(_possible_selves(second)):
        raise Refusal("a test of whether an op has passed its tensor on")


def _possible_selves(node: fx.Node) -> list[fx.Node]:
    """Some ops, such as `float()` or an idle dropout, return the very tensor that they get."""
    found = [node]
    while isinstance(earlier := next(iter(found[-1].all_input_nodes), None), fx.Node):
        before, after = _example(earlier), _example(node)
        if not torch.is_tensor(before) or (before.shape, before.dtype) != (
            after.shape,
            after.dtype,
        ):
            break
        if found[-1].target in (operator.add, operator.sub, operator.mul, operator.truediv):
            break
        found.append(earlier)
    return found


def _check_classes(classes: Any) -> None:
    """A metaclass may look at the object itself, which Dynamo neither does nor guards."""
    for each in classes.items if isinstance(classes, kinds.TupleVariable) else [classes]:
        kind = _constant_in(each)
        if isinstance(kind, type) and type(kind).__instancecheck__ not in _INSTANCE_CHECKS:
            raise Refusal(f"a test for the class {kind.__name__}")


def _constant_in(variable: Any) -> object:
    if isinstance(variable, kinds.BaseListVariable | dicts.ConstDictVariable):
        return None  # Asking would make Dynamo read, and guard, all of its items.
    return variable.as_python_constant() if variable.is_python_constant() else None


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")
