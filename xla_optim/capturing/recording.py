"""Traces a piece on placeholders, into one computation for forward and one for backward.

The tensors that autograd saves, the activations, are extra results of the first and operands of
the second. So once XLA has inlined the two, it has the program that it would have had anyway.
"""

import collections
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.autograd.graph import saved_tensors_hooks

from xla_optim.capturing import dependencies, obstacles, running, screening, subgraphs
from xla_optim.capturing.dependencies import members
from xla_optim.capturing.modes import Modes
from xla_optim.capturing.obstacles import Obstacle, Reason, Refused, Reporter
from xla_optim.capturing.tracing import Lowered, TensorSpec, Trace
from xla_optim.compat import autograd, recomputation, xla_random, xla_runtime, xla_writes
from xla_optim.compat.tensors import is_plain, is_xla, storage_id


class _Backward(NamedTuple):
    node: Lowered
    places: list[int]  # The inputs whose gradients it gives.
    # For each seed that it takes to run a checkpointed block again, the draws before that block.
    seed_offsets: list[int | None]  # None for one that it does not read.


class Recording:
    """One piece, under one set of modes. Making it raises unless both passes can be recorded.

    The forward node gives the results, the new values of the `written` inputs, and the activations.
    """

    def __init__(self, graph: fx.GraphModule, inputs: Sequence[Tensor], report: Reporter) -> None:
        if not all(map(is_ordinary, inputs)):
            raise TypeError("an input is a tensor subclass")
        self.graph, self.modes, self.device = graph, Modes.current(), inputs[0].device
        self.forms = list(map(TensorSpec.of, inputs))
        self.differentiable = [i for i, form in enumerate(self.forms) if form.requires_grad]
        self.reaches: dict[int, dependencies.Reach] = {}
        self.saved_inputs: list[int] = []
        self.saved_results: list[int] = []
        self.viewed_inputs: list[int] = []  # Those of which autograd saves only views.
        self.activations_among_results: dict[int, int] = {}
        self.reseeds, self.run_as_usual = subgraphs.reseeds(graph), running.runner_of(graph)
        self._report = report
        self._backwards: dict[object, _Backward | Obstacle] = {}
        Trace.run(self.device, functools.partial(self._trace_both_passes, inputs))
        # The results through which the gradient of another result passes.
        nearest = functools.reduce(operator.or_, (x.results for x in self.reaches.values()), 0)
        self.interior = frozenset(members(nearest))
        self.token = xla_runtime.upload_bare([torch.zeros((), device="cpu")], self.device)[0]
        self.wiring: Any = None  # For `replay`.

    def report(self, obstacle: Obstacle) -> None:
        self._report(obstacle.at(screening.operations(self.graph)[-1]))

    def backward(
        self,
        inputs: Sequence[Tensor | None],
        activations: Sequence[Tensor | None],
        cotangents: dict[int, Tensor],
        first_seed: int,
    ) -> dict[int, Tensor] | Obstacle:
        """The gradients of the inputs, by their places. Only saved inputs need be given."""
        given = tuple(sorted(cotangents))
        key, values = (given, Modes.current()), [cotangents[result] for result in given]
        if not all(map(is_ordinary, values)):
            return Obstacle(Reason.UNUSUAL_GRADIENT)
        if key not in self._backwards:
            try:
                forms = list(map(TensorSpec.of, values))
                trace = functools.partial(self._trace_backward_again, inputs, forms, *key)
                self._backwards[key] = Trace.run(self.device, trace)
            except Exception as error:
                self._backwards[key] = obstacles.of_error(error)
        if isinstance(backward := self._backwards[key], Obstacle):
            return backward
        seeds = self._seeds(backward.seed_offsets, first_seed)
        grads = map(xla_writes.wrap, backward.node([*inputs, *activations, *values, *seeds]))
        return dict(zip(backward.places, grads, strict=True))

    def _seeds(self, offsets: list[int | None], first_seed: int) -> list[Tensor | None]:
        seeds = [xla_random.after_draws(first_seed, x) for x in offsets if x is not None]
        on_host = list(map(xla_random.as_tensor, seeds))
        uploaded = iter(xla_runtime.upload_bare(on_host, self.device) if seeds else ())
        return [None if offset is None else next(uploaded) for offset in offsets]

    def retrace(
        self,
        inputs: Sequence[Tensor],
        activations: Sequence[Tensor],
        first_seed: int,
        call: Callable[..., Sequence[Tensor]] = lambda graph, inputs: graph.forward(*inputs),
    ) -> Sequence[Tensor]:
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
            xla_random.move_to(self.device, first_seed)
            return call(self.graph, inputs)

    def _trace_both_passes(self, examples: Sequence[Tensor], trace: Trace) -> None:
        with _Saving() as saving:
            self._trace_with(saving, examples, trace)

    def _trace_with(self, saving: "_Saving", examples: Sequence[Tensor], trace: Trace) -> None:
        sources = trace.placeholders(self.forms, examples)
        leaves, inputs = screening.trial_copies(sources, self.forms)
        trace.watch([leaves, inputs])
        versions = list(map(autograd.version, inputs))
        with xla_random.fork_rng(self.device), self.modes.reproduced(), saving.hooks():
            first_seed = xla_random.running_seed(self.device)
            seed = xla_random.seed_tensor(self.device)
            results = trace.call(self.graph, inputs)
            self.draws = xla_random.draws_between(first_seed, xla_random.running_seed(self.device))
        trace.watch(saving.tensors)
        # For each input that is written, whether autograd knows. Batch norm writes its statistics
        # behind functionalization's back, so that only the pending work shows it.
        self.written = {
            i: autograd.version(x) != version
            for i, (x, version) in enumerate(zip(inputs, versions, strict=True))
            if xla_writes.was_written(x) or xla_runtime.is_pending([x])
        }
        self.result_count = len(results)
        given = tuple(i for i, result in enumerate(results) if result.requires_grad)
        activations = self._choose_activations(inputs, saving) if given else []
        outputs = [*results, *(inputs[i] for i in self.written), *activations]
        self.forward = trace.lower(outputs, [*sources, seed])
        if not given:
            return

        stand_ins = trace.placeholders(self.activation_forms)
        saving.stand_ins = [None if x is None else stand_ins[x] for x in self._activation_slots]
        cotangents = trace.placeholders([TensorSpec.of_result(results[i]) for i in given])
        versions = list(map(autograd.version, inputs))
        with torch.no_grad():
            roots, tensors = [results[i] for i in given], [*sources, *stand_ins, *cotangents]
            backward = self._lower_backward(trace, roots, leaves, tensors, first_seed, seed)
            self._backwards[given, Modes.current()] = backward
        if versions != list(map(autograd.version, inputs)):
            raise Refused(Reason.UNACCOUNTED, "changes an input in the backward pass")
        self.reaches = dependencies.reaches(leaves, inputs, results, saving.by_node)
        saved = functools.reduce(operator.or_, (x.saved for x in self.reaches.values()), 0)
        self.saved_inputs = [i for i in members(saved) if i < len(inputs)]
        self.saved_results = [i - len(inputs) for i in members(saved) if i >= len(inputs)]
        self.viewed_inputs = [i for i in self.saved_inputs if id(inputs[i]) not in saving.objects]
        result_of = {xla_runtime.tensor_id(results[i]): i for i in self.saved_results}
        self.activations_among_results = {
            slot: result_of[tensor_id]
            for slot, tensor_id in zip(self._activation_slots, saving.ids, strict=True)
            if slot is not None and tensor_id in result_of
        }
        self._check_operands(backward)

    def _choose_activations(self, inputs: Sequence[Tensor], saving: "_Saving") -> list[Tensor]:
        """Lists each saved tensor once, except inputs and their views, which backward is given."""
        lasting = {storage_id(x) for i, x in enumerate(inputs) if i not in self.written}
        chosen = {
            tensor_id: tensor
            for tensor_id, tensor in zip(saving.ids, saving.tensors, strict=True)
            if tensor_id is not None and storage_id(tensor) not in lasting
        }
        slot_of: dict[int | None, int] = {tensor_id: slot for slot, tensor_id in enumerate(chosen)}
        self._activation_slots = list(map(slot_of.get, saving.ids))
        self.activation_forms = list(map(TensorSpec.of_result, chosen.values()))
        return list(chosen.values())

    def _trace_backward_again(
        self,
        examples: Sequence[Tensor | None],
        cotangents: Sequence[TensorSpec],
        given: Sequence[int],
        modes: Modes,
        trace: Trace,
    ) -> _Backward:
        """For gradients of only some results, or under other modes."""
        tensors = trace.placeholders([*self.forms, *self.activation_forms, *cotangents], examples)
        leaves, inputs = screening.trial_copies(tensors[: len(self.forms)], self.forms)
        trace.watch([leaves, inputs])
        seeds, first_seed = [], xla_random.running_seed(self.device)

        def call(graph: fx.GraphModule, inputs: Sequence[Tensor]) -> list[Tensor]:
            seeds.append(xla_random.seed_tensor(self.device))
            return trace.call(graph, inputs)

        results = self.retrace(inputs, tensors[len(inputs) : -len(given)], first_seed, call)
        with modes.reproduced():
            roots = [results[i] for i in given]
            backward = self._lower_backward(trace, roots, leaves, tensors, first_seed, *seeds)
        self._check_operands(backward)
        return backward

    def _lower_backward(
        self,
        trace: Trace,
        roots: list[Tensor],
        leaves: Sequence[Tensor],
        tensors: list[Tensor],
        first_seed: int,
        forward_seed: Tensor,
    ) -> _Backward:
        """`tensors` are the placeholders of the inputs, the activations and the cotangents."""
        wanted = [leaves[i] for i in self.differentiable]
        with xla_random.fork_rng(self.device), recomputation.noting_seeds() as of_blocks:
            seeds = [forward_seed, xla_random.seed_tensor(self.device)]
            grads = torch.autograd.grad(roots, wanted, tensors[-len(roots) :], allow_unused=True)
        found = {i: x for i, x in zip(self.differentiable, grads, strict=True) if x is not None}
        given = [*tensors, *(tensor for _, tensor in of_blocks)]
        node = trace.lower(list(found.values()), [*given, *seeds])
        if max(node.operands) >= len(given):
            raise Refused(Reason.UNACCOUNTED, "needs the random seed in the backward pass")
        offsets = [
            xla_random.draws_between(first_seed, seed) if place in node.operands else None
            for place, (seed, _) in enumerate(of_blocks, len(tensors))
        ]
        return _Backward(node, list(found), offsets)

    def _check_operands(self, backward: _Backward) -> None:
        """A call keeps only the inputs that autograd saves, since only those may not change."""
        read = {i for i in backward.node.operands if 0 <= i < len(self.forms)}
        if not read.issubset(self.saved_inputs):
            raise Refused(Reason.UNACCOUNTED, "needs a tensor that autograd has not saved")


