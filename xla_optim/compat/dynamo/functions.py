"""Custom autograd Functions. Dynamo traces one only to prove it pure, and the graph calls `apply`.

A recording runs `forward` and `backward` once, and not on every call. So they may depend on nothing
but their arguments: a value that they read could change between the two passes, after any guard.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo import exc, side_effects, source, symbolic_convert
from torch._dynamo import variables as kinds
from torch._dynamo.variables import builder, misc
from torch.autograd.function import Function, FunctionCtx
from torch.utils._pytree import tree_leaves

from xla_optim.compat import xla_graphs
from xla_optim.compat.dynamo.breaks import Cause, Refusal, headline
from xla_optim.compat.dynamo.corrections import requires_grad
from xla_optim.compat.dynamo.guards import Watcher, assignments_to
from xla_optim.compat.dynamo.limits import kind_of
from xla_optim.compat.dynamo.messages import is_message
from xla_optim.compat.dynamo.patching import around

_PARTS = ("forward", "setup_context", "backward", "apply")
# The kinds of variable that stand for code.
_CODE = (
    *(
        "AutogradFunction",
        "Builtin",
        "PythonModule",
        "TorchCtxManagerClass",
        "TorchInGraphFunction",
    ),
    *("UserDefinedClass", "UserFunction", "PolyfilledFunction", "GetAttr"),
)


def is_application(target: object) -> bool:
    """Whether this op of a graph calls a Function that was proved pure."""
    is_context = target is FunctionCtx  # torch 2.5 makes an op of it, during the proof.
    return is_context or getattr(target, "__code__", None) is _application(Function).__code__


def proved_pure(watcher: Watcher) -> contextlib.AbstractContextManager[Any]:
    return around(misc.AutogradFunctionVariable, "call_apply", functools.partial(_apply, watcher))


def _application(function: Any) -> Any:
    def apply_function(*args: Any) -> Any:
        return function.apply(*args)

    return apply_function


def _apply(watcher: Watcher, _: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    function, graph = variable.fn_cls, tx.output.graph
    for name in _PARTS:
        watcher.note_lookup(function, name)
    try:
        if kwargs or function.apply.__func__ is not Function.apply.__func__:  # type: ignore[attr-defined]
            raise Refusal("it is not called through torch's own apply, with positional arguments")
        args = [_without_origin(x.realize()) for x in args]
        earlier = set(graph.nodes)
        _rehearse(function, tx, args)
        rehearsed = [node for node in graph.nodes if node not in earlier]
        _check_ops(rehearsed, args)
    except (exc.Unsupported, exc.ObservedException, exc.TorchRuntimeError) as error:
        detail = f"{function.__name__}: {headline(error)}"
        raise Refusal(detail, function, Cause.IMPURE_FUNCTION) from None
    for node in reversed(rehearsed):
        tx.output.remove_node(node)
    proxies = tuple(x.as_proxy() for x in args)
    proxy = tx.output.create_proxy("call_function", _application(function), proxies, {})
    return builder.wrap_fx_proxy(tx, proxy)


def _without_origin(argument: Any) -> Any:
    """A constant argument is guarded where it was read, and is part of the recording."""
    if isinstance(argument, kinds.TensorVariable):
        return argument
    if argument.is_python_constant():
        value = argument.as_python_constant()
        if kinds.ConstantVariable.is_literal(value):
            return kinds.ConstantVariable.create(value)
    raise Refusal("an argument is neither a tensor nor a constant")


def _rehearse(function: Any, tx: Any, args: list[Any]) -> None:
    def call(name: str, *values: Any) -> Any:
        return kinds.UserFunctionVariable(getattr(function, name)).call_function(tx, [*values], {})

    context = misc.AutogradFunctionContextVariable.create(tx, args, {})
    has_backward = torch.is_grad_enabled() and any(map(requires_grad, _tensors(args)))
    with _sealed(args), torch.no_grad():
        if function.setup_context is Function.setup_context:
            result = call("forward", context, *args)
        else:
            result = call("forward", *args)
            call("setup_context", context, kinds.TupleVariable(args), result)
        kept = dict(assignments_to(tx, context))
        if "materialize_grads" in kept or _tensors(list(kept.values())):
            raise Refusal("it keeps a tensor on ctx, or changes how autograd calls it")
        results = result.items if isinstance(result, kinds.TupleVariable) else [result]
        if not all(isinstance(x, kinds.TensorVariable) for x in results):
            raise Refusal("it returns something other than tensors")
        if has_backward:
            call("backward", context, *(x.call_method(tx, "clone", [], {}) for x in results))
        if any(x is not kept.get(name) for name, x in assignments_to(tx, context).items()):
            raise Refusal("its backward changes ctx")


@contextlib.contextmanager
def _sealed(args: list[Any]) -> Iterator[None]:
    """Refuses every read and write of Python state. Such state is what has a source."""

    def push(push: Any, translator: Any, variable: Any, **keywords: Any) -> None:
        if variable is not None and not _is_fixed(variable.realize(), args):
            raise Refusal("it reads Python state")
        push(translator, variable, **keywords)

    def touch(access: Any, effects: Any, variable: Any, *rest: Any, **keywords: Any) -> Any:
        if variable.source is not None:
            raise Refusal("it uses Python state that the captured code changes")
        return access(effects, variable, *rest, **keywords)

    with (
        around(symbolic_convert.InstructionTranslatorBase, "push", push),
        around(side_effects.SideEffects, "load_attr", touch),
        around(side_effects.SideEffects, "store_attr", touch),
    ):
        yield


def _is_fixed(variable: Any, args: list[Any]) -> bool:
    origin = variable.source
    if origin is None or kind_of(variable) in _CODE or any(variable is x for x in args):
        return True
    if not isinstance(variable, kinds.ConstantVariable):
        return False
    name = getattr(origin, "member", "")
    is_standard = any(getattr(x, name, origin) is variable.value for x in (math, torch))
    return is_standard or isinstance(origin, source.DefaultsSource)


def _check_ops(nodes: list[Any], args: list[Any]) -> None:
    """Outside a Function, these ops would run on every call, between two recordings."""
    inputs = [x.as_proxy().node for x in _tensors(args)]
    examples = tree_leaves([node.meta.get("example_value") for node in (*inputs, *nodes)])
    devices = {x.device for x in examples if isinstance(x, torch.Tensor)}
    if len(devices) > 1 or any(
        xla_graphs.is_custom_op(x.target) or is_message(x.target) for x in nodes
    ):
        raise Refusal("it calls a custom op, or uses a tensor on another device")


def _tensors(variables: list[Any]) -> list[Any]:
    found: list[Any] = []
    kinds.VariableTracker.visit(found.append, variables)
    return [x for x in found if isinstance(x, kinds.TensorVariable)]
