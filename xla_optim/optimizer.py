"""The torch.optim contract, for any rule.

Subclasses and wrappers may use any attribute name that torch leaves free. So the helpers here are
functions, and nothing of ours goes through a public name on the instance.
"""

import functools
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Generic, NamedTuple, SupportsIndex, TypeAlias, TypeVar

import torch
from torch import Tensor

from xla_optim import arguments, config, options
from xla_optim.backends.eager.tensor import Work, finish
from xla_optim.backends.platforms import lead_device, platform_of
from xla_optim.compat import step_hooks
from xla_optim.rule import Rule
from xla_optim.state import checkpoint, counts, placement, weights
from xla_optim.state.shared import Shared
from xla_optim.step import group_scalars, loading
from xla_optim.step.family import family_of
from xla_optim.step.groups import Recipe, entries
from xla_optim.step.stepper import Stepper
from xla_optim.transforms import TRANSFORMS, average
from xla_optim.transforms.base import Transform
from xla_optim.transforms.clip import GRAD_NORM
from xla_optim.transforms.skip import FOUND_INF, SKIPPED_STEPS
from xla_optim.transforms.unscale import GRAD_SCALE

Params: TypeAlias = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]
_PICKLED = "_xla_optim"
# Of pickles. Releases that write format 1 fail on the key, where they would drop unknown state.
_FORMAT = 2
_T = TypeVar("_T")


class BackendChoice(NamedTuple):
    """Where some of a group's parameters are updated, and why there."""

    group: int
    device: torch.device
    dtype: torch.dtype
    params: int
    backend: str
    reason: str


class _assignable_property(Generic[_T]):
    """A property that gives way to an instance attribute of the same name."""

    def __init__(self, getter: Callable[[Any], _T]) -> None:
        self._getter, self.__doc__ = getter, getter.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> _T:
        return self if instance is None else self._getter(instance)  # type: ignore[return-value]


