"""Traces a rule in its transforms into a program."""

import functools
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from xla_optim import ops, options
from xla_optim.ir import passes, settings
from xla_optim.ir.graph import (
    Dims,
    Kind,
    Level,
    NeedsShape,
    Operand,
    Value,
    as_node,
    broadcast,
    is_tensor,
    leaf,
)
from xla_optim.ir.primitives import Op
from xla_optim.ir.program import Phase, Program
from xla_optim.rule import Hyper, NewState, Rule, State
from xla_optim.transforms import TRANSFORMS
from xla_optim.transforms.base import Inner, Result, Trace, Transform

_lock = threading.Lock()  # Replica threads must share one program to share one compile.


class Globals(NamedTuple):
    """Which numbers for the whole step the caller gives, and where all such numbers are."""

    given: frozenset[str] = frozenset()
    level: Level = Level.HOST


class Request(NamedTuple):
    """All that a program depends on, besides the shape. It holds no number that can change."""

    rule: Rule
    structure: settings.Structure
    globals: Globals
    dtype: torch.dtype
    scalar_level: Level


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
    symbols, dtype = settings.symbols(request.structure), request.dtype
    param, grad = (leaf(op, None, Kind.FLOAT, Level.TENSOR, dims) for op in (Op.PARAM, Op.GRAD))
    index = leaf(Op.INDEX, None, Kind.BITS, Level.TENSOR, dims)
    features = {**options.DEFAULTS, **symbols}
    for name in options.OPT_IN:
        features[name] = symbols.get(options.opted_in(name), options.DEFAULTS[name])
    trace = Trace(features, *request.globals, dtype, grad, index, dtype)
    applied: list[Transform] = []
    wrapped: Inner
    wrapped = core = _Core(request.rule, symbols, trace)
    for kind in reversed(TRANSFORMS):
        if kind.applies(trace):
            applied.insert(0, wrapped := kind(wrapped, trace))

    initial = {key: as_node(value) for key, value in wrapped.init(param).items()}
    for_host = passes.expand((Op.LERP, Op.SIGN), (Level.HOST, Level.DEVICE))
    expanded = passes.rewrite(initial.values(), for_host)
    initial = {key: expanded[node] for key, node in initial.items()}
    state: dict[str, Value] = {}
    for key, node in initial.items():
        if node.level is not Level.TENSOR:
            scalar_kind = Kind.INT if node.kind is Kind.INT else Kind.FLOAT
            state[key] = leaf(Op.STATE, key, scalar_kind, request.scalar_level)
        elif dims is None and node.dims is not None:
            raise NeedsShape
        else:
            state[key] = leaf(Op.STATE, key, Kind.FLOAT, Level.TENSOR, node.dims)
    new_param, new = wrapped.update(param, grad, state)

    tensors = [key for key, node in initial.items() if node.level is Level.TENSOR]
    scalars = [key for key in initial if key not in tensors]
    written = [new_param, *map(new.__getitem__, tensors)]
    written += [] if trace.new_grad is None else [trace.new_grad]
    program = Program(
        rule=request.rule,
        transforms=tuple(type(each).__name__ for each in applied if not each.is_idle()),
        structure=request.structure,
        options=symbols,
        param_dtype=dtype,
        dtype=trace.dtype,
        storage=trace.storage,
        rule_keys=core.keys,
        param=param.node,
        grad=grad.node,
        index=index.node,
        scalars={key: state[key].node for key in scalars},
        tensors={key: state[key].node for key in tensors},
        initial=initial,
        measures={},
        update=Phase(tuple(value.node for value in written)),
        new_scalars={key: new[key].node for key in scalars},
        reports={name: value.node for name, value in trace.reports.items()},
        hints={name: value.node for name, value in trace.hints.items()},
    )
    program = program.rewritten(passes.share_equals()).split_at_totals(request.globals.level)
    return program.rewritten(passes.expand((Op.LERP, Op.SIGN), (Level.HOST,)))


class _Core:
    """The rule, which sees only its own state, and whose results are checked."""

    def __init__(self, rule: Rule, symbols: Mapping[str, Any], trace: Trace) -> None:
        self._rule, self._symbols, self._trace = rule, symbols, trace
        self.keys: tuple[str, ...] = ()

    def init(self, param: Value) -> NewState:
        state = self._rule.init(param, self._hyper())
        self.keys = tuple(state)
        wide = [key for key in self._rule.wide_state if key in state and is_tensor(state[key])]
        self._trace.storage.update(dict.fromkeys(wide, self._trace.dtype))
        return state

    def update(self, param: Value, grad: Value, state: State) -> Result:
        name = f"{type(self._rule).__name__}.update()"
        old = {key: state[key] for key in self.keys}
        result = self._rule.update(param, grad, dict(old), self._hyper())
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise TypeError(f"{name} must return (new_param, new_state)")
        new_param, new = result
        if new.keys() != old.keys():
            raise ValueError(f"{name} returned state {list(new)}, but init() made {list(old)}")
        checked = {key: _like(old[key], new[key], f"{name}: state {key!r}") for key in old}
        return _like(param, new_param, f"{name}: the parameter"), checked

    def _hyper(self) -> Hyper:
        return Hyper(self._symbols, self._trace.effective_dtype, self._trace.state_noise)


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
