"""The only module that touches torch_xla's private API or tells its versions apart.

torch_xla is imported on first use, so importing this module starts nothing.
"""

import contextlib
import functools
import importlib.metadata
import importlib.util
import operator
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor

from xla_optim.tensors import storage_id

Op: TypeAlias = Any
Computation: TypeAlias = Any

_FUNCTIONALIZE = torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize)

_HOLDERS_WITHOUT_VIEWS = 2  # Of a storage: its parameter, and our own reference.

_TYPE_NAMES = {
    torch.bool: "pred",
    torch.int32: "s32",
    torch.int64: "s64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.complex64: "c64",
    torch.complex128: "c128",
}
_DTYPES = {name: dtype for dtype, name in _TYPE_NAMES.items()}

# For the profiler: names in `bindings()`. torch_xla looks them up on every call, so a wrapper
# sees all callers.
STEP_MARKER = "_xla_step_marker"
WAIT_FOR_DEVICE = "_xla_wait_device_ops"
BULK_READ = "_xla_get_cpu_tensors"

# The function through which `torch_xla.launch` and `xmp.spawn` start their processes.
LAUNCHER_MODULE = "torch_xla._internal.pjrt"
LAUNCHER = "run_multiprocess"


def installed_version() -> str | None:
    if importlib.util.find_spec("torch_xla") is None:
        return None
    try:
        return importlib.metadata.version("torch_xla")
    except importlib.metadata.PackageNotFoundError:
        return None


def version_mismatch() -> str | None:
    """What to tell the user if torch_xla was built for another release of torch."""
    version = installed_version()
    if version is None or version.split(".")[:2] == torch.__version__.split(".")[:2]:
        return None
    wanted = ".".join(version.split(".")[:2])
    return (
        f"torch {torch.__version__} and torch_xla {version} do not match: torch_xla only works "
        f"with the torch release it was built for. Run `pip install 'torch=={wanted}.*'`, or "
        "install the torch_xla that matches your torch."
    )


def is_imported() -> bool:
    return "torch_xla" in sys.modules


@functools.cache
def bindings() -> Any:
    if mismatch := version_mismatch():
        raise RuntimeError(mismatch)
    import torch_xla

    return torch_xla._XLAC


def default_device() -> torch.device:
    return torch.device(bindings()._xla_get_default_device())


def hardware() -> str:
    """The kind of the default device, such as "TPU". Starts the runtime."""
    return str(bindings()._xla_real_devices([str(default_device())])[0]).split(":")[0]


class Builder:
    """Builds one XLA computation. `xla_builder.Op` lacks ops that the bindings have."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._builder = bindings()._xla_op_create_builder(name)
        self._create = bindings()._xla_op_create
        self._parameters = 0
        self._constants: dict[object, Op] = {}

    def parameter(self, dtype: torch.dtype, shape: Sequence[int]) -> Op:
        self._parameters += 1
        return bindings()._xla_op_param(self._builder, self._parameters - 1, _shape(dtype, shape))

    def op(self, name: str, *operands: Op, **attributes: Any) -> Op:
        return self._create(self._builder, name, operands, attributes)

    def constant(self, value: Any, dtype: torch.dtype) -> Op:
        key = (repr(value), dtype)
        if key not in self._constants:
            tensor = torch.tensor(value, dtype=dtype, device="cpu")
            if dtype is torch.float32 and narrows_float32():
                op = self.bitcast(self.op("Constant", value=tensor.view(torch.int32)), dtype)
            else:
                op = self.op("Constant", value=tensor)
            self._constants[key] = op
        return self._constants[key]

    def convert(self, x: Op, dtype: torch.dtype) -> Op:
        return self.op("Convert", x, to_type=_TYPE_NAMES[dtype])

    def bitcast(self, x: Op, dtype: torch.dtype) -> Op:
        return self.op("BitcastConvert", x, to_type=_TYPE_NAMES[dtype])

    def shift_right(self, x: Op, bits: Op) -> Op:
        return self.op("ShifRight", x, bits)  # The binding's own spelling.

    def iota(self, shape: Sequence[int], dim: int) -> Op:
        return self.op("Iota", shape=_shape(torch.int32, shape), iota_dimension=dim)

    def reduce(self, x: Op, combine: str, dtype: torch.dtype, dims: Sequence[int]) -> Op:
        """Combines along `dims`, starting from zero."""
        combiner = _combiner(combine, dtype)
        return self.op(
            "Reduce", x, self.constant(0, dtype), computation=combiner, dimensions=list(dims)
        )

    def build(self, root: Op) -> Computation:
        return bindings()._xla_op_build(self._name, root)


@functools.cache
def _combiner(op: str, dtype: torch.dtype) -> Computation:
    builder = Builder(op.lower())
    return builder.build(builder.op(op, builder.parameter(dtype, ()), builder.parameter(dtype, ())))


def _shape(dtype: torch.dtype, sizes: Sequence[int]) -> dict[str, Any]:
    return {"type": _TYPE_NAMES[dtype], "sizes": tuple(sizes)}


def device_type(tensor: Tensor) -> tuple[torch.dtype, tuple[int, ...]]:
    """The dtype and shape on the device, where XLA_USE_BF16 or a TPU may narrow the dtype."""
    shape = bindings()._xla_op_tensor_shape(tensor, "")
    return _DTYPES[shape["type"]], tuple(shape["sizes"])


@functools.cache
def narrows_float32() -> bool:
    """Whether XLA_USE_BF16 or XLA_DOWNCAST_BF16 is in force. Integers stay as they are."""
    return device_type(torch.zeros((), dtype=torch.float32, device="cpu"))[0] is not torch.float32


@functools.cache
def _bindings_read_stale_views() -> bool:
    return torch.__version__.startswith("2.5.")


def _current(tensors: list[Tensor]) -> list[Tensor]:
    """Applies edits made through views, which torch_xla's bindings only do from 2.6."""
    if _bindings_read_stale_views():
        for tensor in filter(is_functional, tensors):
            _rebuild_if_stale(tensor)
    return tensors


