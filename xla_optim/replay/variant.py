"""One recorded graph of a captured function: when it is valid, and how to launch it again."""

import itertools
import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_unflatten

from xla_optim.backends.batch import Step
from xla_optim.compat import spmd, xla_graphs, xla_runtime, xla_writes
from xla_optim.compat.tensors import storage_id
from xla_optim.engine.stepper import intercepted
from xla_optim.optimizer import Optimizer
from xla_optim.replay.holders import Holder
from xla_optim.replay.steps import RecordedStep

NOT_RUN: Any = object()
# A variant is traced again on its 2nd, 4th, 8th call and so on, and from here on at this interval.
LONGEST_INTERVAL = 512

_KINDS = ("step", "argument", "tensor", "grad", "constant", "seed")
_grad_of, _is_training = operator.attrgetter("grad"), operator.attrgetter("training")
_requires_grad, _form = operator.attrgetter("requires_grad"), operator.attrgetter("shape", "dtype")
_TABLES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")


class Source(NamedTuple):
    """Where one of the graph's inputs comes from."""

    kind: str
    origin: Any


class Writes(NamedTuple):
    others: list[Tensor]  # Changed in place, as buffers are.
    accumulated: list[Tensor]  # Their gradients are changed in place,
    regraded: list[Tensor]  # replaced,
    cleared: list[Tensor]  # or set to None.
    args: list[int]


class Graph(NamedTuple):
    """A traced call's, while it is pending."""

    outputs: tuple[Tensor, ...]
    donated: tuple[Tensor, ...]

    def hash(self, *, and_compile: bool) -> bytes:
        return xla_graphs.graph_hash(self.outputs, self.donated, and_compile=and_compile)


