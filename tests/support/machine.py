"""Does to our optimizer and to torch's, in random order, what users do between steps.

`python -m support.machine WHERE SECONDS [SEED]` tries new sequences for that long, and prints the
first that fails. WHERE is `xla`, `default`, a CPU back end, or `cpu` for all of those in turn.
"""

import collections
import copy
import functools
import io
import itertools
import math
import os
import pickle
import random
import sys
import time
import traceback
from typing import NamedTuple
from unittest import mock

import hypothesis
import torch
from hypothesis import HealthCheck, Phase, stateful
from hypothesis import strategies as st
from torch.utils._pytree import tree_map_only

from support.cases import Case
from support.training import sync, to_device

ON_CPU = ("default", "aten", "kernel", "foreach", "tensor")
CASES = [
    Case("Adam", {"lr": 0.05, "betas": (0.8, 0.9), "amsgrad": True}),
    Case("AdamW", {"lr": 0.05, "betas": (0.8, 0.9), "weight_decay": 0.1}),
    Case("SGD", {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}),
    Case("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.5}),
    Case("NAdam", {"lr": 0.05, "betas": (0.8, 0.9)}),
    Case("ASGD", {"lr": 0.05, "lambd": 0.1, "t0": 1}),
    Case("RMSprop", {"lr": 0.02, "alpha": 0.9, "momentum": 0.5}),
    Case("Adagrad", {"lr": 0.05, "lr_decay": 0.1}),
    Case("Adafactor", {"lr": 0.05}),
]
# Neither changes a step whose gradients are finite.
FEATURES = [{}, {}, {"skip_nonfinite": True}, {"max_grad_norm": math.inf}]
OPTION_CHANGES = [
    ("lr", 0.01),
    ("lr", 0.1),
    ("weight_decay", 0.0),
    ("weight_decay", 0.02),
    ("maximize", True),
    ("betas", (0.6, 0.95)),
    ("momentum", 0.25),
]

# On XLA the state of small parameters of one shape is stacked, and that of a large one is not.
SQUARE, WIDE, VECTOR, LARGE = (3, 3), (2, 3), (3,), (129, 129)
COMMON = (SQUARE, SQUARE, WIDE, SQUARE, WIDE, SQUARE)
LAYOUTS = [COMMON, COMMON, COMMON, (SQUARE, SQUARE, VECTOR, LARGE, VECTOR, WIDE)]
SCALARS = ("step", "mu_product", "eta", "mu")

# Each keeps a second moment non-negative.
EDITS = {
    "zero_": lambda x: x.zero_(),
    "mul_": lambda x: x.mul_(0.5),
    "data.zero_": lambda x: x.data.zero_(),
    "index": lambda x: x.__setitem__(0, 0.5),
    "row.mul_": lambda x: x[-1].mul_(0.5),
    "t_": lambda x: x.t_(),
}
VIEWS = {
    "itself": lambda x: x,
    "detach": lambda x: x.detach(),
    "data": lambda x: x.data,
    "t": lambda x: x.t(),
    "row": lambda x: x[0] if x.ndim else x[...],
}

one_of = st.sampled_from
places = one_of(range(len(COMMON)))
picks = one_of(range(24))  # Taken modulo the number of candidates.


class Held(NamedTuple):
    key: str
    tensor: torch.Tensor


def cases_for(where):
    def runs(case):
        if where == "aten":
            fused = case.name in ("Adam", "AdamW", "SGD", "Adagrad")
            return fused and "dampening" not in case.options
        return where != "kernel" or case.elementwise

    return list(filter(runs, CASES))


def pick(candidates, number):
    candidates = list(candidates)
    return candidates[number % len(candidates)] if candidates else None


def shape_of(key, shape):
    """The shape of a state entry, for a parameter of that shape."""
    if key in SCALARS:
        return ()
    return {"row_var": (shape[0], 1), "col_var": (1, shape[-1])}.get(key, tuple(shape))


def edit(key, tensor, how):
    if key == "step" and "zero_" not in how:
        tensor.add_(2)  # A count stays whole.
        return
    if how == "t_" and not (tensor.ndim == 2 and tensor.shape[0] == tensor.shape[1]):
        how = "index"
    EDITS[how if tensor.ndim or "zero_" in how else "mul_"](tensor)


def separate(state, keys):
    """Gives the state its own copy of these entries."""
    state.update({key: state[key].clone() for key in keys if key in state})
    return state


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


class World:
    """An optimizer and all that its user has in hand. The last parameter starts outside it."""

    def __init__(self, build, device, shapes):
        self.build, self.device = build, device
        self.generator = torch.Generator().manual_seed(0)
        self.params = [torch.nn.Parameter(self.signed(shape)) for shape in shapes]
        self.optimizer = build(self.params[:-1])
        self.tensors, self.dictionaries, self.mappings = [], [], []
        self.checkpoint = None

    def signed(self, shape):
        """Away from zero, where a step would magnify rounding errors."""
        x = torch.randn(shape, generator=self.generator)
        return to_device(x.sign() * 0.5 + x.tanh(), self.device)

    def new_entry(self, key, shape, device=None):
        x = torch.rand(shape_of(key, shape), generator=self.generator) * 0.5 + 0.25
        x = (x * 10).round() if key == "step" else x
        return to_device(x, device or ("cpu" if key in SCALARS else self.device))

    def state(self, place):
        return self.optimizer.state[self.params[place]]

    def peek(self, place):
        """The state, without making an empty one."""
        return self.optimizer.state.get(self.params[place], {})

    def groups(self):
        place = {param: index for index, param in enumerate(self.params)}
        return [[place[p] for p in group["params"]] for group in self.optimizer.param_groups]

    def members(self):
        return list(itertools.chain(*self.groups()))

    def tidy(self):
        """torch cannot save the state of an outsider, and its Adagrad cannot load an empty one."""
        members, adagrad = self.members(), type(self.optimizer).__name__ == "Adagrad"
        for place, param in enumerate(self.params):
            if place not in members or (adagrad and not self.peek(place)):
                self.optimizer.state.pop(param, None)


def action(**strategies):
    """A rule that a step usually follows, since few mistakes show without one."""

    def decorate(method):
        def run(self, then, **arguments):
            method(self, **arguments)
            if then != "nothing":
                self.train(synced=then == "step and sync")

        run.__name__ = method.__name__
        then = one_of(["step and sync", "nothing", "step and sync", "step"])
        return stateful.rule(**strategies, then=then)(run)

    return decorate


class Machine(stateful.RuleBasedStateMachine):
    """Every choice is made by looking at the reference, so that ours is read only on purpose."""

    def __init__(self, where, case):
        super().__init__()
        self.case, self.where, self.on_xla = case, where, where == "xla"
        self.worlds = ()
        self.missing = set()
        self.aliases = []  # The reference's tensors that came from `detach()` or `.data`.
        self.earlier_error = sys.exc_info()[1]

    def take_step(self, optimizer):
        """How our optimizer steps, once the gradients are in place."""
        optimizer.step()

    # Training.

    @stateful.initialize(shapes=one_of(LAYOUTS), features=one_of(FEATURES), steps=one_of([1, 2, 0]))
    def start(self, shapes, features, steps):
        self.skips = "skip_nonfinite" in features
        ours = functools.partial(self.case.ours, **features)
        # With this option, XLA may replace a scalar on the CPU with one on the device.
        self.fleeting = SCALARS if self.on_xla and self.skips else ()
        self.ours = World(ours, "xla" if self.on_xla else "cpu", shapes)
        self.reference = World(self.build_reference, "cpu", shapes)
        self.worlds = (self.reference, self.ours)
        for _ in range(steps):
            self.train()

    def build_reference(self, params):
        optimizer = self.case.reference(params, foreach=False)
        if self.on_xla:
            optimizer.state.clear()  # On XLA, Adagrad's state appears at the first step.
        return optimizer

    def give_grads(self):
        for world in self.worlds:
            for place, param in enumerate(world.params):
                wanted = param.requires_grad and place not in self.missing
                param.grad = world.signed(param.shape) if wanted else None

    def stepped(self):
        return [x for x in self.reference.members() if self.reference.params[x].grad is not None]

    def train(self, *, synced=True):
        self.give_grads()
        if self.case.name == "Adagrad":  # torch's raises for a parameter without state.
            for place in self.stepped():
                if not (state := self.reference.state(place)):
                    zeros = torch.zeros(self.reference.params[place].shape)
                    state.update(step=torch.tensor(0.0), sum=zeros)
        self.reference.optimizer.step()
        self.take_step(self.ours.optimizer)
        if synced and self.on_xla:
            sync()

    @stateful.rule(synced=st.booleans())
    def step(self, synced):
        self.train(synced=synced)

    @action(missing=st.sets(places, max_size=2) | st.just(set(range(len(COMMON)))))
    def withhold_gradients(self, missing):
        self.missing = missing

    @stateful.precondition(lambda self: self.skips)
    @action(number=picks)
    def overflow(self, number):
        self.give_grads()
        stepped = self.stepped()
        # A skipped step would make state that the reference lacks.
        if stepped and all(map(self.keys, stepped)):
            param = self.ours.params[pick(stepped, number)]
            param.grad = to_device(torch.full(param.shape, math.inf), self.ours.device)
            self.take_step(self.ours.optimizer)

    # Choosing what to act on.

    def shape(self, place):
        return tuple(self.reference.params[place].shape)

    def keys(self, place):
        return sorted(key for key, x in self.reference.peek(place).items() if x is not None)

    def entries(self, *, lasting=False):
        every = ((place, key) for place in range(len(COMMON)) for key in self.keys(place))
        return [(place, key) for place, key in every if not (lasting and key in self.fleeting)]

    def with_state(self):
        return [place for place in range(len(COMMON)) if self.keys(place)]

    def alike(self, place):
        others = (other for other in range(len(COMMON)) if other != place)
        return [other for other in others if self.shape(other) == self.shape(place)]

    def shares_dictionary(self, place):
        state = self.reference.peek(place)
        return sum(x is state for x in self.reference.optimizer.state.values()) > 1

    def fits(self, key, tensor, place):
        return tensor is not None and tensor.shape == shape_of(key, self.shape(place))

    def view(self, world, tensor, how):
        view = VIEWS[how](tensor)
        if world is self.reference and how in ("detach", "data"):
            self.aliases.append(view)
        return view

    def possible_edit(self, tensor, how):
        """After `x.detach().t_()` torch_xla loses the buffer, with torch.optim too."""
        is_alias = any(x is tensor for x in self.aliases)
        return "index" if how == "t_" and self.on_xla and is_alias else how

    # Entries.

    @action(number=picks, how=one_of(list(EDITS)), via=one_of(["state", "state_dict"]))
    def edit_entry(self, number, how, via):
        if via == "state_dict":
            self.tidy()
        if entry := pick(self.entries(), number):
            place, key = entry
            how = self.possible_edit(self.reference.state(place)[key], how)
            for world in self.worlds:
                edit(key, self.reach(world, place, via)[key], how)

    @action(number=picks, via=one_of(["state", "state_dict", "update"]))
    def replace_entry(self, number, via):
        if via == "state_dict":
            self.tidy()
        if entry := pick(self.entries(), number):
            place, key = entry
            for world in self.worlds:
                new = world.new_entry(key, self.shape(place))
                if via == "update":
                    world.state(place).update({key: new})
                else:
                    self.reach(world, place, via)[key] = new
                if entry in self.entries(lasting=True):
                    world.tensors.append(Held(key, new))

    def reach(self, world, place, via):
        if via == "state_dict":
            return world.optimizer.state_dict()["state"][world.members().index(place)]
        return world.state(place)

    @action(number=picks)
    def assign_data(self, number):
        if entry := pick(self.entries(), number):
            place, key = entry
            for world in self.worlds:
                tensor = world.state(place)[key]
                tensor.data = world.new_entry(key, self.shape(place), tensor.device)

    @action(number=picks, other=picks, how=one_of(["itself", "detach", "swap"]))
    def share_entry(self, number, other, how):
        if not (entry := pick(self.entries(lasting=how != "swap"), number)):
            return
        place, key = entry
        if (to := pick((x for x in self.alike(place) if key in self.keys(x)), other)) is not None:
            for world in self.worlds:
                a, b = world.state(place), world.state(to)
                if how == "swap":
                    a[key], b[key] = b[key], a[key]
                else:
                    b[key] = self.view(world, a[key], how)

    @action(number=picks, view=one_of(list(VIEWS)))
    def hold_entry(self, number, view):
        if entry := pick(self.entries(lasting=True), number):
            place, key = entry
            for world in self.worlds:
                world.tensors.append(Held(key, self.view(world, world.state(place)[key], view)))

    @stateful.precondition(lambda self: self.reference.tensors)
    @action(number=picks, how=one_of([*EDITS, "data ="]))
    def edit_held(self, number, how):
        how = self.possible_edit(pick(self.reference.tensors, number).tensor, how)
        for world in self.worlds:
            key, tensor = pick(world.tensors, number)
            if how != "data =":
                edit(key, tensor, how)
            elif key in SCALARS:
                tensor.data = world.new_entry(key, (), tensor.device)
            else:
                tensor.data = world.signed(tensor.shape).abs()

    @stateful.precondition(lambda self: self.reference.tensors)
    @action(number=picks, other=picks)
    def put_held_back(self, number, other):
        key, tensor = pick(self.reference.tensors, number)
        fitting = (x for x, k in self.entries() if k == key and self.fits(key, tensor, x))
        if (place := pick(fitting, other)) is not None:
            for world in self.worlds:
                world.state(place)[key] = pick(world.tensors, number).tensor

    # Dictionaries.

    @action(number=picks, how=one_of(["same tensors", "clones", "new tensors"]))
    def replace_dictionary(self, number, how):
        if (place := pick(self.with_state(), number)) is None:
            return
        keys = self.keys(place)
        for world in self.worlds:
            old = world.state(place)
            if how == "same tensors":
                new = separate(type(old)(old), self.fleeting)
            elif how == "clones":
                new = tree_map_only(torch.Tensor, torch.clone, old)
            else:
                new = {key: world.new_entry(key, self.shape(place)) for key in keys}
            world.optimizer.state[world.params[place]] = new
            world.dictionaries.append(new)

    @action(number=picks, other=picks, how=one_of(["share", "swap", "move"]))
    def share_dictionary(self, number, other, how):
        place = pick(self.with_state(), number)
        if place is None or (to := pick(self.alike(place), other)) is None:
            return
        for world in self.worlds:
            state, a, b = world.optimizer.state, world.params[place], world.params[to]
            if how == "swap":
                state[a], state[b] = state[b], state[a]
            else:
                state[b] = state[a] if how == "share" else state.pop(a)

    @action(number=picks)
    def hold_dictionary(self, number):
        if (place := pick(self.with_state(), number)) is not None:
            for world in self.worlds:
                world.dictionaries.append(world.state(place))

    @stateful.precondition(lambda self: self.reference.dictionaries)
    @action(number=picks, place=places)
    def put_dictionary_back(self, number, place):
        held = pick(self.reference.dictionaries, number)
        factored = "row_var" in held
        if factored and len(self.shape(place)) < 2:
            return
        if held and all(self.fits(key, x, place) for key, x in held.items()):
            for world in self.worlds:
                world.optimizer.state[world.params[place]] = pick(world.dictionaries, number)

    @action(number=picks, how=one_of(["del", "= {}", "clear", "None", "everything"]))
    def delete_state(self, number, how):
        if (place := pick(self.with_state(), number)) is None:
            return
        sgd = self.case.name == "SGD"
        # In one empty dictionary, torch's SGD makes a buffer for each parameter and keeps the last.
        if how in ("clear", "None") and sgd and self.shares_dictionary(place):
            how = "del"
        for world in self.worlds:
            state, param = world.optimizer.state, world.params[place]
            if how == "del":
                del state[param]
            elif how == "= {}":
                state[param] = {}
            elif how == "everything":
                state.clear()
            elif how == "None" and sgd:  # The other optimizers of torch raise.
                state[param]["momentum_buffer"] = None
            else:
                state[param].clear()

    @action(how=one_of(["same dictionaries", "new dictionaries", "empty"]))
    def replace_whole_state(self, how):
        for world in self.worlds:
            mine = collections.defaultdict(dict)
            if how != "empty":
                for param, state in world.optimizer.state.items():
                    same = how == "same dictionaries"
                    mine[param] = state if same else separate(dict(state), self.fleeting)
            world.optimizer.state = mine
            world.mappings = [(world.optimizer, mine)]

    # Groups.

    @action(place=places, number=picks, how=one_of(["move", "add group", "remove", "reverse"]))
    def regroup(self, place, number, how):
        if how == "remove" and self.reference.members() == [place]:
            return
        for world in self.worlds:
            groups, param = world.optimizer.param_groups, world.params[place]
            if how == "reverse":
                groups.reverse()
                pick(groups, number)["params"].reverse()
                continue
            for group in groups:
                group["params"] = [p for p in group["params"] if p is not param]
            if how == "move":
                pick(groups, number)["params"].append(param)
            elif how == "add group":
                world.optimizer.add_param_group({"params": [param], "lr": 0.03})

    @action(number=picks, change=picks)
    def change_option(self, number, change):
        known = self.reference.optimizer.defaults
        name, value = pick((x for x in OPTION_CHANGES if x[0] in known), change)
        for world in self.worlds:
            pick(world.optimizer.param_groups, number)[name] = value

    # Parameters.

    @action(place=places)
    def freeze_or_thaw(self, place):
        for world in self.worlds:
            world.params[place].requires_grad_(not world.params[place].requires_grad)

    @action(place=places, how=one_of(["mul_", "data.mul_", "data ="]))
    def edit_parameter(self, place, how):
        for world in self.worlds:
            param = world.params[place]
            if how == "data =":
                param.data = world.signed(param.shape)
            else:
                with torch.no_grad():
                    (param if how == "mul_" else param.data).mul_(0.5)

    @action(place=places, other=picks)
    def tie(self, place, other):
        if (to := pick(self.alike(place), other)) is not None:
            for world in self.worlds:
                world.params[to].data = world.params[place].data

    @action(number=picks, other=picks, first=one_of([0, 1]), how=one_of(["Parameter", "data ="]))
    def overlap(self, number, other, first, how):
        whole, part = (
            pick((place for place in range(len(COMMON)) if self.shape(place) == shape), x)
            for shape, x in ((SQUARE, number), (WIDE, other))
        )
        if whole is None or part is None:
            return
        for world in self.worlds:
            rows = world.params[whole].detach()[first : first + 2]
            if how == "data =":
                world.params[part].data = rows
            else:
                self.substitute(world, part, torch.nn.Parameter(rows))

    def substitute(self, world, place, new):
        """A new parameter takes over the place and the state of an old one."""
        old, world.params[place] = world.params[place], new
        for group in world.optimizer.param_groups:
            group["params"][:] = [new if p is old else p for p in group["params"]]
        if old in world.optimizer.state:
            world.optimizer.state[new] = world.optimizer.state.pop(old)

    @action(place=places, how=one_of(["Parameter", "data ="]), keep_state=st.booleans())
    def resize(self, place, how, keep_state):
        if self.shape(place) == VECTOR:
            return
        shape, keys = WIDE if self.shape(place) == SQUARE else SQUARE, self.keys(place)
        shared = self.shares_dictionary(place)
        for world in self.worlds:
            world.params[place].grad = None
            if how == "data =":
                world.params[place].data = world.signed(shape)
            else:
                self.substitute(world, place, torch.nn.Parameter(world.signed(shape)))
            if shared or not keep_state:
                world.optimizer.state.pop(world.params[place], None)
                continue
            for key in keys:
                if key not in SCALARS:
                    world.state(place)[key] = world.new_entry(key, shape)

    # Checkpoints and copies.

    def tidy(self):
        for world in self.worlds:
            world.tidy()

    def structure(self):
        return [list(map(self.shape, group)) for group in self.reference.groups()]

    @action(how=one_of(["deepcopy", "file"]))
    def save(self, how):
        self.keep_checkpoint(how)

    def keep_checkpoint(self, how):
        self.tidy()
        self.saved_structure = self.structure()
        for world in self.worlds:
            keep = copy.deepcopy if how == "deepcopy" else through_a_file
            world.checkpoint = keep(world.optimizer.state_dict())

    def load_checkpoint(self):
        for world in self.worlds:
            if self.on_xla:  # Loading copies there, so no two entries may share memory.
                given = tree_map_only(torch.Tensor, torch.clone, world.checkpoint)
            else:
                given = copy.deepcopy(world.checkpoint)
            world.optimizer.load_state_dict(given)
            world.mappings = []

    @stateful.precondition(lambda self: self.reference.checkpoint)
    @action()
    def load(self):
        if self.structure() == self.saved_structure:
            self.load_checkpoint()

    @action(how=one_of(["deepcopy", "file"]))
    def resume_in_new_optimizer(self, how):
        self.keep_checkpoint(how)
        for world in self.worlds:
            groups = [{"params": list(g["params"])} for g in world.optimizer.param_groups]
            world.optimizer = world.build(groups)
        self.load_checkpoint()

    @action()
    def load_own_state_dict(self):
        self.tidy()
        for world in self.worlds:
            world.optimizer.load_state_dict(world.optimizer.state_dict())
            if self.on_xla:  # torch.optim copies every scalar but the count to the device.
                for state in world.optimizer.state.values():
                    separate(state, self.fleeting or set(SCALARS) - {"step"})
            world.mappings = []

    @action(how=one_of(["deepcopy", "pickle"]), go_on_with=one_of(["copy", "original"]))
    def duplicate(self, how, go_on_with):
        self.tidy()
        for world in self.worlds:
            both = world.params, world.optimizer
            if how == "pickle":
                both = pickle.loads(pickle.dumps(both))
            elif self.on_xla and world is self.reference:
                # On XLA, deepcopy separates tensors that share memory.
                entries = (x for state in both[1].state.values() for x in state.values())
                both = copy.deepcopy(both, {id(x): x.clone() for x in entries if x is not None})
            else:
                both = copy.deepcopy(both)
            if go_on_with == "copy":
                world.params, world.optimizer = both

    # Comparing. It is no invariant, because reading a tensor on XLA can hide a mistake.

    @stateful.rule(what=one_of(["weights", "held", "state", "state_dict"]))
    def compare(self, what):
        if what == "state_dict":
            self.tidy()
        expected, actual = (self.observe(world, what) for world in self.worlds)
        if "dampening" in self.case.options:  # Ours counts, to know which step is the first.
            actual = {
                name: x for name, x in actual.items() if name in expected or name[-1] != "step"
            }
        assert actual.keys() == expected.keys(), f"only one has {actual.keys() ^ expected.keys()}"
        for name, x in expected.items():
            assert isinstance(actual[name], torch.Tensor), f"{name} is {actual[name]!r}"
            ours, theirs = actual[name].detach().cpu(), x.detach()
            if self.skips and name[-1] == "step":  # A count on the device is an integer.
                ours = ours.to(theirs.dtype)
            same_form = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            assert same_form and torch.allclose(ours, theirs, rtol=1e-4, atol=2e-5), (
                f"{name} is\n{ours}\nwhere torch.optim has\n{theirs}"
            )

    def observe(self, world, what):
        """Tensors, by a name that says where they are."""
        if what == "weights":
            return {("weight", place): param for place, param in enumerate(world.params)}
        found = {}
        if what == "state":
            states = {place: world.peek(place) for place in range(len(COMMON))}
            for optimizer, mine in world.mappings:
                assert optimizer.state is mine, "optimizer.state is no longer the user's"
        elif what == "state_dict":
            states = world.optimizer.state_dict()["state"]
        else:
            states = dict(enumerate(world.dictionaries))
            found = {("held tensor", i, key): x for i, (key, x) in enumerate(world.tensors)}
        for index, state in states.items():
            found |= {(what, index, key): x for key, x in state.items() if x is not None}
        return found

    def teardown(self):
        if self.worlds and sys.exc_info()[1] is self.earlier_error:
            self.missing = set()
            self.train()
            for what in ("weights", "held", "state", "state_dict"):
                self.compare(what=what)


def run(where, case, *, seed, examples, rules=15, shrink=True, machine=Machine):
    """Tries sequences of up to `rules` rules. A failure's notes hold the sequence."""
    settings = hypothesis.settings(
        max_examples=examples,
        stateful_step_count=rules,
        phases=[Phase.generate, Phase.shrink] if shrink else [Phase.generate],
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    # Each optimizer and back end gets sequences of its own.
    factory = hypothesis.seed(f"{where} {case} {seed}")(lambda: machine(where, case))
    forced = "" if where in ("default", "xla") else where
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On a busy machine, waiting for threads would take most of the time.
    try:
        with mock.patch.dict(os.environ, XLA_OPTIM_BACKEND=forced):
            stateful.run_state_machine_as_test(factory, settings=settings)
    finally:
        torch.set_num_threads(threads)


def main(where, seconds, seed=None):
    first = random.randrange(10**6) if seed is None else int(seed)
    print(f"Starting from seed {first}", flush=True)
    jobs = [(x, case) for x in (ON_CPU if where == "cpu" else [where]) for case in cases_for(x)]
    deadline, examples = time.monotonic() + float(seconds), 5 if where == "xla" else 10
    for current in itertools.count(first):
        if time.monotonic() > deadline:
            print(f"No difference in {(current - first) * examples} sequences")
            return 0
        job = pick(jobs, current)
        attempt = functools.partial(run, *job, seed=current, examples=examples, rules=25)
        if fails(attempt, shrink=False):
            print(f"{job[1]} fails on {job[0]} with seed {current}. Shortening it.", flush=True)
            fails(attempt, shrink=True)
            return 1


def fails(attempt, *, shrink):
    try:
        attempt(shrink=shrink)
    except Exception as error:
        traceback.print_exc(limit=-6, file=sys.stdout)
        if sys.version_info < (3, 11):  # Later versions print the notes themselves.
            print(*getattr(error, "__notes__", ()), sep="\n")
        return True
    return False


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4) or sys.argv[1] not in ("xla", "cpu", *ON_CPU):
        sys.exit(__doc__)
    # As in conftest.py: TPU discovery would otherwise query a cloud metadata server.
    os.environ.setdefault("PJRT_DEVICE", "CPU")
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    # A large cache would confuse graphs that only pass on the same tensors, tied in other ways.
    os.environ.setdefault("XLA_COMPILATION_CACHE_SIZE", "8")
    sys.exit(main(*sys.argv[1:]))
