"""Overwrites XLA tensors under their functional wrappers, without tracing an op for each."""

import contextlib
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor

from xla_optim import patches
from xla_optim.compat.tensors import call_each, storage_id
from xla_optim.compat.xla_runtime import (
    bindings,
    bindings_read_stale_views,
    is_functional,
    launch_if_pending,
    rebuild_if_stale,
    unwrap,
    up_to_date,
)
from xla_optim.patches import Patch

_FUNCTIONALIZE = torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize)
_private: Any = torch
_form = operator.attrgetter("shape", "dtype", "is_xla")
_donate_buffer = _private._propagate_xla_data

# An ordinary tensor with the value of a bare one.
wrap: Callable[[Tensor], Tensor] = torch._to_functional_tensor
# Puts another bare tensor into a wrapper, and tells none of its views.
set_bare_tensor: Callable[[Tensor, Tensor], None] = torch._functionalize_replace
# Marks all views of a wrapper as stale, so that each is rebuilt from its value before any use.
commit_to_views: Callable[[Tensor], None] = torch._functionalize_commit_update


class _Writer:
    """Checks and overwrites one list of XLA tensors, step after step. It keeps none of them alive.

    Each tensor is a functional wrapper around a bare XLA tensor. Any edit, reshape or assignment
    to `.data` gives the wrapper another bare tensor, so finding the same one proves that nothing
    has changed. A write to the bare tensor must be committed to the wrapper before views can see
    it. That is slow, and needless if no view exists and later views will be made from this very
    bare tensor, which is then called a base.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        self.addresses = list(map(storage_id, tensors))
        self._all_wrapped = all(map(is_functional, tensors))
        self._forms = list(map(_form, tensors))
        # The references are weak, because a tensor that is alive and pending is a graph output.
        self._bases: list[object] = [None] * len(tensors)

    def fits(self, tensors: list[Tensor]) -> bool:
        """Whether they have the same storages, shapes and dtypes. Reading a shape is slow."""
        return all(self._are_bases(self._unwrap(tensors))) or (
            list(map(storage_id, tensors)) == self.addresses
            and list(map(_form, tensors)) == self._forms
        )

    def _unwrap(self, tensors: list[Tensor]) -> list[Tensor]:
        if self._all_wrapped:
            return list(map(unwrap, tensors))
        return [unwrap(tensor) if is_functional(tensor) else tensor for tensor in tensors]

    def _are_bases(self, bare: list[Tensor]) -> Iterator[bool]:
        return map(operator.is_, map(weakref.ref, bare), self._bases)

    def _have_views(self) -> Iterator[bool]:
        """The addresses are valid only while the tensors that passed `fits` are alive."""
        holders = map(torch._C._storage_Use_Count, self.addresses)
        return map(operator.gt, holders, itertools.repeat(1))


class ParamWriter(_Writer):
    """Copies into the bare tensors, which keep their ids and shardings and donate their buffers."""

    def write(self, params: list[Tensor], values: list[Tensor]) -> None:
        with _below_wrappers_and_autograd():
            bare = self._unwrap(params)
            torch._foreach_copy_(bare, values)
            has_no_views = map(operator.not_, self._have_views())
            is_done = list(map(operator.and_, self._are_bases(bare), has_no_views))
            if not all(is_done):
                self._commit(
                    {i: x for i, x in enumerate(params) if not is_done[i] and is_functional(x)}
                )
        torch.autograd.graph.increment_version(params)

    def _commit(self, params: dict[int, Tensor]) -> None:
        # Rebuilding a tensor from its base drops what is not committed, so commit all first.
        tensor_id = bindings()._xla_get_tensor_id
        written = list(map(tensor_id, params.values()))
        call_each(commit_to_views, params.values())
        for (index, param), old_id in zip(params.items(), written, strict=True):
            rebuild_if_stale(param)  # A slice of a base comes out of this with a new id.
            self._bases[index] = weakref.ref(unwrap(param)) if tensor_id(param) == old_id else None


class StateWriter(_Writer):
    """Gives each tensor its value's id, and donates its buffer to that value.

    A graph's outputs are ordered by id. State is made after the first loss but before the second,
    so state that kept its ids would cost a second compile.
    """

    def write(self, state: list[Tensor], values: list[Tensor]) -> None:
        """The state must have been an input of `record` since the last write.

        That rebuilds each view from its base, so a bare tensor that has survived it is a base.
        """
        bare = self._unwrap(state)
        if not all(self._are_bases(bare)):
            replace(state, values)
            self._bases = list(map(weakref.ref, values))
            return
        with _below_wrappers_and_autograd():
            call_each(_donate_buffer, bare, values)
            call_each(bindings()._replace_xla_tensor, bare, values)
            call_each(commit_to_views, itertools.compress(state, self._have_views()))


def without_wrappers() -> Any:
    """A context in which results are bare XLA tensors, which cost half as much."""
    return torch._C._ExcludeDispatchKeyGuard(_FUNCTIONALIZE)


@contextlib.contextmanager
def _below_wrappers_and_autograd() -> Iterator[None]:
    with without_wrappers(), torch._C._AutoDispatchBelowADInplaceOrView():
        yield


def record(name: str, computation: Any, inputs: list[Tensor]) -> list[Tensor]:
    """Record one IR node, and return its results as bare tensors.

    The computation takes its inputs last to first. torch_xla numbers a node's operands backwards,
    and XLA pairs donated inputs with outputs in order, so any other order copies every tensor.
    """
    inputs = up_to_date(inputs)
    with without_wrappers():
        return list(bindings()._xla_user_computation(name, inputs[::-1], computation))


def replace(targets: list[Tensor], values: list[Tensor]) -> None:
    """An in-place write that donates each target's buffer to its value. It is safe to repeat."""
    with _below_wrappers_and_autograd():
        for target, value in zip(targets, values, strict=True):
            if is_functional(target):
                _donate_buffer(unwrap(target), value)
                set_bare_tensor(target, value)
                commit_to_views(target)
            else:
                target.copy_(value)


