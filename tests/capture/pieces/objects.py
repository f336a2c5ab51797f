"""Objects, classes, functions, closures, globals and modules."""

import collections
import contextlib
import dataclasses
import enum
import functools
import os
import types
import typing

import torch
from capture.pieces.registry import Piece, assigning, piece, storing
from torch import nn

GAIN, CALLS, SHARED = 1.0, 0, None


@piece
def a_global():
    globals().update(GAIN=1.5)
    return Piece(lambda h: h * GAIN, storing(globals(), "GAIN", 2.0, 2, -1.0))


@piece
def a_global_that_is_assigned():
    globals().update(CALLS=0)

    def use(h):
        global CALLS
        CALLS += 1
        return h * CALLS

    return Piece(use, storing(globals(), "CALLS", 0, 7), lambda: CALLS)


@piece
def functions_that_are_only_passed_on():
    box = [print, torch.compiler.disable(lambda: None)]

    def use(h):
        return h + (box[0] is None) + (box[1] is None)

    return Piece(use, [*storing(box, 0, os.getcwd, None), *storing(box, 1, None)])


@piece
def a_subclass_of_ordered_dict():
    class Output(collections.OrderedDict):
        pass

    output = Output(scale=2.0)
    return Piece(lambda h: h * output["scale"], storing(output, "scale", 3.0))


@piece
def a_global_that_is_also_reached_another_way():
    box = [torch.full((4,), 2.0).to("xla")]
    globals().update(SHARED=box[0])
    return Piece(lambda h: h * box[0] - SHARED, storing(box, 0, torch.ones(4).to("xla"), box[0]))


@piece
def a_closure():
    scale, calls = 1.5, 0

    def use(h):
        nonlocal calls
        calls += 1

        def inner(y, shift=0.25):
            return y * scale + shift

        return inner(h)

    def change():
        nonlocal scale
        scale += 1

    return Piece(use, [change, change], lambda: calls)


@piece
def a_class_attribute():
    class Config:
        scale = 1.5

    return Piece(lambda h: h * Config.scale, assigning(Config, "scale", 2.0, 3, True))


@piece
def an_inherited_attribute():
    class Base:
        scale = 1.5

    class Derived(Base):
        pass

    thing = Derived()
    changes = [assigning(x, "scale", 2.0 + i)[0] for i, x in enumerate((Base, Derived, thing))]
    return Piece(lambda h: h * thing.scale + type(thing).scale + thing.__class__.scale, changes)


class Mode(enum.Enum):
    PLAIN, NEGATED = 1, 2


@piece
def an_enum_on_a_class():
    class Config:
        mode = Mode.PLAIN

    def use(h):
        return -h if Config.mode is Mode.NEGATED else h + Config.mode.value

    return Piece(use, assigning(Config, "mode", Mode.NEGATED, Mode.PLAIN))


@piece
def a_class_in_a_closure():
    def make(factor):
        class Scaler:
            @staticmethod
            def apply(h):
                return h * factor

        return Scaler

    kind = make(2.0)

    def change():
        nonlocal kind
        kind = make(3.0)

    return Piece(lambda h: kind.apply(h), [change])


def coming_and_going(holder, read):
    changes = [*assigning(holder, "extra", 2.0, 3.0), lambda: remove(holder, "extra")]
    return Piece(lambda h: h * read(holder), changes)


def remove(holder, name):
    with contextlib.suppress(AttributeError):
        delattr(holder, name)


def by_default(holder):
    return getattr(holder, "extra", 0.5)


def by_asking(holder):
    return holder.extra if hasattr(holder, "extra") else 0.5


def by_trying(holder):
    try:
        return holder.extra
    except AttributeError:
        return 0.5


class Thing:
    pass


@piece
def a_late_attribute_of_an_object():
    return coming_and_going(Thing(), by_trying)


@piece
def a_late_entry_of_an_object():
    return coming_and_going(Thing(), lambda holder: holder.__dict__.get("extra", 0.5))


@piece
def a_late_attribute_of_a_namespace():
    return coming_and_going(types.SimpleNamespace(), by_default)


@piece
def a_late_attribute_of_a_class():
    return coming_and_going(type("Local", (), {}), by_trying)


@piece
def a_late_attribute_of_a_function():
    return coming_and_going(lambda: None, by_asking)


@piece
def a_late_attribute_of_a_python_module():
    return coming_and_going(types.ModuleType("settings"), by_default)


@piece
def a_late_attribute_of_a_torch_module():
    return coming_and_going(nn.Identity(), by_trying)


@piece
def attributes_that_are_set():
    thing, name = Thing(), ["a"]

    def use(h):
        setattr(thing, name[0], h.detach() * 2)
        return h + getattr(thing, name[0])

    return Piece(use, storing(name, 0, "b"), lambda: dict(vars(thing)))


@piece
def methods_that_are_replaced():
    class Base:
        def scale(self, h, factor=2.0):
            return h * factor

    class Derived(Base):
        def scale(self, h):
            return super().scale(h) + 1

    thing = Derived()
    changes = [
        *assigning(Base.scale, "__defaults__", (3.0,)),
        *assigning(Base, "scale", lambda self, h: h * 4),
        *assigning(Derived, "scale", lambda self, h: h * 5),
        *assigning(thing, "scale", lambda h: h * 6),
    ]
    return Piece(lambda h: thing.scale(h), changes)


