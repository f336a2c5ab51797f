"""Where Dynamo's containers and iterators differ from Python's, mends them or breaks the graph."""

import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from torch._dynamo import output_graph, side_effects, symbolic_convert
from torch._dynamo import variables as kinds
from torch._dynamo.variables import dicts, functions

from xla_optim.compat.dynamo import before_2_7
from xla_optim.compat.dynamo.breaks import Refusal, tested_value, translators
from xla_optim.compat.dynamo.patching import around, call_builtin

_BLIND_TO_ORDER = (
    *(set, frozenset, sorted, len, bool, operator.not_, operator.eq, operator.ne),
    *(operator.and_, operator.or_, operator.sub, operator.xor),
)
_GENERATOR: Any = getattr(functions, "LocalGeneratorObjectVariable", None)  # From torch 2.7.


class _Sets:
    """Dynamo walks a set in the order of insertion, and Python in that of the hashes."""

    def __init__(self) -> None:
        self._order_matters = True
        self._in_real_order: list[tuple[Any, list[Any]]] = []  # Sets, with their first items.
        self._growing: dict[Any, set[Any]] = {}  # The real sets that comprehensions would build.

    def _call_minding_order(self, order_matters: bool, call: Any, *args: Any) -> Any:
        before, self._order_matters = self._order_matters, order_matters
        try:
            return call(*args)
        finally:
            self._order_matters = before

    def step(self, step: Any, translator: Any) -> Any:
        return self._call_minding_order(tested_value(translator) is None, step, translator)

    def call_builtin(self, call: Any, builtin: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        # A key may tie, and then sorting keeps the order.
        is_blind = builtin.fn in _BLIND_TO_ORDER and "key" not in kwargs
        result = self._call_minding_order(not is_blind, call, builtin, tx, args, kwargs)
        is_from_sequence = (
            builtin.fn is set and args and isinstance(args[0], kinds.BaseListVariable)
        )
        if is_from_sequence and all(isinstance(x, kinds.ConstantVariable) for x in args[0].items):
            self._put_in_order(result, set([x.value for x in args[0].items]))  # noqa: C403
        return result

    def _put_in_order(self, variable: Any, real: set[Any]) -> None:
        places = {value: place for place, value in enumerate(real)}
        variable.items = dict(sorted(variable.items.items(), key=lambda x: places[x[0].vt.value]))
        self._in_real_order.append((variable, list(variable.items)))

    def call_method(self, call: Any, variable: Any, tx: Any, name: str, *rest: Any) -> Any:
        real = self._growing.pop(variable, None if variable.items else set())
        result = self._call_minding_order(name == "__iter__", call, variable, tx, name, *rest)
        if real is not None and tx.current_instruction.opname == "SET_ADD" and name == "add":
            added = rest[0][0].realize()
            if isinstance(added, kinds.ConstantVariable):
                real.add(added.value)
                self._growing[variable] = real
                self._put_in_order(variable, real)
        return result

    def unpack(self, unpack: Any, variable: Any, tx: Any) -> Any:
        is_known = any(x is variable and list(x.items) == keys for x, keys in self._in_real_order)
        if variable.source and not tx.output.side_effects.is_modified(variable):
            is_known = all(key.vt.source for key in variable.items)  # Each is guarded in its place.
        if self._order_matters and len(variable.items) > 1 and not is_known:
            raise Refusal("a loop over a set")
        return unpack(variable, tx)


class _Iterators:
    """Dynamo's iterators walk a copy, where Python's see later changes to their container."""

    def __init__(self) -> None:
        self._copies: list[tuple[Any, Any]] = []  # Containers, with what walks their copies.

    def call_builtin(self, call: Any, builtin: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        function, first = builtin.fn, args[0].realize() if args else None
        if function in (map, zip):
            return _lazily(functools.partial(call, builtin, tx), function, tx, args, kwargs)
        if function in (operator.eq, operator.ne) and _are_unlike_sequences(args):
            return kinds.ConstantVariable.create(function is operator.ne)
        result = call(builtin, tx, args, kwargs)
        if function is iter and isinstance(first, kinds.ListVariable):
            result.items = first.items
        elif function in (iter, reversed) and result is not first:
            self._copies.append((getattr(first, "dv_dict", first), result))
        return result

    def change(self, note: Any, effects: Any, variable: Any) -> None:
        if any(x is variable and _is_unfinished(walker) for x, walker in self._copies):
            raise Refusal("a change to a container during a loop over it")
        note(effects, variable)


class _Generators:
    """Python closes a generator that is dropped, which leaves its `with` and `try` blocks."""

    def __init__(self) -> None:
        self._made: list[Any] = []

    def make(self, initialize: Any, generator: Any, *args: Any, **kwargs: Any) -> None:
        initialize(generator, *args, **kwargs)
        if generator.code is not Sequence.__iter__.__code__:  # Its `try` only ends the loop.
            self._made.append(generator)

    def end_graph(self, end: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        for tracer in (generator.inline_tracer for generator in self._made):
            is_ours = tracer and tracer.output is graph
            if is_ours and not tracer.generator_exhausted and is_in_a_block(tracer):
                raise Refusal("a generator that is left inside a with or try block")
        return end(graph, *args, **kwargs)

    def rebuild(self, *_: Any) -> None:
        """Dynamo would run the rest of the generator now, and hand Python the list of its items."""
        raise Refusal("a generator that outlives the recording")

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        with (
            around(_GENERATOR, "__init__", self.make),
            around(_GENERATOR, "reconstruct", self.rebuild),
            around(output_graph.OutputGraph, "compile_subgraph", self.end_graph),
        ):
            yield


@contextlib.contextmanager
def corrected() -> Iterator[None]:
    sets, iterators = _Sets(), _Iterators()
    with (
        around(symbolic_convert.InstructionTranslatorBase, "step", sets.step),
        around(kinds.BuiltinVariable, "call_function", sets.call_builtin),
        around(dicts.SetVariable, "call_method", sets.call_method),
        around(dicts.SetVariable, "unpack_var_sequence", sets.unpack),
        around(kinds.BuiltinVariable, "call_function", iterators.call_builtin),
        around(side_effects.SideEffects, "mutation", iterators.change),
        _Generators().watched() if _GENERATOR else before_2_7.corrected(),
    ):
        yield


def is_in_a_block(translator: Any) -> bool:
    """Whether an error at its present instruction would reach a `with` or a `try` of its frame."""
    entry = getattr(translator.current_instruction, "exn_tab_entry", None)
    # From Python 3.12, every generator has a handler that only converts StopIteration.
    return bool(translator.block_stack or (entry and entry.target.opname == "PUSH_EXC_INFO"))


def _lazily(make: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """A `map` or a `zip`. Dynamo would copy or drain each of its arguments, one after the other."""
    first, sequences = (args[:1], args[1:]) if function is map else ([], args)
    result = make([*first, kinds.TupleVariable([])], {})
    result.iterables = [call_builtin(iter, tx, [each], {}) for each in sequences]
    result.strict = "strict" in kwargs and bool(kwargs["strict"].as_python_constant())
    if any(isinstance(each, kinds.IteratorVariable) for each in sequences):
        result.has_unpack_var_sequence = lambda _: False
    return result


def _are_unlike_sequences(pair: Any) -> bool:
    """Dynamo compares only their items, so that a list would equal a tuple or a shape."""
    if not all(isinstance(x, kinds.BaseListVariable) for x in pair):
        return False
    first, second = ([issubclass(x.python_type(), kind) for kind in (list, tuple)] for x in pair)
    return first != second


def _is_unfinished(walker: Any) -> bool:
    if not isinstance(
        walker, kinds.ListIteratorVariable
    ):  # `reversed` gives a tuple, whose loop cannot be told.
        return True
    frames = translators(symbolic_convert.InstructionTranslator.current_tx())
    return walker.index < len(walker.items) or any(x is walker for f in frames for x in f.stack)
