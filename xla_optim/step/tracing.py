"""Traces a rule in its transforms into a program."""

import functools
import itertools
import threading
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from xla_optim import ops, options
from xla_optim.ir import passes, settings
from xla_optim.ir.graph import (
    Dims,
    Kind,
    Level,
    NeedsShape,
    Node,
    Operand,
    Value,
    as_node,
    broadcast,
    depends_on_parameter,
    leaf,
)
from xla_optim.ir.outline import Call, outline
from xla_optim.ir.primitives import Op
from xla_optim.ir.program import Phase, Program
from xla_optim.rule import Hyper, NewState, Rule, State
from xla_optim.transforms.base import Inner, Result, Trace

_lock = threading.Lock()  # Replica threads must share one program to share one compile.


class Request(NamedTuple):
    """All that a program depends on, besides the shape. It holds no number that can change."""

    rule: Rule
    transforms: tuple[Any, ...]  # Subclasses of `Transform`.
    structure: settings.Structure
    group_scalars: tuple[tuple[str, Kind], ...]
    given: frozenset[str]  # The global numbers that the caller of the step supplies.
    # Where the global numbers, the groups' scalars and each parameter's scalars are.
    global_level: Level
    group_level: Level = Level.HOST
    scalar_level: Level = Level.HOST
    dtype: torch.dtype = torch.float32
    has_wide_state: bool = False


def trace(request: Request, shape: tuple[int, ...]) -> Program:
    """The program for one parameter. Rules that ask for no shape share one among all shapes."""
    with _lock:
        program = _trace(request, None) or _trace(request, shape)
    assert program is not None
    return program


@functools.lru_cache(maxsize=2048)
def _trace(request: Request, dims: Dims) -> Program | None:
    try:
        program = _record(request, dims)
    except NeedsShape:
        return None
    on_host = request.scalar_level is Level.HOST
    if on_host and any(node.level > Level.HOST for node in program.new_scalars.values()):
        # The host cannot follow a count that depends on a device value without reading it.
        return _trace(request._replace(scalar_level=Level.DEVICE), dims)
    return program


def _record(request: Request, dims: Dims) -> Program:
    places = itertools.count()
    symbols = settings.symbols(request.structure, places)
    group_scalars = {
        key: leaf(Op.NUMBER, next(places), kind, request.group_level)
        for key, kind in request.group_scalars
    }
    param, grad = (leaf(op, None, Kind.FLOAT, Level.TENSOR, dims) for op in (Op.PARAM, Op.GRAD))
    trace = _new_trace(request, symbols, dims)
    applied = [kind for kind in request.transforms if kind.applies(trace)]
    wrapped: Inner
    wrapped = core = _CheckedRule(symbols, trace, tuple(group_scalars))
    for kind in reversed(applied):
        wrapped = kind(wrapped, trace)
    initial = _initial_state(wrapped, param)
    own = {
        key: _state_input(key, node, dims, request.scalar_level) for key, node in initial.items()
    }
    state = own | group_scalars
    new_param, new = wrapped.update(param, grad, state)
    tensors = [key for key, node in initial.items() if node.level is Level.TENSOR]
    scalars = [key for key in initial if key not in tensors]
    new_tensors = [new[key].node for key in tensors]
    written = [passes.from_stored_state(new_param.node, new_tensors), *new_tensors]
    written += [] if trace.new_grad is None else [trace.new_grad.node]
    step = Call(grad, {"": param, **state}, {"": new_param, **new})
    program = Program(
        rule=request.rule,
        structure=request.structure,
        options=symbols,
        param_dtype=request.dtype,
        dtype=trace.dtype,
        storage=trace.storage,
        rule_keys=trace.rule_keys,
        keeps_idle_rows=all(kind.keeps_idle_rows for kind in applied),
        param=param.node,
        grad=grad.node,
        index=trace.index.node,
        scalars=_nodes(state, scalars),
        tensors=_nodes(state, tensors),
        group_scalars=_nodes(state, group_scalars),
        initial=initial,
        measures={},
        update=Phase(tuple(written)),
        new_scalars=_nodes(new, scalars),
        new_group_scalars=_nodes(new, group_scalars),
        reports=_nodes(trace.reports, trace.reports),
        outline=outline(step, core.last_call, trace.new_grad),
    )
    program = program.rewritten(passes.share_equals()).split_at_totals(request.global_level)
    return program.rewritten(passes.expand((Op.LERP, Op.SIGN), (Level.HOST,)))


