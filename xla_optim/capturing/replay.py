"""Calls a recording, and gives its results their place in autograd's graph.

Each result that has a gradient gets a `_Result` node, with edges to the other results and to the
inputs that it was computed from. So the engine visits just what it would have visited without
capture. Usually those nodes only note the gradient that they are given, and the `_Inputs` node
behind them then calls the recorded backward computation once for all.
"""

import contextlib
import functools
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xla_optim.capturing import launching, screening
from xla_optim.capturing.dependencies import members
from xla_optim.capturing.obstacles import Obstacle, Reason
from xla_optim.capturing.recording import Recording
from xla_optim.capturing.tracing import TensorSpec
from xla_optim.compat import autograd, xla_random, xla_runtime, xla_writes
from xla_optim.compat.tensors import storage_id


def replay(recording: Recording, *inputs: Tensor) -> Sequence[Any]:
    if recording.written:
        storages = Counter(map(storage_id, inputs))
        if any(storages[storage_id(inputs[i])] > 1 for i in recording.written):
            recording.report(Obstacle(Reason.SHARED_INPUTS))
            return recording.run_as_usual(*inputs)
    device, first_seed, seed = recording.device, 0, None
    if recording.draws:
        first_seed, seed = xla_random.running_seed(device), xla_random.seed_tensor(device)
        xla_random.move_to(device, xla_random.after_draws(first_seed, recording.draws))
    outputs = recording.forward([*inputs, seed])
    count = recording.result_count
    first_activation = count + len(recording.written)
    results = list(map(xla_writes.wrap, outputs[:count]))
    if recording.written:
        _write_back(recording, inputs, outputs[count:first_activation])
    if recording.reaches:
        ForwardPass(recording, first_seed, outputs[first_activation:]).connect(inputs, results)
    return results


def _write_back(recording: Recording, inputs: Sequence[Tensor], values: list[Tensor]) -> None:
    targets = [inputs[i] for i in recording.written]
    xla_writes.replace(targets, values)
    if known := [inputs[i] for i, is_known in recording.written.items() if is_known]:
        torch.autograd.graph.increment_version(known)


class _Wiring(NamedTuple):
    """The inputs that have gradients, in groups that the same results reach."""

    groups: list[list[int]]
    edges: dict[int, tuple[list[int], list[int]]]  # By result: its groups and its nearest results.


def _wire(recording: Recording) -> _Wiring:
    reaches, groups = recording.reaches, defaultdict(list)
    for i in recording.differentiable:
        if reached_by := frozenset(x for x, reach in reaches.items() if reach.inputs >> i & 1):
            groups[reached_by].append(i)
    edges = {
        result: ([k for k, by in enumerate(groups) if result in by], list(members(reach.results)))
        for result, reach in reaches.items()
    }
    return _Wiring(list(groups.values()), edges)


