"""The torch.optim contract, for any rule."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from xla_optim import batching, config, options, step_hooks
from xla_optim.backends import compiled
from xla_optim.rule import Rule
from xla_optim.state import checkpoint
from xla_optim.state.store import StateStore
from xla_optim.stepper import Stepper, store_batches
from xla_optim.tensors import is_xla

Params: TypeAlias = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]


class BackendChoice(NamedTuple):
    """Where some of a group's parameters are updated, and why there."""

    group: int
    device: torch.device
    dtype: torch.dtype
    params: int
    backend: str
    reason: str


class Optimizer(torch.optim.Optimizer):
    """A `torch.optim.Optimizer` that runs `rule` on the best back end for each parameter.

    `defaults` holds the rule's own options. The keyword options, which every optimizer takes,
    are `foreach`, `fused`, `capturable`, `differentiable`, `maximize`, `state_dtype`,
    `master_weights`, `rounding`, `max_grad_norm`, `grad_norm_type` and `skip_nonfinite`.
    """

    rule: ClassVar[Rule]
    profile_hook_step: Any = staticmethod(step_hooks.with_hooks)

    def __init__(self, params: Params, defaults: Mapping[str, Any], **keywords: Any) -> None:
        if not isinstance(getattr(self, "rule", None), Rule):
            raise TypeError(f"{type(self).__name__}.rule must be an instance of xla_optim.Rule")
        super().__init__(params, options.merge(type(self).__name__, defaults, keywords))
        self._stepper = self._new_stepper()
        self.state = self._store()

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
            self._update(found_inf, compiling=False)
        return loss

    def init_state(self) -> None:
        """Make the state of every parameter that requires a gradient, without taking a step."""
        self._init_state(lambda param: param.requires_grad)

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's gradient norm before clipping, on the device. Needs `max_grad_norm`."""
        return self._stepper.grad_norm

    @property
    def skipped_steps(self) -> Tensor:
        """How many steps `skip_nonfinite` or `found_inf` have skipped, on the device."""
        if self._stepper.skipped is not None:
            return self._stepper.skipped
        devices = (entry.param.device for entry in batching.entries(self.param_groups))
        return self._stepper.skipped_on(next(devices, torch.device("cpu")))

    def backends(self) -> list[BackendChoice]:
        """The back ends of the last step, or before it the ones that the next would choose."""
        batches = self._stepper.expected_batches(self.param_groups, self._store())
        counts: dict[BackendChoice, int] = {}
        for b in batches:
            choice = BackendChoice(b.group, b.device, b.dtype, 0, b.backend, b.reason)
            counts[choice] = counts.get(choice, 0) + len(b.members)
        return [choice._replace(params=count) for choice, count in counts.items()]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        names = _split_off_names(param_group, self.param_groups)
        if self.param_groups and isinstance(param_group, dict):
            options.inherit_whole_optimizer(self.param_groups[0], param_group)
        super().add_param_group(param_group)
        try:
            options.check_group(param_group)
            options.check_agreement(self.param_groups)
            self._check_group(param_group)
        except Exception:
            self.param_groups.pop()
            raise
        param_group.update(names)

    def state_dict(self) -> dict[str, Any]:
        # accelerate swaps a group's parameters, and leaves the state of the old ones behind.
        current = {id(entry.param) for entry in batching.entries(self.param_groups)}
        for key in [k for k in self.state if isinstance(k, Tensor) and id(k) not in current]:
            del self.state[key]
        with self.register_state_dict_post_hook(Optimizer._export, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As in torch, but state keeps its dtype and sharding, and a misfit changes nothing."""
        loaded: dict[str, Any] = {}

        def convert(_: torch.optim.Optimizer, given: dict[str, Any]) -> dict[str, Any]:
            groups = checkpoint.merge_groups(
                type(self).__name__, self.defaults, self.param_groups, given
            )
            loaded["state"] = self._loaded_state(groups, given["state"])
            loaded["skipped"] = given["param_groups"][0].get(checkpoint.SKIPPED_STEPS, 0)
            return {"state": {}, "param_groups": groups}

        def install(_: torch.optim.Optimizer) -> None:
            self.state = loaded["state"]
            self._stepper.skipped = torch.tensor(loaded["skipped"], dtype=torch.int32, device="cpu")

        # Between the user's own hooks, in place of torch's conversion of the state.
        with (
            self.register_load_state_dict_pre_hook(convert),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_skipped": self._stepper.skipped}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({key: x for key, x in state.items() if key != "_skipped"})
        if "_stepper" not in vars(self):
            self._stepper = self._new_stepper()
        self._stepper.reset()
        self._stepper.skipped = state.get("_skipped")

    @functools.cached_property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether GradScaler leaves unscaling and skipping to us, and so reads nothing back.

        Not always, because Lightning refuses to clip for such an optimizer.
        """
        asked = ("fused", "capturable", "max_grad_norm", "skip_nonfinite")
        return any(
            any(map(group.get, asked)) or any(map(is_xla, group["params"]))
            for group in self.param_groups
        )

    def _check_group(self, group: dict[str, Any]) -> None:
        """Raise if the rule cannot take this group."""

    def _new_stepper(self) -> Stepper:
        return Stepper(type(self).__name__, self.rule, self.defaults)

    def _store(self) -> StateStore:
        """`self.state`, which a user may have replaced with a plain dictionary."""
        if not isinstance(self.state, StateStore):
            self.state = StateStore(self.state)
        return self.state

    def _update(self, found_inf: Tensor | None, *, compiling: bool) -> list[compiled.Work]:
        # torch.amp.GradScaler sets both attributes for the duration of the call.
        found_inf = getattr(self, "found_inf", None) if found_inf is None else found_inf
        grad_scale = getattr(self, "grad_scale", None)
        return self._stepper.step(
            self.param_groups, self._store(), grad_scale, found_inf, compiling=compiling
        )

    def _init_state(self, wanted: Callable[[Tensor], bool]) -> None:
        chosen = [entry for entry in batching.entries(self.param_groups) if wanted(entry.param)]
        batches, read = self._stepper.batches(self.param_groups, self.state, chosen)
        store_batches(batches, read, self._store(), for_step=False)

    def _export(self: Any, state_dict: dict[str, Any]) -> None:
        state_dict["state"] = checkpoint.export_state(state_dict["state"])
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for param, key in zip(group["params"], saved["params"], strict=True):
                checkpoint.gather_factored(state_dict["state"].get(key, {}), param)
        skipped = self._stepper.skipped
        if skipped is not None:
            checkpoint.launch_pending([skipped])
        count = 0 if skipped is None else int(skipped.cpu())
        if count or options.get(self.param_groups[0], "skip_nonfinite"):
            state_dict["param_groups"][0][checkpoint.SKIPPED_STEPS] = count

    def _loaded_state(
        self, saved_groups: list[dict[str, Any]], saved: Mapping[Any, Any]
    ) -> StateStore:
        groups = [
            {"param_names": own.get("param_names"), **theirs, "params": own["params"]}
            for own, theirs in zip(self.param_groups, saved_groups, strict=True)
        ]
        keys = [key for group in saved_groups for key in group["params"]]
        chosen = [entry for entry in batching.entries(groups) if saved.get(keys[entry.position])]
        states = {entry.param: saved[keys[entry.position]] for entry in chosen}
        # A stepper of its own, so that a refusal leaves no trace in the one in use.
        batches, read = self._new_stepper().batches(groups, states, chosen, complete=True)
        checkpoint.take_ownership(batches, self.state)
        known = set(keys)
        if misspelled := [key for key in saved if key not in known and key in map(str, known)]:
            raise ValueError(
                f"The state dict's keys {misspelled} are text, but its groups list numbers"
            )
        store = StateStore({key: value for key, value in saved.items() if key not in known})
        store_batches(batches, read, store, for_step=False)
        return store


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


# `torch.compiler.disable` would import dynamo now. This waits until the first call.
@functools.partial(_disable_dynamo, recursive=True)
def _plan_under_compile(optimizer: Optimizer, found_inf: Tensor | None) -> list[compiled.Work]:
    return optimizer._update(found_inf, compiling=True)


@functools.partial(_disable_dynamo, recursive=False)
def _step_under_compile(optimizer: Optimizer, found_inf: Tensor | None) -> None:
    """Dynamo skips this frame, and compiles `finish` as a frame of its own."""
    if works := _plan_under_compile(optimizer, found_inf):
        compiled.finish(works)
