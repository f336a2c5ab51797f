"""Turns operations traced on placeholders into a computation that one lazy node can call."""

import gc
import itertools
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from xla_optim.compat import xla_counters, xla_runtime
from xla_optim.compat.xla_builder import Computation
from xla_optim.compat.xla_runtime import bindings, up_to_date
from xla_optim.compat.xla_writes import without_wrappers

_T = TypeVar("_T")


def is_started() -> bool:
    return xla_runtime.is_imported() and bool(bindings()._xla_runtime_is_initialized())


def is_custom_op(target: object) -> bool:
    """Whether it is an op from outside torch and torch_xla, and so may have side effects."""
    is_op = isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    return is_op and str(target).partition(".")[0] not in ("aten", "prims", "xla")


def matmul_precision() -> str | None:
    read = getattr(bindings(), "_xla_get_mat_mul_precision", None)  # From torch_xla 2.8.
    return None if read is None else str(read())


def trace_in_isolation(device: torch.device, trace: Callable[[], _T]) -> _T:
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
        outcome.set_exception(failure) if failure else outcome.set_result(cast(_T, result))

    try:
        threading.Thread(target=run, name="xla_optim.capture").start()
        return outcome.result()
    except BaseException:
        if not outcome.cancel():
            outcome.exception()  # Waits.
        raise


def _old_collections() -> list[int]:
    return [generation["collections"] for generation in gc.get_stats()[1:]]


def _clear_frames(error: BaseException | None) -> None:
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def placeholders(
    forms: Sequence[Any], examples: Sequence[Tensor | None], device: torch.device
) -> list[Tensor]:
    """Makes a tensor of each shape and dtype, which becomes its own parameter when lowered.

    `examples` has live tensors of the first few forms, where there are any.
    """
    if not hasattr(bindings(), "_xla_create_placeholder_tensor"):
        return list(_real_placeholders(forms, examples, device))
    from torch_xla.core.xla_builder import create_placeholder_tensor

    return [create_placeholder_tensor(form.shape, form.dtype) for form in forms]


def _real_placeholders(
    forms: Sequence[Any], examples: Sequence[Tensor | None], device: torch.device
) -> Iterator[Tensor]:
    """Before torch_xla 2.7 a placeholder needs a buffer. To spare memory, it shares a weight's."""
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


def lower(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> tuple[Computation, list[int | Tensor]]:
    """The computation of `outputs`, and what each of its parameters is.

    That is an index into `inputs`, or the value, on the CPU, of a constant that lowering hoisted.
    """
    context = bindings().lowering.LoweringContext()
    context.build(up_to_date(list(outputs)))
    if hasattr(context, "device_parameter_id_tensor_mapping"):
        parameters = context.device_parameter_id_tensor_mapping()
        places = {context.tensor_parameter_id(tensor): i for i, tensor in enumerate(inputs)}
    else:  # There `tensor_parameter_id` is wrong, but parameters are numbered in this order.
        parameters = dict(enumerate(bindings()._get_tensors_xla_device_data_node(outputs)[1]))
        buffers = bindings()._get_tensors_handle
        number_of = dict(zip(buffers(list(parameters.values())), parameters, strict=True))
        places = {number_of.get(buffer): i for i, buffer in enumerate(buffers(inputs))}
    hoisted = [number for number in parameters if number not in places]
    values = xla_runtime.download([parameters[number] for number in hoisted])
    found = places | dict(zip(hoisted, values, strict=True))
    computation = bindings()._xla_op_computation_from_module_proto("captured", context.hlo())
    return computation, [found[number] for number in range(len(parameters))]


def call(computation: Computation, operands: list[Tensor]) -> list[Tensor]:
    """Records one node, and returns its results without functional wrappers."""
    bindings()._xla_increment_counter(xla_counters.CAPTURED_NODES, 1)
    operands = up_to_date(operands)
    with without_wrappers():
        return list(bindings()._xla_user_computation("xla::captured", operands, computation))