class _Saving:
    """Sees what autograd saves, and later which of its nodes asks for each tensor."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.ids: list[int | None] = []
        self.objects: set[int] = set()  # Python's ids, which hold for tensors that stay alive.
        self.stand_ins: list[Tensor | None] = []  # What to hand back in place of each.
        self.by_node: dict[autograd.Node, list[Tensor]] = collections.defaultdict(list)

    def __enter__(self) -> "_Saving":
        return self

    def __exit__(self, *_: object) -> None:
        """The nodes hold the hooks, in a cycle through C++ that no collection would break."""
        vars(self).clear()

    def hooks(self) -> Any:
        return saved_tensors_hooks(self._pack, self._unpack)

    def _pack(self, tensor: Tensor) -> int:
        self.ids.append(xla_runtime.tensor_id(tensor) if is_xla(tensor) else None)
        self.objects.add(id(tensor))
        self.tensors.append(tensor.detach())  # The tensor itself would close a cycle with its node.
        return len(self.tensors) - 1

    def _unpack(self, place: int) -> Tensor:
        self.by_node[autograd.current_node()].append(self.tensors[place])
        stand_in = self.stand_ins[place]
        return self.tensors[place] if stand_in is None else stand_in


def is_ordinary(tensor: Tensor) -> bool:
    return is_plain(tensor) and xla_runtime.is_functional(tensor)