class Optimizer(torch.optim.Optimizer):
    """A `torch.optim.Optimizer` that runs `rule` on the best back end for each parameter.

    Args:
        params: The parameters, or dicts that define groups of them.
        defaults: The rule's own options.
        foreach, fused, capturable, differentiable, maximize: As in torch.optim.
        max_grad_norm, grad_norm_type: Clips all gradients to this norm, 2 or inf, in the update.
        skip_nonfinite: Leaves everything as it is when a gradient has an inf or a NaN.
        state_dtype: The dtype in which the rule's tensors are stored.
        state_bits: With 8, each of Adam's moments takes one byte for each element.
        rounding: How 16-bit parameters take their updates: "stochastic", which is the default,
            "kahan", or "nearest" as in torch.optim, which loses the small ones.
        master_weights: Keeps a float32 copy of each 16-bit parameter instead.
        ema_decay: Keeps a moving average of the weights, for `averaged()`.
        per_shard: Accepts that a rule takes its norms over the shards of ZeRO or FSDP.
    """

    rule: ClassVar[Rule]
    profile_hook_step: Any = staticmethod(step_hooks.with_hooks)
    _xla_optim_stepper: Stepper
    _xla_optim_transforms: ClassVar[tuple[type[Transform], ...]] = TRANSFORMS

    def __init__(self, params: Params, defaults: Mapping[str, Any], **keywords: Any) -> None:
        rule = _rule_of(self)
        merged = options.merge(type(self).__name__, defaults, keywords, rule.extra_options)
        opted_in = frozenset(name for name in options.OPT_IN if options.is_set(keywords, name))
        arguments.check(type(self), rule, merged)
        recipe = Recipe(type(self).__name__, rule, self._xla_optim_transforms, merged, opted_in)
        recipe.rule.check_options(merged)
        self._xla_optim_stepper = Stepper(recipe)
        _past_torchs_class(self).__init__(params, merged)
        self._xla_optim_stepper.shared.note_counts(groups_of(self))

    def step(
        self, closure: Callable[[], Any] | None = None, found_inf: Tensor | None = None
    ) -> Any:
        """Update every parameter that has a gradient, unless `found_inf` is non-zero."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if torch.compiler.is_compiling():
            _step_under_compile(self, found_inf)
        else:
            _update(self, found_inf, compiling=False)
        return loss

    def init_state(self) -> None:
        """Make the state of every parameter that requires a gradient, without taking a step."""
        init_state(self, lambda param: param.requires_grad)

    def shard_state(self, mesh: Any, axis: str | int | tuple[str | int, ...]) -> None:
        """Under SPMD, shards the state of replicated parameters over an axis of the mesh."""
        stepper = _stepper(self)
        device = lead_device(entry.param.device for entry in entries(self.param_groups))
        stepper.state_sharding = platform_of(device).sharding_over(mesh, axis)
        stepper.restart(stepper.shared)
        init_state(self, lambda param: bool(self.state.get(param)))

    def averaged(self) -> weights.Swap:
        """Inside the block the parameters hold their moving average. Needs `ema_decay`."""
        stepper = _stepper(self)
        if not any("ema_decay" in recipe.opted_in for recipe in stepper.recipes(self.param_groups)):
            raise RuntimeError("averaged() needs an optimizer that was built with ema_decay=")
        params = list({id(x): x for group in self.param_groups for x in group["params"]}.values())
        return weights.Swap(lambda: average.averages(params, self.state, counts.read), params)

    @_assignable_property
    def grad_norm(self) -> Tensor | None:
        """The last step's gradient norm before clipping, on the device. Needs `max_grad_norm`."""
        return self._xla_optim_stepper.reports.get(GRAD_NORM)

    @_assignable_property
    def skipped_steps(self) -> Tensor:
        """How many steps `skip_nonfinite` or `found_inf` have skipped, on the device."""
        stepper = self._xla_optim_stepper
        devices = (entry.param.device for entry in entries(self.param_groups))
        is_known = stepper.plan is not None and stepper.plan.batches
        device = stepper.plan.device if stepper.plan and is_known else next(devices, None)
        return stepper.shared.counter(SKIPPED_STEPS, device or torch.device("cpu"))

    def backends(self) -> list[BackendChoice]:
        """The back ends of the last step, or before it the ones that the next would choose."""
        found = Counter(
            BackendChoice(member.group, b.device, b.dtype, 0, b.backend, b.reason)
            for b in _stepper(self).expected_batches(groups_of(self), self.state)
            for member in b.members
        )
        by_group = sorted(found, key=lambda choice: choice.group)
        return [choice._replace(params=found[choice]) for choice in by_group]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if closed := self._xla_optim_stepper.refusal_of_groups:
            raise RuntimeError(closed)
        names = _split_off_names(param_group, self.param_groups)
        if self.param_groups and isinstance(param_group, dict):
            first = self.param_groups[0]
            options.inherit_whole_optimizer(first, self._xla_optim_read([first])[0], param_group)
        has_options = isinstance(param_group, dict) and len(param_group) > 1
        super().add_param_group(param_group)
        try:
            first, new = self._xla_optim_read([self.param_groups[0], param_group])
            index = len(self.param_groups) - 1
            recipe = _stepper(self).recipe
            if has_options:  # The constructor has checked the defaults.
                arguments.check(type(self), recipe.rule, new, f" in group {index}")
            recipe.check_group(new, index)
            options.check_agreement([first, new] if index else [])
            group_scalars.complete(recipe, param_group, self.param_groups[0])
        except Exception:
            self.param_groups.pop()
            raise
        param_group.update(names)

    def state_dict(self) -> dict[str, Any]:
        if family := family_of(self):
            family.reconcile()
        # accelerate swaps a group's parameters, and leaves the state of the old ones behind.
        current = {id(param) for group in self.param_groups for param in group["params"]}
        whole = self.state
        strays = [key for key in whole if id(key) not in current and isinstance(key, Tensor)]

        def hide_strays(_: torch.optim.Optimizer) -> None:
            if strays:
                hidden = set(map(id, strays))
                self.state = defaultdict(
                    dict, {k: x for k, x in whole.items() if id(k) not in hidden}
                )

        def export(_: torch.optim.Optimizer, state_dict: dict[str, Any]) -> None:
            if strays:
                self.state = whole
            _export(self, state_dict)

        try:
            with (
                self.register_state_dict_pre_hook(hide_strays),
                self.register_state_dict_post_hook(export, prepend=True),
            ):
                return super().state_dict()
        finally:
            if strays:
                self.state = whole

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As in torch, but state keeps its dtype and sharding, and a misfit changes nothing."""
        stepper, shared = _stepper(self), []

        def convert(_: torch.optim.Optimizer, given: dict[str, Any]) -> dict[str, Any]:
            loaded = loading.load(stepper, groups_of(self), self.state, given)
            shared.append(loaded.shared)
            # torch installs state as it is under a key that the groups do not list.
            return {"state": loaded.state, "param_groups": loaded.groups}

        def finish(_: torch.optim.Optimizer) -> None:
            stepper.restart(shared[0])

        # These hooks run after the user's pre-hooks and before the user's post-hooks.
        with (
            self.register_load_state_dict_pre_hook(convert),
            self.register_load_state_dict_post_hook(finish, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        stepper = self._xla_optim_stepper
        own = {"format": _FORMAT, "asked": sorted(stepper.recipe.opted_in), **vars(stepper.shared)}
        return {**super().__getstate__(), _PICKLED: own}

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        checkpoint.make_readable(self.state)  # Not in `__getstate__`, which runs on every step.
        return super().__reduce_ex__(protocol)

    def __setstate__(self, state: dict[str, Any]) -> None:
        plain = {key: x for key, x in state.items() if key not in (_PICKLED, "_skipped")}
        _past_torchs_class(self).__setstate__(plain)
        if hasattr(self, "_xla_optim_stepper") and len(plain) == len(state):
            return  # `load_state_dict` comes through here too.
        own = dict(state.get(_PICKLED, {}))
        if own.pop("format", 1) > _FORMAT:
            raise ValueError(
                "A later release of xla_optim pickled this optimizer. Upgrade to load it."
            )
        # A subclass may have pickled torch's three keys alone.
        is_bare = len(plain) == len(state)
        defaults = self._xla_optim_read_defaults()
        opted_in = frozenset(own.pop("asked", defaults.keys() & options.OPT_IN if is_bare else ()))
        recipe = Recipe(
            type(self).__name__, _rule_of(self), self._xla_optim_transforms, defaults, opted_in
        )
        stepper = Stepper(recipe)
        stepper.restart(Shared(**own))
        for saved in (defaults, *groups_of(self)):
            recipe.migrate(saved)
        for group in self.param_groups:
            recipe.rule.repair_group(
                group, list(filter(None, map(self.state.get, group["params"])))
            )
        if (skipped := state.get("_skipped")) is not None:  # Format 1.
            stepper.shared.counters[SKIPPED_STEPS] = skipped
        self._xla_optim_stepper = stepper
        counts.bring_home(self.state)

    def _xla_optim_read(self, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The groups as a step takes them. A subclass may show others, and override these two."""
        return groups

    def _xla_optim_read_defaults(self) -> dict[str, Any]:
        return self.defaults

    @_assignable_property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether GradScaler leaves unscaling and skipping to us, and so reads nothing back."""
        # The scaler would set the scale on a wrapper that forwards this question, unseen by us.
        if sys._getframe(2).f_code.co_name in ("__getattr__", "__getattribute__"):
            return False
        return bool(self.defaults.get("fused")) or any(
            group.get("skip_nonfinite") for group in groups_of(self)[:1]
        )


def groups_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    return optimizer._xla_optim_read(optimizer.param_groups)


def init_state(optimizer: Optimizer, wanted: Callable[[Tensor], bool]) -> None:
    batches, read = _stepper(optimizer).batches(groups_of(optimizer), optimizer.state, wanted)
    placement.store(batches, read, optimizer.state, for_step=False)


def _past_torchs_class(optimizer: Optimizer) -> Any:
    """`super()`, but skipping torch's class for this rule, whose constructor differs."""
    bases = type(optimizer).__mro__[: type(optimizer).__mro__.index(torch.optim.Optimizer)]
    skipped = [x for x in bases if x is Optimizer or x.__module__.startswith("torch.optim")]
    return super(skipped[-1], optimizer)


