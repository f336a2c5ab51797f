"""Reading, uploading and launching through torch_xla's private API.

torch_xla is imported on first use, so importing this module starts nothing.
"""

import contextlib
import functools
import importlib.metadata
import importlib.util
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from xla_optim import config
from xla_optim.compat.tensors import call_each

TYPE_NAMES = {
    torch.bool: "pred",
    torch.int8: "s8",
    torch.uint8: "u8",
    torch.int16: "s16",
    torch.int32: "s32",
    torch.uint32: "u32",
    torch.int64: "s64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.complex64: "c64",
    torch.complex128: "c128",
}
_DTYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}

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
    """A likely cause, for when torch_xla has failed. A vendor's build may have any version."""
    version = installed_version()
    if version is None or (release := Version(version).release[:2]) == config.torch_release():
        return None
    wanted = ".".join(map(str, release))
    return (
        f"torch {torch.__version__} and torch_xla {version} do not match: torch_xla only works "
        f"with the torch release it was built for. Run `pip install 'torch=={wanted}.*'`, or "
        "install the torch_xla that matches your torch."
    )


def is_imported() -> bool:
    return "torch_xla" in sys.modules


@functools.cache
def bindings() -> Any:
    try:
        import torch_xla
    except ImportError as error:
        if mismatch := version_mismatch():
            raise RuntimeError(mismatch) from error
        raise
    return torch_xla._XLAC


def default_device() -> torch.device:
    return torch.device(bindings()._xla_get_default_device())


def hardware() -> str:
    """The kind of the default device, such as "TPU". Starts the runtime."""
    return str(bindings()._xla_get_runtime_devices()[0]).split(":")[0]


def device_type(tensor: Tensor) -> tuple[torch.dtype, tuple[int, ...]]:
    """The dtype and shape on the device, where XLA_USE_BF16 or a TPU may narrow the dtype."""
    return parse_shape(bindings()._xla_op_tensor_shape(tensor, ""))


def parse_shape(shape: dict[str, Any]) -> tuple[torch.dtype, tuple[int, ...]]:
    return _DTYPES[shape["type"]], tuple(shape["sizes"])


@functools.cache
def narrows_float32() -> bool:
    """Whether XLA_USE_BF16 or XLA_DOWNCAST_BF16 is in force. Integers stay as they are."""
    return device_type(torch.zeros((), dtype=torch.float32, device="cpu"))[0] is not torch.float32


@functools.cache
def bindings_read_stale_views() -> bool:
    return config.torch_release() == (2, 5)


def up_to_date(tensors: list[Tensor]) -> list[Tensor]:
    """Applies edits that were made through views. From 2.6, torch_xla's bindings do so."""
    if bindings_read_stale_views():
        call_each(rebuild_if_stale, filter(is_functional, tensors))
    return tensors


def call(name: str, computation: Any, inputs: list[Tensor]) -> list[Tensor]:
    """Record the computation as one IR node, and return its results."""
    return list(bindings()._xla_user_computation(name, up_to_date(inputs), computation))


rebuild_if_stale: Callable[[Tensor], None] = torch._functionalize_sync
is_functional: Callable[[Tensor], bool] = torch._is_functional_tensor
unwrap: Callable[[Tensor], Tensor] = torch._from_functional_tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A CPU tensor as device data. `Tensor.to` would turn a 0-d zero or one into a constant."""
    detached = tensor.detach() if tensor.requires_grad else tensor
    uploaded: Tensor = bindings()._xla_tensors_from_aten([detached], [str(device)])[0]
    return uploaded


def upload_bare(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    """Uploads CPU tensors in one transfer, and returns them without functional wrappers."""
    devices = [str(device)] * len(tensors)
    return list(map(unwrap, bindings()._xla_tensors_from_aten(tensors, devices))) if tensors else []


def download(tensors: list[Tensor]) -> list[Tensor]:
    """CPU copies, in one transfer."""
    return list(bindings()._xla_get_cpu_tensors(up_to_date(tensors))) if tensors else []


def is_pending(tensors: list[Tensor]) -> bool:
    """Whether any of them has yet to be computed."""
    return any(bindings()._check_tensor_need_materialization(up_to_date(tensors)))


def tensor_id(tensor: Tensor) -> int:
    """torch_xla's id of a tensor. Under functionalization, every in-place op changes it."""
    return int(bindings()._xla_get_tensor_id(*up_to_date([tensor])))


def pending_graph_hash(tensor: Tensor) -> bytes | None:
    """Identifies the graph that would compute `tensor`; None if it is already computed."""
    # Hashing a computed tensor would change which buffer the next execution may reuse.
    return bytes(bindings()._get_graph_hash([tensor])) if is_pending([tensor]) else None


def pending_graph_text(tensor: Tensor) -> str:
    return str(bindings()._get_xla_tensors_text([tensor]))


def put_behind_barrier(tensors: list[Tensor]) -> None:
    """In place. XLA moves no op across an optimization barrier."""
    if tensors:
        with torch.no_grad():
            bindings()._xla_optimization_barrier_(tensors)


def compute(tensors: list[Tensor]) -> None:
    """Turn these tensors, and no others, into device data."""
    with own_programs():
        bindings()._xla_sync_multi(up_to_date(tensors), devices=[], wait=False, sync_xla_data=True)


own_compiles = 0


@contextlib.contextmanager
def own_programs() -> Iterator[None]:
    """Counts what the block compiles as ours, so that nobody takes it for the training graph."""
    global own_compiles

    def unclaimed() -> int:
        return (bindings()._xla_counter_value("UncachedCompile") or 0) - own_compiles

    before = unclaimed()
    try:
        yield
    finally:
        claimed = max(unclaimed() - before, 0)
        own_compiles += claimed


def duplicate(tensor: Tensor) -> Tensor:
    """A clone would share the tensor's sharding and its buffer, which a step donates."""
    return tensor.neg().neg()


def launch_if_pending(tensors: list[Tensor]) -> None:
    """Runs the whole pending graph, because reading one result would compile a part of it."""
    on_xla = [tensor for tensor in tensors if tensor.device.type == "xla"]
    if on_xla and is_pending(on_xla):
        for device in {tensor.device for tensor in on_xla}:
            sync(device, wait=True)


def sync(device: torch.device, *, wait: bool = False) -> None:
    """Launch everything pending, as `torch_xla.sync()` does, but leave step closures queued."""
    bindings()._xla_step_marker(str(device), [], wait=wait, reset_scope=False)
    bindings()._set_all_reduce_token(str(device), None)


def count_graph_inputs(tensors: list[Tensor]) -> int:
    """How many device buffers the pending graph of `tensors` reads."""
    return len(bindings()._get_tensors_xla_device_data_node(tensors)[0])


_eager_lock = threading.Lock()
# Eager mode is process-wide, so this counts the `lazily` blocks that suspend it in all threads.
_lazy_blocks = 0


def is_eager() -> bool:
    with _eager_lock:
        return _lazy_blocks > 0 or bool(bindings()._get_use_eager_mode())


@contextlib.contextmanager
def lazily() -> Iterator[None]:
    """Suspends eager mode, which would run an update once for each of its outputs."""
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
def one_execution(device: torch.device) -> Iterator[None]:
    """Record lazily, then launch."""
    with lazily():
        yield
        sync(device)