class ForwardPass:
    """What the backward pass needs of one call. It refers to no node, so it closes no cycle."""

    def __init__(
        self, recording: Recording, first_seed: int, activations: Sequence[Tensor | None]
    ) -> None:
        self.recording, self.first_seed, self.activations = recording, first_seed, activations
        recording.wiring = recording.wiring or _wire(recording)
        self.wiring: _Wiring = recording.wiring
        self._viewed: list[tuple[int, Tensor]] = []  # Storages and bare tensors, at forward time.
        self._saved: dict[int, tuple[Tensor, int]] = {}  # Each with its version.
        self._interior: list[tuple[weakref.ref[Tensor], dict[int, Any]]] = []
        self._nodes: dict[int, weakref.ref[Any]] = {}
        self._passes: dict[int, _BackwardPass] = {}
        self._freed = 0
        self._call = launching.calls.running
        if self._call:
            self._call.passes.add(self)

    def connect(self, inputs: Sequence[Tensor], results: list[Tensor]) -> None:
        recording = self.recording
        tokens = [
            _join_inputs(self, group, *map(inputs.__getitem__, places))
            for group, places in enumerate(self.wiring.groups)
        ]
        saved = {i: inputs[i] for i in recording.saved_inputs}
        viewed = list(map(inputs.__getitem__, recording.viewed_inputs))
        self._viewed = list(
            zip(map(storage_id, viewed), map(xla_runtime.unwrap, viewed), strict=True)
        )
        for result, (groups, nearest) in self.wiring.edges.items():
            edges = [*map(tokens.__getitem__, groups), *map(results.__getitem__, nearest)]
            tensor = results[result] = _attach_result((self, result, tokens, results), *edges)
            self._nodes[result] = weakref.ref(tensor.grad_fn)
            if result in recording.interior:
                self._interior.append((weakref.ref(tensor), autograd.lasting_hooks_of(tensor)))
        # Results are saved detached, since their nodes refer to this object and would form a cycle.
        saved.update((len(inputs) + x, results[x].detach()) for x in recording.saved_results)
        self._saved = {place: (x, autograd.version(x)) for place, x in saved.items()}

    def saved_inputs(self) -> list[Tensor | None]:
        """The saved inputs with their present values: autograd too sees a change to `.data`."""
        found: list[Any] = [
            saved and saved[0] for saved in map(self._saved.get, range(len(self.recording.forms)))
        ]
        for place, (storage, bare) in zip(self.recording.viewed_inputs, self._viewed, strict=False):
            if storage_id(found[place]) != storage:  # A saved view keeps the old memory.
                found[place] = xla_writes.wrap(bare)
        return found

    def saved_activations(self) -> list[Tensor | None]:
        """One that is also a result has that result's present value."""
        found, first_result = list(self.activations), len(self.recording.forms)
        for slot, result in self.recording.activations_among_results.items():
            found[slot], _ = self._saved.get(first_result + result, (found[slot], 0))
        return found

    def backward_pass(self) -> "_BackwardPass":
        """The state of the backward pass that is running now."""
        number = autograd.current_pass()
        if number not in self._passes:
            self._passes[number] = _BackwardPass(self)
            frees = not autograd.keeps_graph()
            autograd.after_this_pass(functools.partial(self._finish, number, frees))
        return self._passes[number]

    def check(self, result: int) -> None:
        """Raises autograd's errors for saved tensors that were freed or changed in place."""
        reach = self.recording.reaches[result]
        if reach.saving_steps & self._freed:
            raise RuntimeError(
                "Trying to backward through the graph a second time: the first backward pass has "
                "freed its saved tensors. Pass retain_graph=True to the first."
            )
        for place, (tensor, version) in self._saved.items():
            if autograd.version(tensor) != version and reach.saved >> place & 1:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an "
                    f"inplace operation: a tensor of shape {list(tensor.shape)} is at version "
                    f"{autograd.version(tensor)}; expected version {version} instead."
                )

    def is_observed(self) -> bool:
        """Whether someone may want the whole gradient of a result that others are computed from."""
        is_partial = autograd.is_partial_pass()
        return any(
            hooks or ((tensor := reference()) is not None and (is_partial or tensor.retains_grad))
            for reference, hooks in self._interior
        )

    def _finish(self, number: int, frees: bool) -> None:
        if self._call:
            self._call.has_run_backward = True
        passed = self._passes.pop(number).passed_steps
        if frees:
            self._freed |= passed
            reaches = self.recording.reaches
            steps = [reaches[x].saving_steps for x, node in self._nodes.items() if node()]
            # Activations are dropped early, because a sync makes outputs of all live tensors.
            if all(own & self._freed for own in steps if own):
                self.activations, self._saved, self._viewed = [None] * len(self.activations), {}, []


