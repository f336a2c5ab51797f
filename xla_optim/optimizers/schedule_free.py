"""Schedule-free AdamW (Defazio et al., 2024, "The Road Less Scheduled")."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from xla_optim import ops
from xla_optim.backends.platforms import platform_of
from xla_optim.backends.protocol import commit_whole
from xla_optim.compat.tensors import have_equal_bytes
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

# In eval mode, each parameter's state has the weights that training goes on from.
_TRAINING_WEIGHTS = "train_weights"
_GROUP_SCALARS = {"k": 0, "weight_sum": 0.0, "lr_max": -1.0, "scheduled_lr": 0.0}


class ScheduleFreeRule(Rule):
    repaired_keys = (*_GROUP_SCALARS, _TRAINING_WEIGHTS)

    def init(self, param: Value, hyper: Hyper) -> NewState:
        return counted(param, "z", "exp_avg_sq")

    def init_group(self, options: Mapping[str, Any]) -> Mapping[str, float]:
        return _GROUP_SCALARS

    def update(self, param: Value, grad: Value, state: State, hyper: Hyper) -> Update:
        (beta1, beta2), step = hyper.betas, state["k"] + 1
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
        own = {"step": state["step"] + 1, "z": z - lr * direction, "exp_avg_sq": exp_avg_sq}
        return param, {
            **own,
            "k": step,
            "weight_sum": weight_sum,
            "lr_max": lr_max,
            "scheduled_lr": lr,
        }

    def check_options(self, options: Mapping[str, Any]) -> None:
        check_non_negative(options, "lr", "eps", "weight_decay", "warmup_steps")
        check_betas(options["betas"])
        if options["betas"][0] == 0:
            raise ValueError("betas[0] must be above 0, or eval() could not find the average")

    def check_step(self, group: Mapping[str, Any]) -> None:
        if not group["train_mode"]:
            raise RuntimeError("AdamWScheduleFree is not in train mode: call its train() first")

    def repair_group(self, group: dict[str, Any], states: list[dict[str, Any]]) -> None:
        """Takes the checkpoints of the authors' package, whose parameters have no count, and of
        release 0.2.0, in which each has all of the counters.
        """
        if old := [state for state in states if "weight_sum" in state]:
            steps = counts.read([state["step"] for state in old])
            if max(steps) >= group.get("k", 0):
                furthest = old[steps.index(max(steps))]
                weight_sum, lr_max = counts.read([furthest["weight_sum"], furthest["lr_max"]])
                group.update(k=int(max(steps)), weight_sum=weight_sum, lr_max=lr_max)
                group["scheduled_lr"] = max(lr_max, 0.0)
            for state in old:
                del state["weight_sum"], state["lr_max"]
        for key, value in () if states else _GROUP_SCALARS.items():
            group.setdefault(key, value)
        for state in states:
            if "z" in state:
                state.setdefault("step", group.get("k"))


class AdamWScheduleFree(Optimizer):
    """AdamW that needs no schedule. Call `train()` before training, and `eval()` before evaluating
    or saving: the parameters hold the average only then.

    `z` starts at `p`, and the other running values at 0. Each group counts its steps, and
    shows the last `rate` as `group["scheduled_lr"]`. Step `t` computes::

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


@torch.no_grad()
def _switch(optimizer: Optimizer, *, to_training: bool) -> None:
    groups = [group for group in optimizer.param_groups if group["train_mode"] != to_training]
    if not groups:
        return
    if weights.is_reserved([param for group in groups for param in group["params"]]):
        raise RuntimeError(
            "train() or eval() inside averaged() would lose the weights. Call it before the block."
        )
    found = [
        (param, state, group["betas"][0])
        for group in groups
        for param in group["params"]
        if "z" in (state := optimizer.state.get(param, {}))
    ]
    found = list(itertools.compress(found, counts.read([state["step"] for _, state, _ in found])))
    params = [param for param, _, _ in found]
    values = [_training_point(*each) for each in found] if to_training else weights.copies(params)

    def commit() -> None:
        weights.assign(params, values if to_training else list(map(_average, found, values)))
        for (_, state, _), value in zip(found, values, strict=True):
            if to_training:
                state.pop(_TRAINING_WEIGHTS, None)
            else:
                state[_TRAINING_WEIGHTS] = value
        for group in groups:
            group["train_mode"] = to_training

    commit_whole(commit)


def _average(found: tuple[Tensor, dict[str, Any], float], start: Tensor) -> Tensor:
    """Where it can, it writes the parameter itself, which saves a pass over memory."""
    param, state, beta = found
    if _is_one_op(param, state["z"]):
        return torch.lerp(start, state["z"], 1 - 1 / beta, out=param)
    return _moved(start, state["z"], 1 - 1 / beta)


def _training_point(param: Tensor, state: dict[str, Any], beta: float) -> Tensor:
    """Going there and back rounds, so weights that were left alone get their old values exactly."""
    z, kept = state["z"], state.get(_TRAINING_WEIGHTS)
    if kept is None:
        return _moved(param, z, 1 - beta)
    kept = kept.to(param.device, param.dtype)
    average = _moved(kept, z, 1 - 1 / beta)
    if param.is_cpu and _is_one_op(param, z) and have_equal_bytes(average, param):
        return kept  # type: ignore[no-any-return]
    return torch.where(average == param, kept, _moved(param, z, 1 - beta))


def _moved(start: Tensor, z: Tensor, weight: float) -> Tensor:
    if _is_one_op(start, z):
        return torch.lerp(start, z, weight)
    wide = torch.promote_types(start.dtype, torch.float32)
    return (start.to(wide) + weight * (z.to(start.device, wide) - start)).to(start.dtype)


def _is_one_op(param: Tensor, z: Tensor) -> bool:
    """On XLA, `lerp` is slow to trace."""
    return (
        type(z) is Tensor
        and z.dtype is param.dtype
        and z.device == param.device
        and not platform_of(z.device).is_lazy
    )