def _new_trace(request: Request, symbols: Mapping[str, Any], dims: Dims) -> Trace:
    features = {**options.DEFAULTS, **symbols}
    for name in options.OPT_IN:
        features[name] = symbols.get(options.traced_name(name), options.DEFAULTS[name])
    return Trace(
        rule=request.rule,
        transforms=request.transforms,
        options=features,
        given=request.given,
        global_level=request.global_level,
        param_dtype=request.dtype,
        index=leaf(Op.INDEX, None, Kind.BITS, Level.TENSOR, dims),
        training_dtype=request.dtype,
        has_wide_state=request.has_wide_state,
    )


def _initial_state(wrapped: Inner, param: Value) -> dict[str, Node]:
    initial = {key: as_node(value) for key, value in wrapped.init(param).items()}
    for_host = passes.expand((Op.LERP, Op.SIGN), (Level.HOST, Level.DEVICE))
    expanded = passes.rewrite(initial.values(), for_host)
    return {key: expanded[node] for key, node in initial.items()}


def _state_input(key: str, initial: Node, dims: Dims, scalar_level: Level) -> Value:
    if initial.level is not Level.TENSOR:
        kind = Kind.INT if initial.kind is Kind.INT else Kind.FLOAT
        return leaf(Op.STATE, key, kind, scalar_level)
    if dims is None and initial.dims is not None:
        raise NeedsShape
    return leaf(Op.STATE, key, Kind.FLOAT, Level.TENSOR, initial.dims)


def _nodes(values: Mapping[str, Value], keys: Iterable[str]) -> dict[str, Node]:
    return {key: values[key].node for key in keys}


class _CheckedRule:
    """The rule, which sees only its own state, and whose results are checked."""

    last_call: Call

    def __init__(self, symbols: Mapping[str, Any], trace: Trace, shared: tuple[str, ...]) -> None:
        self._rule, self._symbols, self._trace, self._shared = trace.rule, symbols, trace, shared

    def init(self, param: Value) -> NewState:
        state = self._rule.init(param, self._hyper())
        self._keys = (*state, *self._shared)
        if both := [key for key in self._shared if key in state]:
            raise ValueError(f"{both[0]!r} cannot be both a parameter's state and a group's")
        return state

    def update(self, param: Value, grad: Value, state: State) -> Result:
        name = f"{type(self._rule).__name__}.update()"
        old = {key: state[key] for key in self._keys}
        result = self._rule.update(param, grad, dict(old), self._hyper())
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise TypeError(f"{name} must return (new_param, new_state)")
        new_param, new = result
        if new.keys() != old.keys():
            raise ValueError(f"{name} returned state {list(new)}, but init() made {list(old)}")
        for key in self._shared:
            if depends_on_parameter(as_node(new[key])):
                raise TypeError(
                    f"{name}: parameters share {key!r}, so it cannot depend on one of them or on "
                    "its state. Reduce over all of them with ops.sum_all"
                )
        checked = {key: _like(old[key], new[key], f"{name}: state {key!r}") for key in old}
        new_param = _like(param, new_param, f"{name}: the parameter")
        self.last_call = Call(grad, {"": param, **old}, {"": new_param, **checked})
        return new_param, checked

    def _hyper(self) -> Hyper:
        return Hyper(self._symbols, self._trace.training_dtype, self._trace.state_noise)


def _like(old: Value, operand: Operand, subject: str) -> Value:
    """`operand` with the kind and shape of the value that it replaces."""
    node, target = as_node(operand), old.node
    if target.kind is Kind.INT and node.kind is Kind.FLOAT:
        raise TypeError(f"{subject} began as an integer counter. Start it as a float, like 0.0")
    new = Value(as_node(operand, target.kind))
    if target.level is not Level.TENSOR:
        if node.level is Level.TENSOR:
            raise TypeError(
                f"{subject} began as a number, so it cannot depend on a tensor. Start it as "
                "ops.zeros(()) or ops.zeros_like(param)"
            )
        return new
    if broadcast(node.dims, target.dims) != target.dims:
        raise ValueError(f"{subject} has shape {old.shape}, but its new value has {new.shape}")
    fits = node.level is Level.TENSOR and node.dims == target.dims
    return new if fits else ops.full_like(old, new)
