"""Traces a piece on placeholders, into one computation for forward and one for backward.

The backward computation repeats the forward pass, so no activation crosses Python. XLA merges the
two copies, provided that they read the very same tensors.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx

from xla_optim.capturing import dependencies, screening
from xla_optim.capturing.dependencies import members
from xla_optim.capturing.modes import Modes
from xla_optim.capturing.obstacles import Obstacle, Reporter
from xla_optim.compat import autograd, xla_graphs, xla_random, xla_runtime, xla_writes
from xla_optim.compat.tensors import is_plain
from xla_optim.compat.xla_builder import Computation


class Lowered(NamedTuple):
    computation: Computation
    operands: list[int]  # Places among the call's tensors, or from the end, among the constants.
    constants: list[Tensor]
    dtypes: list[torch.dtype]
    needs_casts: bool  # Under XLA_USE_BF16, a node's results have the device's own dtypes.

    def __call__(self, tensors: Sequence[Tensor | None]) -> list[Tensor]:
        pool = [*tensors, *self.constants]
        operands: list[Tensor] = list(map(pool.__getitem__, self.operands))  # type: ignore[arg-type]
        results = xla_graphs.call(self.computation, operands)[: len(self.dtypes)]
        return list(map(Tensor.to, results, self.dtypes)) if self.needs_casts else results


class _Role(NamedTuple):
    requires_grad: bool
    is_leaf: bool


class Recording:
    """One piece, under one set of modes."""

    def __init__(
        self,
        graph: fx.GraphModule,
        inputs: Sequence[Tensor],
        trial: screening.Trial,
        reporter: Reporter,
    ) -> None:
        if not all(is_plain(x) and xla_runtime.is_functional(x) for x in inputs):
            raise TypeError("an input is a tensor subclass")
        self.graph, self.modes, self.device = graph, Modes.current(), inputs[0].device
        self.roles = [_Role(x.requires_grad, x.is_leaf) for x in inputs]
        self.forms = [(x.shape, x.dtype) for x in inputs]
        self.differentiable = [i for i, role in enumerate(self.roles) if role.requires_grad]
        self._reporter = reporter
        self._constants: dict[object, Tensor] = {}
        self._backwards: dict[object, tuple[Lowered, list[int]]] = {}
        xla_graphs.trace_in_isolation(self.device, functools.partial(self._trace_forward, inputs))
        # Backward must see the inputs as forward saw them. Where autograd has saved one, it
        # refuses a change. The others may change, so they are copied.
        unguarded = sum(1 << i for i in self.written)
        for result, reach in self.reaches.items():
            unguarded |= trial.may_depend_on[result] & ~reach.saved
        self.copied = list(members(unguarded))
        saved = functools.reduce(operator.or_, (x.saved for x in self.reaches.values()), 0)
        self.saved_inputs = [i for i in members(saved) if i < len(inputs)]
        self.saved_and_unwritten = [i for i in self.saved_inputs if i not in self.written]
        self.saved_results = [i - len(inputs) for i in members(saved) if i >= len(inputs)]
        # The results through which the gradient of another result passes.
        nearest = functools.reduce(operator.or_, (x.results for x in self.reaches.values()), 0)
        self.interior = frozenset(members(nearest))
        self.token = xla_runtime.unwrap(self._constant(torch.zeros((), device="cpu")))
        self.wirings: dict[object, object] = {}

    def report(self, obstacle: Obstacle) -> None:
        self._reporter.report(obstacle.at(screening.operations(self.graph)[-1]))

    def backward(
        self, inputs: Sequence[Tensor], seed: Tensor | None, cotangents: dict[int, Tensor]
    ) -> dict[int, Tensor]:
        """The gradients of the inputs, by their places."""
        given = tuple(sorted(cotangents))
        key, values = (given, Modes.current()), [cotangents[result] for result in given]
        if key not in self._backwards:
            trace = functools.partial(self._trace_backward, inputs, given, values)
            self._backwards[key] = xla_graphs.trace_in_isolation(self.device, trace)
        lowered, places = self._backwards[key]
        return dict(zip(places, lowered([*inputs, seed, *values]), strict=True))

    def _trace_forward(self, examples: Sequence[Tensor]) -> None:
        sources = xla_graphs.placeholders(examples)
        leaves, inputs = screening.stand_ins(sources, self.roles)
        versions = list(map(autograd.version, inputs))
        with xla_random.borrowed(self.device), self.modes.applied():
            first_seed, seed = xla_random.running_seed(self.device), self._seed()
            results = list(self.graph.forward(*inputs))
            self.draws = xla_random.draws_between(first_seed, xla_random.running_seed(self.device))
        # For each input that is written, whether autograd knows. Batch norm writes its statistics
        # behind functionalization's back, so that only the pending work shows it.
        self.written = {
            i: autograd.version(x) != version
            for i, (x, version) in enumerate(zip(inputs, versions, strict=True))
            if xla_writes.was_written(x) or xla_runtime.is_pending([x])
        }
        self.reaches = dependencies.reaches(leaves, inputs, results)
        self.forward = self._lower([*results, *(inputs[i] for i in self.written)], [*sources, seed])

    def _trace_backward(
        self, examples: Sequence[Tensor], given: Sequence[int], cotangents: Sequence[Tensor]
    ) -> tuple[Lowered, list[int]]:
        sources = xla_graphs.placeholders([*examples, *cotangents])
        count = len(examples)
        leaves, inputs = screening.stand_ins(sources[:count], self.roles)
        with xla_random.borrowed(self.device), self.modes.applied():
            seed = self._seed()
            results = self.graph.forward(*inputs)
        grads = torch.autograd.grad(
            [results[result] for result in given],
            [leaves[i] for i in self.differentiable],
            sources[count:],
            allow_unused=True,
        )
        found = {i: x for i, x in zip(self.differentiable, grads, strict=True) if x is not None}
        tensors = [*sources[:count], seed, *sources[count:]]
        return self._lower(list(found.values()), tensors), list(found)

    def _seed(self) -> Tensor:
        return xla_random.seed_tensor(self.device)

    def _lower(self, outputs: list[Tensor], tensors: list[Tensor]) -> Lowered:
        computation, parameters = xla_graphs.lower(outputs, tensors) if outputs else (None, [])
        if not parameters:  # A node needs an operand.
            computation, parameters = xla_graphs.lower([*outputs, tensors[0]], tensors)
        constants = [self._constant(x) for x in parameters if isinstance(x, Tensor)]
        places = iter(range(-len(constants), 0))
        operands = [next(places) if isinstance(x, Tensor) else x for x in parameters]
        dtypes = [x.dtype for x in outputs]
        needs_casts = any(
            x.is_floating_point() and xla_runtime.device_type(x)[0] != x.dtype for x in outputs
        )
        return Lowered(computation, operands, constants, dtypes, needs_casts)

    def _constant(self, value: Tensor) -> Tensor:
        """One tensor for each value, and our own: torch_xla shares its scalars with everyone."""
        data = value.reshape(-1).view(torch.uint8).numpy().tobytes() if value.numel() else b""
        key = (value.dtype, value.shape, data)
        if key not in self._constants:
            self._constants[key] = xla_runtime.upload(value, self.device)
        return self._constants[key]
