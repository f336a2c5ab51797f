"""Optimizers made from a function, and rules that use every primitive."""

import torch

import xla_optim
from xla_optim import ops


def optimizer_for(update, init=lambda param, hyper: {}):
    methods = {"init": staticmethod(init), "update": staticmethod(update)}

    class Custom(xla_optim.Optimizer):
        rule = type("CustomRule", (xla_optim.Rule,), methods)()

        def __init__(self, params, **options):
            super().__init__(params, {"lr": 0.5}, **options)

    return Custom


def elementwise_mix(m, p, g, lr):
    """Every element-wise primitive. `m` is `ops`, or `torch` for the expected value."""
    low, high = m.minimum(p, g), m.maximum(p, g)
    picked = m.where(((p > 0) & (g <= 0)) | ~(low >= -1), m.exp(low), m.expm1(-high))
    powers = abs(p) ** 1.5 + 2**g + g**3 + (g < p) * m.log(1 + g**2) + (p != g) - (p == g) * 2.0
    return m.lerp(picked, m.sign(g) * m.sqrt(abs(p)), lr) + 1 / (2 + abs(powers)) + m.zeros_like(p)


def shaped_mix(m, p, g, lr):
    def keep(name, x, dim):
        return getattr(m, name)(x, dim) if m is ops else getattr(m, name)(x, dim=dim, keepdim=True)

    gram = m.matmul(p, g.T)
    totals = keep("sum", g, 0) + keep("mean", p, -1) + keep("norm", g, 1) + m.sum(g) / m.norm(p)
    return m.addmm(p, gram, g, beta=2, alpha=0.5) * m.mean(p) + lr * totals


def batched_mix(m, p, g, lr):
    def over(name, x, dims):
        if m is ops:
            return getattr(ops, name)(x, dims)
        return getattr(torch, {"max": "amax"}.get(name, name))(x, dims, keepdim=True)

    def rounded(x, dtype):
        return ops.round_to(x, dtype) if m is ops else x.to(dtype).float()

    cube, other = (x.reshape(-1, 3, 1) * x.reshape(-1, 1, 3) for x in (p, g))
    product = (cube.transpose(0, 1).transpose(1, 0) @ other.mT) / over("max", abs(cube), (0, 2))
    narrow = rounded(p, torch.bfloat16) + rounded(g * 1e-5, torch.float16) * 1e5 + m.max(g)
    return over("sum", product - over("mean", other, (1, 2)), (2,)).reshape(p.shape) * lr + narrow


def reductions_mix(ops, p, g):
    """Every reduction, over every choice of three axes."""
    choices = [None, 0, 1, 2, (0, 1), (0, 2), (1, 2)]
    kinds = [ops.sum, ops.max, ops.norm]
    terms = [
        kinds[i % 3](g, dim) + kinds[(i + 1) % 3](-abs(p), dim) for i, dim in enumerate(choices)
    ]
    signs = ops.where(ops.max(g, 2) > 2, p, -p) * ops.sum_all(g * g, "squares") * 1e-4
    return signs + 1e-3 * (sum(terms[1:], terms[0]) + ops.max(ops.norm(g, 2) + 1, 1))
