"""Runs a call as usual, and works out from its pending graph how to replay it."""

import contextlib
import gc
import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from xla_optim.backends.batch import Step
from xla_optim.compat import step_hooks, xla_graphs, xla_runtime
from xla_optim.compat.tensors import is_plain, storage_id, take_ownership
from xla_optim.engine.plan import Plan
from xla_optim.engine.stepper import intercepted
from xla_optim.optimizer import Optimizer
from xla_optim.profiler.sites import current_site
from xla_optim.replay.buffers import Buffers
from xla_optim.replay.holders import holders_of
from xla_optim.replay.obstacles import Lookout, Obstacle
from xla_optim.replay.steps import RecordedStep, mark_options, options_of
from xla_optim.replay.variant import Graph, Source, Variant, Writes


def record(
    run: Callable[[], Any], device: torch.device, key: object, args: list[Tensor], *, locate: bool
) -> tuple[Any, Obstacle | tuple[Variant, Graph]]:
    """The call's result, with its variant and pending graph, or with what rules a replay out."""
    recording = _Recording(device, args)
    try:
        with recording.watching(locate):
            result = run()
        variant, graph, loose = recording.analyse(key, result)
    except Obstacle as obstacle:
        return result, obstacle.with_traceback(None)
    finally:
        vars(recording).clear()  # It holds every tensor there is.
    variant.holders = holders_of(loose)  # Only now, or it would find the recording's own lists.
    return result, (variant, graph)


class _Objects(NamedTuple):
    tensors: list[Tensor]
    host_scalars: list[Tensor]
    modules: list[nn.Module]
    optimizers: list[Optimizer]


def _instances_of(bases: tuple[type, ...]) -> list[Any]:
    was_frozen = gc.get_freeze_count() > 0  # What `gc.freeze()` has set aside is not listed.
    if was_frozen:
        gc.unfreeze()
        gc.collect()  # Or today's garbage would be frozen too.
    objects = gc.get_objects()
    if was_frozen:
        gc.freeze()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, bases)}
    found = list(itertools.compress(objects, map(kinds.__contains__, map(type, objects))))
    objects.clear()  # It may hold this frame, and so would keep everything alive.
    return found


def _everything(device: torch.device) -> _Objects:
    """The function may reach any object, and torch_xla does not list its tensors."""
    found = _instances_of((Tensor, nn.Module, Optimizer))
    tensors, modules, optimizers = (
        [x for x in found if issubclass(type(x), base)] for base in (Tensor, nn.Module, Optimizer)
    )
    for tensor in tensors:
        take_ownership(tensor)
    here = [
        x for x in tensors if is_plain(x) and xla_runtime.is_functional(x) and x.device == device
    ]
    return _Objects(
        sorted(here, key=id),  # The collector's order changes between calls.
        [x for x in tensors if type(x) is Tensor and x.is_cpu and x.numel() == 1],
        [x for x in modules if "_modules" in vars(x)],
        [x for x in optimizers if "param_groups" in vars(x)],
    )


def _held_id(tensor: Tensor) -> int:
    """Without bringing a view up to date, which would make it pending."""
    return xla_runtime.tensor_id(xla_runtime.unwrap(tensor))


def _overrides_step(optimizer: Optimizer) -> bool:
    return inspect.unwrap(type(optimizer).step) is not inspect.unwrap(Optimizer.step)


