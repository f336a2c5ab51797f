"""NorMuon (Li et al., 2025, "NorMuon: Making Muon more efficient and scalable")."""

from collections.abc import Mapping
from typing import Any

from xla_optim import ops
from xla_optim.ir.graph import Value
from xla_optim.optimizer import Optimizer, Params
from xla_optim.optimizers import _common as common
from xla_optim.optimizers._common import Scalar, Update
from xla_optim.optimizers.muon import TORCHS_COEFFICIENTS, Coefficients, MatrixRule
from xla_optim.rule import Hyper, NewState, State

_RMS_OF_ADAM = 0.2


class NorMuonRule(MatrixRule):
    wide_state = ("second_momentum_buffer",)

    def init(self, param: Value, hyper: Hyper) -> NewState:
        rows = param.ndim - len(_along_a_row(param, hyper))
        shape = (*param.shape[:rows], *[1] * (param.ndim - rows))
        return {**super().init(param, hyper), "second_momentum_buffer": ops.zeros(shape)}

    def update(self, param: Value, grad: Value, state: State, hyper: Hyper) -> Update:
        buffer, direction, _ = self.orthogonalized_momentum(grad, state, hyper)
        row = _along_a_row(param, hyper)
        squares = ops.mean(direction * direction, row)
        average = ops.lerp(state["second_momentum_buffer"], squares, 1 - hyper.beta2)
        divisor = ops.sqrt(average) + hyper.eps
        # The scaled direction's mean square follows from its rows', with no pass over the matrix.
        mean_square = ops.mean(squares / (divisor * divisor), row[0] - 1)
        factor = _RMS_OF_ADAM / (divisor * ops.maximum(ops.sqrt(mean_square), hyper.eps))
        param = common.decayed(param, hyper) - hyper.lr * factor * direction
        return param, {"momentum_buffer": buffer, "second_momentum_buffer": average}

    def check_options(self, options: Mapping[str, Any]) -> None:
        super().check_options(options)
        common.check_bounds(
            ("beta2", options["beta2"], ">=", 0), ("beta2", options["beta2"], "<=", 1)
        )


def _along_a_row(param: Value, hyper: Hyper) -> tuple[int, ...]:
    return tuple(range(1 if hyper.as_matrices == "flatten" else param.ndim - 1, param.ndim))


class NorMuon(Optimizer):
    """Muon, with each neuron's row divided by its running root mean square.

    The update has the size of Adam's, so AdamW's `lr` and weight decay carry over. Each step
    computes, with `x` in bfloat16::

        m = momentum * m + (1 - momentum) * grad
        x = momentum * m + (1 - momentum) * grad if nesterov else m
        x = x / max(norm(x), eps)
        a, b, c = ns_coefficients
        for _ in range(ns_steps):
            gram = x @ x.T
            x = a * x + (b * gram + c * gram @ gram) @ x
        v = beta2 * v + (1 - beta2) * mean(x**2, -1)
        u = x / (sqrt(v) + eps)
        p = p * (1 - lr * weight_decay) - lr * 0.2 * u / max(rms(u), eps)

    Args:
        params: The parameters, or dicts that define groups of them.
        lr: The learning rate.
        weight_decay: The share of `p` that a step removes, per unit of learning rate.
        momentum, nesterov: The decay rate of `m`, which starts at 0, and whether to look ahead.
        beta2: The decay rate of `v`, which starts at 0 and has one number for each row.
        ns_coefficients, ns_steps, eps, as_matrices, blocks: As in `Muon`.
        **options: See `xla_optim.Optimizer`.

    Example:
        >>> optimizer = xla_optim.NorMuon([model.weight], lr=1e-3)
        >>> loss.backward()
        >>> optimizer.step()
    """

    rule = NorMuonRule()

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        beta2: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = TORCHS_COEFFICIENTS,
        eps: float = 1e-7,
        ns_steps: int = 5,
        **options: Any,
    ) -> None:
        super().__init__(params, common.own_options(locals()), **options)
