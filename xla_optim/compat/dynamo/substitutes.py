"""Gives Dynamo our own model of a few functions and objects that it could not follow."""

import contextlib
import copy
import functools
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch._dynamo import guards, output_graph, symbolic_convert
from torch._dynamo.variables import builder, misc
from torch.utils.hooks import BackwardHook

from xla_optim.compat import recomputation
from xla_optim.compat.dynamo import copies, messages, regions, scopes, sharding
from xla_optim.compat.dynamo.guards import Watcher
from xla_optim.compat.dynamo.patching import around

# Each is given Dynamo's translator, and then the call's arguments as variables.
_OF_TORCH_XLA: dict[tuple[str, str], Callable[..., Any]] = {
    ("torch_xla.utils.checkpoint", "checkpoint"): regions.torch_xlas_checkpoint,
    ("torch_xla.distributed.spmd.xla_sharding", "mark_sharding"): sharding.mark,
    ("torch_xla.debug.profiler", "Trace"): scopes.Scope.make,
}


@contextlib.contextmanager
def in_place(watcher: Watcher) -> Iterator[None]:
    models: dict[int, Callable[..., Any]] = {
        id(recomputation.checkpoint): regions.torchs_checkpoint,
        id(BackwardHook): sharding.backward_hook,
        id(warnings.warn): messages.warn,
        id(copy.deepcopy): functools.partial(copies.deep_copy, watcher),
    }
    for (home, name), model in _OF_TORCH_XLA.items():
        if home in sys.modules:
            models[id(getattr(sys.modules[home], name))] = model

    def wrap(wrap: Any, maker: Any, value: Any) -> Any:
        is_logger = issubclass(type(value), logging.Logger)
        if not is_logger and id(value) not in models:
            return wrap(maker, value)
        maker.install_guards(guards.GuardBuilder.ID_MATCH)
        if is_logger:
            return messages.Logger(value, source=maker.source)
        return misc.LambdaVariable(functools.partial(_call, models[id(value)]), source=maker.source)

    translator = symbolic_convert.InstructionTranslatorBase
    with (
        around(builder.VariableBuilder, "_wrap", wrap),
        copies.kept_inside(),
        around(output_graph.SubgraphTracer, "create_proxy", scopes.add_op),
        around(
            translator, "inline_user_function_return", functools.partial(copies.inline, watcher)
        ),
    ):
        yield


def _call(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    tx = symbolic_convert.InstructionTranslator.current_tx().output.current_tx
    return model(tx, *args, **kwargs)
