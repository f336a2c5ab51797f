"""Finds the operations of a graph that cannot be part of a recording."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from xla_optim.capturing.modes import Modes
from xla_optim.capturing.obstacles import Obstacle
from xla_optim.compat import autograd, dynamo, xla_graphs, xla_random
from xla_optim.compat.tensors import storage_id

# An operation with no obstacle is one that nobody expects to be recorded, such as a view.
Unfit: TypeAlias = dict[fx.Node, Obstacle | None]

_OFF_DEVICE = Obstacle(
    "it uses a tensor that is not on the XLA device",
    "Make that tensor on the device, or move it there before the call.",
)
_CUSTOM_OP = Obstacle(
    "it calls a custom or collective op, which may have effects of its own",
    "Call it outside the captured code.",
)
_DYNAMIC = Obstacle("it has a dynamic shape", "Leave out torch._dynamo.mark_dynamic.")
_FALLBACK = Obstacle(
    "the op, or its gradient, needs the CPU or reads a value from the device",
    "Build it from ops that torch_xla lowers.",
)
# These change the tensor object, and not its values.
_IN_PLACE_VIEWS = frozenset(
    [
        "as_strided_",
        "detach_",
        "requires_grad_",
        "resize_",
        "resize_as_",
        "set_",
        "squeeze_",
        "swapaxes_",
        "swapdims_",
        "t_",
        "transpose_",
        "unsqueeze_",
    ]
)


def operations(graph: fx.GraphModule) -> list[fx.Node]:
    nodes = graph.graph.nodes
    return [x for x in nodes if x.op not in ("placeholder", "output") and not is_subgraph(x)]


def is_subgraph(node: fx.Node) -> bool:
    """The body of a custom autograd function, for example."""
    return node.op == "get_attr" and not _tensors(dynamo.example_of(node))


def is_tuple(node: Any) -> bool:
    return isinstance(node, fx.Node) and not isinstance(dynamo.example_of(node), Tensor)


def sets_modes(node: fx.Node) -> bool:
    """Entering or leaving `no_grad` or `autocast` is an operation that touches no tensor."""
    return not _tensors([dynamo.example_of(x) for x in (node, *node.all_input_nodes)])


def input_forms(graph: fx.GraphModule) -> tuple[object, ...]:
    examples = [dynamo.example_of(x) for x in graph.graph.nodes if x.op == "placeholder"]
    return tuple((str(x.shape), x.dtype, x.device, x.requires_grad) for x in _tensors(examples))


def by_kind(graph: fx.GraphModule) -> Unfit:
    """What shows from Dynamo's own trace, with nothing run."""
    unfit: Unfit = {}
    for node in operations(graph):
        values = tree_leaves([dynamo.example_of(x) for x in (node, *node.all_input_nodes)])
        tensors = _tensors(values)
        on_xla = [x for x in tensors if x.device.type == "xla"]
        name = getattr(node.target, "__name__", node.target)
        if any(isinstance(x, torch.SymInt) for x in [*values, *_sizes(tensors)]):
            unfit[node] = _DYNAMIC.at(node)
        elif len({x.device for x in tensors}) > 1:
            unfit[node] = _OFF_DEVICE.at(node)
        elif _is_custom_op(node.target):
            unfit[node] = _CUSTOM_OP.at(node) if on_xla else None
        elif (
            (tensors and not on_xla)
            or node.op in ("get_attr", "call_module")
            or name in _IN_PLACE_VIEWS
            or "sharding" in str(name)
            or "buffer_donor" in str(name)
        ):
            unfit[node] = None
    return unfit


def _is_custom_op(target: Any) -> bool:
    """torch_xla's own ops, such as its attention kernels, are pure."""
    if not isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return False
    return str(target).partition(".")[0] not in ("aten", "prims", "xla")


class Trial(NamedTuple):
    unfit: Unfit
    # For each output, the inputs that were used before its last use, as the bits of a number.
    may_depend_on: list[int]


def by_trial(graph: fx.GraphModule, inputs: Sequence[Tensor]) -> Trial:
    """Traces forward and backward on copies of real tensors, where a read does no harm."""
    host_seed = torch.get_rng_state()
    trial = _try(graph, inputs)
    if any(trial.unfit.values()):
        # The counters are the whole process's, so another thread may have moved them.
        again = _try(graph, inputs).unfit
        trial = trial._replace(unfit={x: why for x, why in trial.unfit.items() if x in again})
    if any(trial.unfit.values()):
        torch.set_rng_state(host_seed)
    return trial


