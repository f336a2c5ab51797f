"""Adds the guards that Dynamo leaves out, so that whatever it reads is checked on every call."""

import cmath
import collections
import contextlib
import enum
import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._dynamo import (
    exc,
    guards,
    output_graph,
    resume_execution,
    side_effects,
    source,
    symbolic_convert,
)
from torch._dynamo import variables as kinds
from torch._dynamo.variables import builder, dicts, misc

from xla_optim import config
from xla_optim.compat.dynamo.breaks import Refusal
from xla_optim.compat.dynamo.limits import class_of
from xla_optim.compat.dynamo.patching import around
from xla_optim.source_files import TORCH

_CHECKS: Any = guards.GuardBuilder
_NATIVE: Any = torch._C._dynamo.guards
_OPERATOR_NAMES = {
    function: (f"__{name}__", f"__r{name}__")
    for function in vars(operator).values()
    if inspect.isbuiltin(function)
    and hasattr(Tensor, f"__{(name := function.__name__.rstrip('_'))}__")
}


def assignments_to(tx: Any, variable: Any) -> Any:
    """By attribute, those that Dynamo has traced, and not yet made."""
    key = getattr(variable, "mutable_local", variable)  # As torch 2.5 files them.
    return tx.output.side_effects.store_attr_mutations.get(key, {})


class Watcher(Protocol):
    def restart(self) -> None:
        """Dynamo begins the frame again, to stop earlier."""

    def note_lookup(self, owner: type, name: str) -> None:
        """The compiled code relies on what this class and its bases define under the name."""

    def note_answer(self, question: Callable[[], object]) -> object:
        """Gives its present result, which the compiled code relies on."""

    def checks(self) -> list[Iterator[bool]]:
        """Endless iterators. Compiled code runs only if the next item of each is true."""


