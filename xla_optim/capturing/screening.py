"""Finds the operations of a graph that cannot be part of a recording."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from xla_optim.capturing.allowed import is_deterministic
from xla_optim.capturing.modes import Modes
from xla_optim.capturing.obstacles import Obstacle, Reason
from xla_optim.compat import autograd, xla_counters, xla_graphs, xla_marks, xla_random, xla_runtime
from xla_optim.compat.dynamo import frames as dynamo
from xla_optim.compat.dynamo import handlers, messages
from xla_optim.compat.tensors import storage_id

# Operations that must run as usual. Those that deserve no warning, such as views, map to None.
Unrecordable: TypeAlias = dict[fx.Node, Obstacle | None]

# torch_xla counts reads for the whole process, so an op must be blamed in every one of the trials.
_REPEATS = 4


def operations(graph: fx.GraphModule) -> list[fx.Node]:
    constants = host_constants(graph)
    nodes = (x for x in graph.graph.nodes if x not in constants)
    return [x for x in nodes if x.op not in ("placeholder", "output")]


def take_messages(graph: fx.GraphModule) -> list[Callable[[], None]]:
    """Removes the ops that log or warn. They need no tensor, so they can run before the rest."""
    nodes = [node for node in graph.graph.nodes if messages.is_message(node.target)]
    found: list[Any] = [node.target for node in nodes]
    for node in nodes:
        graph.graph.erase_node(node)
    return found


def put_idle_marks_last(graph: fx.GraphModule) -> Unrecordable:
    """A sharding that no later op reads is left out of recordings.

    torch_xla drops it unless the tensor lives until the sync, and then XLA must not see it either.
    """
    places, idle = {node: place for place, node in enumerate(graph.graph.nodes)}, []
    *_, end = places
    for node in (x for x in places if xla_marks.is_sharding_op(x.target)):
        if all(places[x] <= places[node] or x is end for x in node.all_input_nodes[0].users):
            end.prepend(node)
            idle.append(node)
    return dict.fromkeys(idle)


def host_constants(graph: fx.GraphModule, *, from_inputs: bool = False) -> set[fx.Node]:
    """CPU tensors that are made from numbers alone and never changed. Any piece may make them.

    With `from_inputs`, also the graph's own CPU inputs, and what is made from those.
    """
    found: set[fx.Node] = set()
    for node in graph.graph.nodes:
        value = dynamo.example_of(node)
        if not (isinstance(value, Tensor) and value.is_cpu):
            continue
        is_fixed = not (value.requires_grad or value.is_inference() or autograd.version(value))
        if node.op == "placeholder":
            found.update([node] * (is_fixed and from_inputs))
        elif is_fixed and found.issuperset(node.all_input_nodes) and is_deterministic(node.target):
            found.add(node)
    return found


def upload(scalar: Tensor, device: torch.device) -> Tensor:
    """An op of ours, which always runs as usual."""
    return xla_runtime.upload(scalar, device)


def is_tuple(node: Any) -> bool:
    return isinstance(node, fx.Node) and not isinstance(dynamo.example_of(node), Tensor)


def sets_modes(node: fx.Node) -> bool:
    """Entering or leaving `no_grad` or `autocast` is an operation that touches no tensor."""
    return not _tensors([dynamo.example_of(x) for x in (node, *node.all_input_nodes)])


def input_forms(graph: fx.GraphModule) -> tuple[object, ...]:
    examples = [dynamo.example_of(x) for x in graph.graph.nodes if x.op == "placeholder"]
    return tuple((str(x.shape), x.dtype, x.device, x.requires_grad) for x in _tensors(examples))


def find_by_inspection(graph: fx.GraphModule) -> Unrecordable:
    """Finds the operations that Dynamo's own trace rules out, without running anything."""
    unrecordable: Unrecordable = {}
    constants = host_constants(graph)
    for node in operations(graph):
        operands = (x for x in node.all_input_nodes if x not in constants)
        values = tree_leaves([dynamo.example_of(x) for x in (node, *operands)])
        tensors = _tensors(values)
        sizes = [size for tensor in tensors for size in tensor.shape]
        on_xla = [x for x in tensors if x.device.type == "xla"]
        if any(isinstance(x, torch.SymInt) for x in [*values, *sizes]):
            unrecordable[node] = Obstacle(Reason.DYNAMIC_SHAPE).at(node)
        elif node.target is upload:
            unrecordable[node] = None
        elif len({x.device for x in tensors}) > 1:
            unrecordable[node] = Obstacle(Reason.OFF_DEVICE).at(node)
        elif xla_graphs.is_custom_op(node.target):
            unrecordable[node] = Obstacle(Reason.CUSTOM_OP).at(node) if on_xla else None
        elif (
            (tensors and not on_xla)
            or xla_graphs.marks_tensor(node.target)
            or node.target == "requires_grad_"
        ):
            unrecordable[node] = None
    return unrecordable


def find_by_trial(graph: fx.GraphModule, inputs: Sequence[Tensor]) -> Unrecordable:
    """Traces forward and backward on copies of real tensors, where a read does no harm."""
    modes, host_seed = Modes.current(), torch.get_rng_state()

    def run() -> Unrecordable:
        with (
            xla_random.fork_rng(inputs[0].device),
            modes.reproduced(),
            contextlib.ExitStack() as hooks,
        ):
            return _TrialRun(graph, trial_copies(inputs, inputs)[1], hooks).finish()

    unrecordable = xla_graphs.trace_in_isolation(inputs[0].device, run)
    for _ in range(_REPEATS):
        if not any(unrecordable.values()):
            break
        again = xla_graphs.trace_in_isolation(inputs[0].device, run)
        unrecordable = {node: obstacle for node, obstacle in unrecordable.items() if node in again}
    if any(unrecordable.values()):
        torch.set_rng_state(host_seed)
    return unrecordable


