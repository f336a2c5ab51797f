"""Turns operations traced on placeholders into a computation that one lazy node can call."""

import gc
import itertools
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from xla_optim.compat import xla_counters, xla_runtime
from xla_optim.compat.tensors import is_xla, storage_id
from xla_optim.compat.xla_builder import Computation
from xla_optim.compat.xla_runtime import bindings, up_to_date
from xla_optim.compat.xla_writes import without_wrappers

_T = TypeVar("_T")
_PURE_OPS = ("xla.einsum_linear_forward", "xla.flash_attention", "xla.gmm", "xla.quantized_matmul")
_MARKS = ("xla.dynamo_mark_sharding", "xla.aot_mark_sharding", "xla.dynamo_set_buffer_donor_")
_THREAD = "xla_optim.capture"
_SHARED_SCALAR = -1  # The id of a number in torch_xla's cache of scalars.


def is_started() -> bool:
    return xla_runtime.is_imported() and bool(bindings()._xla_runtime_is_initialized())


def is_custom_op(target: object) -> bool:
    """Whether it is an op from outside ATen that may have side effects."""
    return is_library_op(target) and _packet_name(target) not in _PURE_OPS


def is_library_op(target: object) -> bool:
    """Whether it is registered with torch's dispatcher, and is not one of ATen's."""
    is_op = isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    return is_op and not str(target).startswith("aten.")


def marks_tensor(target: object) -> bool:
    """Whether it is one of torch_xla's ops that change a tensor's sharding or its donation."""
    return is_library_op(target) and _packet_name(target) in _MARKS


def _packet_name(op: object) -> str:
    return str(getattr(op, "overloadpacket", op))


def matmul_precision() -> str | None:
    read = getattr(bindings(), "_xla_get_mat_mul_precision", None)  # From torch_xla 2.8.
    return None if read is None else str(read())


def trace_in_isolation(
    device: torch.device, trace: Callable[[], _T], clean_up: Callable[[], None] = lambda: None
) -> _T:
    """Calls `trace`, and sees to it that no tensor that it made outlives it by accident.

    Pending work on a placeholder crashes the next sync. So the trace has a thread of its own, which
    Ctrl-C does not reach, and which takes its modes, hooks and autocast cache with it when it ends.
    """
    outcome: Future[_T] = Future()

    def run() -> None:
        if not outcome.set_running_or_notify_cancel():
            return
        collections, result, failure = _old_collections(), None, None
        try:
            bindings()._xla_set_default_device(str(device))  # Where placeholders are made.
            # The caller may be autograd's own thread for the device, and is waiting.
            with torch.autograd.set_multithreading_enabled(False):
                result = trace()
        except BaseException as error:
            _clear_frames(failure := error)
        torch.clear_autocast_cache()
        # A full collection is slow, and needed only if some objects have grown old meanwhile.
        gc.collect(1 if _old_collections() == collections else 2)
        try:
            clean_up()
        finally:
            outcome.set_exception(failure) if failure else outcome.set_result(cast(_T, result))

    try:
        threading.Thread(target=run, name=_THREAD).start()
        return outcome.result()
    except BaseException:
        if not outcome.cancel():
            outcome.exception()  # Waits.
        raise


def is_in_isolation() -> bool:
    return threading.current_thread().name == _THREAD


def _old_collections() -> list[int]:
    return [generation["collections"] for generation in gc.get_stats()[1:]]


def _clear_frames(error: BaseException | None) -> None:
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


class Survivors:
    """Watches the memory of a trace's tensors, through whichever view, and keeps none alive."""

    def __init__(self) -> None:
        self._storages: dict[int, StorageWeakRef] = {}
        self.were_found = False

    def watch(self, tree: Any) -> None:
        for tensor in tree_leaves(tree):
            if isinstance(tensor, Tensor) and is_xla(tensor):
                self._storages[storage_id(tensor)] = StorageWeakRef(tensor.untyped_storage())

    def disarm(self) -> None:
        """Replaces any that are still alive with zeros."""
        if self._alive():
            gc.collect()
        self.were_found = bool(alive := self._alive())
        self._storages.clear()  # Even a weak reference keeps a storage's pending work.
        for found in gc.get_objects() if alive else ():
            if type(found) is Tensor and is_xla(found) and storage_id(found) in alive:
                found.data = torch.zeros(found.shape, dtype=found.dtype, device=found.device)

    def _alive(self) -> set[int]:
        return {address for address, storage in self._storages.items() if not storage.expired()}


