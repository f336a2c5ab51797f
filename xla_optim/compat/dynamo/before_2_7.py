"""Corrections for torch 2.5 and 2.6, whose Dynamo runs a generator to its end once it is made."""

import contextlib
import dis
import inspect
from collections.abc import Iterator
from typing import Any

from torch._dynamo import output_graph, side_effects, symbolic_convert
from torch._dynamo import variables as kinds
from torch._dynamo.variables import iter as iterators

from xla_optim.compat.dynamo.breaks import Refusal
from xla_optim.compat.dynamo.patching import around
from xla_optim.source_files import TORCH

_BLOCKS = ("SETUP_WITH", "SETUP_FINALLY", "PUSH_EXC_INFO")


@contextlib.contextmanager
def corrected() -> Iterator[None]:
    """Allows only torch's own generators, over what cannot change or have effects meanwhile."""
    drained: list[Any] = []
    has_blocks = False

    def inline(inline: Any, tx: Any, function: Any, args: Any, kwargs: Any) -> Any:
        nonlocal has_blocks
        code = function.get_code()
        if code.co_flags & inspect.CO_GENERATOR:
            given = [x.realize() for x in args]
            given += [each for x in given for each in getattr(x, "iterables", ())]
            is_lazy = any(isinstance(x, iterators.MapVariable) for x in given)
            if is_lazy or not code.co_filename.startswith(TORCH):
                has_blocks |= any(x.opname in _BLOCKS for x in dis.get_instructions(code))
                raise Refusal("a generator")
            drained.extend(getattr(x, "items", None) for x in given)
        return inline(tx, function, args, kwargs)

    def end_graph(end: Any, *args: Any, **kwargs: Any) -> Any:
        if has_blocks:  # The code that resumes would keep it alive, and so inside its block.
            raise Refusal("a generator with a with or try block")
        return end(*args, **kwargs)

    def change(note: Any, effects: Any, variable: Any) -> None:
        if isinstance(variable, kinds.ListVariable) and any(variable.items is x for x in drained):
            raise Refusal("a change to a list that a generator reads")
        note(effects, variable)

    def read_class(read: Any, owner: Any, tx: Any, name: str) -> Any:
        if not hasattr(owner.value, name):  # Dynamo would give None.
            raise Refusal(f"a missing attribute of {owner.value.__name__}")
        return read(owner, tx, name)

    with (
        around(symbolic_convert.InstructionTranslatorBase, "inline_user_function_return", inline),
        around(output_graph.OutputGraph, "compile_subgraph", end_graph),
        around(side_effects.SideEffects, "mutation", change),
        around(kinds.UserDefinedClassVariable, "var_getattr", read_class),
    ):
        yield