def _try(graph: fx.GraphModule, inputs: Sequence[Tensor]) -> Trial:
    def run() -> Trial:
        with xla_random.borrowed(inputs[0].device), Modes.current().applied():
            return _TrialRun(graph, stand_ins(inputs, inputs)[1]).finish()

    return xla_graphs.trace_in_isolation(inputs[0].device, run)


def stand_ins(
    values: Sequence[Tensor], examples: Sequence[Any]
) -> tuple[list[Tensor], list[Tensor]]:
    """Copies of `values` that autograd treats like the examples, and the leaves under them."""
    with torch.inference_mode(False):
        pairs = list(zip(values, examples, strict=True))
        leaves = [x.detach().clone().requires_grad_(like.requires_grad) for x, like in pairs]
        copies = [
            x if like.is_leaf else x.clone() for x, (_, like) in zip(leaves, pairs, strict=True)
        ]
    return leaves, copies


class _TrialRun(fx.Interpreter):
    def __init__(self, graph: fx.GraphModule, inputs: list[Tensor]) -> None:
        super().__init__(graph, garbage_collect_values=False)
        self.extra_traceback = False
        self._inputs, self._device = inputs, inputs[0].device
        self._input_of = {storage_id(tensor): i for i, tensor in enumerate(inputs)}
        self._operations = operations(graph)
        self._unfit: Unfit = {}
        self._hooked: set[autograd.Node] = set()
        self._host_work, self._seed = xla_graphs.host_work(), 0
        self._used = 0
        self._used_before: dict[int, int] = {}  # By storage.

    def finish(self) -> Trial:
        before = Modes.current()
        outputs = self.run(*self._inputs, enable_io_processing=False)
        if Modes.current() != before:
            self._unfit.update(dict.fromkeys(filter(sets_modes, self._operations)))
        self._find_shared_memory(outputs)
        roots = [x for x in outputs if x.requires_grad]
        if roots and not self._unfit:
            self._seed = xla_random.running_seed(self._device)
            wanted = [x for x in self._inputs if x.requires_grad]
            ones = list(map(torch.ones_like, roots))
            torch.autograd.grad(roots, wanted, ones, allow_unused=True)
        return Trial(self._unfit, [self._used_before[storage_id(x)] for x in outputs])

    def run_node(self, n: fx.Node) -> Any:
        if n.op in ("placeholder", "output"):
            return super().run_node(n)
        operands = _tensors([self.env[x] for x in n.all_input_nodes])
        touched = [self._input_of[s] for s in map(storage_id, operands) if s in self._input_of]
        versions = [autograd.version(self._inputs[i]) for i in touched]
        value = super().run_node(n)
        self._check_host_work(n)
        for i, old in zip(touched, versions, strict=True):
            self._used |= 1 << i
            if self._inputs[i].requires_grad and autograd.version(self._inputs[i]) != old:
                self._unfit.setdefault(n)  # Only autograd itself can rewrite an input's history.
        for tensor in (*operands, *_tensors(value)):
            self._used_before[storage_id(tensor)] = self._used
            for step in autograd.upstream_first(tensor.grad_fn, self._hooked):
                step.register_hook(functools.partial(self._check_gradient, n))
        return value

    def _check_host_work(self, node: fx.Node) -> None:
        before, self._host_work = self._host_work, xla_graphs.host_work()
        if self._host_work != before:
            self._unfit[node] = _FALLBACK.at(node)

    def _check_gradient(self, node: fx.Node, *_: Any) -> None:
        self._check_host_work(node)
        before, self._seed = self._seed, xla_random.running_seed(self._device)
        if self._seed != before:
            cause = "its gradient draws random numbers"
            self._unfit[node] = Obstacle(cause, "Draw them in the forward pass.").at(node)

    def _find_shared_memory(self, outputs: Sequence[Tensor]) -> None:
        """A node's results are new tensors. So views of inputs, or of each other, stay out."""
        counts = Counter(map(storage_id, outputs))
        shared = {s for s, count in counts.items() if count > 1 or s in self._input_of}
        for node in self._operations if shared else ():
            made = set(map(storage_id, _tensors(self.env[node]))) & shared
            taken = map(storage_id, _tensors([self.env[x] for x in node.all_input_nodes]))
            if made.intersection(taken):
                self._unfit.setdefault(node)
        if shared and not self._unfit:
            self._unfit = dict.fromkeys(self._operations)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _sizes(tensors: list[Tensor]) -> list[Any]:
    return [size for tensor in tensors for size in tensor.shape]
