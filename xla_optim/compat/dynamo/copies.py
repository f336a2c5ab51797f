"""Deep copies of an object that holds only plain data, such as a model's config.

The copy is made while Dynamo compiles, and a guard checks that the original has stayed as it was.
All calls share that copy. So it may not leave the compiled code, and edits to it are only traced.
"""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo import codegen, guards, output_graph, source
from torch._dynamo import variables as kinds
from torch._dynamo.variables import builder
from torch._guards import ChainedSource, Source

from xla_optim.compat.dynamo.breaks import Refusal
from xla_optim.compat.dynamo.guards import Watcher, assignments_to
from xla_optim.compat.dynamo.patching import around

_NAME = "__xla_optim_copy"
_ATOMS = (bool, int, float, str, type(None), torch.dtype)
_CONTAINERS = (list, tuple, dict)
_WAYS_TO_COPY = ("__deepcopy__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")


def deep_copy(watcher: Watcher, tx: Any, original: Any, *rest: Any, **keywords: Any) -> Any:
    if rest or keywords or not _is_plain(tx, original := original.realize()):
        raise Refusal("a call of deepcopy", copy.deepcopy)
    return _copied(watcher, tx, original, copy.deepcopy)


def inline(watcher: Watcher, inline: Any, tx: Any, function: Any, args: Any, kwargs: Any) -> Any:
    """For seq2seq models, transformers derives a config in a way that is beyond Dynamo."""
    kind = getattr(sys.modules.get("transformers.configuration_utils"), "PreTrainedConfig", None)
    derive: Any = getattr(kind, "get_text_config", None)
    if (
        derive
        and function.get_code() is derive.__code__
        and _is_plain(tx, config := args[0].realize())
    ):
        values = [x.as_python_constant() for x in args[1:]]
        keywords = {name: x.as_python_constant() for name, x in kwargs.items()}
        present = _as_edited(tx, config)
        if derive(present, *values, **keywords) is not present:
            return _copied(watcher, tx, config, lambda x: derive(x, *values, **keywords))
    return inline(tx, function, args, kwargs)


def _is_plain(tx: Any, variable: Any) -> bool:
    if type(variable) is not kinds.UserDefinedObjectVariable or variable.source is None:
        return False
    value, effects = variable.value, tx.output.side_effects
    *classes, _ = type(value).__mro__
    if any(name in vars(x) for x in classes for name in (*_WAYS_TO_COPY, "__slots__", "__new__")):
        return False
    parts = list(_parts(vars(value), depth=8))
    edits = assignments_to(tx, variable).values()
    mutable = [id(x) for x in parts if type(x) not in (*_ATOMS, tuple)]
    tracked = filter(None, map(effects.id_to_variable.get, mutable))
    return (
        all(type(x) in (*_ATOMS, *_CONTAINERS) for x in parts)
        and all(isinstance(x, kinds.ConstantVariable) for x in edits)
        and not any(map(effects.is_modified, tracked))
    )


def _parts(value: Any, depth: int) -> Iterator[Any]:
    yield value if depth else Ellipsis
    if depth and type(value) in _CONTAINERS:
        for item in [*value, *value.values()] if type(value) is dict else value:
            yield from _parts(item, depth - 1)


def _as_edited(tx: Any, variable: Any) -> Any:
    """The object with the assignments that Dynamo has traced, and not yet made."""
    present = copy.copy(variable.value)
    for name, value in assignments_to(tx, variable).items():
        vars(present)[name] = value.value
    return present


def _contents(value: object) -> str:
    return repr(vars(value))


def _copied(watcher: Watcher, tx: Any, original: Any, make: Callable[[Any], Any]) -> Any:
    guards.install_guard(original.source.make_guard(guards.GuardBuilder.ID_MATCH))
    watcher.note_answer(functools.partial(_contents, original.value))
    made = make(_as_edited(tx, original))
    origin = source.GlobalSource(tx.output.install_global(_NAME, made))
    return builder.VariableBuilder(tx, origin)(made)


@contextlib.contextmanager
def kept_inside() -> Iterator[None]:
    with (
        around(output_graph.OutputGraph, "compile_subgraph", _end_graph),
        around(codegen.PyCodegen, "__call__", _generate),
    ):
        yield


def _end_graph(end: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
    edits = output.side_effects.store_attr_mutations
    for copied in list(filter(_is_of_a_copy, edits)):
        del edits[copied]
    return end(output, *args, **kwargs)


def _generate(generate: Any, code: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_of_a_copy(value):
        return generate(code, value, *args, **kwargs)
    if not isinstance(value, kinds.ConstantVariable):
        raise Refusal("a copy that outlives the recording", copy.deepcopy)
    return generate(code, kinds.ConstantVariable.create(value.value), *args, **kwargs)


def _is_of_a_copy(value: Any) -> bool:
    origin = value if isinstance(value, Source) else getattr(value, "source", None)
    while isinstance(origin, ChainedSource):
        origin = origin.base
    return isinstance(origin, source.GlobalSource) and origin.global_name.startswith(_NAME)
