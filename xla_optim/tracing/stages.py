"""Wraps a rule in the features: unscale, clip, widen, rule, round, keep if skipped."""

import math
from collections.abc import Mapping
from typing import Any

from xla_optim import ops
from xla_optim.graph import Kind, Level, Operand, Value, as_node, broadcast
from xla_optim.rule import Hyper, NewState, Rule, State
from xla_optim.tracing.precision import Precision

# Facts about the whole step, which reach each group as if they were its options.
GRAD_SCALE, GRAD_NORM, SKIP = "_grad_scale", "_grad_norm", "_skip"

_CLIP_EPSILON = 1e-6  # The one in torch.nn.utils.clip_grad_norm_.


class Stages:
    def __init__(self, rule: Rule, options: Mapping[str, Any], precision: Precision) -> None:
        self._rule, self._precision = rule, precision
        self._hyper = Hyper({**options, "_dtype": precision.effective_dtype})
        self._maximize = options.get("maximize")
        self.unscale: Value | None = 1 / options[GRAD_SCALE] if GRAD_SCALE in options else None
        self.multiplier = _grad_multiplier(options, self.unscale)
        self.skip: Value | None = options[SKIP] != 0 if SKIP in options else None

    def init(self, param: Value) -> dict[str, Operand]:
        return {**self._rule.init(param, self._hyper), **self._precision.init(param)}

    def update(self, param: Value, grad: Value, old: State, index: Value) -> tuple[Value, State]:
        if self.multiplier is not None:
            grad = grad * self.multiplier
        if self._maximize:
            grad = -grad
        reserved = self._precision.init(param)
        own = {key: value for key, value in old.items() if key not in reserved}
        result = self._rule.update(self._precision.widen(param, old), grad, dict(own), self._hyper)
        new_param, new = self._checked(result, param, own)

        moments = {key: value for key, value in new.items() if value.node.level is Level.TENSOR}
        new_param, stored = self._precision.narrow(new_param, moments, old, index)
        new.update(stored)
        if self.skip is not None:
            new_param = ops.where(self.skip, param, new_param)
            new = {key: ops.where(self.skip, old[key], value) for key, value in new.items()}
        return new_param, new

    def _checked(
        self, result: tuple[Value, NewState], param: Value, old: State
    ) -> tuple[Value, dict[str, Value]]:
        name = f"{type(self._rule).__name__}.update()"
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise TypeError(f"{name} must return (new_param, new_state)")
        new_param, new = result
        if new.keys() != old.keys():
            raise ValueError(f"{name} returned state {list(new)}, but init() made {list(old)}")
        state = {key: _like(old[key], new[key], f"{name}: state {key!r}") for key in old}
        return _like(param, new_param, f"{name}: the parameter"), state


def _like(old: Value, operand: Operand, subject: str) -> Value:
    """`operand` with the kind and shape of the value that it replaces."""
    node, target = as_node(operand), old.node
    if target.kind is Kind.INT and node.kind is Kind.FLOAT:
        raise TypeError(f"{subject} began as an integer counter. Start it as a float, like 0.0")
    new = Value(as_node(operand, target.kind))
    if target.level is not Level.TENSOR:
        if node.level is Level.TENSOR:
            raise TypeError(
                f"{subject} began as a number, so it cannot depend on a tensor. Start it as "
                "ops.zeros(()) or ops.zeros_like(param)"
            )
        return new
    if broadcast(node.dims, target.dims) != target.dims:
        raise ValueError(f"{subject} has shape {old.shape}, but its new value has {new.shape}")
    fits = node.level is Level.TENSOR and node.dims == target.dims
    return new if fits else ops.full_like(old, new)


def _grad_multiplier(options: Mapping[str, Any], multiplier: Value | None) -> Value | None:
    if GRAD_NORM in options:
        limit = options["max_grad_norm"]
        clip = ops.minimum(limit / (options[GRAD_NORM] + _CLIP_EPSILON), 1.0)
        clip = ops.where(limit == math.inf, 1.0, clip)
        multiplier = clip if multiplier is None else multiplier * clip
    return multiplier
