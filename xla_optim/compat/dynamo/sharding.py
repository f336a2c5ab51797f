"""torch_xla's `mark_sharding`, and the backward hook of FSDPv2, as ops of the graph."""

import operator
from typing import Any

import torch
from torch import fx
from torch._dynamo import guards
from torch._dynamo import variables as kinds

from xla_optim.compat import xla_marks
from xla_optim.compat.dynamo.breaks import Cause, Refusal
from xla_optim.compat.dynamo.corrections import requires_grad
from xla_optim.compat.dynamo.limits import Modelled


def mark(tx: Any, t: Any, mesh: Any, partition_spec: Any) -> Any:
    mesh = mesh.realize()
    if not (
        isinstance(t, kinds.TensorVariable) and mesh.source and partition_spec.is_python_constant()
    ):
        raise Refusal("a call of mark_sharding", cause=Cause.KEPT_OUT)
    guards.install_guard(mesh.source.make_guard(guards.GuardBuilder.ID_MATCH))
    op = xla_marks.sharding_op(mesh.value, partition_spec.as_python_constant())
    # Later ops read the same node, and find the mark on its tensor.
    proxy = tx.output.create_proxy("call_function", op, (t.as_proxy(),), {})
    proxy.node.meta["example_value"] = t.as_proxy().node.meta["example_value"]
    return _Sharded(t)


class _Sharded(Modelled):
    """What `mark_sharding` returns. Most callers drop it."""

    def __init__(self, tensor: Any, **kwargs: Any) -> None:
        super().__init__("the result of mark_sharding", **kwargs)
        self.tensor = tensor

    def var_getattr(self, tx: Any, name: str) -> Any:
        return self.tensor if name == "global_tensor" else self.refuse()


def backward_hook(tx: Any, module: Any, hooks: Any, pre_hooks: Any) -> Any:
    own = [hook.realize() for hook in hooks.unpack_var_sequence(tx)]
    is_barrier = [
        isinstance(x, kinds.UserFunctionVariable) and xla_marks.is_barrier_hook(x.get_code())
        for x in own
    ]
    if is_barrier != [True] or pre_hooks.unpack_var_sequence(tx):
        raise Refusal("a module's backward hook")
    return _Barrier(module.realize().value)


class _Barrier(Modelled):
    """The hook puts the gradients of a module's inputs and of its weights behind one barrier.

    In the graph, the module's ops read those tensors through one op, whose backward does that.
    """

    _nonvar_fields = {"module", "earlier", "inputs", *Modelled._nonvar_fields}  # noqa: RUF012

    def __init__(self, module: torch.nn.Module, **kwargs: Any) -> None:
        super().__init__("a module's backward hook", **kwargs)
        self.module = module
        self.earlier: set[fx.Node] = set()
        self.inputs: list[fx.Node] = []

    def unpack_var_sequence(self, tx: Any) -> list[Any]:
        return [self]  # Dynamo takes this for the object's truth.

    def call_method(self, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        (given,) = args
        items = given.items if isinstance(given, kinds.TupleVariable) else [given]
        tensors = [x for x in items if isinstance(x, kinds.TensorVariable) and requires_grad(x)]
        if name == "setup_input_hook":
            self.inputs = [tensor.as_proxy().node for tensor in tensors]
            self.earlier = set(tx.output.graph.nodes)
        elif self.inputs and tensors and torch.is_grad_enabled():
            self._tie(tx.output.graph)
        return given

    def _tie(self, graph: fx.Graph) -> None:
        own = dict.fromkeys(
            x for x in graph.nodes if x.op != "placeholder" and x not in self.earlier
        )
        weights = {id(param) for param in self.module.parameters() if param.requires_grad}
        read = [
            node
            for node in graph.find_nodes(op="placeholder")
            if id(node.meta["grapharg"].example) in weights
            and not own.keys().isdisjoint(node.users)
        ]
        tied = list(dict.fromkeys([*read, *self.inputs]))
        if any(node.meta["example_value"]._version for node in read):
            raise Refusal("a backward hook on a module that changes its weights")
        if not own:
            return
        with graph.inserting_before(next(iter(own))):
            call = graph.call_function(xla_marks.tie_gradients, tuple(tied))
            call.meta["example_value"] = tuple(node.meta["example_value"] for node in tied)
            for place, node in enumerate(tied):
                alias = graph.call_function(operator.getitem, (call, place))
                alias.meta["example_value"] = node.meta["example_value"]
                node.replace_all_uses_with(alias, own.__contains__)