def replace_temporaries(targets: list[Tensor], values: list[Tensor]) -> None:
    """An in-place write for tensors such as gradients, whose buffers are not worth donating."""
    with _below_wrappers_and_autograd():
        torch._foreach_copy_(list(map(unwrap, targets)), values)
        call_each(commit_to_views, targets)
    torch.autograd.graph.increment_version(targets)


def was_written(tensor: Tensor) -> bool:
    """Whether an in-place op has changed its memory, through whichever view."""
    return bool(_private._functionalize_has_data_mutation(tensor))


def replay_view(view: Tensor, base: Tensor) -> Tensor:
    """Applies to `base` the view ops that made `view`. XLA tensors have no strides to go by."""
    if hasattr(_private, "_functionalize_apply_view_metas"):  # Up to torch 2.8.
        replayed = _private._functionalize_apply_view_metas(view, base)
    else:
        metas = _private._C._functionalization
        replayed = metas.apply_view_meta_sequence(base, metas.get_view_meta_sequence(view))
    return cast(Tensor, replayed)


_update_targets: list[weakref.ref[set[int]]] = []


def sync_together(addresses: set[int]) -> None:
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

    patches.apply(Patch.PARTIAL_SYNCS, bindings(), "_xla_sync_multi", sync_enough)


@functools.cache
def refresh_views_for_saving() -> None:
    """torch_xla 2.5 saves a view without bringing it up to date, and so would save a stand-in."""
    if not bindings_read_stale_views():
        return
    sync_some, read = bindings()._xla_sync_multi, bindings()._xla_get_cpu_tensors

    def sync_up_to_date(tensors: list[Tensor], *args: Any, **kwargs: Any) -> None:
        sync_some(up_to_date(tensors), *args, **kwargs)

    patches.apply(Patch.STALE_VIEWS, bindings(), "_xla_sync_multi", sync_up_to_date)
    patches.apply(
        Patch.STALE_VIEWS, bindings(), "_xla_get_cpu_tensors", lambda x: read(up_to_date(x))
    )