class _BackwardPass:
    """The gradients that one run of autograd's engine brings to one forward pass."""

    def __init__(self, forward: ForwardPass) -> None:
        self._forward, self._recording = forward, forward.recording
        self._cotangents: dict[int, Tensor] = {}
        self._grads: dict[int, Tensor] = {}
        self._sent_tokens: set[int] = set()
        self.passed_steps = 0

    @functools.cached_property
    def _obstacle(self) -> Reason | None:
        """Why this pass cannot use the recorded backward computation, or None if it can."""
        if torch.is_grad_enabled():
            return Reason.SECOND_DERIVATIVE
        if self._forward.is_observed():
            return Reason.OBSERVED_GRADIENT
        return None

    def receive(self, result: int, cotangent: Tensor, tokens: list[Tensor]) -> list[Tensor | None]:
        """What to send along each edge of the result's node."""
        self._forward.check(result)
        if self._recording.reseeds:
            xla_random.make_running_seed_the_base(self._recording.device)
        groups, nearest = self._forward.wiring.edges[result]
        if not (self._obstacle and autograd.is_partial_pass()):
            self.passed_steps |= self._recording.reaches[result].saving_steps
        if self._obstacle is None:
            self._cotangents[result] = cotangent
            return [*map(self.token_gradient, groups), *[None] * len(nearest)]
        self._recording.report(Obstacle(self._obstacle))
        return [
            *map(self.token_gradient, groups),
            *self._trace_gradient(result, cotangent, nearest, tokens),
        ]

    def token_gradient(self, group: int) -> Tensor | None:
        """A dummy gradient, sent once: without one, torch 2.5 runs `_Inputs` on another thread."""
        is_first = group not in self._sent_tokens
        self._sent_tokens.add(group)
        return xla_writes.wrap(self._recording.token) if is_first else None

    def add(self, grads: Iterable[tuple[int, Tensor | None]]) -> None:
        for place, grad in grads:
            if grad is not None:
                self._grads[place] = self._grads[place] + grad if place in self._grads else grad

    def take(self, group: int) -> list[Tensor | None]:
        if self._cotangents:
            cotangents, self._cotangents = self._cotangents, {}
            inputs, activations = self._forward.saved_inputs(), self._forward.saved_activations()
            grads = self._recording.backward(
                inputs, activations, cotangents, self._forward.first_seed
            )
            if isinstance(grads, Obstacle):
                self._recording.report(grads)
                self.add(self._trace_all_gradients(cotangents))
            else:
                self.add(grads.items())
        return [self._grads.pop(place, None) for place in self._forward.wiring.groups[group]]

    def _trace_all_gradients(self, cotangents: dict[int, Tensor]) -> Iterable[tuple[int, Tensor]]:
        roots, results = self._retrace(tokens=None)
        places = self._recording.differentiable
        grads = torch.autograd.grad(
            [results[result] for result in cotangents],
            [roots[place] for place in places],
            list(cotangents.values()),
            allow_unused=True,
        )
        return zip(places, grads, strict=True)

    def _trace_gradient(
        self, result: int, cotangent: Tensor, nearest: list[int], tokens: list[Tensor]
    ) -> Sequence[Tensor | None]:
        """Traces the gradient as usual, as far as the nearest results, and returns theirs."""
        if not hasattr(self, "_retraced"):
            self._retraced = self._retrace(tokens)
        roots, results = self._retraced
        places = list(members(self._recording.reaches[result].inputs))
        stops = [results[other] for other in nearest]
        with contextlib.ExitStack() as hooks:
            for stop in stops:
                hooks.enter_context(autograd.block_gradient_at(stop))
            grads = torch.autograd.grad(
                results[result],
                [*stops, *map(roots.__getitem__, places)],
                cotangent,
                retain_graph=True,
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
        self.add(zip(places, grads[len(stops) :], strict=True))
        return grads[: len(stops)]

    def _retrace(self, tokens: list[Tensor] | None) -> tuple[list[Tensor], Sequence[Tensor]]:
        """Builds the piece's real autograd graph. Zeros stand in for values that were not saved.

        Through the tokens, second derivatives reach the real inputs.
        """
        forward, recording = self._forward, self._recording

        def or_zeros(tensor: Tensor | None, form: TensorSpec) -> Tensor:
            if tensor is None:
                return torch.zeros(form.shape, dtype=form.dtype, device=recording.device)
            return (
                tensor if xla_runtime.is_functional(tensor) else xla_writes.wrap(tensor)
            ).clone()

        with autograd.outside_vmap(), torch.no_grad():
            roots = list(map(or_zeros, forward.saved_inputs(), recording.forms))
            activations = list(
                map(or_zeros, forward.saved_activations(), recording.activation_forms)
            )
            if tokens is None:
                roots, inputs = screening.trial_copies(roots, recording.forms)
                return roots, recording.retrace(inputs, activations, forward.first_seed)
            with torch.enable_grad():
                for group, places in enumerate(forward.wiring.groups):
                    _rejoin((forward, group, [roots[place] for place in places]), tokens[group])
            return roots, recording.retrace(roots, activations, forward.first_seed)


class _Inputs(torch.autograd.Function):
    """Turns a group of inputs into one token, and hands out their gradients."""

    @staticmethod
    def forward(ctx: Any, forward: ForwardPass, group: int, *inputs: Tensor) -> Tensor:
        ctx.place = forward, group
        ctx.set_materialize_grads(False)
        return xla_writes.wrap(forward.recording.token)

    @staticmethod
    def backward(ctx: Any, _: Tensor | None) -> tuple[Tensor | None, ...]:
        forward, group = ctx.place
        return None, None, *forward.backward_pass().take(group)


class _Result(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, place: Any, *edges: Tensor) -> Tensor:
        forward, result, tokens, results = place
        ctx.place, ctx.edge_count = (forward, result, tokens), len(edges)
        ctx.set_materialize_grads(False)
        return results[result]  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
        if cotangent is None:
            return tuple([None] * (1 + ctx.edge_count))
        forward, result, tokens = ctx.place
        return None, *forward.backward_pass().receive(result, cotangent, tokens)


class _Rejoin(torch.autograd.Function):
    """Leads second derivatives from copies of a group's inputs to the inputs themselves."""

    @staticmethod
    def forward(ctx: Any, place: Any, token: Tensor) -> tuple[Tensor, ...]:
        forward, group, copies = place
        ctx.place = forward, group
        ctx.set_materialize_grads(False)
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        forward, group = ctx.place
        running = forward.backward_pass()
        running.add(zip(forward.wiring.groups[group], grads, strict=True))
        return None, running.token_gradient(group)


_join_inputs, _attach_result, _rejoin = map(autograd.direct_apply, (_Inputs, _Result, _Rejoin))