class Variant:
    def __init__(
        self,
        *,
        key: object,
        device: torch.device,
        graph: bytes,
        sources: list[Source],
        places: list[int],
        steps: list[RecordedStep],
        writes: Writes,
        returned: list[Source],
        existing: list[Tensor],
        args: list[Tensor],
        tree: TreeSpec,
        modules: list[nn.Module],
        leaves: list[tuple[Tensor, bool]],
    ) -> None:
        """`places` has the output for each of: what the steps write, `writes`, and the results."""
        self.key, self.is_from_first_call = key, False
        self._device, self._graph, self._places, self._steps = device, graph, places, steps
        self._writes, self._returned, self._tree = writes, returned, tree
        self._calls, self._begun, self._compiled = 1, list[Step](), graph
        self._kinds = [source.kind for source in sources]
        by_kind = {kind: [x.origin for x in sources if x.kind == kind] for kind in _KINDS}
        self._step_places, self._arg_places = by_kind["step"], by_kind["argument"]
        self._graded, self._constants = by_kind["grad"], by_kind["constant"]
        self._uses_seed = bool(by_kind["seed"])
        by_place = sorted(range(len(sources)), key=lambda i: _KINDS.index(self._kinds[i]))
        self._input_order = sorted(range(len(sources)), key=by_place.__getitem__)

        # Weakly, so that a global tensor which the program has replaced is noticed.
        self._tensors = list(map(weakref.ref, by_kind["tensor"]))
        stepped = {id(param) for step in steps for param in step.owned()}
        self.holders: list[Holder] = []
        self._storages = set(map(storage_id, [*by_kind["tensor"], *writes.others]))
        self._existing = {id(tensor): tensor for tensor in existing}
        # Until it has been traced with another, an argument may also be known by a global name.
        self._always_given = dict(enumerate(args))
        self._unchecked = [id(x) not in stepped for x in by_kind["tensor"]]
        self._writer = xla_writes.ParamList(writes.others) if writes.others else None
        self._modules = modules
        self._tables = [getattr(module, name) for module in modules for name in _TABLES]
        self._members = self._contents()
        self._leaves = [leaf for leaf, _ in leaves if leaf.requires_grad or id(leaf) in stepped]
        self._had_grads = [had for leaf, had in leaves if leaf.requires_grad or id(leaf) in stepped]
        self._expected = self._describe(by_kind["tensor"])

    def is_alive(self) -> bool:
        return all(step.is_alive() for step in self._steps)

    def fits(self, args: list[Tensor]) -> bool:
        """Checks all that can be seen from outside the function."""
        if not self._storages.isdisjoint(map(storage_id, args)):
            return False
        tensors: list[Any] = list(map(weakref.ref.__call__, self._tensors))
        grads = map(operator.is_not, map(_grad_of, self._leaves), itertools.repeat(None))
        if (
            any(map(operator.is_, tensors, itertools.repeat(None)))
            or list(grads) != self._had_grads
        ):
            return False
        if not all(holder.is_unchanged() for holder in self.holders):
            return False
        members = self._contents()
        if len(members) != len(self._members) or any(map(operator.is_not, members, self._members)):
            return False
        if self._describe(tensors) != self._expected or (
            self._writer and not self._writer.unchanged()
        ):
            return False
        begun = [step.begin() for step in self._steps]
        self._begun = [step for step in begun if step is not None]
        return len(self._begun) == len(begun)

    def is_due(self, args: list[Tensor]) -> bool:
        """Whether this call is one of those that are traced, to see what `fits` cannot."""
        self._calls += 1
        is_due = self._calls & (self._calls - 1) == 0 or self._calls % LONGEST_INTERVAL == 0
        is_due |= not all(_is_same(x, args[place]) for place, x in self._always_given.items())
        self._begun = [] if is_due else self._begun
        return is_due

    def confirm(self, earlier: "Variant", graph: Graph) -> None:
        """Two traces agree. It compiles the graph unless torch_xla still has it."""
        self._calls, given = earlier._calls, self._always_given
        self._always_given = {
            i: x for i, x in earlier._always_given.items() if _is_same(x, given[i])
        }
        # Under SPMD, asking for shardings has changed the hash since it was first taken.
        self._compiled = graph.hash(and_compile=True)

    def difference(self, other: "Variant") -> str | None:
        if self._returned != other._returned or self._tree != other._tree:
            return "a Python value or a lasting tensor in its result changed"
        if self._kinds == other._kinds:
            for old, new in zip(self._constants, other._constants, strict=True):
                if len(set(xla_graphs.buffers([old, new]))) == 1:
                    continue
                a, b = xla_runtime.download([old, new])
                if _form(a) != _form(b) or not ((a == b) | ((a != a) & (b != b))).all():
                    if a.ndim or b.ndim:
                        return f"a tensor of shape {tuple(b.shape)} that it uploads changed"
                    return f"a number changed from {a.item():g} to {b.item():g}"
        if (self._graph, self._kinds, self._places) != (other._graph, other._kinds, other._places):
            return "its operations or their constants changed"
        pairs = zip(self._tensors, other._tensors, strict=True)
        if any(a() is not b() for a, b in pairs) or self._arg_places != other._arg_places:
            return "the tensors that it reads changed"
        return None

    def replay(self, args: list[Tensor]) -> Any:
        """Goes through each optimizer's own `step()`, so that hooks and schedulers see it."""
        result, waiting = [NOT_RUN], list(self._steps)

        def go_on() -> None:
            if waiting:
                waiting[0].optimizer.step()
            else:
                result[0] = self._launch(args)

        def in_place_of_update(optimizer: Optimizer, update: Callable[..., Any]) -> Any:
            if not waiting or optimizer is not waiting[0].optimizer:
                return update(None)  # A hook's own optimizer.
            waiting.pop(0)
            go_on()
            return []

        with intercepted(in_place_of_update):
            go_on()
        self._begun = []
        return result[0]

    def _launch(self, args: list[Tensor]) -> Any:
        begun, from_steps = self._begun, list[Tensor]()
        for recorded, step in zip(self._steps, begun, strict=True):
            if (own := recorded.inputs(step)) is None:
                return NOT_RUN
            from_steps += own
        gathered = [
            *map(from_steps.__getitem__, self._step_places),
            *map(args.__getitem__, self._arg_places),
            *map(weakref.ref.__call__, self._tensors),
            *map(_grad_of, self._graded),
            *self._constants,
            *([xla_graphs.seed_tensor(self._device)] if self._uses_seed else []),
        ]
        inputs: list[Any] = list(map(gathered.__getitem__, self._input_order))
        outputs = xla_graphs.launch(self._compiled, inputs)
        if outputs is None:
            return NOT_RUN
        try:
            return self._commit(outputs, args, begun)
        except KeyboardInterrupt:  # The old buffers are gone.
            self._commit(outputs, args, begun)
            raise

    def _commit(self, outputs: list[Tensor], args: list[Tensor], begun: list[Step]) -> Any:
        results, writes, wrap = (
            map(outputs.__getitem__, self._places),
            self._writes,
            xla_writes.wrap,
        )
        for recorded, step in zip(self._steps, begun, strict=True):
            recorded.commit(step, results, wrap)
        in_place = len(writes.others) + len(writes.accumulated)
        grads: list[Any] = list(map(_grad_of, writes.accumulated))
        xla_writes.commit(self._writer, grads, list(itertools.islice(results, in_place)))
        for leaf in writes.regraded:
            leaf.grad = wrap(next(results))
        for leaf in writes.cleared:
            leaf.grad = None
        with torch.no_grad():
            for place in writes.args:
                args[place].copy_(wrap(next(results)))
        if self._uses_seed:
            xla_graphs.use_seed(self._device)
        find: dict[str, Callable[[Any], Any]] = {
            "output": lambda _: wrap(next(results)),
            "constant": lambda value: value,
            "argument": args.__getitem__,
            "tensor": self._existing.__getitem__,
        }
        returned = [find[kind](origin) for kind, origin in self._returned]
        return tree_unflatten(returned, self._tree)

    def _contents(self) -> list[Any]:
        return list(itertools.chain.from_iterable(map(dict.values, self._tables)))

    def _describe(self, tensors: list[Tensor]) -> list[object]:
        return [
            list(map(_is_training, self._modules)),
            list(map(_requires_grad, tensors)),
            list(map(_form, itertools.compress(tensors, self._unchecked))),
            spmd.is_on() and xla_graphs.shardings(tensors),
        ]


def _is_same(a: Tensor, b: Tensor) -> bool:
    """Or a detached alias."""
    return a is b or (a._base is b._base is None and storage_id(a) == storage_id(b))
