"""Questions about autograd's graph, and about the backward pass that is running."""

import contextlib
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


def _key_set(*names: str) -> Any:
    keys = (_private.DispatchKeySet(_private._dispatch_key_parse(name)) for name in names)
    return functools.reduce(operator.or_, keys)


_AUTOGRAD_KEYS = _key_set("ADInplaceOrView", "AutogradOther", "AutogradXLA", "AutogradNestedTensor")
# torch switches this key for itself, and XLA tensors have no names. Recent releases lack it.
_NAMES = _key_set("Named" if hasattr(Tensor, "refine_names") else "Undefined")
_VMAP_MODE = _key_set("VmapMode", "FuncTorchVmapMode")

version: Callable[[Tensor], int] = operator.attrgetter("_version")
current_pass: Callable[[], int] = _private._current_graph_task_id
current_node: Callable[[], Node] = _private._current_autograd_node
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
    return bool(
        _private._len_torch_dispatch_stack()
        or _private._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.is_anomaly_enabled()
        or _has_saving_hooks()
    )


def _has_saving_hooks() -> bool:
    hooks = _private._autograd
    if hasattr(hooks, "_top_saved_tensors_default_hooks"):  # From torch 2.8.
        return bool(hooks._top_saved_tensors_default_hooks(False))
    if not hooks._saved_tensors_hooks_is_enabled():
        return False
    try:
        hooks._saved_tensors_hooks_disable("in use")  # It refuses while there are any.
    except RuntimeError:
        return True
    finally:
        hooks._saved_tensors_hooks_enable()
    return False


def dispatch_keys() -> str:
    """The keys that this thread adds to every op, and those that it removes."""
    added = _private._dispatch_tls_local_include_set()
    removed = _private._dispatch_tls_local_exclude_set() - _NAMES
    if not torch.is_grad_enabled():  # Inference mode then computes the same as `no_grad`.
        added, removed = added - _AUTOGRAD_KEYS, removed - _AUTOGRAD_KEYS
    return f"{added} {removed}"


@contextlib.contextmanager
def outside_vmap() -> Iterator[None]:
    """A backward pass with batched gradients runs under vmap, which refuses random ops."""
    with _private._DisableFuncTorch(), _private._ExcludeDispatchKeyGuard(_VMAP_MODE):
        yield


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