def call(name: str, computation: Computation, inputs: list[Tensor]) -> list[Tensor]:
    """Record the computation as one IR node, and return its results."""
    return list(bindings()._xla_user_computation(name, _current(inputs), computation))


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
        self._storages = [param.untyped_storage() for param in params]
        self.addresses = [storage._cdata for storage in self._storages]

    def unchanged(self) -> bool:
        """Whether shapes, dtypes and storages are as they were. Reading a shape is slow on XLA."""
        return all(self._are_known_bases(self._bare())) or self._read_forms() == self._forms

    def overwrite(self, values: list[Tensor]) -> None:
        bare = self._bare()
        torch._foreach_copy_(bare, values)
        known = list(self._are_known_bases(bare))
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
            _rebuild_if_stale(param)  # A slice of a base comes out of this with a new id.
            is_base = tensor_id(param) == old_id
            self._bases[index] = (
                weakref.ref(torch._from_functional_tensor(param)) if is_base else None
            )
            self._storages[index] = param.untyped_storage()
            self.addresses[index] = self._storages[index]._cdata

    def _bare(self) -> list[Tensor]:
        if self._all_wrapped:
            return list(map(torch._from_functional_tensor, self.params))
        return [torch._from_functional_tensor(p) if is_functional(p) else p for p in self.params]

    def _are_known_bases(self, bare: list[Tensor]) -> Iterator[bool]:
        return map(operator.is_, map(weakref.ref, bare), self._bases)

    def _read_forms(self) -> list[object]:
        return [(p.shape, p.dtype, storage_id(p)) for p in self.params]


def record_update(
    name: str, computation: Computation, params: ParamList, others: list[Tensor]
) -> list[Tensor]:
    """Record one IR node, whose results `commit_update` stores.

    The computation takes its inputs last to first. torch_xla numbers a node's operands backwards,
    and XLA pairs donated inputs with outputs in order, so any other order copies every tensor.
    """
    inputs = _current([*params.params, *others])
    # Without the Functionalize key the results are bare XLA tensors, which cost half as much.
    with torch._C._ExcludeDispatchKeyGuard(_FUNCTIONALIZE):
        return list(bindings()._xla_user_computation(name, inputs[::-1], computation))


