"""Overwrites XLA tensors under their functional wrappers, without tracing an op for each."""

import functools
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor

from xla_optim.compat.tensors import storage_id
from xla_optim.compat.xla_runtime import (
    bindings,
    bindings_read_stale_views,
    current,
    is_functional,
    launch_if_pending,
    rebuild_if_stale,
)

_FUNCTIONALIZE = torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize)
_HOLDERS_WITHOUT_VIEWS = 1  # Of a storage.


class ParamList:
    """XLA parameters, with the cheapest ways to check and to overwrite many of them.

    New values go into the XLA tensors under the functional wrappers, which so keep their ids and
    shardings and donate their buffers. Committing the update to a wrapper is what lets its views
    see it, and costs more than the copy. It can be left out while no view exists, if the XLA
    tensor is also the base that later views will be made from.
    """

    def __init__(self, params: list[Tensor]) -> None:
        self.params = params
        self._all_wrapped = all(map(is_functional, params))
        self._forms = self._read_forms()
        # The XLA tensors known to be such bases. Weak: a live one would be a graph output.
        self._bases: list[object] = [None] * len(params)
        self.addresses = list(map(storage_id, params))

    def unchanged(self) -> bool:
        """Whether shapes, dtypes and storages are as they were. Reading a shape is slow on XLA."""
        return all(self._are_known_bases(self._bare())) or self._read_forms() == self._forms

    def overwrite(self, values: list[Tensor]) -> None:
        bare = self._bare()
        torch._foreach_copy_(bare, values)
        known = list(self._are_known_bases(bare))
        # The addresses are those that `unchanged` has just seen.
        holders = list(map(torch._C._storage_Use_Count, self.addresses))
        if not all(known) or max(holders) > _HOLDERS_WITHOUT_VIEWS:
            self._commit(
                {
                    index: param
                    for index, param in enumerate(self.params)
                    if (not known[index] or holders[index] > _HOLDERS_WITHOUT_VIEWS)
                    and is_functional(param)
                }
            )
        torch.autograd.graph.increment_version(self.params)

    def _commit(self, params: dict[int, Tensor]) -> None:
        # Rebuilding a tensor from its base drops what is not committed, so commit all first.
        tensor_id = bindings()._xla_get_tensor_id
        written = list(map(tensor_id, params.values()))
        for param in params.values():
            torch._functionalize_commit_update(param)
        for (index, param), old_id in zip(params.items(), written, strict=True):
            rebuild_if_stale(param)  # A slice of a base comes out of this with a new id.
            is_base = tensor_id(param) == old_id
            self._bases[index] = (
                weakref.ref(torch._from_functional_tensor(param)) if is_base else None
            )

    def _bare(self) -> list[Tensor]:
        if self._all_wrapped:
            return list(map(torch._from_functional_tensor, self.params))
        return [torch._from_functional_tensor(p) if is_functional(p) else p for p in self.params]

    def _are_known_bases(self, bare: list[Tensor]) -> Iterator[bool]:
        return map(operator.is_, map(weakref.ref, bare), self._bases)

    def _read_forms(self) -> list[object]:
        return [(p.shape, p.dtype, storage_id(p)) for p in self.params]


def without_wrappers() -> Any:
    """A context in which results are bare XLA tensors, which cost half as much."""
    return torch._C._ExcludeDispatchKeyGuard(_FUNCTIONALIZE)


# An ordinary tensor with the value of a bare one.
wrap: Callable[[Tensor], Tensor] = torch._to_functional_tensor


def record(name: str, computation: Any, inputs: list[Tensor]) -> list[Tensor]:
    """Record one IR node, whose results `commit` stores.

    The computation takes its inputs last to first. torch_xla numbers a node's operands backwards,
    and XLA pairs donated inputs with outputs in order, so any other order copies every tensor.
    """
    inputs = current(inputs)
    with without_wrappers():
        return list(bindings()._xla_user_computation(name, inputs[::-1], computation))


