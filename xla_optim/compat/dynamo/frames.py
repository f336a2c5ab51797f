"""Runs Dynamo with our own say over each frame, and with settings that last for one compile."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any
from unittest.mock import patch

import torch
import torch._dynamo
from torch import fx
from torch._dynamo import config, convert_frame, eval_frame, trace_rules, types
from torch._dynamo.variables import builder

from xla_optim.compat.dynamo import (
    breaks,
    containers,
    corrections,
    functions,
    guards,
    handlers,
    limits,
    substitutes,
)
from xla_optim.compat.dynamo.breaks import Break
from xla_optim.compat.dynamo.guards import Watcher
from xla_optim.compat.dynamo.limits import AllowList
from xla_optim.compat.dynamo.patching import around

_SETTINGS = {
    # XLA compiles for each shape and each number anyway.
    "automatic_dynamic_shapes": False,
    "assume_static_by_default": True,
    "specialize_float": True,
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
    # Dynamo's stand-in for numpy has other random numbers and other types.
    "trace_numpy": False,
    "rewrite_assert_with_torch_assert": False,
    "inline_inbuilt_nn_modules": True,
    # Guards that it leaves out by default.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_guards_on_constant_func_defaults": False,
    # The caller decides when to give up, and deals with errors.
    "cache_size_limit": sys.maxsize,
    "accumulated_cache_size_limit": sys.maxsize,
    "suppress_errors": False,
    "error_on_recompile": False,
    "optimize_ddp": False,
}


class Frame:
    """A call for which Dynamo has no compiled code that fits."""

    def __init__(self, convert: Any, frame: Any, cache: Any, state: Any) -> None:
        self._convert, self._frame, self._cache, self._state = convert, frame, cache, state
        self.code: CodeType = frame.f_code

    def first_argument(self) -> object:
        code = self.code
        return self._frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None

    def is_new(self) -> bool:
        """Whether Dynamo has no compiled code for it at all, as after `torch.compiler.reset()`."""
        return self._cache is None

    def what_changed(self) -> str:
        """The guard on which the latest compiled code fails."""
        checks: Any = torch._dynamo.guards
        find = getattr(checks, "get_and_maybe_log_recompilation_reasons", None)
        find = find or checks.get_and_maybe_log_recompilation_reason
        reasons = find(self._cache, self._frame)
        return str(reasons[0]).splitlines()[0].split(": ", 1)[-1].split("  ")[0] if reasons else ""

    def leave_to_dynamo(self) -> Any:
        return self._convert(self._frame, self._cache, self._state)

    def run_as_python(self, *, and_callees: bool = False) -> Any:
        """Leaves this call uncompiled. Before torch 2.7, all later calls of its code are too."""
        if not hasattr(types, "ConvertFrameReturn"):
            flags: Any = torch._C._dynamo.eval_frame
            return flags.skip_code_recursive_flag if and_callees else None
        kinds: Any = types
        skip, default = kinds.FrameAction.SKIP, kinds.FrameAction.DEFAULT
        strategy = kinds.FrameExecStrategy(skip, skip if and_callees else default)
        return types.ConvertFrameReturn(strategy, apply_to_code=False)

    def compile(self, allowed: AllowList, watcher: Watcher) -> tuple[Any, Break | None]:
        """The compiled code, or None, and the first place that Dynamo could not follow."""
        log = breaks.Log()

        def is_other_and_skipped(check: Any, target: Any, *args: Any, **kwargs: Any) -> bool:
            return target is not self.code and check(target, *args, **kwargs)

        try:
            with (
                _our_settings(),
                guards.completed(watcher),
                corrections.applied(watcher.note_answer),
                containers.corrected(),
                handlers.marking(),
                functions.proved_pure(watcher),
                limits.held_to(allowed, watcher.note_answer),
                substitutes.in_place(watcher),
                log.listening(),
                around(trace_rules, "check", is_other_and_skipped),
            ):
                result = self.leave_to_dynamo()
        except Exception as error:  # Nothing of the frame has run yet.
            return None, breaks.of_failure(error)
        return (result if getattr(result, "guarded_code", result) else None), log.decisive


def compile_decorator(
    backend: Callable[[fx.GraphModule, list[Any]], Callable[..., Any]],
    on_frame: Callable[[Frame], Any],
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator like `torch.compile`. `on_frame` returns what one of `Frame`'s methods gives."""
    # Both would change torch for good: its optimizers, its distributions' checks and `nn.Module`.
    with compile_lock(), patch.object(eval_frame.TorchPatcher, "patch"):
        context: Any = torch._dynamo.optimize(backend)
    context.enter_exit_hooks = []
    if convert := getattr(context, "callback", None):  # TORCHDYNAMO_DISABLE leaves it out.

        def callback(frame: Any, cache: Any, state: Any) -> Any:
            return on_frame(Frame(convert, frame, cache, state))

        vars(callback).update(vars(convert))  # Dynamo finds the back end through these.
        context.callback = callback
    return context  # type: ignore[no-any-return]


def is_library_code(code: CodeType) -> bool:
    """Whether Dynamo never starts a graph here, as in most of torch."""
    return bool(trace_rules.check(code))


def is_running() -> bool:
    """Whether this thread is inside a call under `torch.compile` or `capture`."""
    switch = torch._C._dynamo.eval_frame.set_eval_frame
    switch(callback := switch(None))
    return callback is not None


def is_other_tracer_running() -> bool:
    """Dynamo raises inside `torch.jit.trace` and `torch.fx.symbolic_trace`."""
    return bool(torch._C._is_tracing() or fx._symbolic_trace._is_fx_tracing_flag)


def never_compile(function: Callable[..., Any]) -> None:
    for each in (function, is_running):
        eval_frame.skip_code(each.__code__)


def compile_lock() -> contextlib.AbstractContextManager[Any]:
    """Dynamo compiles one frame at a time, so what is patched under this reaches no other."""
    return convert_frame.compile_lock


def example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


@contextlib.contextmanager
def _our_settings() -> Iterator[None]:
    """Also silences Dynamo's advice, which is about settings that capture overrides."""
    known = {name: value for name, value in _SETTINGS.items() if hasattr(config, name)}
    with (
        config.patch(known),
        patch.object(torch._dynamo.utils, "warn_once", lambda *_, **__: None),
        # It would leave an attribute on each parameter, which pickles keep.
        patch.object(builder.VariableBuilder, "mark_static_input", lambda *_, **__: None),
        patch.object(logging.getLogger("torch._dynamo.variables.tensor"), "disabled", True),
        patch.object(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True),
    ):
        yield
