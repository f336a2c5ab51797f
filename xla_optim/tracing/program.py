"""Traces a rule with its stages, and splits the graph by where each part is computed."""

import functools
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from xla_optim.graph import Dims, Kind, Level, NeedsShape, Node, Value, as_node, leaf, schedule
from xla_optim.rule import Rule
from xla_optim.tracing import settings
from xla_optim.tracing.precision import Precision
from xla_optim.tracing.stages import Stages

_lock = threading.Lock()  # Replica threads must share one program to share one compile.


@dataclass(frozen=True, eq=False)
class Program:
    rule: Rule
    structure: settings.Structure
    precision: Precision
    # Inputs.
    options: dict[str, Any]
    numbers: tuple[Node, ...]
    param: Node
    grad: Node
    index: Node  # Numbers the elements, for stochastic rounding.
    scalars: dict[str, Node]
    tensors: dict[str, Node]
    # Outputs.
    initial: dict[str, Node]
    new_param: Node
    new_scalars: dict[str, Node]
    new_tensors: dict[str, Node]
    new_grad: Node | None
    multiplier: Node | None
    skip: Node | None

    @property
    def dtype(self) -> torch.dtype:
        return self.precision.compute_dtype

    @property
    def elementwise(self) -> bool:
        return self.param.dims is None

    @functools.cached_property
    def scalars_on_device(self) -> bool:
        return any(node.level is Level.DEVICE for node in self.scalars.values())

    @functools.cached_property
    def inputs(self) -> tuple[Node, ...]:
        return (self.param, self.grad, *self.tensors.values())

    @functools.cached_property
    def outputs(self) -> tuple[Node, ...]:
        """The new parameter, its state and, if that is written too, its gradient."""
        new_grad = () if self.new_grad is None else (self.new_grad,)
        return (self.new_param, *self.new_tensors.values(), *new_grad)

    @functools.cached_property
    def coefficients(self) -> tuple[Node, ...]:
        """The numbers that the tensor part reads."""
        return _arguments_below(Level.TENSOR, schedule(self.outputs))

    @functools.cached_property
    def body(self) -> tuple[Node, ...]:
        """The tensor part, in order, with its constants and without its inputs."""
        return tuple(schedule(self.outputs, {*self.inputs, self.index, *self.coefficients}))

    @functools.cached_property
    def uses_index(self) -> bool:
        return any(self.index in node.args for node in self.body)

    @functools.cached_property
    def stackable(self) -> bool:
        """Whether XLA can run it on a stack of parameters. Its builder has no batched product."""
        return not any(node.op in ("matmul", "addmm") for node in self.body)

    @functools.cached_property
    def param_follows_state(self) -> bool:
        """Whether the new parameter is an element-wise function of new state, and not of old."""
        new_state, old_state = self.outputs[1:], {self.index, *self.tensors.values()}
        return self.elementwise and old_state.isdisjoint(schedule([self.new_param], new_state))

    @functools.cached_property
    def uploads(self) -> tuple[Node, ...]:
        """The host's results that the device reads."""
        results = list(self.new_scalars.values()) if self.scalars_on_device else []
        read = _arguments_below(Level.DEVICE, schedule([*self.outputs, *results]))
        direct = [node for node in results if node.level is Level.HOST and node.op != "const"]
        return tuple(dict.fromkeys([*read, *direct]))


def trace(
    rule: Rule,
    structure: settings.Structure,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    *,
    scalars_on_device: bool,
) -> Program:
    """The program for one parameter. Element-wise rules share one program among all shapes."""
    with _lock:
        program = _trace(rule, structure, dtype, None, scalars_on_device) or _trace(
            rule, structure, dtype, shape, scalars_on_device
        )
    assert program is not None
    return program


@functools.lru_cache(maxsize=2048)
def _trace(
    rule: Rule, structure: settings.Structure, dtype: torch.dtype, dims: Dims, on_device: bool
) -> Program | None:
    try:
        program = _record(rule, structure, dtype, dims, Level.DEVICE if on_device else Level.HOST)
    except NeedsShape:
        return None
    if not on_device and any(node.level > Level.HOST for node in program.new_scalars.values()):
        # The host cannot follow a count that depends on a device value without reading it.
        return _trace(rule, structure, dtype, dims, True)
    return program


def _record(
    rule: Rule, structure: settings.Structure, dtype: torch.dtype, dims: Dims, scalar_level: Level
) -> Program:
    options, numbers = settings.symbols(structure)
    precision = Precision.of(options, dtype)
    stages = Stages(rule, options, precision)
    param, grad = (leaf(name, None, Kind.FLOAT, Level.TENSOR, dims) for name in ("param", "grad"))
    index = leaf("index", None, Kind.BITS, Level.TENSOR, dims)

    initial = {key: as_node(value) for key, value in stages.init(param).items()}
    state: dict[str, Value] = {}
    for key, node in initial.items():
        if node.level is not Level.TENSOR:
            kind = Kind.INT if node.kind is Kind.INT else Kind.FLOAT
            state[key] = leaf("state", key, kind, scalar_level)
        elif dims is None and node.dims is not None:
            raise NeedsShape
        else:
            state[key] = leaf("state", key, Kind.FLOAT, Level.TENSOR, node.dims)
    new_param, new = stages.update(param, grad, state, index)

    tensors = [key for key, node in initial.items() if node.level is Level.TENSOR]
    scalars = [key for key in initial if key not in tensors]
    return Program(
        rule=rule,
        structure=structure,
        precision=precision,
        options=options,
        numbers=tuple(value.node for value in numbers),
        param=param.node,
        grad=grad.node,
        index=index.node,
        scalars={key: state[key].node for key in scalars},
        tensors={key: state[key].node for key in tensors},
        initial=initial,
        new_param=new_param.node,
        new_scalars={key: new[key].node for key in scalars},
        new_tensors={key: new[key].node for key in tensors},
        new_grad=None if stages.unscale is None else (grad * stages.unscale).node,
        multiplier=None if stages.multiplier is None else stages.multiplier.node,
        skip=None if stages.skip is None else stages.skip.node,
    )


def _arguments_below(level: Level, nodes: Iterable[Node]) -> tuple[Node, ...]:
    found = (
        arg
        for node in nodes
        for arg in node.args
        if arg.level < level <= node.level and arg.op != "const"
    )
    return tuple(dict.fromkeys(found))
