"""A user's optimizer. Recorded pickles name this module and class, so neither may move."""

import xla_optim
from xla_optim import ops


class DampedRule(xla_optim.Rule):
    """Has one of each kind of state: a counter, a number and a tensor."""

    def init(self, param, hyper):
        return {"step": 0, "damping": 1.0, "mean": ops.zeros_like(param)}

    def update(self, param, grad, state, hyper):
        step, damping = state["step"] + 1, state["damping"] * hyper.decay
        mean = ops.lerp(state["mean"], grad, 1 - hyper.beta)
        param = param - hyper.lr * damping / ops.bias_correction(hyper.beta, step) * mean
        return param, {"step": step, "damping": damping, "mean": mean}


class Damped(xla_optim.Optimizer):
    rule = DampedRule()

    def __init__(self, params, lr=0.1, beta=0.9, decay=0.8, **options):
        super().__init__(params, {"lr": lr, "beta": beta, "decay": decay}, **options)
