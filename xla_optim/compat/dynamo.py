"""Runs Dynamo with our own say over each frame, and with settings that last for one compile."""

import contextlib
import functools
import logging
import sys
import traceback
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch._dynamo
from torch import fx
from torch._dynamo import config, convert_frame, exc, guards, output_graph, trace_rules, types
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable

_SETTINGS = {
    # XLA compiles for each shape and each number anyway.
    "automatic_dynamic_shapes": False,
    "assume_static_by_default": True,
    "specialize_float": True,
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
    # Dynamo's stand-in for numpy has other random numbers and other types.
    "trace_numpy": False,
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


class Break(NamedTuple):
    """Where Dynamo stopped, with the innermost frame last."""

    reason: str
    stack: list[traceback.FrameSummary]


# Is given a function's code, and the class of the call's first argument.
InlineRule = Callable[[CodeType, type | None], bool]
# Gives endless iterators. Compiled code runs only if the next item of each is true.
GuardSource = Callable[[], list[Iterator[bool]]]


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
        find = getattr(guards, "get_and_maybe_log_recompilation_reasons", None)
        find = find or guards.get_and_maybe_log_recompilation_reason  # type: ignore[attr-defined]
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

    def compile(self, may_inline: InlineRule, checks: GuardSource) -> tuple[Any, Break | None]:
        """The compiled code, or None, and the first place that Dynamo could not follow."""
        breaks: list[Break | None] = [None]
        is_skipped = trace_rules.check

        def is_other_and_skipped(target: Any, *args: Any, **kwargs: Any) -> bool:
            return target is not self.code and is_skipped(target, *args, **kwargs)

        with (
            _our_settings(),
            _with_our_guards(may_inline, checks),
            _noting_breaks(breaks),
            patch.object(trace_rules, "check", is_other_and_skipped),
        ):
            result = self.leave_to_dynamo()
        return (result if getattr(result, "guarded_code", result) else None), breaks[-1]


def compile_decorator(
    backend: Callable[[fx.GraphModule, list[Any]], Callable[..., Any]],
    on_frame: Callable[[Frame], Any],
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator like `torch.compile`. `on_frame` returns what one of `Frame`'s methods gives."""
    context: Any = torch._dynamo.optimize(backend)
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


def never_compile(function: Callable[..., Any]) -> None:
    for each in (function, is_running):
        torch._dynamo.eval_frame.skip_code(each.__code__)


def compile_lock() -> contextlib.AbstractContextManager[Any]:
    """Dynamo compiles one frame at a time, so what is patched under this reaches no other."""
    return convert_frame.compile_lock


def example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def stack_of_error(error: Exception) -> list[traceback.FrameSummary]:
    return list(getattr(error, "real_stack", None) or ())


@contextlib.contextmanager
def _our_settings() -> Iterator[None]:
    """Also silences Dynamo's advice, which is about settings that capture overrides."""
    known = {name: value for name, value in _SETTINGS.items() if hasattr(config, name)}
    with (
        config.patch(known),
        patch.object(torch._dynamo.utils, "warn_once", lambda *_, **__: None),
        patch.object(logging.getLogger("torch._dynamo.variables.tensor"), "disabled", True),
        patch.object(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True),
    ):
        yield


@contextlib.contextmanager
def _with_our_guards(may_inline: InlineRule, checks: GuardSource) -> Iterator[None]:
    inline = InstructionTranslatorBase.inline_user_function_return
    add_ambient_guards = output_graph.OutputGraph.init_ambient_guards

    def inline_if_allowed(translator: Any, function: Any, args: Any, kwargs: Any) -> Any:
        owner = None
        with contextlib.suppress(NotImplementedError):
            owner = args[0].python_type() if args else None
        if not may_inline(function.get_code(), owner):
            raise exc.Unsupported(KEPT_OUT)
        return inline(translator, function, args, kwargs)

    def add_guards(graph: Any) -> None:
        add_ambient_guards(graph)
        graph.guards.add(GlobalStateSource().make_guard(build_guard))

    def build_guard(builder: Any, _: Any) -> None:
        description = ["a global hook, a method of a class or autocast changed"]
        answers = map(all, zip(*checks(), strict=True))
        builder.guard_manager.root.add_lambda_guard(functools.partial(next, answers), description)

    def refuse_checkpoint(*_: Any) -> None:
        # Dynamo would leave it to a compiler to restore the random seed for the second pass.
        raise exc.Unsupported("torch.utils.checkpoint")

    with (
        patch.object(InstructionTranslatorBase, "inline_user_function_return", inline_if_allowed),
        patch.object(output_graph.OutputGraph, "init_ambient_guards", add_guards),
        patch.object(CheckpointHigherOrderVariable, "call_function", refuse_checkpoint),
    ):
        yield


# The reason of a break at a call that `may_inline` refused.
KEPT_OUT = "a call that capture leaves to Python"


@contextlib.contextmanager
def _noting_breaks(breaks: list[Break | None]) -> Iterator[None]:
    """The last entry is the outcome. Dynamo recovers from some of the errors before it."""
    make_error, end_graph = exc.Unsupported.__init__, output_graph.OutputGraph.compile_subgraph

    def noting_error(error: Any, *args: Any, **kwargs: Any) -> None:
        make_error(error, *args, **kwargs)
        breaks.append(Break(error.msg, stack_of_error(error)))

    def noting_end(graph: Any, *args: Any, **kwargs: Any) -> Any:
        why = kwargs.get("reason")
        if why is None or not why.graph_break:
            breaks.append(None)
        elif not (why.reason in ("step_unsupported", "store_attr") and breaks[-1]):
            breaks.append(Break(why.reason, list(why.user_stack)))
        return end_graph(graph, *args, **kwargs)

    with (
        patch.object(exc.Unsupported, "__init__", noting_error),
        patch.object(output_graph.OutputGraph, "compile_subgraph", noting_end),
    ):
        yield
