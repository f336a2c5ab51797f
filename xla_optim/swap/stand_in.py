"""The optimizer that a script gets in place of its own: ours inside, and its own to look at."""

import collections
import functools
import inspect
import operator
from collections.abc import Mapping
from typing import Any, ClassVar, SupportsIndex

import torch
from torch.utils._pytree import tree_map_only

from xla_optim import conversion, optimizers, options
from xla_optim.libraries.table import Match
from xla_optim.optimizer import Optimizer
from xla_optim.state import checkpoint, recoding
from xla_optim.state.shared import COUNTERS
from xla_optim.swap import forced, steps
from xla_optim.swap.groups import Group, GroupOfNumbers, raw
from xla_optim.swap.notices import notify_once
from xla_optim.swap.orphans import warn_of_orphans
from xla_optim.transforms.storage import eight_bit_codec

# torch puts these into every group, but reads them from the constructor alone.
_UNGROUPED = {"initial_accumulator_value"}
_IMPLIED = "_xla_optim_implied"
_STORAGE = ("state_bits", "state_dtype", options.FLOAT_STATE)


class StandIn(Optimizer):
    """The base of the classes that `class_for` makes."""

    _xla_optim_match: ClassVar[Match]
    # Our options that the script's class lacks. In a group, these names are the script's own.
    _xla_optim_hidden: ClassVar[frozenset[str]]
    # The options that its class takes from the constructor alone, whatever a group says.
    _xla_optim_ungrouped: ClassVar[frozenset[str]]
    _xla_optim_is_disclosed = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _watch_for_orphans(self)

    def _xla_optim_read(self, groups: list[Group]) -> list[Group]:
        ignored = self._xla_optim_hidden | self._xla_optim_ungrouped
        read = [{k: x for k, x in raw(group).items() if k not in ignored} for group in groups]
        for group in read:
            group.update(_unseen(self, group), per_shard=True)  # torch never refuses shards.
        return read

    def _xla_optim_read_defaults(self) -> Group:
        own = {key: x for key, x in self.defaults.items() if key not in self._xla_optim_hidden}
        habits = self._xla_optim_match.habits
        return {**own, **habits.options} if habits else own

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        _show_numbers(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved: list[Group] = []

        def set_aside(_: torch.optim.Optimizer, given: dict[str, Any]) -> dict[str, Any]:
            saved.extend(given.get("param_groups", ()))
            if len(saved) != len(self.param_groups):
                return given  # To be refused.
            pairs = zip(saved, self.param_groups, strict=True)
            read = self._xla_optim_read([x | {"params": live["params"]} for x, live in pairs])
            groups = [x | {"params": own["params"]} for x, own in zip(read, saved, strict=True)]
            return given | {"param_groups": groups}

        def put_back(_: torch.optim.Optimizer) -> None:
            ignored = self._xla_optim_hidden | self._xla_optim_ungrouped
            for group, whole in zip(self.param_groups, saved, strict=True):
                for name in self._xla_optim_hidden:
                    group.pop(name, None)
                group.update({key: x for key, x in whole.items() if key in ignored})
            if self._xla_optim_is_disclosed:
                _disclose(self)

        # These hooks run after the script's pre-hooks and before its post-hooks.
        with (
            self.register_load_state_dict_pre_hook(set_aside),
            self.register_load_state_dict_post_hook(put_back, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        """`xm.optimizer_step` walks these groups on every step, which must read no number."""
        groups = list(map(raw, self.param_groups))
        implied = {_IMPLIED: vars(self)[_IMPLIED]} if _IMPLIED in vars(self) else {}
        return super().__getstate__() | {"param_groups": groups, **implied}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _show_numbers(self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A pickle names the program's own class, and so loads without us, if that class can."""
        match = vars(type(self)).get("_xla_optim_match")  # A script's subclass has none.
        if match is None or match.habits:
            return super().__reduce_ex__(protocol)
        kind = match.imported_class()
        checkpoint.make_readable(self.state)
        state = torch.optim.Optimizer.__getstate__(self)
        is_torchs = kind.__module__.startswith("torch")  # Its step needs state of one dtype.
        state["state"] = collections.defaultdict(dict)
        for param, entries in self.state.items():
            if isinstance(param, torch.Tensor):
                entries = recoding.as_floats(self.rule, entries, param)
                flat = {
                    x: entries[x].flatten() for x in self.rule.flat_in_checkpoints if x in entries
                }
                entries = entries | flat if flat else entries
            state["state"][param] = _with_torchs_dtypes(param, entries) if is_torchs else entries
        return operator.methodcaller("__new__", kind), (kind,), state


@functools.cache
def class_for(match: Match) -> type[StandIn]:
    kind = match.imported_class()
    ours: Any = optimizers.BY_NAME[match.ours]
    theirs = inspect.signature(kind.__init__).parameters.keys()
    known = {*options.DEFAULTS, *ours.rule.extra_options, *COUNTERS, options.FLOAT_STATE}
    members = {
        "_xla_optim_match": match,
        "_xla_optim_hidden": frozenset(known - theirs),
        "_xla_optim_ungrouped": frozenset(theirs & _UNGROUPED),
        "step": steps.Step(match),
        "__module__": "xla_optim.swap",
        "__qualname__": match.alias,
    }
    bases = () if issubclass(ours, kind) else (_in_name_only(kind),)
    return type(ours.__name__, (StandIn, ours, *bases), members)


def _in_name_only(kind: type) -> type:
    """A subclass that makes `isinstance` hold, and keeps our `super()` from reaching its base."""
    names = ("__init__", "__setstate__", "add_param_group", "state_dict", "load_state_dict")
    return type(kind.__name__, (kind,), {x: vars(torch.optim.Optimizer)[x] for x in names})


def adopt(match: Match, optimizer: Any) -> None:
    """Turns an optimizer that its library has constructed into a stand-in, or raises."""
    saved = optimizer.state_dict() if any(optimizer.state.values()) else None
    before = type(optimizer), dict(vars(optimizer))
    try:
        optimizer.__class__ = class_for(match)
        optimizer.__setstate__({"state": collections.defaultdict(dict)})
        optimizer._xla_optim_is_adopted = True
        if saved:
            optimizer.load_state_dict(saved)
    except BaseException:
        optimizer.__class__, optimizer.__dict__ = before
        raise
    _watch_for_orphans(optimizer)


@conversion.prepare.register
def _prepare(optimizer: StandIn) -> Match | None:
    if match := vars(type(optimizer)).get("_xla_optim_match"):
        _disclose(optimizer)
    return match


def _disclose(optimizer: StandIn) -> None:
    """Makes `param_groups` hold all that a step takes, before another optimizer shares them."""
    groups = list(map(raw, optimizer.param_groups))
    for group in groups:
        for name, value in _forced_on(optimizer, group).items():
            if group.get(name, value) != value:
                raise ValueError(
                    f"xla-optim run has set {name}={value}, and the script's group has "
                    f"{name}={group[name]!r}. A converted optimizer can follow only one."
                )
    optimizer.param_groups[:] = groups
    for group in groups:
        group.update(_unseen(optimizer, group))
    optimizer._xla_optim_is_disclosed = True


def _unseen(optimizer: StandIn, group: Group) -> Mapping[str, Any]:
    """The options that apply to a group, although the script does not find them there."""
    chosen = _forced_on(optimizer, group)
    if not optimizer._xla_optim_match.habits:
        return chosen
    implied = _implied(optimizer, group["params"])
    if not chosen.keys().isdisjoint(_STORAGE):
        implied = {name: x for name, x in implied.items() if name not in _STORAGE}
    return {**implied, **chosen}


def _implied(optimizer: StandIn, params: list[torch.Tensor]) -> Mapping[str, Any]:
    """What the library would do with this group. A script may override that until it has state."""
    match, known = optimizer._xla_optim_match, vars(optimizer).setdefault(_IMPLIED, {})
    index = next(i for i, x in enumerate(optimizer.param_groups) if x["params"] is params)
    # A copy lacks the library's own attributes, and keeps what was known.
    is_open = "_xla_optim_is_adopted" in vars(optimizer) and not optimizer.state
    if match.habits and (index not in known or is_open):
        if why := match.habits.obstacle(optimizer):
            raise RuntimeError(f"xla-optim run has swapped {match.title}, {why} by now")
        known[index] = conversion.implied_options(match.habits, optimizer, index)
    return known[index]  # type: ignore[no-any-return]


def _forced_on(optimizer: StandIn, group: Group) -> Mapping[str, Any]:
    """The options of `run --option`. `state_bits` only saves memory, so it applies where it can."""
    chosen = forced.OPTIONS
    if "state_bits" not in chosen:
        return chosen
    rule = optimizer.rule
    refusals = [flag for flag in rule.too_fine_for_8_bits if group.get(flag)]
    dtypes = {param.dtype for param in group["params"]}
    if not eight_bit_codec(rule):
        why = "has no moment that 8 bits can hold"
    elif refusals:
        why = f"has {refusals[0]}=True"
    elif any(dtype.is_complex or dtype is torch.float64 for dtype in dtypes):
        why = "has float64 or complex parameters"
    else:
        return chosen
    notify_once(f"state_bits=8 does not apply where {type(optimizer).__name__} {why}")
    return {name: x for name, x in chosen.items() if name != "state_bits"}


def _show_numbers(optimizer: StandIn) -> None:
    recipe = optimizer._xla_optim_stepper.recipe
    for index, group in enumerate(optimizer.param_groups):
        if initial := recipe.initial_scalars(raw(group)):
            kinds = {key: int if type(x) is int else float for key, x in initial.items()}
            optimizer.param_groups[index] = GroupOfNumbers(raw(group), kinds)


def _with_torchs_dtypes(param: Any, entries: Any) -> Any:
    if getattr(param, "dtype", None) is not torch.float16:
        return entries
    return tree_map_only(torch.Tensor, lambda x: x.half() if x.ndim else x, entries)


def _watch_for_orphans(optimizer: StandIn) -> None:
    if not look_for_orphans.cache_info().currsize:
        optimizer.register_step_post_hook(_after_step)


def _after_step(*_: Any) -> None:
    if not torch.compiler.is_compiling():
        look_for_orphans()


look_for_orphans = functools.cache(warn_of_orphans)