class _Guarding:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def start_graph(self, start: Any, graph: Any) -> None:
        def build(maker: Any, _: Any) -> None:
            description = ["a global hook, a method of a class or autocast changed"]
            answers = map(all, zip(*self._watcher.checks(), strict=True))
            maker.guard_manager.root.add_lambda_guard(functools.partial(next, answers), description)

        self._watcher.restart()
        start(graph)
        graph.guards.add(source.GlobalStateSource().make_guard(build))

    def inline(self, inline: Any, tx: Any, function: Any, args: Any, kwargs: Any) -> Any:
        if owner := class_of(args[0]) if args else None:
            for name in (function.get_code().co_name, "forward", "__call__"):
                self._watcher.note_lookup(owner, name)
        if isinstance(function, kinds.UserFunctionVariable) and function.source is None:
            # Without a source, its defaults and its closure would get no guards.
            function = kinds.UserFunctionVariable(function.fn, source=_weak_source(tx, function.fn))
        return inline(tx, function, args, kwargs)

    def call_method(self, call: Any, variable: Any, tx: Any, name: str, *rest: Any) -> Any:
        self._watcher.note_lookup(variable.value_type, name)
        return call(variable, tx, name, *rest)

    def call_tensor_method(self, call: Any, variable: Any, tx: Any, name: str, *rest: Any) -> Any:
        self._rely_on_tensors(name)
        return call(variable, tx, name, *rest)

    def _rely_on_tensors(self, name: str) -> None:
        method = vars(Tensor).get(name)
        if inspect.isfunction(method) and not method.__code__.co_filename.startswith(TORCH):
            raise Refusal(f"Tensor.{name}, which has been patched,")
        self._watcher.note_lookup(Tensor, name)

    def call_builtin(self, call: Any, builtin: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if builtin.fn in _OPERATOR_NAMES and any(isinstance(x, kinds.TensorVariable) for x in args):
            for name in _OPERATOR_NAMES[builtin.fn]:
                self._rely_on_tensors(name)
        if builtin.fn is dict:
            _guard_orders(tx, args)
        if builtin.fn is id and args[0].source:
            _guard(args[0].source, _CHECKS.ID_MATCH)
        if builtin.fn not in (getattr, hasattr) or not args[1].is_python_constant():
            return call(builtin, tx, args, kwargs)
        holder, name = args[0].realize(), args[1].as_python_constant()
        read = functools.partial(call, builtin, tx, args, kwargs)
        if isinstance(holder, misc.SuperVariable):
            owner: Any = _namespace(holder.objvar) or class_of(holder.objvar)
            self._watcher.note_lookup(owner, name)
        elif isinstance(holder, kinds.UserDefinedObjectVariable):
            return self._read_from_object(read, tx, holder, name)
        elif (namespace := _namespace(holder)) is not None and not name.startswith("__"):
            origin = source.AttrSource(_give_source(tx, holder, namespace), name)
            value = inspect.getattr_static(namespace, name, holder)
            if builtin.fn is hasattr or len(args) > 2 or value is holder:
                _guard(origin, _CHECKS.HASATTR)
            if isinstance(namespace, type):
                self._watcher.note_lookup(namespace, name)
                is_literal = kinds.ConstantVariable.is_literal(value) or isinstance(
                    value, enum.Enum
                )
                if is_literal and builtin.fn is getattr:  # Dynamo takes it for a constant.
                    return builder.VariableBuilder(tx, origin)(value)
        return read()

    def _read_from_object(self, read: Any, tx: Any, holder: Any, name: str) -> Any:
        own = inspect.getattr_static(holder.value, name, None)
        if own is inspect.getattr_static(holder.value_type, name, holder):
            self._watcher.note_lookup(holder.value_type, name)
            if inspect.isfunction(own) and config.torch_release() < (2, 9):
                _guard_own_entry(holder, name)  # Later versions do so themselves.
        if holder.source is None:
            holder.cls_source = holder.cls_source or _weak_source(tx, holder.value_type)
            return read()
        origin = source.AttrSource(holder.source, name)
        try:
            result = read()
        except exc.ObservedAttributeError:
            _guard(origin, _CHECKS.HASATTR)
            raise
        is_new = holder in tx.output.side_effects.store_attr_mutations
        if inspect.ismethod(own) and not is_new and isinstance(result, kinds.UserMethodVariable):
            result.source, result.source_fn = origin, source.AttrSource(origin, "__func__")
            _guard(result.source_fn, _CHECKS.CLOSURE_MATCH)
            if result.obj.source is None:  # Before torch 2.8, for the method of another object.
                bound_to = source.AttrSource(origin, "__self__")
                result.obj = builder.VariableBuilder(tx, bound_to)(own.__self__)
        return result


@contextlib.contextmanager
def completed(watcher: Watcher) -> Iterator[None]:
    guarding, translator = _Guarding(watcher), symbolic_convert.InstructionTranslatorBase
    an_object = kinds.UserDefinedObjectVariable
    with (
        around(output_graph.OutputGraph, "init_ambient_guards", guarding.start_graph),
        around(output_graph.OutputGraph, "compile_subgraph", _end_graph),
        around(translator, "inline_user_function_return", guarding.inline),
        around(kinds.BuiltinVariable, "call_function", guarding.call_builtin),
        around(an_object, "call_method", guarding.call_method),
        around(kinds.TensorVariable, "call_method", guarding.call_tensor_method),
        around(side_effects.SideEffects, "mutation", _change),
        around(an_object, "has_key_in_generic_dict", _has_own_entry),
        around(dicts.ConstDictVariable, "unpack_var_sequence", _unpack_dictionary),
        around(dicts.ConstDictVariable, "call_method", _call_dictionary),
        around(side_effects.SideEffects, "store_attr", _assign),
        around(builder.VariableBuilder, "_wrap", _wrap),
        around(builder, "make_dupe_guard", _guard_sameness),
    ):
        yield


def _guard(origin: Any, check: Any) -> None:
    guards.install_guard(origin.make_guard(check))


def _namespace(variable: Any) -> Any:
    """The class, module or function that the variable stands for, if any."""
    if isinstance(variable, kinds.UserDefinedClassVariable | kinds.PythonModuleVariable):
        return variable.value
    if isinstance(variable, misc.AutogradFunctionVariable):
        return variable.fn_cls
    return variable.fn if type(variable) is kinds.UserFunctionVariable else None


def _weak_source(tx: Any, value: object) -> Any:
    return source.GlobalWeakRefSource(tx.store_global_weakref_by_id("__captured", value))


def _give_source(tx: Any, variable: Any, value: object) -> Any:
    """A source is the path by which a guard finds a value. Dynamo loses some on the way."""
    variable.source = variable.source or _weak_source(tx, value)
    return variable.source


def _wrap(wrap: Any, maker: Any, value: object) -> Any:
    variable = wrap(maker, value)
    if isinstance(variable, kinds.UserDefinedClassVariable):  # One in a closure has no guard.
        maker.install_guards(_CHECKS.ID_MATCH)
    elif isinstance(variable, kinds.SkipFunctionVariable):
        maker.install_guards(_CHECKS.TYPE_MATCH)
    elif isinstance(variable, kinds.ConstantVariable | kinds.TupleVariable):
        _guard_beyond_equality(maker.source, value)
    return variable


def _guard_beyond_equality(origin: Any, value: object) -> None:
    """`(1, 2)` equals `(1.0, 2)`, and `0.0` equals `-0.0`."""
    if type(value) is float and value == 0:
        _guard(origin, functools.partial(_build_sign, value))
    elif type(value) is tuple and kinds.ConstantVariable.is_literal(value):
        for place, item in enumerate(value):
            _guard(part := source.GetItemSource(origin, place), _CHECKS.TYPE_MATCH)
            _guard_beyond_equality(part, item)


def _build_sign(zero: float, maker: Any, guard: Any) -> None:
    phase = maker.get_guard_manager(guard).lambda_manager(
        python_lambda=cmath.phase,
        source=f"phase({guard.name})",
        example_value=cmath.phase(zero),
        guard_manager_enum=guards.GuardManagerType.GUARD_MANAGER,
    )
    phase.add_equals_match_guard(cmath.phase(zero), [f"{guard.name} has another sign"])


def _has_own_entry(has_key: Any, variable: Any, tx: Any, name: str) -> Any:
    _guard_own_entry(variable, name)
    return has_key(variable, tx, name)


def _guard_own_entry(variable: Any, name: str) -> None:
    if variable.source is None or not hasattr(variable.value, "__dict__"):
        return
    if name in vars(variable.value):
        _guard(source.AttrSource(variable.source, name), _CHECKS.HASATTR)
    else:
        _guard(variable.source, functools.partial(_build_absence, name))


def _build_absence(name: str, maker: Any, guard: Any) -> None:
    """torch 2.5 has this guard for modules alone."""
    entries = maker.get_guard_manager(guard).get_generic_dict_manager(
        source=f"{guard.name}.__dict__",
        example_value=vars(maker.get(guard.name)),
        guard_manager_enum=guards.GuardManagerType.GUARD_MANAGER,
    )
    entries.add_dict_contains_guard(False, name, [f"{guard.name} has gained {name}"])


def _unpack_dictionary(unpack: Any, variable: Any, tx: Any) -> Any:
    _guard_order(tx, variable)
    return unpack(variable, tx)


def _call_dictionary(call: Any, variable: Any, tx: Any, name: str, args: Any, *rest: Any) -> Any:
    if name in ("update", "__or__", "copy"):
        _guard_orders(tx, [variable, *args])
    return call(variable, tx, name, args, *rest)


def _guard_orders(tx: Any, copied: Any) -> None:
    """A copy keeps the order, which torch 2.6 does not guard."""
    for variable in copied:
        if type(variable.realize()) in (dicts.ConstDictVariable, dicts.DefaultDictVariable):
            _guard_order(tx, variable.realize())


def _assign(store: Any, effects: Any, holder: Any, *rest: Any) -> None:
    """Before torch 2.8, Dynamo forgets to repeat this for a mapping."""
    is_object = isinstance(holder, kinds.UserDefinedObjectVariable)
    if is_object and holder.source and holder.value not in effects:
        raise Refusal(f"an assignment to a {holder.value_type.__name__}")
    store(effects, holder, *rest)


def _change(note: Any, effects: Any, variable: Any) -> None:
    """Dynamo may write a changed dictionary back whole, in the order that it has seen."""
    if type(variable) in (dicts.ConstDictVariable, dicts.DefaultDictVariable):
        _guard_order(symbolic_convert.InstructionTranslator.current_tx(), variable)
    note(effects, variable)


def _guard_order(tx: Any, dictionary: Any) -> None:
    if origin := dictionary.source:
        tx.output.guard_on_key_order.add(origin if _ORDERS_BY_SOURCE else origin.name())


def _guard_sameness(_: Any, origin: Any, first_origin: Any) -> Any:
    """Dynamo leaves this guard out if one path starts at an argument and the other at a global."""
    if first_origin and first_origin != origin:
        return functools.partial(_CHECKS.DUPLICATE_INPUT, source_b=first_origin)
    return None


def _end_graph(end: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
    """An object that the code changes must not turn out to be another one that it reads."""
    effects, alike = graph.side_effects, collections.defaultdict(list)
    for variable in effects.id_to_variable.values():
        if isinstance(variable, _CONTAINERS) and _may_be_shared(variable.source, graph):
            alike[class_of(variable)].append(variable)
    holder: Any
    for holder in (x for group in alike.values() for x in group):
        is_object = isinstance(holder, kinds.UserDefinedObjectVariable)
        entries = getattr(holder.value, "__dict__", None) if is_object else None
        twin = effects.id_to_variable.get(id(entries))
        if twin is not None and (effects.is_modified(holder) or effects.is_modified(twin)):
            raise Refusal("a change to an object whose __dict__ is also used as a dictionary")
    for variable in alike.get(collections.OrderedDict, ()):
        _guard_own_order(graph, variable)
    for group in alike.values():
        if len(group) > 1 and any(map(effects.is_modified, group)):
            check = functools.partial(_build_distinctness, [x.source for x in group])
            graph.guards.add(group[0].source.make_guard(check))
    return end(graph, *args, **kwargs)


def _guard_own_order(graph: Any, ordered: Any) -> None:
    """Dynamo's guard follows the order of insertion, which `move_to_end` leaves as it is."""
    keys = [getattr(key, "vt", key) for key in getattr(ordered, "original_items", ordered.items)]
    if len(keys) < 2 or not {ordered.source, ordered.source.name()} & graph.guard_on_key_order:
        return
    if not all(isinstance(key, kinds.ConstantVariable) for key in keys):
        raise Refusal("a loop over an OrderedDict whose keys are not constants")
    code = [f"list({ordered.source.name()}) == {[key.value for key in keys]!r}"]

    def build(maker: Any, _: Any) -> None:
        maker.add_python_lambda_leaf_guard_to_root(code, code)

    graph.guards.add(ordered.source.make_guard(build))


def _may_be_shared(origin: Any, graph: Any) -> bool:
    """A module's own tables are too many to compare, and annotations cannot be guarded."""
    if type(origin).__name__ == "SkipGuardSource":
        return False
    if isinstance(origin, source.LocalSource):  # Each call makes its own `**keywords`.
        code = graph.root_tx.f_code
        resumed = resume_execution.ContinueExecutionCache.generated_code_metadata.get(code)
        return bool(origin.local_name != inspect.getargs(resumed.code if resumed else code).varkw)
    return origin is not None and getattr(origin, "member", None) not in _PRIVATE_TABLES


def _build_distinctness(origins: list[Any], maker: Any, _: Any) -> None:
    managers = list(map(maker.get_guard_manager_from_source, origins))
    names = [origin.name() for origin in origins]
    description = ["two objects have become one"]
    if any(isinstance(manager, _NATIVE.DictGuardManager) for manager in managers):
        ids = ", ".join(f"id({name})" for name in names)  # Those take no guard of the other kind.
        maker.add_python_lambda_leaf_guard_to_root([f"len({{{ids}}}) == {len(names)}"], description)
    else:
        _NATIVE.install_no_tensor_aliasing_guard(managers, names, description)


_CONTAINERS = (kinds.BaseListVariable, dicts.ConstDictVariable, kinds.UserDefinedObjectVariable)
_PRIVATE_TABLES = ("_parameters", "_buffers", "_modules")
_ORDERS_BY_SOURCE = hasattr(output_graph, "OutputGraphGuardsState")  # From torch 2.8.