def has_free_placeholders() -> bool:
    """Before torch_xla 2.7 a placeholder needs a buffer."""
    return hasattr(bindings(), "_xla_create_placeholder_tensor")


def placeholders(
    forms: Sequence[Any], examples: Sequence[Tensor | None], device: torch.device
) -> list[Tensor]:
    """Makes a tensor of each shape and dtype, which becomes its own parameter when lowered.

    `examples` has live tensors of the first few forms, where there are any.
    """
    if not has_free_placeholders():
        return list(_real_placeholders(forms, examples, device))
    from torch_xla.core.xla_builder import create_placeholder_tensor

    return [create_placeholder_tensor(form.shape, form.dtype) for form in forms]


def _real_placeholders(
    forms: Sequence[Any], examples: Sequence[Tensor | None], device: torch.device
) -> Iterator[Tensor]:
    """To spare memory, a placeholder shares a weight's buffer where it can."""
    bindings()._xla_wait_device_ops([])  # Until then, results have no buffers to ask about.
    lent = set()
    for form, example in itertools.zip_longest(forms, examples):
        if example is not None and example.numel() > 1 and not xla_runtime.is_pending([example]):
            (buffer,) = bindings()._get_tensors_handle([example])
            if buffer not in lent:
                lent.add(buffer)
                yield example.detach().clone()
                continue
        yield xla_runtime.upload(torch.zeros(form.shape, dtype=form.dtype, device="cpu"), device)


def new_tensor_id(device: torch.device) -> int:
    """Tensors that are made from now on have higher ids."""
    return xla_runtime.tensor_id(torch.empty(0, device=device))


class Lowering(NamedTuple):
    computation: Computation
    # An index into the inputs, or the value, on the CPU, of a constant that lowering hoisted.
    parameters: list[int | Tensor]


class Stray(Exception):
    """A computation reads something that is neither one of its inputs nor a constant."""


def lower(outputs: Sequence[Tensor], inputs: Sequence[Tensor], first_id: int) -> Lowering:
    """The computation of `outputs`, which a trace has made since `first_id` was new."""
    context = bindings().lowering.LoweringContext()
    context.build(up_to_date(list(outputs)))
    # Parameters are numbered in this order. Each has the id of the tensor that it was made for.
    origins, data = bindings()._get_tensors_xla_device_data_node(outputs)
    if hasattr(context, "device_parameter_id_tensor_mapping"):
        parameters = context.device_parameter_id_tensor_mapping()
        places = {context.tensor_parameter_id(tensor): i for i, tensor in enumerate(inputs)}
    else:  # There `tensor_parameter_id` is wrong.
        parameters = dict(enumerate(data))
        buffers = bindings()._get_tensors_handle
        number_of = dict(zip(buffers(data), parameters, strict=True))
        places = {number_of.get(buffer): i for i, buffer in enumerate(buffers(inputs))}
    hoisted = [number for number in parameters if number not in places]
    if len(origins) != len(parameters):
        raise Stray("has parameters that cannot be told apart")
    for origin in map(origins.__getitem__, hoisted):
        if origin != _SHARED_SCALAR and origin <= first_id:
            raise Stray("reads a tensor that it was not given")
    values = xla_runtime.download([parameters[number] for number in hoisted])
    found = places | dict(zip(hoisted, values, strict=True))
    computation = bindings()._xla_op_computation_from_module_proto("captured", context.hlo())
    return Lowering(computation, [found[number] for number in range(len(parameters))])


def call(name: str, computation: Computation, operands: list[Tensor]) -> list[Tensor]:
    """Records one node, and returns its results without functional wrappers."""
    bindings()._xla_increment_counter(xla_counters.CAPTURED_NODES, 1)
    operands = up_to_date(operands)
    with without_wrappers():
        return list(bindings()._xla_user_computation(name, operands, computation))