def commit_update(params: ParamList, state: list[Tensor], results: list[Tensor]) -> None:
    """The results take over the buffers of `params` and `state`. It is safe to repeat."""
    count = len(params.params)
    with (
        torch._C._ExcludeDispatchKeyGuard(_FUNCTIONALIZE),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        params.overwrite(results[:count])
        _replace(state, results[count:])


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


_rebuild_if_stale: Callable[[Tensor], None] = torch._functionalize_sync
is_functional: Callable[[Tensor], bool] = torch._is_functional_tensor
unwrap: Callable[[Tensor], Tensor] = torch._from_functional_tensor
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


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A CPU tensor as device data. `Tensor.to` would turn a 0-d zero or one into a constant."""
    detached = tensor.detach() if tensor.requires_grad else tensor
    uploaded: Tensor = bindings()._xla_tensors_from_aten([detached], [str(device)])[0]
    return uploaded


def upload_bare(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    """The same without functional wrappers, in one transfer."""
    devices = [str(device)] * len(tensors)
    return list(map(unwrap, bindings()._xla_tensors_from_aten(tensors, devices))) if tensors else []


def download(tensors: list[Tensor]) -> list[Tensor]:
    """CPU copies, in one transfer."""
    return list(bindings()._xla_get_cpu_tensors(_current(tensors))) if tensors else []


def is_pending(tensors: list[Tensor]) -> bool:
    """Whether any of them has yet to be computed."""
    return any(bindings()._check_tensor_need_materialization(_current(tensors)))


def tensor_id(tensor: Tensor) -> int:
    """Under functionalization, every in-place op gives a tensor a new one."""
    return int(bindings()._xla_get_tensor_id(*_current([tensor])))


def pending_graph_hash(tensor: Tensor) -> bytes | None:
    """Identifies the graph that would compute `tensor`; None if it is already computed."""
    # Hashing a computed tensor would change which buffer the next execution may reuse.
    return bytes(bindings()._get_graph_hash([tensor])) if is_pending([tensor]) else None


def compute(tensors: list[Tensor]) -> None:
    """Turn these tensors, and no others, into device data."""
    bindings()._xla_sync_multi(_current(tensors), devices=[], wait=False, sync_xla_data=True)


def launch_if_pending(tensors: list[Tensor]) -> None:
    """Reading a result of the step in flight would compile a part of its graph. Run it whole."""
    on_xla = [tensor for tensor in tensors if tensor.device.type == "xla"]
    if on_xla and is_pending(on_xla):
        for device in {tensor.device for tensor in on_xla}:
            sync(device, wait=True)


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


def sync(device: torch.device, *, wait: bool = False) -> None:
    """Launch everything pending, as `torch_xla.sync()` does, but leave step closures queued."""
    bindings()._xla_step_marker(str(device), [], wait=wait, reset_scope=False)
    bindings()._set_all_reduce_token(str(device), None)


def count_graph_inputs(tensors: list[Tensor]) -> int:
    """How many device buffers the pending graph of `tensors` reads."""
    return len(bindings()._get_tensors_xla_device_data_node(tensors)[0])


_eager_lock = threading.Lock()
_lazy_blocks = 0  # Open in any thread, while the program wants eager mode, which is process-wide.


def is_eager() -> bool:
    with _eager_lock:
        return _lazy_blocks > 0 or bool(bindings()._get_use_eager_mode())


@contextlib.contextmanager
def lazily() -> Iterator[None]:
    """Eager mode would run an update once for each of its outputs, and compute each new view."""
    global _lazy_blocks
    if not is_eager():
        yield
        return
    with _eager_lock:
        _lazy_blocks += 1
        bindings()._set_use_eager_mode(False)
    try:
        yield
    finally:
        with _eager_lock:
            _lazy_blocks -= 1
            bindings()._set_use_eager_mode(_lazy_blocks == 0)


@contextlib.contextmanager
def one_execution(devices: Sequence[torch.device]) -> Iterator[None]:
    """Record lazily, then launch."""
    with lazily():
        yield
        for device in devices:
            sync(device)


def is_spmd() -> bool:
    import torch_xla.runtime

    return bool(torch_xla.runtime.is_spmd())


def is_sharded(tensor: Tensor) -> bool:
    return "devices=" in bindings()._get_xla_sharding_spec(tensor)


def upload_like(tensor: Tensor, param: Tensor) -> Tensor:
    """A CPU tensor on `param`'s device, sharded like it along every dimension that they share."""
    if tensor.ndim != param.ndim or not is_sharded(param):
        return upload(tensor, param.device)
    from torch_xla.distributed import spmd

    tiles, device_ids = _parse_tiling(bindings()._get_xla_sharding_spec(param))
    axes = tuple(
        dim if size == param.shape[dim] and tiles[dim] > 1 else None
        for dim, size in enumerate(tensor.shape)
    )
    # Under SPMD `to` defers the transfer, so each device only ever receives its own shard.
    uploaded = tensor.to(param.device)
    spmd.mark_sharding(uploaded, spmd.Mesh(device_ids, tiles), axes)
    return uploaded


def _parse_tiling(spec: str) -> tuple[tuple[int, ...], "np.ndarray[Any, Any]"]:
    """Reads `{devices=[2,2]0,1,2,3}`, or the same as a reshaped range: `[2,2]<=[2,2]T(1,0)`."""
    match = re.search(r"devices=\[(.+?)\](?:<=\[(.+?)\](?:T\((.+?)\))?|([\d,]+))", spec)
    if match is None:
        raise RuntimeError(f"Cannot shard optimizer state like a parameter sharded as {spec}")
    tiles, shape, order, listed = (
        tuple(map(int, text.split(","))) if text else () for text in match.groups()
    )
    if listed:
        return tiles, np.array(listed)
    return tiles, np.arange(np.prod(shape)).reshape(shape).transpose(
        order or range(len(shape))
    ).ravel()
