"""Puts the profiler's hooks into torch and torch_xla, and takes them out again.

The hooks are process-wide and shared. Each reports to the recorder of the calling thread,
and stands aside while torch.compile traces it.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from xla_optim.backends.xla import packs
from xla_optim.compat import xla_counters, xla_random, xla_runtime, xla_writes
from xla_optim.compat.step_hooks import StepArguments, wrap_closure
from xla_optim.tools.profiler.recorder import Recorder

Function = Callable[..., Any]

_READ_SPELLINGS = {
    "item": ".item()",
    "__bool__": "if tensor:",
    "__float__": "float(tensor)",
    "__int__": "int(tensor)",
    "__complex__": "complex(tensor)",
    "__index__": "a tensor as an index",
    "__contains__": "value in tensor",
    "__repr__": "printing a tensor",
    "__format__": "formatting a tensor",
    "tolist": ".tolist()",
    "numpy": ".numpy()",
    "cpu": ".cpu()",
    "to": '.to("cpu")',
}

_lock = threading.RLock()
_recorders: dict[int, Recorder] = {}
_installed = ExitStack()
_xla_hooked = threading.Event()


@contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    """Send the calling thread's events to `recorder` for the length of the block."""
    thread = threading.get_ident()
    with _lock:
        if thread in _recorders:
            raise RuntimeError("this thread is already being profiled: profiles do not nest")
        if not _recorders:
            _hook_torch()
        _recorders[thread] = recorder
    try:
        _current_recorder()
        recorder.start()
        yield
    finally:
        with _lock:
            del _recorders[thread]
            if not _recorders:
                _installed.close()
        recorder.finish()


def wrapped(owner: Any, name: str, wrap: Callable[[Function], Function]) -> Any:
    """A context in which `owner.name` is replaced with `wrap(owner.name)`."""
    original = getattr(owner, name)
    return mock.patch.object(owner, name, functools.wraps(original)(wrap(original)))


def _current_recorder() -> Recorder | None:
    if torch.compiler.is_compiling():
        return None
    # A script may set up its environment before it imports torch_xla, so wait until it has.
    if not _xla_hooked.is_set() and xla_counters.are_available():
        _hook_xla()
    return _recorders.get(threading.get_ident())


def _hook_torch() -> None:
    _installed.enter_context(register_optimizer_step_pre_hook(_before_step))
    _installed.enter_context(register_optimizer_step_post_hook(_after_step))
    _wrap(torch.autograd, "backward", _as_phase, "backward", False)
    for method, spelling in _READ_SPELLINGS.items():
        may_read = _moves_to_cpu if method == "to" else _is_on_xla
        _wrap(torch.Tensor, method, _as_read, spelling, may_read)


def _hook_xla() -> None:
    with _lock:
        if _xla_hooked.is_set() or not _recorders:
            return
        _xla_hooked.set()
        _installed.callback(_xla_hooked.clear)
        bindings = xla_runtime.bindings()
        # These wrap the same bindings for good. They go first, or removing ours would remove them.
        xla_random.wrap_seed_bindings()
        xla_writes.refresh_views_for_saving()
        _wrap(bindings, xla_runtime.STEP_MARKER, _as_phase, "sync", True)
        _wrap(bindings, xla_runtime.WAIT_FOR_DEVICE, _as_phase, "sync", False)
        _wrap(bindings, xla_runtime.BULK_READ, _as_read, "saving tensors", lambda *_, **__: True)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Function], *options: Any) -> None:
    # After a graph break torch.compile would otherwise compile the wrapper itself.
    patch = wrapped(
        owner, name, lambda original: torch.compiler.disable(wrapper(original, *options))
    )
    _installed.enter_context(patch)


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> StepArguments | None:
    if torch.compiler.is_compiling():
        return None
    recorder = _current_recorder()
    for other in list(_recorders.values()):
        other.shares_process |= other is not recorder
    if recorder is None:
        return None
    # A closure runs the forward and backward passes, which are not the optimizer's time.
    arguments = wrap_closure(args, kwargs, lambda closure: _as_phase(closure, "forward", False))
    recorder.enter_optimizer(optimizer, sys._getframe(1))
    return arguments


def _after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if recorder := _current_recorder():
        recorder.leave_optimizer(sys._getframe(1))


def _as_phase(original: Function, phase: str, syncs: bool) -> Function:
    def run_as_phase(*args: Any, **kwargs: Any) -> Any:
        recorder = _current_recorder()
        if recorder is None:
            return original(*args, **kwargs)
        if phase == "backward":
            recorder.before_backward(args[0] if args else kwargs.get("tensors"))
        with recorder.phase(phase, syncs=syncs):
            return original(*args, **kwargs)

    return run_as_phase


def _as_read(original: Function, spelling: str, may_read: Callable[..., bool]) -> Function:
    def run_as_read(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not may_read(*args, **kwargs):
            return original(*args, **kwargs)
        recorder = _current_recorder()
        if recorder is None or recorder.reading:
            return original(*args, **kwargs)
        # Reading a row of packed state compiles a slice.
        is_ours = isinstance(args[0], torch.Tensor) and packs.is_row(args[0])
        with (
            recorder.host_read(spelling, args[0]),
            xla_runtime.own_programs() if is_ours else nullcontext(),
        ):
            return original(*args, **kwargs)

    return run_as_read


def _is_on_xla(tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> bool:
    return tensor.device.type == "xla"


def _moves_to_cpu(tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> bool:
    target = args[0] if args else kwargs.get("device")
    return isinstance(target, str | torch.device) and "cpu" in str(target) and _is_on_xla(tensor)
