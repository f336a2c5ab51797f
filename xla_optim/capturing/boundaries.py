"""Tells the forward pass from the rest of a training step, by code objects and classes."""

import copy
import functools
import logging
import os
from types import CodeType

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim.lr_scheduler import LRScheduler

from xla_optim.compat import function_modes
from xla_optim.compat.dynamo import frames as dynamo
from xla_optim.compat.dynamo.breaks import Break, Cause
from xla_optim.source_files import PACKAGE, TORCH, Owner, is_standard, owner_of

# The code that Dynamo starts from, and the models that the benchmark captures.
_OURS_TO_COMPILE = (f"{PACKAGE}capturing/entry_frames.py", f"{PACKAGE}tools/bench/")
# Dynamo may trace these wrappers of ours, because they only pass the call on while it compiles.
_TRANSPARENT = ("__torch_function__", "captured", "__call__", "__get__")
_STEPPERS = (torch.optim.Optimizer, LRScheduler, GradScaler)
_METHOD_WRAPPER = torch.optim.Optimizer.zero_grad.__code__  # torch's, which turns Dynamo off.
# torch_xla's scan traces one layer for all, with tracers of its own, and leaves nothing to save.
_SCAN_FILES = tuple(
    f"{os.sep}torch_xla{os.sep}experimental{os.sep}{x}.py" for x in ("scan", "scan_layers")
)
_STEP_FILES = (f"{TORCH}optim/", f"{TORCH}nn/utils/clip_grad.py")
_STEP_CODES = tuple(
    function.__code__
    for function in (
        *(torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad),
        nn.Module.zero_grad,
    )
)
# What frameworks such as accelerate call their functions for the parts of a step.
_STEP_FUNCTIONS = (
    *("backward", "step", "optimizer_step", "zero_grad", "accumulate"),
    *("clip_grad_norm_", "clip_grad_value_"),
)
# torch_xla's checkpointing and sharding, which run as Python around the modules that they call.
_WRAPPER_FILES = tuple(
    f"{os.sep}torch_xla{os.sep}{name}"
    for name in ("utils/checkpoint", "distributed/", "experimental/spmd")
)
# These divide a graph in two, and leave no operation unrecorded.
_HARMLESS = (copy.deepcopy, copy.deepcopy.__code__, copy.copy.__code__)
# Dynamo starts no graph in torch's own modules, but these are worth one.
_LARGE_MODULES = tuple(
    f"{TORCH}nn/modules/{name}.py"
    for name in ("container", "transformer", "linear", "conv", "sparse")
)


def is_ours(code: CodeType) -> bool:
    file = code.co_filename
    return file.startswith(PACKAGE) and not file.startswith(_OURS_TO_COMPILE)


def is_kept_out(code: CodeType, owner: type | None) -> bool:
    """Whether Dynamo must not trace this code: ours, an optimizer's, a scheduler's or backward."""
    if is_ours(code):
        return code.co_name not in _TRANSPARENT
    is_steppers = owner is not None and issubclass(owner, _STEPPERS)
    if is_steppers and (hasattr(owner, code.co_name) or code is _METHOD_WRAPPER):
        return True
    file = code.co_filename
    return code in _STEP_CODES or file.startswith(_STEP_FILES) or file.endswith(_SCAN_FILES)


@functools.lru_cache(maxsize=1024)
def starts_no_graph(code: CodeType) -> bool:
    is_large = code.co_name == "forward" and code.co_filename in _LARGE_MODULES
    return dynamo.is_library_code(code) and not is_large


def only_passes_calls_on(code: CodeType) -> bool:
    """Whether a frame that Python has entered is torch_xla's, or the standard library's."""
    file = code.co_filename
    return f"{os.sep}torch_xla{os.sep}" in file or is_standard(file)


def is_known_mode(mode: object) -> bool:
    """The default device's and our profiler's. Dynamo would apply any other twice to some ops."""
    return function_modes.sets_device(mode) or type(mode).__module__.startswith("xla_optim.")


def is_expected(stop: Break, *, is_resumed: bool) -> bool:
    """Whether a break deserves no warning, because no part of the forward pass is lost to it."""
    is_logging = isinstance(stop.subject, type) and issubclass(stop.subject, logging.Logger)
    if is_resumed and (is_logging or stop.subject in _HARMLESS):
        return True
    return stop.cause is Cause.KEPT_OUT or any(map(_is_outside_forward, stop.codes))


def _is_outside_forward(code: CodeType) -> bool:
    file = code.co_filename
    is_frameworks = code.co_name in _STEP_FUNCTIONS and owner_of(file) is not Owner.USER
    return is_frameworks or is_kept_out(code, None) or any(x in file for x in _WRAPPER_FILES)
