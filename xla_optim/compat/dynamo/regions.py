"""Checkpointed blocks. Dynamo traces one in line, and its ops get a mark.

A recording runs the marked ops again in its backward pass, and not the block's Python. So the block
may change nothing that was there before it.
"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._dynamo import side_effects
from torch._dynamo import variables as kinds
from torch._dynamo.variables import base

from xla_optim.compat.dynamo.breaks import Cause, Refusal
from xla_optim.compat.dynamo.corrections import requires_grad
from xla_optim.compat.dynamo.patching import around

_HAS_EFFECT = "it changes a Python value from outside"
_MARK = "xla_optim region"
# They write their statistics, and no version counter shows it.
_HIDDEN_WRITERS = ("batch_norm", "instance_norm")


@dataclass(eq=False)
class Region:
    keeps_seed: bool
    reseeds: bool  # torch_xla's checkpoint leaves the running seed as the base of later steps'.


def region_of(node: fx.Node) -> Region | None:
    return node.meta.get(_MARK)


def torch_xlas_checkpoint(tx: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """If it is refused, each pass of the block is captured on its own, which needs no warning."""
    try:
        if kwargs.keys() - {"preserve_rng_state"}:
            raise _refusal("it has unusual options")
        return _checkpoint(tx, function, args, kwargs, reseeds=True)
    except Refusal as refusal:
        if refusal.cause is not Cause.IMPURE_BLOCK:
            raise
        refusal.is_heeded = True
        raise Refusal(str(refusal), cause=Cause.KEPT_OUT) from None


def torchs_checkpoint(tx: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _checkpoint(tx, function, args, kwargs, reseeds=False)


def _checkpoint(tx: Any, function: Any, args: Any, kwargs: Any, *, reseeds: bool) -> Any:
    def option(name: str, default: Any) -> Any:
        return kwargs.pop(name).as_python_constant() if name in kwargs else default

    is_reentrant = option("use_reentrant", None) in (None, True)
    region = Region(keeps_seed=bool(option("preserve_rng_state", True)), reseeds=reseeds)
    for name in ("determinism_check", "early_stop"):
        kwargs.pop(name, None)
    if "context_fn" in kwargs or option("debug", False) or (is_reentrant and kwargs):
        raise _refusal("it has a context_fn, or other unusual options")
    if not torch.is_grad_enabled():
        return function.call_function(tx, list(args), kwargs)
    if is_reentrant and not any(map(_has_gradient, args)):
        raise _refusal("it is reentrant, and no argument needs a gradient")
    with _marking(tx.output.graph, region), _sealed(tx):
        result = function.call_function(tx, list(args), kwargs).realize()
    outputs = result.items if isinstance(result, kinds.TupleVariable) else [result]
    if is_reentrant and not all(_has_gradient(x) or x.is_python_constant() for x in outputs):
        raise _refusal("it is reentrant, and returns more than tensors that have gradients")
    return result


def _has_gradient(variable: Any) -> bool:
    return isinstance(variable, kinds.TensorVariable) and requires_grad(variable)


@contextlib.contextmanager
def _marking(graph: fx.Graph, region: Region) -> Iterator[None]:
    earlier = set(graph.nodes)
    versions = {node: _version(node) for node in earlier}
    yield
    for node in graph.nodes:
        if node in earlier or node.op == "placeholder":
            if _version(node) != versions.get(node, 0) and node.users.keys() - earlier:
                raise _refusal("it changes a tensor from outside")
        elif any(name in str(node.target) for name in _HIDDEN_WRITERS):
            raise _refusal("it may update a norm's statistics")
        else:
            node.meta[_MARK] = region


def _version(node: fx.Node) -> int:
    value = node.meta.get("example_value")
    return value._version if isinstance(value, torch.Tensor) and not value.is_inference() else 0


@contextlib.contextmanager
def _sealed(tx: Any) -> Iterator[None]:
    """An attribute may be set and put back, as a library does for the length of a call."""
    made: dict[int, Any] = {}
    assigned: dict[tuple[int, str], list[Any]] = {}  # The value before the block, and the latest.

    def make(initialize: Any, variable: Any, *args: Any, **kwargs: Any) -> None:
        made[id(variable)] = variable
        initialize(variable, *args, **kwargs)

    def is_from_outside(variable: Any) -> bool:
        return variable.source is not None or id(variable.realize()) not in made

    def change(note: Any, effects: Any, variable: Any) -> None:
        if is_from_outside(variable):
            raise _refusal(_HAS_EFFECT)
        note(effects, variable)

    def assign(store: Any, effects: Any, variable: Any, name: str, value: Any) -> None:
        if is_from_outside(variable):
            holder = variable.realize()
            if not (
                isinstance(holder, kinds.UserDefinedObjectVariable) and name in vars(holder.value)
            ):
                raise _refusal(_HAS_EFFECT)
            if (key := (id(holder), name)) not in assigned:
                assigned[key] = [holder.var_getattr(tx, name), value]
            assigned[key][1] = value
        store(effects, variable, name, value)

    with (
        around(base.VariableTracker, "__init__", make),
        around(side_effects.SideEffects, "mutation", change),
        around(side_effects.SideEffects, "store_attr", assign),
    ):
        yield
    if not all(_are_same(before.realize(), after.realize()) for before, after in assigned.values()):
        raise _refusal(_HAS_EFFECT)


def _are_same(first: Any, second: Any) -> bool:
    are_constants = all(isinstance(x, kinds.ConstantVariable) for x in (first, second))
    return first is second or (are_constants and first.value is second.value)


_refusal = functools.partial(Refusal, cause=Cause.IMPURE_BLOCK)
