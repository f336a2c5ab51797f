"""Holds Dynamo to an allow-list. Whatever is not on it breaks the graph, and runs as Python."""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Collection, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo import exc, guards, output_graph, side_effects, source, symbolic_convert
from torch._dynamo import variables as kinds
from torch._dynamo.variables import base, builder, dicts, functions, misc

from xla_optim.compat.dynamo.breaks import Cause, Refusal
from xla_optim.compat.dynamo.patching import around
from xla_optim.compat.tensors import is_plain

_Ask = Callable[[Callable[[], object]], object]
_CONTAINERS = (kinds.ListVariable, dicts.ConstDictVariable, dicts.SetVariable)
_IN_PLACE = (
    operator.iadd,
    operator.imul,
    operator.isub,
    operator.iand,
    operator.ior,
    operator.ixor,
)
_CACHED_FUNCTION = type(functools.cache(len))


class AllowList(NamedTuple):
    """A kind is the name of one of Dynamo's classes of variable, without "Variable"."""

    values: Collection[str]  # Kinds.
    changed_in_place: Collection[str]  # Kinds.
    assigned_to: Collection[str]  # Kinds whose attributes or contents may be set.
    container_methods: Collection[str]  # Of lists, dictionaries and sets.
    builtins: Collection[object]
    tensor_attributes: Collection[str]
    tensor_questions: Collection[str]  # Methods that Dynamo answers itself.
    reads: Collection[object]  # Methods and operators that need a tensor's value.
    is_question: Callable[[object], bool]  # The same for torch's functions.
    is_op: Callable[[object], bool]  # Is given a function, or the name of a tensor's method.
    has_known_layout: Callable[[type], bool]
    is_fixed_answer: Callable[[FunctionType], bool]  # Is given a function under `lru_cache`.
    # Is given a function's code, and the class of the call's first argument.
    may_inline: Callable[[CodeType, type | None], bool]


def kind_of(variable: Any) -> str:
    return type(variable).__name__.replace("Variable", "")


