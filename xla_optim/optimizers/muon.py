"""Muon."""

import math
import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import torch

from xla_optim import ops
from xla_optim.ir.graph import Value
from xla_optim.optimizer import Optimizer, Params
from xla_optim.optimizers import _common as common
from xla_optim.optimizers._common import Scalar, Update
from xla_optim.options import check_number
from xla_optim.rule import Hyper, NewState, Rule, State

_LR_ADJUSTMENTS = (None, "original", "match_rms_adamw", "spectral_unclamped")
_VIEWS = (None, "flatten", "stack")
_MAX_NS_STEPS = 99
_TorchMuon: Any = getattr(torch.optim, "Muon", torch.optim.Optimizer)  # New in torch 2.9.


Triple: TypeAlias = tuple[float, float, float]
Coefficients: TypeAlias = Triple | Sequence[Triple] | str
TORCHS_COEFFICIENTS = (3.4445, -4.775, 2.0315)
# From Amsel et al., 2025, "The Polar Express", with a safety factor of 1.01. The last one repeats.
_POLAR_EXPRESS = (
    (8.237312490495555, -23.157747414558198, 16.680568411445915),
    (4.082441999064835, -2.893047735332586, 0.5252849256975648),
    (3.9263479922546582, -2.8547468034765298, 0.5318022422894988),
    (3.2982187133085143, -2.424541981026706, 0.48632008358844075),
    (2.2970369434552573, -1.63662558125903, 0.4002628455953627),
    (1.8763805351440397, -1.2347896577722228, 0.35891887501668385),
    (1.8564423485617974, -1.2132449880935525, 0.3568003487825883),
    (1.8749994008682747, -1.2499988017229169, 0.3749994008546422),
)


class MatrixRule(Rule):
    """What Muon and its relatives share."""

    static = ("nesterov", "ns_steps", "blocks")
    self_checked = ("ns_coefficients",)
    first_moment = "momentum_buffer"
    extra_options: ClassVar = {"as_matrices": None, "blocks": 1}
    divides_by_state = False
    foreign_options: ClassVar = {
        "use_muon": "Every parameter gets Muon's update: give the others to an AdamW, and "
        "join the two with xla_optim.combine."
    }

    def init(self, param: Value, hyper: Hyper) -> NewState:
        return {"momentum_buffer": ops.zeros_like(param)}

    def orthogonalized_momentum(
        self, grad: Value, state: State, hyper: Hyper
    ) -> tuple[Value, Value, tuple[int, ...]]:
        """The new momentum, the direction in the parameter's shape, and the shape of one matrix."""
        buffer = ops.lerp(state["momentum_buffer"], grad, 1 - hyper.momentum)
        direction = ops.lerp(grad, buffer, hyper.momentum) if hyper.nesterov else buffer
        # It is rounded first, so that only half as many bytes travel between devices.
        blocks = _cut(_rounded(direction), hyper.as_matrices, _block_counts(hyper.blocks))
        rows, columns = blocks.shape[-2:]
        if rows > columns:  # The Gram matrix of the wide form is the smaller one.
            blocks = _orthogonalized(blocks.mT, hyper).mT
        else:
            blocks = _orthogonalized(blocks, hyper)
        direction = (blocks.transpose(-3, -2) if blocks.ndim > 2 else blocks).reshape(grad.shape)
        return buffer, direction, (rows, columns)

    def check_options(self, options: Mapping[str, Any]) -> None:
        common.check_bounds(
            ("Learning rate", options["lr"], ">=", 0),
            ("momentum", options["momentum"], ">=", 0),
            ("weight decay", options["weight_decay"], ">=", 0),
        )

    def check_group(self, group: Mapping[str, Any]) -> None:
        if group["ns_steps"] > _MAX_NS_STEPS:
            raise ValueError(f"Muon takes at most {_MAX_NS_STEPS} ns_steps")
        for triple in _triples(group["ns_coefficients"], group["ns_steps"]):
            if len(triple) != 3:
                raise ValueError(f"ns_coefficients come in threes, and not as {triple}")
            for number in triple:
                check_number("ns_coefficients", number)
        view, counts = group["as_matrices"], _block_counts(group["blocks"])
        if view not in _VIEWS:
            raise ValueError(f"as_matrices must be one of {_VIEWS}, not {view!r}")
        for shape in (tuple(param.shape) for param in group["params"]):
            if len(shape) < 2 or (len(shape) > 2 and view is None):
                remedy = ' Pass as_matrices="flatten" or "stack".' * (len(shape) > 2)
                raise ValueError(
                    f"Muon only supports 2D parameters, and got shape {shape}.{remedy}"
                )
            if any(
                size % count
                for size, count in zip(_stack_shape(shape, view)[1:], counts, strict=True)
            ):
                raise ValueError(f"Muon cannot cut shape {shape} into blocks={group['blocks']}")