def _rule_of(optimizer: Optimizer) -> Rule:
    for holder in (optimizer, *type(optimizer).__mro__):
        if isinstance(rule := vars(holder).get("rule"), Rule):
            return rule
    if isinstance(rule := getattr(optimizer, "rule", None), Rule):  # A property.
        return rule
    raise TypeError(f"{type(optimizer).__name__}.rule must be an instance of xla_optim.Rule")


def _stepper(optimizer: Optimizer) -> Stepper:
    stepper = optimizer._xla_optim_stepper
    stepper.recipe.defaults = optimizer._xla_optim_read_defaults()  # A wrapper may replace them.
    return stepper


def _update(optimizer: Optimizer, found_inf: Tensor | None, *, compiling: bool) -> list[Work]:
    given = {GRAD_SCALE: None, FOUND_INF: found_inf}
    for name in given:  # torch.amp.GradScaler sets both attributes for the duration of the call.
        if (
            given[name] is None
            and hasattr(optimizer, name)
            and optimizer._step_supports_amp_scaling
        ):
            value = getattr(optimizer, name)
            given[name] = (
                None if options.same(value, 0) else value
            )  # It is 0 if no gradient exists.
    global_numbers = {name: tensor for name, tensor in given.items() if tensor is not None}
    if family := family_of(optimizer):
        family.before_step()
    stepper = _stepper(optimizer)
    bound = stepper.bind(groups_of(optimizer), optimizer.state, global_numbers, compiling=compiling)
    outcome = stepper.run(bound)
    for index, key, value in outcome.group_updates:
        optimizer.param_groups[index][key] = value
    return outcome.deferred


