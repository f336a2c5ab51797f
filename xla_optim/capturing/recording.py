"""Traces a piece on placeholders, into one computation for forward and one for backward.

The tensors that autograd saves, the activations, are extra results of the first and operands of
the second. So once XLA has inlined the two, it has the program that it would have had anyway.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.autograd.graph import saved_tensors_hooks

from xla_optim.capturing import dependencies, screening
from xla_optim.capturing.dependencies import members
from xla_optim.capturing.modes import Modes
from xla_optim.capturing.obstacles import Obstacle, Reporter
from xla_optim.compat import autograd, xla_graphs, xla_random, xla_runtime, xla_writes
from xla_optim.compat.tensors import is_plain, is_xla, storage_id
from xla_optim.compat.xla_builder import Computation


class Lowered(NamedTuple):
    """An XLA computation, with what is needed to call it as one node."""

    computation: Computation
    operands: list[int]  # Indices into the call's tensors. Negative ones are into the constants.
    constants: list[Tensor]
    dtypes: list[torch.dtype]
    needs_casts: bool  # Under XLA_USE_BF16, a node's results have the device's own dtypes.

    def __call__(self, tensors: Sequence[Any]) -> list[Tensor]:
        """Adds the node, and returns its results without functional wrappers."""
        operands = list(map([*tensors, *self.constants].__getitem__, self.operands))
        results = xla_graphs.call(self.computation, operands)[: len(self.dtypes)]
        if self.needs_casts:
            pairs = zip(map(xla_writes.wrap, results), self.dtypes, strict=True)
            return [xla_runtime.unwrap(result.to(dtype)) for result, dtype in pairs]
        return results


class TensorSpec(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    requires_grad: bool
    is_leaf: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorSpec":
        return cls(tensor.shape, tensor.dtype, tensor.requires_grad, tensor.is_leaf)


class Recording:
    """One piece, under one set of modes.

    The forward node gives the results, the new values of the `written` inputs, and the activations.
    """

    def __init__(self, graph: fx.GraphModule, inputs: Sequence[Tensor], report: Reporter) -> None:
        if not all(is_plain(x) and xla_runtime.is_functional(x) for x in inputs):
            raise TypeError("an input is a tensor subclass")
        self.graph, self.modes, self.device = graph, Modes.current(), inputs[0].device
        self.forms = list(map(TensorSpec.of, inputs))
        self.differentiable = [i for i, form in enumerate(self.forms) if form.requires_grad]
        self._report = report
        self._backwards: dict[object, tuple[Lowered, list[int]]] = {}
        xla_graphs.trace_in_isolation(self.device, functools.partial(self._trace_forward, inputs))
        saved = functools.reduce(operator.or_, (x.saved for x in self.reaches.values()), 0)
        self.saved_inputs = [i for i in members(saved) if i < len(inputs)]
        self.saved_results = [i - len(inputs) for i in members(saved) if i >= len(inputs)]
        # The results through which the gradient of another result passes.
        nearest = functools.reduce(operator.or_, (x.results for x in self.reaches.values()), 0)
        self.interior = frozenset(members(nearest))
        self.token = xla_runtime.upload_bare([torch.zeros((), device="cpu")], self.device)[0]
        self.wirings: dict[object, Any] = {}

    def report(self, obstacle: Obstacle) -> None:
        self._report(obstacle.at(screening.operations(self.graph)[-1]))

    def backward(
        self,
        inputs: Sequence[Tensor | None],
        activations: Sequence[Tensor | None],
        cotangents: dict[int, Tensor],
    ) -> dict[int, Tensor]:
        """The gradients of the inputs, by their places. Only saved inputs need be given."""
        given = tuple(sorted(cotangents))
        key, values = (given, Modes.current()), [cotangents[result] for result in given]
        if key not in self._backwards:
            trace = functools.partial(self._trace_backward, inputs, given, values, key[1])
            self._backwards[key] = xla_graphs.trace_in_isolation(self.device, trace)
        lowered, places = self._backwards[key]
        grads = map(xla_writes.wrap, lowered([*inputs, *activations, *values]))
        return dict(zip(places, grads, strict=True))

    def retrace(self, inputs: Sequence[Tensor], activations: Sequence[Tensor]) -> Sequence[Tensor]:
        """Traces forward again to get an autograd graph, which saves the given activations."""
        slots = iter(self._activation_slots)

        def choose(tensor: Tensor) -> Tensor:
            slot = next(slots)
            return tensor.detach() if slot is None else activations[slot]

        with (
            xla_random.fork_rng(self.device),
            self.modes.applied(),
            saved_tensors_hooks(choose, lambda tensor: tensor),
        ):
            return self.graph.forward(*inputs)  # type: ignore[no-any-return]

    def _trace_forward(self, examples: Sequence[Tensor]) -> None:
        sources = xla_graphs.placeholders(self.forms, examples, self.device)
        leaves, inputs = screening.trial_copies(sources, self.forms)
        versions = list(map(autograd.version, inputs))
        saved: list[Tensor] = []
        saved_ids: list[int | None] = []

        def note(tensor: Tensor) -> Tensor:
            saved_ids.append(xla_runtime.tensor_id(tensor) if is_xla(tensor) else None)
            saved.append(tensor.detach())  # The tensor itself would close a cycle with its node.
            return saved[-1]

        with (
            xla_random.fork_rng(self.device),
            self.modes.applied(),
            saved_tensors_hooks(note, lambda tensor: tensor),
        ):
            first_seed = xla_random.running_seed(self.device)
            seed = xla_random.seed_tensor(self.device)
            results = list(self.graph.forward(*inputs))
            self.draws = xla_random.draws_between(first_seed, xla_random.running_seed(self.device))
        # For each input that is written, whether autograd knows. Batch norm writes its statistics
        # behind functionalization's back, so that only the pending work shows it.
        self.written = {
            i: autograd.version(x) != version
            for i, (x, version) in enumerate(zip(inputs, versions, strict=True))
            if xla_writes.was_written(x) or xla_runtime.is_pending([x])
        }
        self.result_count = len(results)
        self.reaches = dependencies.reaches(leaves, inputs, results, saved)
        activations = self._choose_activations(inputs, saved, saved_ids)
        outputs = [*results, *(inputs[i] for i in self.written), *activations]
        self.forward = self._lower(outputs, [*sources, seed])

    def _choose_activations(
        self, inputs: Sequence[Tensor], saved: Sequence[Tensor], ids: Sequence[int | None]
    ) -> list[Tensor]:
        """Lists each saved tensor once, except inputs and their views, which backward is given."""
        lasting = {storage_id(x) for i, x in enumerate(inputs) if i not in self.written}
        chosen = {
            tensor_id: tensor
            for tensor_id, tensor in zip(ids, saved, strict=True)
            if tensor_id is not None and storage_id(tensor) not in lasting and self.reaches
        }
        slot_of: dict[int | None, int] = {tensor_id: slot for slot, tensor_id in enumerate(chosen)}
        self._activation_slots = list(map(slot_of.get, ids))
        self.activation_forms = list(map(TensorSpec.of, chosen.values()))
        return list(chosen.values())

    def _trace_backward(
        self,
        examples: Sequence[Tensor | None],
        given: Sequence[int],
        cotangents: Sequence[Tensor],
        modes: Modes,
    ) -> tuple[Lowered, list[int]]:
        forms = [*self.forms, *self.activation_forms, *map(TensorSpec.of, cotangents)]
        sources = xla_graphs.placeholders(forms, examples, self.device)
        leaves, inputs = screening.trial_copies(sources[: len(self.forms)], self.forms)
        results = self.retrace(inputs, sources[len(inputs) : -len(given)])
        with modes.applied():
            grads = torch.autograd.grad(
                [results[result] for result in given],
                [leaves[i] for i in self.differentiable],
                sources[-len(given) :],
                allow_unused=True,
            )
        found = {i: x for i, x in zip(self.differentiable, grads, strict=True) if x is not None}
        return self._lower(list(found.values()), sources), list(found)

    def _lower(self, outputs: list[Tensor], tensors: list[Tensor]) -> Lowered:
        computation, parameters = xla_graphs.lower(outputs, tensors) if outputs else (None, [])
        if not parameters:  # A node needs an operand.
            anchor = xla_runtime.upload(torch.zeros(1, device="cpu"), self.device)
            computation, parameters = xla_graphs.lower([*outputs, anchor], tensors)
        # Constants are copied, because torch_xla shares its scalars with code that may donate them.
        constants = [
            xla_runtime.upload(x, self.device) for x in parameters if isinstance(x, Tensor)
        ]
        places = iter(range(-len(constants), 0))
        operands = [next(places) if isinstance(x, Tensor) else x for x in parameters]
        needs_casts = any(
            x.is_floating_point() and xla_runtime.device_type(x)[0] != x.dtype for x in outputs
        )
        return Lowered(computation, operands, constants, [x.dtype for x in outputs], needs_casts)
