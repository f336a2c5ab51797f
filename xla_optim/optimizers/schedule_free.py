"""Schedule-free AdamW (Defazio et al., 2024, "The Road Less Scheduled")."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from xla_optim import ops
from xla_optim.ir.graph import Value
from xla_optim.optimizer import Optimizer, Params
from xla_optim.optimizers._common import (
    Scalar,
    Update,
    average_of_squares,
    check_betas,
    check_non_negative,
    counted,
    own_options,
    with_l2_penalty,
)
from xla_optim.rule import Hyper, NewState, Rule, State
from xla_optim.state import counts, weights

# The authors' package keeps these in the group. Here a skipped step must leave them alone, unread.
_GROUP_KEYS = {"step": "k", "weight_sum": "weight_sum", "lr_max": "lr_max"}


class ScheduleFreeRule(Rule):
    wide_state = ("weight_sum", "lr_max")

    def init(self, param: Value, hyper: Hyper) -> NewState:
        return {**counted(param, "z", "exp_avg_sq"), "weight_sum": 0.0, "lr_max": -1.0}

    def update(self, param: Value, grad: Value, state: State, hyper: Hyper) -> Update:
        (beta1, beta2), step = hyper.betas, state["step"] + 1
        lr = hyper.lr * ops.where(step <= hyper.warmup_steps, step / hyper.warmup_steps, 1)
        lr_max = ops.maximum(lr, state["lr_max"])
        weight = step**hyper.r * lr_max**hyper.weight_lr_power
        weight_sum = state["weight_sum"] + weight
        share = ops.where(weight_sum != 0, weight / weight_sum, 0)
        exp_avg_sq = average_of_squares(state["exp_avg_sq"], grad, beta2)
        root = ops.sqrt(ops.bias_correction(beta2, step))
        direction = root * grad / (ops.sqrt(exp_avg_sq) + hyper.eps * root)
        direction = with_l2_penalty(direction, param, hyper)
        z = ops.where(state["step"] == 0, param, state["z"])
        param = param + share * (z - param) + lr * (beta1 * (1 - share) - 1) * direction
        scalars = {"step": step, "weight_sum": weight_sum, "lr_max": lr_max}
        return param, {**scalars, "z": z - lr * direction, "exp_avg_sq": exp_avg_sq}

    def check_options(self, options: Mapping[str, Any]) -> None:
        check_non_negative(options, "lr", "eps", "weight_decay", "warmup_steps")
        check_betas(options["betas"])
        if options["betas"][0] == 0:
            raise ValueError("betas[0] must be above 0, or eval() could not find the average")

    def check_step(self, group: Mapping[str, Any]) -> None:
        if not group["train_mode"]:
            raise RuntimeError("AdamWScheduleFree is not in train mode: call its train() first")


class AdamWScheduleFree(Optimizer):
    """AdamW that needs no schedule. Call `train()` before training, and `eval()` before evaluating
    or saving: the parameters hold the average only then.

    `z` starts at `p`, and the other running values at 0. Step `t` computes::

        rate = lr * t / warmup_steps if t <= warmup_steps else lr
        lr_max = max(lr_max, rate)
        weight = t**r * lr_max**weight_lr_power
        weight_sum += weight
        c = weight / weight_sum if weight_sum != 0 else 0
        v = beta2 * v + (1 - beta2) * grad**2
        u = grad / (sqrt(v / (1 - beta2**t)) + eps) + weight_decay * p
        p += c * (z - p) + rate * (beta1 * (1 - c) - 1) * u
        z -= rate * u

    Args:
        params: The parameters, or dicts that define groups of them.
        lr, warmup_steps: The learning rate, and the number of steps over which it rises from 0.
        betas: `(beta1, beta2)`, the share of the average in `p`, and the decay rate of `v`.
        eps: Keeps the divisor above zero.
        weight_decay: How much of `p` is added to the direction.
        r, weight_lr_power: The exponents that give each step its weight in the average.
        foreach, **options: See `xla_optim.Optimizer`.

    Example:
        >>> optimizer = xla_optim.AdamWScheduleFree(model.parameters(), warmup_steps=100)
        >>> optimizer.train()
        >>> loss.backward()
        >>> optimizer.step()
    """

    rule = ScheduleFreeRule()

    def __init__(
        self,
        params: Params,
        lr: Scalar = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = None,
        **options: Any,
    ) -> None:
        defaults = own_options(locals())
        super().__init__(
            params, defaults | {"train_mode": options.pop("train_mode", False)}, **options
        )

    def train(self) -> None:
        """Gives the parameters the point at which gradients are taken."""
        _switch(self, to_training=True)

    def eval(self) -> None:
        """Gives the parameters the average."""
        _switch(self, to_training=False)

    def state_dict(self) -> dict[str, Any]:
        return _with_group_keys(super().state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(_with_own_scalars(state_dict))
        vars(self).pop("_xla_optim_training_weights", None)


@torch.no_grad()
def _switch(optimizer: Optimizer, *, to_training: bool) -> None:
    groups = [group for group in optimizer.param_groups if group["train_mode"] != to_training]
    if not groups:
        return
    if weights.is_reserved([param for group in groups for param in group["params"]]):
        raise RuntimeError(
            "train() or eval() inside averaged() would lose the weights. Call it before the block."
        )
    state = optimizer.state
    found = {p: g["betas"][0] for g in groups for p in g["params"] if "z" in state.get(p, ())}
    steps = counts.read([state[param]["step"] for param in found])
    params = [param for param, count in zip(found, steps, strict=True) if count]

    def moved(param: Tensor, start: Tensor, weight: float | Tensor) -> Tensor:
        wide = torch.promote_types(param.dtype, torch.float32)
        z: Tensor = state[param]["z"].to(param.device, wide)
        return (start.to(wide) + weight * (z - start)).to(param.dtype)

    # Going there and back rounds, so weights that were left alone get their old values exactly.
    kept: dict[Tensor, Tensor] = vars(optimizer).pop("_xla_optim_training_weights", {})
    if to_training:
        values = [moved(param, param, 1 - found[param]) for param in params]
        for place, param in enumerate(params):
            if param in kept:
                is_same = moved(param, kept[param], 1 - 1 / found[param]) == param
                values[place] = torch.where(is_same, kept[param], values[place])
    else:
        kept = dict(zip(params, weights.copies(params), strict=True))
        values = [moved(param, param, 1 - 1 / found[param]) for param in params]
        vars(optimizer)["_xla_optim_training_weights"] = kept
    weights.assign(params, values)
    for group in groups:
        group["train_mode"] = to_training


def _with_group_keys(state_dict: dict[str, Any]) -> dict[str, Any]:
    """What the authors' optimizer needs to load it."""
    for group in state_dict["param_groups"]:
        own = (state_dict["state"].get(key, {}) for key in group["params"])
        first = next(
            (x for x in own if "step" in x), {"step": 0, "weight_sum": 0.0, "lr_max": -1.0}
        )
        step, weight_sum, lr_max = counts.read([first[key] for key in _GROUP_KEYS])
        group.update(
            k=int(step), weight_sum=weight_sum, lr_max=lr_max, scheduled_lr=max(lr_max, 0.0)
        )
    return state_dict


def _with_own_scalars(state_dict: dict[str, Any]) -> dict[str, Any]:
    """Where the authors' optimizer has been stepping, its groups know better."""
    if not state_dict.keys() >= {"state", "param_groups"}:
        return state_dict
    state, groups = dict(state_dict["state"]), []
    for group in state_dict["param_groups"]:
        started = [key for key in group["params"] if state.get(key)]
        (step,) = counts.read([state[started[0]].get("step")]) if started else [None]
        if "k" in group and step != group["k"]:
            scalars = {ours: group[theirs] for ours, theirs in _GROUP_KEYS.items()}
            state.update({key: {**state[key], **scalars} for key in started})
        theirs = (*_GROUP_KEYS.values(), "scheduled_lr")
        groups.append({name: value for name, value in group.items() if name not in theirs})
    return {**state_dict, "state": state, "param_groups": groups}