@piece
def a_method_that_gets_new_code():
    class Scaler:
        def __call__(self, h):
            return h * 2

        def __getitem__(self, key):
            return 1.0

    scaler = Scaler()
    changes = [
        *assigning(Scaler.__call__, "__code__", (lambda self, h: h * 3).__code__),
        *assigning(Scaler, "__getitem__", lambda self, key: 2.0),
    ]
    return Piece(lambda h: scaler(h) + scaler[0], changes)


@piece
def properties_and_class_methods():
    state = [1.0]

    class Config:
        base = 2.0

        @property
        def scale(self):
            return state[0]

        @classmethod
        def shift(cls):
            return cls.base

    config = Config()
    changes = [
        *storing(state, 0, 1.5),
        *assigning(Config, "base", 3.0),
        *assigning(Config, "scale", property(lambda self: 4.0)),
        *assigning(Config, "shift", classmethod(lambda cls: 5.0)),
    ]
    return Piece(lambda h: h * config.scale + Config.shift() + config.shift(), changes)


@piece
def a_bound_method_as_an_attribute():
    class Ops(nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.factor = factor

        def times(self, h):
            return h * self.factor

        def plus(self, h):
            return h + self.factor

    holder, first, second, thing = nn.Identity(), Ops(2.0), Ops(3.0), Thing()
    holder.act = first.times
    thing.act = types.MethodType(lambda self, h: h + 1, thing)
    changes = [
        *assigning(holder, "act", first.plus, second.plus),
        *assigning(thing, "act", types.MethodType(lambda self, h: h + 2, thing)),
    ]
    return Piece(lambda h: thing.act(holder.act(h)), changes)


@piece
def a_function_attribute():
    def scale(h, *, shift=1.0):
        return h * scale.factor + shift + len(scale.__code__.co_varnames)

    scale.factor = 2.0
    changes = [*assigning(scale, "factor", 3.0), *storing(scale.__kwdefaults__, "shift", 2.0)]
    return Piece(scale, changes)


@piece
def partials_and_lambdas():
    def scale(factor, h, shift):
        return h * factor + shift

    box = [functools.partial(scale, 2.0, shift=1.0)]
    others = [functools.partial(scale, 3.0, shift=1.0), torch.sin, lambda h: -h]
    return Piece(lambda h: functools.partial(box[0])(h), storing(box, 0, *others))


@piece
def identities():
    first, second = Thing(), Thing()
    box, known = [first], {id(first)}
    return Piece(lambda h: h * (2 if id(box[0]) in known else 3), storing(box, 0, second, first))


@dataclasses.dataclass
class Open:
    scale: float = 2.0


@dataclasses.dataclass(frozen=True)
class Frozen:
    shift: float = 1.0


@piece
def dataclasses_of_both_kinds():
    box = [Open(), Frozen()]

    def use(h):
        made = Open(box[0].scale + len(dataclasses.fields(box[0])))
        return h * made.scale + Frozen(typing.cast(typing.Any, box[1].shift)).shift

    return Piece(use, [*assigning(box[0], "scale", 3.0), *storing(box, 1, Frozen(4.0))])


@piece
def context_managers():
    state, order = {"scale": 1.0, "inner": 2.0}, []

    @contextlib.contextmanager
    def scaled():
        before, state["scale"] = state["scale"], state["inner"]
        yield
        state["scale"] = before

    class Noting:
        def __enter__(self):
            self.label = state["inner"]

        def __exit__(self, *_):
            order[:] = [self.label]

    def use(h):
        with scaled(), Noting(), contextlib.nullcontext():
            h = h * state["scale"]
        return h + state["scale"]

    changes = [*storing(state, "inner", 3.0), *storing(state, "scale", 0.5)]
    return Piece(use, changes, lambda: [dict(state), list(order)])


@piece
def modules_and_their_hooks():
    layers = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Dropout(0.25)).to("xla")
    layers[1].register_forward_hook(lambda module, inputs, output: output * 2)

    def use(h):
        layers.last = layers[0].last = h.detach().sum()
        return layers(h) + layers[:2](h)

    changes = [
        lambda: layers[1].register_forward_hook(lambda module, inputs, output: output + 1),
        *storing(layers, 1, nn.ReLU()),
        layers.eval,
        lambda: layers[0].bias.requires_grad_(False),
    ]
    return Piece(use, changes, lambda: [layers.last, layers[0].last, layers[0].weight.grad])


@piece
def a_module_with_a_buffer_that_is_replaced():
    class Averaging(nn.Module):
        def __init__(self):
            super().__init__()
            self.rate = 0.5
            self.register_buffer("mean", torch.zeros(4))

        def forward(self, h):
            self.mean = self.mean.lerp(h.detach().mean(0), self.rate)
            self.shape = h.shape
            return h - self.mean

    module = Averaging().to("xla")
    return Piece(module, assigning(module, "rate", 0.25), lambda: [module.mean, module.shape])