class Opaque(base.VariableTracker):
    """A value that Dynamo may pass around, and knows nothing about but its class."""

    _nonvar_fields = {"value_type", "owner", *base.VariableTracker._nonvar_fields}  # noqa: RUF012

    def __init__(self, value_type: type, owner: type, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.value_type, self.owner = value_type, owner

    def python_type(self) -> type:
        return self.value_type

    def var_getattr(self, tx: Any, name: str) -> Any:
        """A method is refused only when it is called, because Dynamo can resume after a call."""
        method = inspect.getattr_static(self.value_type, name, None)
        if not callable(method):
            self.refuse()
        return Opaque(type(method), self.owner, source=source.AttrSource(self.source, name))

    def refuse(self, *_: Any, **__: Any) -> Any:
        raise Refusal(f"an object of type {self.owner.__name__}", self.owner)

    call_function = call_method = call_hasattr = call_obj_hasattr = refuse


class Modelled(base.VariableTracker):
    """An object that we model ourselves. It refuses whatever its subclass does not define."""

    _nonvar_fields = {"title", "subject", *base.VariableTracker._nonvar_fields}  # noqa: RUF012

    def __init__(self, title: str, subject: object = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.title, self.subject = title, subject

    def var_getattr(self, tx: Any, name: str) -> Any:
        origin = self.source and source.AttrSource(self.source, name)
        return misc.GetAttrVariable(self, name, source=origin)

    def refuse(self, *_: Any, **__: Any) -> Any:
        raise Refusal(self.title, self.subject)

    call_function = call_method = call_hasattr = call_obj_hasattr = reconstruct = refuse


class _Enforcer:
    def __init__(self, allowed: AllowList, ask: _Ask) -> None:
        self._allowed, self._ask = allowed, ask

    def make_variable(self, initialize: Any, variable: Any, *args: Any, **kwargs: Any) -> None:
        if kind_of(variable) not in self._allowed.values and not isinstance(
            variable, Opaque | Modelled
        ):
            raise Refusal(f"a value of the kind {kind_of(variable)}")
        initialize(variable, *args, **kwargs)

    def make_object(self, initialize: Any, variable: Any, value: Any, **kwargs: Any) -> None:
        is_new_context = isinstance(
            variable, misc.AutogradFunctionContextVariable
        ) and not kwargs.get("source")
        if not (is_new_context or self._allowed.has_known_layout(type(value))):
            raise Refusal(f"an object of type {type(value).__name__}", type(value))
        initialize(variable, value, **kwargs)

    def call_class(self, call: Any, variable: Any, *args: Any) -> Any:
        if hasattr(variable.value, "__del__"):  # It would run for Dynamo's example, and only then.
            raise Refusal(f"an object of type {variable.value.__name__}", variable.value)
        return call(variable, *args)

    def wrap(self, wrap: Any, maker: Any, value: Any) -> Any:
        origin = maker.source
        if isinstance(value, torch.optim.Optimizer):  # Dynamo's own model edits its options.
            return maker.wrap_user_defined(value)
        cached = value.__wrapped__ if type(value) is _CACHED_FUNCTION else None
        if inspect.isfunction(cached) and self._allowed.is_fixed_answer(cached):
            maker.install_guards(guards.GuardBuilder.ID_MATCH)
            return misc.LambdaVariable(functools.partial(self._answer, value), source=origin)
        if not _is_changed_by_tracing(value):
            try:
                return wrap(maker, value)
            except exc.Unsupported as error:
                vars(error).update(is_heeded=True)
        guards.install_guard(origin.make_guard(guards.GuardBuilder.TYPE_MATCH))
        return Opaque(type(value), type(value), source=origin)

    def _answer(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        if not all(x.is_python_constant() for x in (*args, *kwargs.values())):
            _refuse_call(function)
        keywords = {name: x.as_python_constant() for name, x in kwargs.items()}
        question = functools.partial(function, *(x.as_python_constant() for x in args), **keywords)
        return kinds.ConstantVariable.create(self._ask(question))

    def change(self, note: Any, effects: Any, variable: Any) -> None:
        if kind_of(variable) not in self._allowed.changed_in_place:
            raise Refusal(f"a change to a value of the kind {kind_of(variable)}")
        note(effects, variable)

    def assign(self, store: Any, effects: Any, variable: Any, name: str, value: Any) -> None:
        if kind_of(variable.realize()) not in self._allowed.assigned_to:
            raise Refusal(f"an assignment to .{name} of a {kind_of(variable.realize())}")
        if isinstance(value, misc.DeletedVariable) and variable.source:
            raise Refusal(f"the deletion of .{name}")
        store(effects, variable, name, value)

    def call_container_method(
        self, call: Any, variable: Any, tx: Any, name: str, *rest: Any
    ) -> Any:
        if name not in self._allowed.container_methods:
            raise Refusal(f"the method {name} of a container")
        return call(variable, tx, name, *rest)

    def call_builtin(self, call: Any, builtin: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        function = builtin.fn
        if function in self._allowed.reads and isinstance(args and args[0], kinds.TensorVariable):
            raise Refusal(function.__name__, function, Cause.READ)
        is_error = isinstance(function, type) and issubclass(function, BaseException)
        if not (is_error or function in self._allowed.builtins):
            raise Refusal(f"a call of {function.__name__}", function)
        if function in (operator.is_, operator.is_not) and any(map(_is_unread_attribute, args)):
            raise Refusal("a test of an attribute that Dynamo has not read")
        if function in _IN_PLACE and isinstance(args[0], _CONTAINERS):
            name = f"__{function.__name__}__"
            if name not in self._allowed.container_methods:
                raise Refusal(f"the method {name} of a container")
        if function is getattr and isinstance(args[0], kinds.TensorVariable):
            self._check_tensor_attribute(args[1].as_python_constant())
        return call(builtin, tx, args, kwargs)

    def call_imitation(self, call: Any, imitation: Any, *args: Any) -> Any:
        """For the functions written in C that Dynamo has rewritten in Python."""
        if imitation.fn not in self._allowed.builtins:
            _refuse_call(imitation.fn)
        return call(imitation, *args)

    def _check_tensor_attribute(self, name: str) -> None:
        is_field = inspect.isdatadescriptor(inspect.getattr_static(Tensor, name, None))
        if is_field and name not in self._allowed.tensor_attributes:
            raise Refusal(f"Tensor.{name}")

    def call_tensor_method(self, call: Any, tensor: Any, tx: Any, name: str, *rest: Any) -> Any:
        if name in self._allowed.reads:
            raise Refusal(name, cause=Cause.READ)
        if not (name in self._allowed.tensor_questions or self._allowed.is_op(name)):
            raise Refusal(f"Tensor.{name}", getattr(getattr(Tensor, name, None), "__code__", None))
        return call(tensor, tx, name, *rest)

    def call_torch(self, call: Any, function: Any, *args: Any) -> Any:
        if not (self._allowed.is_op(function.value) or self._allowed.is_question(function.value)):
            _refuse_call(function.value)
        return call(function, *args)

    def add_op(self, add: Any, tracer: Any, kind: str, target: Any, *args: Any, **kw: Any) -> Any:
        if kind not in ("placeholder", "output") and not self._allowed.is_op(target):
            _refuse_call(target)
        return add(tracer, kind, target, *args, **kw)

    def inline(self, inline: Any, translator: Any, function: Any, args: Any, kwargs: Any) -> Any:
        code, owner = function.get_code(), class_of(args[0]) if args else None
        if not self._allowed.may_inline(code, owner):
            raise Refusal(f"a call of {code.co_name}", code, Cause.KEPT_OUT)
        return inline(translator, function, args, kwargs)


@contextlib.contextmanager
def held_to(allowed: AllowList, ask: _Ask) -> Iterator[None]:
    """`ask` calls a function now, and again in a guard."""
    check, translator = _Enforcer(allowed, ask), symbolic_convert.InstructionTranslatorBase
    with (
        around(base.VariableTracker, "__init__", check.make_variable),
        around(kinds.UserDefinedObjectVariable, "__init__", check.make_object),
        around(kinds.UserDefinedClassVariable, "call_function", check.call_class),
        around(builder.VariableBuilder, "_wrap", check.wrap),
        around(side_effects.SideEffects, "mutation", check.change),
        around(side_effects.SideEffects, "store_attr", check.assign),
        around(kinds.ListVariable, "call_method", check.call_container_method),
        around(dicts.ConstDictVariable, "call_method", check.call_container_method),
        around(dicts.SetVariable, "call_method", check.call_container_method),
        around(kinds.BuiltinVariable, "call_function", check.call_builtin),
        around(functions.PolyfilledFunctionVariable, "call_function", check.call_imitation),
        around(kinds.TensorVariable, "call_method", check.call_tensor_method),
        around(kinds.TorchInGraphFunctionVariable, "call_function", check.call_torch),
        around(output_graph.SubgraphTracer, "create_proxy", check.add_op),
        around(translator, "inline_user_function_return", check.inline),
        # Dynamo would call some of these once, while it compiles, and keep the result.
        around(
            kinds.SkipFunctionVariable, "call_function", lambda _, x, *__: _refuse_call(x.value)
        ),
        around(functions, "invoke_and_store_as_constant", lambda _, tx, x, *__: _refuse_call(x)),
    ):
        yield


def class_of(variable: Any) -> type | None:
    with contextlib.suppress(NotImplementedError):
        return variable.python_type()  # type: ignore[no-any-return]
    return None


def _refuse_call(function: Any) -> None:
    name = getattr(function, "__name__", function)
    raise Refusal(f"a call of {name}", getattr(function, "__code__", function))


def _is_changed_by_tracing(value: object) -> bool:
    """Dynamo would make a lazy module's weights while it compiles, and rewrite a subclass's ops."""
    if isinstance(value, Tensor):
        return not is_plain(value)
    return isinstance(value, torch.nn.Module) and "_initialize_hook" in vars(value)


def _is_unread_attribute(variable: Any) -> bool:
    """Dynamo puts off reading an attribute that it does not know, and says that it is not None."""
    if not isinstance(variable, misc.GetAttrVariable) or variable.name == "__doc__":
        return False
    return not callable(inspect.getattr_static(class_of(variable.obj), variable.name, None))