def _export(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    state, saved_groups = state_dict["state"], state_dict["param_groups"]
    checkpoint.make_readable(state)
    stepper = optimizer._xla_optim_stepper
    recipes = stepper.recipes(saved_groups)
    for recipe, group, saved in zip(recipes, optimizer.param_groups, saved_groups, strict=True):
        for param, key in zip(group["params"], saved["params"], strict=True):
            if key in state:
                state[key] = checkpoint.for_saving(recipe.rule, state[key], param)
    stepper.shared.save(groups_of(optimizer), saved_groups, [x.rule for x in recipes])
    group_scalars.as_numbers(recipes, saved_groups)


def _split_off_names(group: Any, existing: list[dict[str, Any]]) -> dict[str, Any]:
    """Named parameters for torch 2.5, which does not know them."""
    if not isinstance(group, dict) or config.torch_release() >= (2, 6):
        return {}
    if isinstance(group["params"], Tensor | set):
        return {}
    items = list(group["params"])
    names = [item[0] for item in items if isinstance(item, tuple)]
    if names and len(names) != len(items):
        raise ValueError(
            "all optimizer params should be with/without names. Some param names are missing"
        )
    if existing and bool(names or "param_names" in group) != ("param_names" in existing[0]):
        raise ValueError("all optimizer param groups should be with/without names")
    group["params"] = [item[1] if isinstance(item, tuple) else item for item in items]
    return {"param_names": names} if names else {}


@step_hooks.outside_dynamo
def _plan_under_compile(optimizer: Optimizer, found_inf: Tensor | None) -> list[Work]:
    return _update(optimizer, found_inf, compiling=True)


@functools.partial(step_hooks.outside_dynamo, recursive=False)
def _step_under_compile(optimizer: Optimizer, found_inf: Tensor | None) -> None:
    """Dynamo skips this frame, and compiles `finish` as a frame of its own."""
    if works := _plan_under_compile(optimizer, found_inf):
        finish(works)
