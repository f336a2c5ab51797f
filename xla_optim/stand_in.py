"""The optimizer that a script gets in place of its own: ours inside, and its own to look at."""

import collections
import functools
import operator
from collections.abc import Mapping
from typing import Any, ClassVar, SupportsIndex

import torch
from torch.utils._pytree import tree_map_only

from xla_optim import run_options
from xla_optim.notices import notify_once
from xla_optim.optimizer import Optimizer
from xla_optim.orphans import warn_of_orphans
from xla_optim.state import checkpoint, counts, recoding

Group = dict[str, Any]


class StandIn(Optimizer):
    """The base of the classes that `swap` makes."""

    # Our options that the script's class lacks. In a group, these names are the script's own.
    _xla_optim_hidden: ClassVar[frozenset[str]]
    # The options that its class takes from the constructor alone, whatever a group says.
    _xla_optim_ungrouped: ClassVar[frozenset[str]]
    _xla_optim_is_disclosed = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not look_for_orphans.cache_info().currsize:
            self.register_step_post_hook(_after_step)

    def _xla_optim_read(self, groups: list[Group]) -> list[Group]:
        ignored = self._xla_optim_hidden | self._xla_optim_ungrouped
        read = [{k: x for k, x in _raw(group).items() if k not in ignored} for group in groups]
        for group in read:
            group.update(_forced_on(self, group), per_shard=True)  # torch never refuses shards.
        return read

    def _xla_optim_read_defaults(self) -> Group:
        return {key: x for key, x in self.defaults.items() if key not in self._xla_optim_hidden}

    def _xla_optim_disclose(self) -> None:
        forced = [_forced_on(self, _raw(group)) for group in self.param_groups]
        for group, options in zip(self.param_groups, forced, strict=True):
            for name, value in options.items():
                if group.get(name, value) != value:
                    raise ValueError(
                        f"xla-optim run has set {name}={value}, and the script's group has "
                        f"{name}={group[name]!r}. A converted optimizer can follow only one."
                    )
        self.param_groups[:] = map(_raw, self.param_groups)
        for group, options in zip(self.param_groups, forced, strict=True):
            group.update(options)
        self._xla_optim_is_disclosed = True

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
                self._xla_optim_disclose()

        # These hooks run after the script's pre-hooks and before its post-hooks.
        with (
            self.register_load_state_dict_pre_hook(set_aside),
            self.register_load_state_dict_post_hook(put_back, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        """`xm.optimizer_step` walks these groups on every step, which must read no number."""
        return super().__getstate__() | {"param_groups": list(map(_raw, self.param_groups))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _show_numbers(self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A pickle names the program's own class, and so loads without us."""
        if (kind := vars(type(self)).get("_xla_optim_mirrors")) is None:  # A script's subclass.
            return super().__reduce_ex__(protocol)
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


def _forced_on(optimizer: StandIn, group: Group) -> Mapping[str, Any]:
    """The options of `run --option`. `state_bits` only saves memory, so it applies where it can."""
    forced = run_options.forced
    if "state_bits" not in forced:
        return forced
    rule = optimizer.rule
    refusals = [flag for flag in rule.too_fine_for_8_bits if group.get(flag)]
    dtypes = {param.dtype for param in group["params"]}
    if rule.second_moment is None:
        why = "has no second moment of Adam's kind"
    elif refusals:
        why = f"has {refusals[0]}=True"
    elif any(dtype.is_complex or dtype is torch.float64 for dtype in dtypes):
        why = "has float64 or complex parameters"
    else:
        return forced
    notify_once(f"state_bits=8 does not apply where {type(optimizer).__name__} {why}")
    return {name: x for name, x in forced.items() if name != "state_bits"}


class _GroupOfNumbers(collections.UserDict[str, Any], dict[str, Any]):  # type: ignore[misc]
    """Shows a group's state as the Python numbers that the script's class keeps there.

    They stay on the device until the script asks for one. The script's own dictionary holds them.
    """

    def __init__(self, group: Group, kinds: Mapping[str, type]) -> None:
        self.data, self._kinds = group, kinds
        dict.__setitem__(self, "params", None)  # json takes a dictionary with no entry for empty.

    def __getitem__(self, key: str) -> Any:
        value = self.data[key]
        if key in self._kinds and isinstance(value, torch.Tensor):
            return self._kinds[key](counts.read([value])[0])
        return value

    def copy(self) -> Any:
        return dict(self.items())

    __copy__ = copy

    def __or__(self, other: Any) -> Any:
        return self.copy() | other

    def __ror__(self, other: Any) -> Any:
        return other | self.copy()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return repr(self.copy())

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return dict, (), None, None, iter(self.items())


def _raw(group: Group) -> Group:
    return group.data if isinstance(group, _GroupOfNumbers) else group


def _show_numbers(optimizer: StandIn) -> None:
    recipe = optimizer._xla_optim_stepper.recipe
    for index, group in enumerate(optimizer.param_groups):
        if initial := recipe.initial_scalars(_raw(group)):
            kinds = {key: int if type(x) is int else float for key, x in initial.items()}
            optimizer.param_groups[index] = _GroupOfNumbers(_raw(group), kinds)


def _with_torchs_dtypes(param: Any, entries: Any) -> Any:
    if getattr(param, "dtype", None) is not torch.float16:
        return entries
    return tree_map_only(torch.Tensor, lambda x: x.half() if x.ndim else x, entries)


def _after_step(*_: Any) -> None:
    if not torch.compiler.is_compiling():
        look_for_orphans()


look_for_orphans = functools.cache(warn_of_orphans)
