"""Questions about autograd's graph, and about the backward pass that is running."""

import functools
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad

Node: TypeAlias = Any

_private: Any = torch._C

version: Callable[[Tensor], int] = operator.attrgetter("_version")
hooks_of: Callable[[Tensor], Any] = operator.attrgetter("_backward_hooks")  # Or None.
current_pass: Callable[[], int] = _private._current_graph_task_id
keeps_graph: Callable[[], bool] = _private._autograd._get_current_graph_task_keep_graph


def is_partial_pass() -> bool:
    """Whether only some gradients are wanted: by `autograd.grad`, or `backward(inputs=...)`."""
    return not torch.autograd._is_checkpoint_valid()


def after_this_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def direct_apply(function: Any) -> Any:
    """An autograd function's `apply`, without its slow search for functorch's wrappers."""
    return super(torch.autograd.Function, function).apply


def lasting_hooks_of(result: Tensor) -> dict[int, Any]:
    """The dictionary that will hold the result's gradient hooks. It outlives the tensor."""
    hooks: Any = OrderedDict()
    result._backward_hooks = hooks
    result.grad_fn._register_hook_dict(result)  # type: ignore[union-attr]
    return hooks  # type: ignore[no-any-return]


def block_gradient_at(tensor: Tensor) -> Any:
    """Until the handle is removed, a gradient reaches the tensor and goes no further."""
    place = tensor.output_nr

    def block(grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        return (*grads[:place], None, *grads[place + 1 :])

    return tensor.grad_fn.register_prehook(block)  # type: ignore[union-attr]


def is_intercepted() -> bool:
    """Whether something wants to see each operation, or each tensor that autograd saves."""
    saving_hooks = getattr(_private._autograd, "_top_saved_tensors_default_hooks", None)
    return bool(
        _private._len_torch_dispatch_stack()
        or _private._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.is_anomaly_enabled()
        or (saving_hooks and saving_hooks(False))
    )


def saved_tensors(node: Node) -> list[Tensor] | None:
    """What the node has saved. None for an in-place op on a view, whose node hides that."""
    if node.name().endswith("CopySlices"):
        return None
    saved = (getattr(node, name) for name in _saved_names(node.__class__))
    return [
        x for each in saved for x in (each if isinstance(each, tuple) else [each]) if x is not None
    ]


@functools.lru_cache(maxsize=1024)
def _saved_names(kind: type) -> list[str]:
    if issubclass(kind, torch.autograd.function.BackwardCFunction):
        return ["saved_tensors"]
    return [name.removeprefix("_raw") for name in dir(kind) if name.startswith("_raw_saved_")]


def upstream_first(root: Node, seen: set[Node]) -> Iterator[Node]:
    """The nodes that `root` reaches and `seen` lacks, each after those it sends gradients to."""
    stack = [(root, False)]
    while stack:
        node, is_expanded = stack.pop()
        if is_expanded:
            yield node
        elif node is not None and node not in seen:
            seen.add(node)
            stack += [(node, True), *((earlier, False) for earlier, _ in node.next_functions)]