def find_handled(graph: fx.GraphModule, inputs: Sequence[Any]) -> Obstacle | None:
    """An op that runs as usual can raise for its values, and a graph would skip the handler."""
    handled = list(filter(handlers.is_handled, operations(graph)))
    if not handled:
        return None
    suspects = handled  # All of them, unless a trial can tell.
    if inputs and not find_by_inspection(graph):
        with contextlib.suppress(Exception):
            found = find_by_trial(graph, inputs)
            suspects = list(filter(found.get, handled))
    return Obstacle(Reason.HANDLED_ERROR).at(suspects[0]) if suspects else None


def trial_copies(
    values: Sequence[Tensor], examples: Sequence[Any]
) -> tuple[list[Tensor], list[Tensor]]:
    """Copies of `values` that autograd treats like the examples, and the leaves under them."""
    with torch.inference_mode(False):
        pairs = zip(values, examples, strict=True)
        leaves = [x.detach().clone().requires_grad_(like.requires_grad) for x, like in pairs]
        roles = zip(leaves, examples, strict=True)
        copies = [leaf if like.is_leaf else leaf.clone() for leaf, like in roles]
    return leaves, copies


class _TrialRun(fx.Interpreter):
    def __init__(
        self, graph: fx.GraphModule, inputs: list[Tensor], hooks: contextlib.ExitStack
    ) -> None:
        super().__init__(graph, garbage_collect_values=False)
        # A hook that stayed would keep this run's tensors alive, in a cycle through autograd's C++.
        self._hooks = hooks
        self.extra_traceback = False
        self._inputs, self._device = inputs, inputs[0].device
        self._input_of = {storage_id(tensor): i for i, tensor in enumerate(inputs)}
        self._operations = dict.fromkeys(operations(graph))
        self._unrecordable: Unrecordable = {}
        self._written: dict[fx.Node, list[int]] = {}  # Storages.
        self._hooked: set[autograd.Node] = set()
        self._host_work, self._seed = xla_counters.host_work(), 0

    def finish(self) -> Unrecordable:
        before = Modes.current()
        outputs = self.run(*self._inputs, enable_io_processing=False)
        if Modes.current() != before:
            self._unrecordable.update(dict.fromkeys(filter(sets_modes, self._operations)))
        self._find_shared_memory(outputs)
        roots = [x for x in outputs if x.requires_grad]
        if roots and not self._unrecordable:
            self._seed = xla_random.running_seed(self._device)
            wanted = [x for x in self._inputs if x.requires_grad]
            ones = list(map(torch.ones_like, roots))
            torch.autograd.grad(roots, wanted, ones, allow_unused=True)
        return self._unrecordable

    def run_node(self, n: fx.Node) -> Any:
        if n not in self._operations:
            return super().run_node(n)
        operands = _tensors([self.env[x] for x in n.all_input_nodes])
        if xla_marks.is_sharding_op(n.target) and not self._is_computed_here(operands[0]):
            self._unrecordable.setdefault(n)  # The mark would move that tensor's data.
            return operands[0]
        versions = list(map(autograd.version, operands))
        value = super().run_node(n)
        self._check_host_work(n)
        pairs = zip(operands, versions, strict=True)
        written = [tensor for tensor, version in pairs if autograd.version(tensor) != version]
        self._written[n] = list(map(storage_id, written))
        for place in map(self._input_of.get, self._written[n]):
            if place is not None and self._inputs[place].requires_grad:
                self._unrecordable.setdefault(n)  # Only autograd can rewrite an input's history.
        for tensor in (*written, *_tensors(value)):
            for step in autograd.upstream_first(tensor.grad_fn, self._hooked):
                check = functools.partial(self._check_gradient, n)
                self._hooks.enter_context(step.register_hook(check))
        return value

    def _is_computed_here(self, tensor: Tensor) -> bool:
        return storage_id(tensor) not in self._input_of and xla_runtime.is_pending([tensor])

    def _check_host_work(self, node: fx.Node) -> None:
        before, self._host_work = self._host_work, xla_counters.host_work()
        if self._host_work != before:
            self._unrecordable[node] = Obstacle(Reason.CPU_FALLBACK).at(node)

    def _check_gradient(self, node: fx.Node, *_: Any) -> None:
        self._check_host_work(node)
        before, self._seed = self._seed, xla_random.running_seed(self._device)
        if self._seed != before:
            self._unrecordable[node] = Obstacle(Reason.RANDOM_GRADIENT).at(node)

    def _find_shared_memory(self, outputs: Sequence[Tensor]) -> None:
        """Rules out views of inputs or of other results, since a recording gives new tensors."""
        counts = Counter(map(storage_id, outputs))
        shared = {s for s, count in counts.items() if count > 1 or s in self._input_of}
        for node in self._operations if shared else ():
            made = shared & {*map(storage_id, _tensors(self.env[node])), *self._written[node]}
            taken = map(storage_id, _tensors([self.env[x] for x in node.all_input_nodes]))
            if made.intersection(taken):
                self._unrecordable.setdefault(node)
        if shared and not self._unrecordable:
            self._unrecordable = dict.fromkeys(self._operations)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