class MuonRule(MatrixRule):
    def update(self, param: Value, grad: Value, state: State, hyper: Hyper) -> Update:
        buffer, direction, (rows, columns) = self.orthogonalized_momentum(grad, state, hyper)
        if hyper.adjust_lr_fn == "match_rms_adamw":
            adjustment = 0.2 * math.sqrt(max(rows, columns))
        else:
            floor = 0 if hyper.adjust_lr_fn == "spectral_unclamped" else 1
            adjustment = math.sqrt(max(floor, rows / max(1, columns)))
        param = common.decayed(param, hyper) - hyper.lr * adjustment * direction
        return param, {"momentum_buffer": buffer}

    def check_group(self, group: Mapping[str, Any]) -> None:
        if group["adjust_lr_fn"] not in _LR_ADJUSTMENTS:
            raise ValueError(
                f"Adjust learning rate function {group['adjust_lr_fn']} is not supported"
            )
        super().check_group(group)


def _triples(coefficients: Any, steps: int) -> Sequence[Any]:
    """One for each iteration."""
    if isinstance(coefficients, str):
        if re.sub("[-_ ]", "", coefficients.lower()) != "polarexpress":
            raise ValueError(
                f'The only name for ns_coefficients is "polar_express", not {coefficients!r}'
            )
        return [_POLAR_EXPRESS[min(step, len(_POLAR_EXPRESS) - 1)] for step in range(steps)]
    if not hasattr(coefficients, "__len__"):
        raise TypeError(f"Option 'ns_coefficients' must be 3 numbers, not {coefficients!r}")
    if not any(isinstance(x, list | tuple) or getattr(x, "shape", ()) for x in coefficients):
        return [coefficients] * steps
    if len(coefficients) != steps:
        raise ValueError(
            f"ns_coefficients has {len(coefficients)} triples, but ns_steps is {steps}"
        )
    return list(coefficients)


def _block_counts(blocks: Any) -> tuple[int, int]:
    counts = tuple(blocks) if isinstance(blocks, tuple | list) else (blocks, 1)
    if len(counts) != 2 or not all(isinstance(n, numbers.Integral) and int(n) > 0 for n in counts):
        raise ValueError(
            f"blocks must be a count for the rows, or for rows and columns: {blocks!r}"
        )
    return int(counts[0]), int(counts[1])


def _stack_shape(shape: tuple[int, ...], view: str | None) -> tuple[int, int, int]:
    if view == "flatten":
        return 1, shape[0], math.prod(shape[1:])
    return math.prod(shape[:-2]), shape[-2], shape[-1]


def _cut(x: Value, view: str | None, counts: tuple[int, int]) -> Value:
    """One matrix, or matrices with the axes (stack and row of blocks, column of blocks)."""
    (matrices, rows, columns), (down, across) = _stack_shape(x.shape, view), counts
    if matrices * down * across == 1:
        return x.reshape(rows, columns)
    return x.reshape(matrices * down, rows // down, across, columns // across).transpose(1, 2)


def _orthogonalized(x: Value, hyper: Hyper) -> Value:
    """Newton-Schulz iteration in bfloat16, rounded at the same points as torch's."""
    x = _rounded(
        x / _rounded(ops.maximum(ops.norm(x, None if x.ndim == 2 else (-2, -1)), hyper.eps))
    )
    for a, b, c in _triples(hyper.ns_coefficients, hyper.ns_steps):
        gram = ops.matmul(x, x.mT, dtype=torch.bfloat16)
        polynomial = ops.addmm(gram, gram, gram, beta=b, alpha=c, dtype=torch.bfloat16)
        x = ops.addmm(x, polynomial, x, beta=a, alpha=1, dtype=torch.bfloat16)
    return x


def _rounded(x: Value) -> Value:
    return ops.round_to(x, torch.bfloat16)


class Muon(Optimizer, _TorchMuon):  # type: ignore[misc]
    """`torch.optim.Muon`: a matrix's momentum, made nearly orthogonal before it is applied.

    It is for hidden matrices only, which `muon_with_adamw` picks out of a model. Each step
    computes, with `x` in bfloat16::

        m = momentum * m + (1 - momentum) * grad
        x = momentum * m + (1 - momentum) * grad if nesterov else m
        x = x / max(norm(x), eps)
        a, b, c = ns_coefficients
        for _ in range(ns_steps):
            gram = x @ x.T
            x = a * x + (b * gram + c * gram @ gram) @ x
        rows, columns = p.shape
        p = p * (1 - lr * weight_decay) - lr * sqrt(max(1, rows / columns)) * x

    Args:
        params: The parameters, or dicts that define groups of them.
        lr: The learning rate.
        weight_decay: The share of `p` that a step removes, per unit of learning rate.
        momentum, nesterov: The decay rate of `m`, which starts at 0, and whether to look ahead.
        ns_coefficients, ns_steps: The polynomial and the length of the Newton-Schulz iteration.
            Beyond torch, the first may be one triple for each iteration, or "polar_express".
        eps: Keeps the divisor above zero.
        adjust_lr_fn: None and "original" use the root above. "spectral_unclamped" drops its floor
            of 1, and "match_rms_adamw" replaces it with `0.2 * sqrt(max(rows, columns))`.
        as_matrices: Beyond torch. "flatten" takes convolution kernels, and "stack" stacked experts.
        blocks: Beyond torch. Cuts a fused weight into this many matrices, or `(down, across)`.
        **options: See `xla_optim.Optimizer`.

    Example:
        >>> optimizer = xla_optim.Muon([model.weight], lr=0.02)
        >>> loss.backward()
        >>> optimizer.step()
    """

    rule = MuonRule()

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = TORCHS_COEFFICIENTS,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(params, common.own_options(locals()), **options)