def commit(params: ParamList | None, state: list[Tensor], results: list[Tensor]) -> None:
    """The results take over the buffers of `params` and `state`. It is safe to repeat."""
    count = len(results) - len(state)
    with without_wrappers(), torch._C._AutoDispatchBelowADInplaceOrView():
        if params is not None:
            params.overwrite(results[:count])
        _replace(state, results[count:])


def replace_temporaries(targets: list[Tensor], results: list[Tensor]) -> None:
    """An in-place write for tensors such as gradients, whose buffers are not worth donating."""
    with without_wrappers(), torch._C._AutoDispatchBelowADInplaceOrView():
        torch._foreach_copy_(list(map(torch._from_functional_tensor, targets)), results)
        for target in targets:
            torch._functionalize_commit_update(target)
    torch.autograd.graph.increment_version(targets)


def was_written(tensor: Tensor) -> bool:
    """Whether an in-place op has changed its memory, through whichever view."""
    private: Any = torch
    return bool(private._functionalize_has_data_mutation(tensor))


def _replace(targets: list[Tensor], results: list[Tensor]) -> None:
    """Gives each target a new id. A graph's outputs are ordered by id, and state is made after
    the first loss but before the second, so keeping its ids would cost a second compile.
    """
    donate_buffer = torch.ops.aten._propagate_xla_data.default._op
    for target, result in zip(targets, results, strict=True):
        if is_functional(target):
            donate_buffer(torch._from_functional_tensor(target), result)
            torch._functionalize_replace(target, result)
            torch._functionalize_commit_update(target)
        else:
            target.copy_(result)


# An outdated view is rebuilt from its base before any use, so what it holds meanwhile is free.
park: Callable[[Tensor, Tensor], None] = torch._functionalize_replace
outdate_views: Callable[[Tensor], None] = torch._functionalize_commit_update


def replay_view(view: Tensor, base: Tensor) -> Tensor:
    """Takes of `base` what `view` takes of its own base. XLA tensors have no strides to tell."""
    private: Any = torch
    if hasattr(private, "_functionalize_apply_view_metas"):  # Up to torch 2.8.
        replayed = private._functionalize_apply_view_metas(view, base)
    else:
        metas = private._C._functionalization
        replayed = metas.apply_view_meta_sequence(base, metas.get_view_meta_sequence(view))
    return cast(Tensor, replayed)


_update_targets: list[weakref.ref[set[int]]] = []


def keep_whole(addresses: set[int]) -> None:
    """While this set lives, a sync of only some tensors in these storages syncs everything.

    torch.compile's bridge and `xm.save` sync the parameters alone, and donate their buffers. The
    state is a result of the same node, which would later run again on the deleted buffers.
    """
    _widen_partial_syncs()
    _update_targets[:] = [*(ref for ref in _update_targets if ref()), weakref.ref(addresses)]


@functools.cache
def _widen_partial_syncs() -> None:
    sync_some = bindings()._xla_sync_multi

    def sync_enough(tensors: list[Tensor], *args: Any, **kwargs: Any) -> None:
        if kwargs.get("sync_xla_data", True):
            known = [addresses for ref in _update_targets if (addresses := ref())]
            results = [
                tensor
                for tensor in tensors
                if any(storage_id(tensor) in addresses for addresses in known)
            ]
            # A view is pending whenever it is out of date, so its base is asked.
            launch_if_pending([x if x._base is None else x._base for x in results])
        sync_some(tensors, *args, **kwargs)

    bindings()._xla_sync_multi = sync_enough


@functools.cache
def refresh_views_for_saving() -> None:
    """torch_xla 2.5 saves a view without bringing it up to date, and so would save a stand-in."""
    if not bindings_read_stale_views():
        return
    sync_some, read = bindings()._xla_sync_multi, bindings()._xla_get_cpu_tensors

    def sync_current(tensors: list[Tensor], *args: Any, **kwargs: Any) -> None:
        sync_some(current(tensors), *args, **kwargs)

    bindings()._xla_sync_multi = sync_current
    bindings()._xla_get_cpu_tensors = lambda tensors: read(current(tensors))