def _own_tensors(module: nn.Module) -> list[Tensor | None]:
    return [*module._parameters.values(), *module._buffers.values()]


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class _Recording:
    def __init__(self, device: torch.device, args: list[Tensor]) -> None:
        self._device, self._args = device, args
        self._tensors, host_scalars, self._modules, optimizers = _everything(device)
        states = (x for optimizer in optimizers for x in optimizer.state.values())
        counts = set(map(id, tree_flatten(list(states))[0]))
        self._host_scalars = [(x, _version(x)) for x in host_scalars if id(x) not in counts]
        self._leaves = [x for x in self._tensors if x.requires_grad and x.is_leaf]
        self._grads = [leaf.grad for leaf in self._leaves]
        self._tensors += [grad for grad in self._grads if grad is not None]
        self._buffers = Buffers(self._tensors, args)
        self._before = {id(x): (_held_id(x), _version(x)) for x in self._tensors}
        self._training = {id(module): module.training for module in self._modules}
        for optimizer in optimizers:  # All first: a combined one shares its groups.
            mark_options(optimizer)
        self._options = {id(optimizer): options_of(optimizer) for optimizer in optimizers}
        self._first_new_id = _held_id(xla_runtime.upload(torch.zeros(1, device="cpu"), device))
        self._called: dict[int, nn.Module] = {}
        self._steps: list[RecordedStep] = []
        self._lookout = Lookout()
        self._made_by_update = 0

    @contextlib.contextmanager
    def watching(self, locate: bool) -> Iterator[None]:
        def note_module(module: nn.Module, _: Any) -> None:
            self._called[id(module)] = module

        with (
            self._lookout.watching(locate=locate),
            nn.modules.module.register_module_forward_pre_hook(note_module),
            step_hooks.observed(self._around_step),
            intercepted(self._update),
        ):
            yield

    @contextlib.contextmanager
    def _around_step(
        self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Iterator[None]:
        """Replays call `step()` with its hooks and overrides, so those must not trace anything."""
        self._check_options(optimizer)
        made, self._made_by_update = xla_graphs.tensors_made(), 0
        has_closure = callable(kwargs.get("closure", args[1] if args[1:] else None))
        yield
        if xla_graphs.tensors_made() != made + self._made_by_update and not has_closure:
            cause = "a step hook or a subclass's step() computes with tensors"
            self._lookout.note(cause, "Do that in the function itself.", current_site())
        if has_closure and (step_hooks.has_own(optimizer) or _overrides_step(optimizer)):
            cause = "step() has both a closure and hooks or an override"
            self._lookout.note(cause, "Run forward and backward before step().", current_site())
        mark_options(optimizer)
        self._options[id(optimizer)] = options_of(optimizer)

    def _check_options(self, optimizer: Optimizer) -> None:
        if self._options.get(id(optimizer)) != options_of(optimizer):
            self._lookout.note("it changes an optimizer's options", "Change them between calls.")

    def _update(self, optimizer: Optimizer, update: Callable[..., Any]) -> Any:
        def before_launch(plan: Plan, step: Step) -> None:
            self._lookout.ignore()  # Making state may read, once.
            try:
                if any(known.optimizer is optimizer for known in self._steps):
                    raise Obstacle("it steps one optimizer twice", "Capture a single step.")
                self._steps.append(RecordedStep(optimizer, plan, step))
            except Obstacle as obstacle:
                self._lookout.note(obstacle.cause, obstacle.remedy, current_site())

        self._lookout.look(lambda: None)
        made = xla_graphs.tensors_made()
        result = update(before_launch)
        self._made_by_update += xla_graphs.tensors_made() - made
        return result

    def analyse(self, key: object, result: Any) -> tuple[Variant, Graph, tuple[Tensor, ...]]:
        """Also returns the tensors in play that no module owns."""
        for step in self._steps:
            self._check_options(step.optimizer)
        if self._lookout.found:
            raise self._lookout.found
        if any(_version(x) != version for x, version in self._host_scalars):
            raise Obstacle("it changes a number that is on the CPU", "Do that between calls.")
        returned, tree = tree_flatten(result)
        if any(isinstance(x, Tensor) and x.device != self._device for x in returned):
            raise Obstacle("it returns a tensor that is not on the device", "Make that outside.")
        by_steps = [step.finish() for step in self._steps]
        flat = [tensor for outputs in by_steps for tensor in outputs]
        writes = self._writes(flat)
        results = [x for x in returned if isinstance(x, Tensor) and id(x) not in self._before]
        regraded = [x.grad for x in [*writes.accumulated, *writes.regraded] if x.grad is not None]
        args = [self._args[place] for place in writes.args]
        self._check_nothing_escapes([*flat, *regraded, *results])
        reports = {id(x) for step in self._steps for x in step.reports()}
        written = [x for x in (*flat, *writes.others, *regraded, *args) if id(x) not in reports]
        if not set(map(storage_id, written)).isdisjoint(map(storage_id, results)):
            raise Obstacle("it returns a view of a tensor that it changes", "Return a clone.")

        # A root that is plain data would be left out of the graph.
        wanted = [*flat, *writes.others, *regraded, *args, *results]
        roots = {xla_runtime.tensor_id(x): x for x in wanted}
        roots = {
            i: x if xla_runtime.is_pending([x]) else xla_graphs.through_an_op(x)
            for i, x in roots.items()
        }
        if not roots:
            raise Obstacle("it computes nothing", "Return its results.")
        # XLA pairs donated inputs with outputs in order, so the outputs follow the inputs.
        in_place = [*flat, *writes.others, *regraded]
        old_ids = {
            xla_runtime.tensor_id(x): self._before[id(x)][0]
            for x in in_place
            if id(x) in self._before
        }
        for step, outputs in zip(self._steps, by_steps, strict=True):
            old_ids |= step.donors(outputs)
        order = list(roots)
        for _ in range(2):  # The order of the inputs follows that of the outputs in turn.
            places = {
                old: place
                for place, (old, _) in enumerate(xla_graphs.inputs_of([roots[i] for i in order]))
            }
            order.sort(key=lambda new: places.get(old_ids.get(new, -2), len(places)))
        outputs, place_of = [roots[new] for new in order], {new: i for i, new in enumerate(order)}
        inputs = xla_graphs.inputs_of(outputs)
        overwritten = set(old_ids.values())
        donated = [tensor for old, tensor in inputs if old in overwritten]
        graph = Graph(tuple(outputs), tuple(donated))

        sources = self._sources(inputs)
        used = [x.origin for x in sources if x.kind == "tensor"] + writes.others
        leaves, modules = self._leaves_in_play(used, writes), self._modules_in_play(used)
        forms = list(map(self._returned_as, returned))
        existing = [x for x, form in zip(returned, forms, strict=True) if form.kind == "tensor"]
        owned = {id(x) for module in modules for x in _own_tensors(module)}
        loose = tuple(x for x in (*used, *existing) if id(x) not in owned)
        variant = Variant(
            key=key,
            device=self._device,
            graph=graph.hash(and_compile=False),
            sources=sources,
            places=[place_of[xla_runtime.tensor_id(x)] for x in wanted],
            steps=self._steps,
            writes=writes,
            returned=forms,
            existing=existing,
            args=self._args,
            tree=tree,
            modules=modules,
            leaves=leaves,
        )
        return variant, graph, loose

    def _returned_as(self, value: Any) -> Source:
        if not isinstance(value, Tensor):
            return Source("constant", value)
        for place, arg in enumerate(self._args):
            if arg is value:
                return Source("argument", place)
        return Source("tensor", id(value)) if id(value) in self._before else Source("output", None)

    def _writes(self, by_steps: list[Tensor]) -> Writes:
        """What the call has changed, besides what the optimizers write."""
        writes = Writes([], [], [], [], [])
        for leaf, old in zip(self._leaves, self._grads, strict=True):
            if leaf.grad is not old:
                (writes.cleared if leaf.grad is None else writes.regraded).append(leaf)
            elif old is not None and self._has_changed(old):
                writes.accumulated.append(leaf)
        # One tensor stands for each storage, and its views follow.
        covered = set(map(storage_id, [*by_steps, *(x for x in self._grads if x is not None)]))
        by_storage = defaultdict(list)
        for tensor in self._tensors:
            if storage_id(tensor) not in covered:
                by_storage[storage_id(tensor)].append(tensor)
        arg_places = {id(arg): place for place, arg in enumerate(self._args)}
        for tensors in by_storage.values():
            tensors.sort(
                key=lambda x: (id(x) not in arg_places, x._base is not None, not x.requires_grad)
            )
            whole = [x for x in tensors if x._base is None or id(x) in arg_places]
            if not (whole and self._has_changed(whole[0])):
                continue
            among_args = sum(id(x) in arg_places for x in whole)
            if among_args > 1 or any(x.shape != whole[0].shape for x in whole):
                raise Obstacle("it changes tensors that share memory", "Give each its own.")
            if id(whole[0]) in arg_places:
                writes.args.append(arg_places[id(whole[0])])
            else:
                writes.others.append(whole[0])
        return writes

    def _has_changed(self, tensor: Tensor) -> bool:
        return (
            xla_runtime.is_pending([tensor])
            or _version(tensor) != self._before[id(tensor)][1]
            or self._buffers.has_moved(tensor)
        )

    def _check_nothing_escapes(self, accounted: list[Tensor]) -> None:
        known = {*self._before, *map(id, accounted), *(id(x._base) for x in accounted)}

        def strays() -> list[tuple[int, ...]]:
            new = (x for x in _everything(self._device).tensors if id(x) not in known)
            return [tuple(x.shape) for x in new if xla_runtime.is_pending([xla_runtime.unwrap(x)])]

        if strays() and gc.collect() >= 0 and (shapes := strays()):
            remedy = "Return it, or copy it into a tensor that exists before the call."
            raise Obstacle(f"it keeps a new tensor of shape {shapes[0]} outside its result", remedy)

    def _sources(self, inputs: list[tuple[int | None, Tensor]]) -> list[Source]:
        # Later entries win, so an argument is found as one even if it is a global too.
        ranked = sorted(self._tensors, key=lambda x: (x._base is None, x.requires_grad))
        known = {self._before[id(x)][0]: Source("tensor", x) for x in ranked}
        for leaf, grad in zip(self._leaves, self._grads, strict=True):
            if grad is not None:
                known[self._before[id(grad)][0]] = Source("grad", leaf)
        known |= {self._before[id(x)][0]: Source("argument", i) for i, x in enumerate(self._args)}
        ids = (input_id for step in self._steps for input_id in step.input_ids)
        known |= {input_id: Source("step", place) for place, input_id in enumerate(ids)}
        self._buffers.check(inputs, known)
        sources = []
        for input_id, tensor in inputs:
            if input_id is None:
                sources.append(Source("seed", None))
            elif input_id in known:
                sources.append(known[input_id])
            elif input_id > self._first_new_id or not tensor.ndim:
                # Bare, so that later calls do not take it for one of the program's.
                sources.append(Source("constant", xla_runtime.unwrap(tensor)))
            else:
                cause = (
                    f"it reads a tensor of shape {tuple(tensor.shape)} that it cannot find again"
                )
                raise Obstacle(cause, "Pass it as an argument.")
        return sources

    def _leaves_in_play(self, used: list[Tensor], writes: Writes) -> list[tuple[Tensor, bool]]:
        """The tensors whose gradient matters, each with whether it had one before the call."""
        groups = [group for step in self._steps for group in step.optimizer.param_groups]
        params = [param for group in groups for param in group["params"]]
        had_grad = {
            id(x): grad is not None for x, grad in zip(self._leaves, self._grads, strict=True)
        }
        found = {id(x): x for x in (*used, *params, *writes.cleared, *writes.regraded) if x.is_leaf}
        return [
            (x, had_grad.get(id(x), x.grad is not None))
            for x in found.values()
            if x.is_floating_point() or x.is_complex()
        ]

    def _modules_in_play(self, used: list[Tensor]) -> list[nn.Module]:
        ids = set(map(id, used))
        owners = (x for x in self._modules if not ids.isdisjoint(map(id, _own_tensors(x))))
        found = {id(x): x for x in owners} | self._called
        # One that the call has made, such as a loss, is gone with it.
        lasting = [module for key, module in found.items() if key in self._training]
        if any(module.training != self._training[id(module)] for module in lasting):
            raise Obstacle("it switches a module between train() and eval()", "Do that outside.")
        return lasting
