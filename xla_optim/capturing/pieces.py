"""Cuts a graph from Dynamo into pieces that can be recorded, and operations that run as usual."""

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from xla_optim.capturing import host_scalars, obstacles, payoff, running, screening, subgraphs
from xla_optim.capturing.modes import Modes
from xla_optim.capturing.obstacles import Obstacle, Reason, Reporter
from xla_optim.capturing.recording import Recording
from xla_optim.capturing.replay import replay
from xla_optim.compat import autograd, xla_graphs, xla_runtime
from xla_optim.compat.dynamo import frames as dynamo

_Run = Callable[..., Sequence[Any]]
_is_leaf = operator.attrgetter("is_leaf")


@dataclass
class Usage:
    """How often a graph was called, and on which shapes. It outlives the graph."""

    input_forms: object
    graph: weakref.ref["CapturedGraph"]
    calls: int = 0


class CapturedGraph:
    """Runs one graph from Dynamo, as recorded pieces and the operations between them."""

    def __init__(self, graph: fx.GraphModule, report: Reporter) -> None:
        self.usage = Usage(screening.input_forms(graph), weakref.ref(self))
        self._report = report
        self._messages = screening.take_messages(graph)
        host_scalars.upload_first(graph)
        unrecordable = screening.put_idle_marks_last(graph) | screening.find_by_inspection(graph)
        self._obstacles = [obstacle for obstacle in unrecordable.values() if obstacle]
        self._run = _split(graph, unrecordable, report)

    def run(self, *inputs: Any) -> Sequence[Any]:
        if not self.usage.calls:
            for obstacle in self._obstacles:
                self._report(obstacle)
        self.usage.calls += 1
        payoff.running.counts.graphs += 1
        for give in self._messages:
            give()
        return self._run(*inputs)


class _Piece:
    """Operations on XLA tensors alone, recorded on first use under each set of modes."""

    def __init__(self, graph: fx.GraphModule, report: Reporter) -> None:
        self._graph, self._report = graph, report
        self._folded = subgraphs.with_checkpoints(graph)
        self._run_as_usual = running.runner_of(self._folded)
        self._size = len(screening.operations(graph))
        self._variants: dict[object, _Run] = {}
        # Some ops give integers that are narrower on the device than their dtype says.
        examples = (dynamo.example_of(x) for x in graph.graph.nodes if x.op == "placeholder")
        self._are_long = [getattr(x, "dtype", None) is torch.int64 for x in examples]

    def run(self, *inputs: Tensor) -> Sequence[Any]:
        if autograd.is_intercepted():
            return self._as_usual(Obstacle(Reason.INTERCEPTED), *inputs)
        # Dynamo's guards cover shapes and dtypes. Autocast keeps its casts of leaves only.
        integers = map(xla_runtime.device_type, itertools.compress(inputs, self._are_long))
        key = (Modes.current(), xla_graphs.matmul_precision(), *integers, *map(_is_leaf, inputs))
        if key not in self._variants:
            self._variants[key] = self._prepare(inputs)
        return self._variants[key](*inputs)

    def _prepare(self, inputs: Sequence[Tensor]) -> _Run:
        try:
            unrecordable = screening.find_by_trial(self._graph, inputs)
            if not unrecordable:
                return functools.partial(
                    self._replay, Recording(self._folded, inputs, self._report)
                )
        except Exception as error:
            return functools.partial(self._as_usual, obstacles.of_error(error))
        for obstacle in filter(None, unrecordable.values()):
            self._report(obstacle)
        return _split(self._graph, unrecordable, self._report)

    def _replay(self, recording: Recording, *inputs: Tensor) -> Sequence[Any]:
        counts = payoff.running.counts
        counts.replays += 1
        counts.recorded_ops += self._size
        return replay(recording, *inputs)

    def _as_usual(self, obstacle: Obstacle, *inputs: Tensor) -> Sequence[Any]:
        results: Sequence[Any] = self._run_as_usual(*inputs)  # The user's own error comes first.
        self._report(obstacle.at(screening.operations(self._graph)[0]))
        return results


class _Stage(NamedTuple):
    run: _Run
    inputs: list[fx.Node]
    outputs: list[fx.Node]


def _split(graph: fx.GraphModule, unrecordable: Collection[fx.Node], report: Reporter) -> _Run:
    """Runs the unrecordable operations as usual, and each stretch between them as a piece."""
    operations = screening.operations(graph)
    as_usual = set(unrecordable)
    for node in operations if unrecordable else ():
        # A piece leaves the modes as it found them, and hands on tensors, never tuples.
        is_item = node.target is operator.getitem and screening.is_tuple(node.args[0])
        if screening.sets_modes(node) or (is_item and node.args[0] in as_usual):
            as_usual.add(node)

    *nodes, end = graph.graph.nodes
    constants, results = screening.host_constants(graph), end.args[0]
    groups = [(x, list(group)) for x, group in itertools.groupby(operations, as_usual.__contains__)]
    if returned := [node for node in end.all_input_nodes if node in constants]:
        groups.append((True, returned))

    stages = []
    for is_usual, group in groups:
        part, inputs, outputs = subgraphs.extract(graph, group, constants)
        run = running.runner_of(part) if is_usual or not inputs else _Piece(part, report).run
        stages.append(_Stage(run, inputs, outputs))
    arguments = [node for node in nodes if node.op == "placeholder"]

    def run_stages(*inputs: Any) -> Sequence[Any]:
        values = dict(zip(arguments, inputs, strict=True))
        for stage in stages:
            outputs = stage.run(*map(values.__getitem__, stage.inputs))
            values.update(zip(stage.outputs, outputs, strict=True))
        return tuple(values[x] if isinstance(x, fx.Node) else x for x in results)

    return run_stages
