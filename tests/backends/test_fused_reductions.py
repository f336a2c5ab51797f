"""Generated kernels for rules and features that reduce."""

import math
from types import SimpleNamespace

import pytest
import torch

import xla_optim
from xla_optim import ops
from xla_optim.backends.fused import cpp_kernel

from support import cases
from support.rules import optimizer_for, reductions_mix
from support.training import (
    assert_identical,
    assert_same,
    backends_of,
    give_grads,
    make_params,
    params_of,
    train,
)

GUARDS = {"max_grad_norm": 1.0, "skip_nonfinite": True}
# Several tiles along each axis, and several groups of tensors.
SHAPES = [(700, 500), (700, 500), (70, 5000), (9000, 3, 3), (70001,)]
REDUCING = [
    cases.Case("Adafactor", GUARDS),
    cases.Case("TransformersAdafactor", {"beta1": 0.9, **GUARDS}),
    cases.Case("LAMB", {}),
]


def keeping_axes(reduce):
    return lambda x, dim=None: reduce(x) if dim is None else reduce(x, dim=dim, keepdim=True)


# What the rules here take from `ops`, in plain torch.
TORCH_OPS = SimpleNamespace(
    sum=keeping_axes(torch.sum),
    max=keeping_axes(torch.amax),
    norm=keeping_axes(torch.linalg.vector_norm),
    sum_all=lambda x, name: x.sum(),
    where=torch.where,
    zeros=torch.zeros,
)


@cases.over(REDUCING)
def test_sums_are_right_and_do_not_depend_on_the_threads(case):
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(train(case.ours(make_params(SHAPES)), 2))
    finally:
        torch.set_num_threads(threads)
    assert backends_of(results[0]) == {"kernel"}
    assert_identical(*results)
    exact = case.reference(make_params(SHAPES, dtype=torch.float64, via=torch.float32))
    if case.name == "Adafactor":
        exact.param_groups[0]["eps"] = (torch.finfo(torch.float32).eps, 1e-3)
    assert_same(results[0], train(exact, 2, via=torch.float32), check_dtype=False)


def test_one_build_serves_all_matrices():
    train(xla_optim.Adafactor(make_params([(3, 5)])), 1)
    built = cpp_kernel.load.cache_info().misses
    assert backends_of(train(xla_optim.Adafactor(make_params([(9, 4), (6, 70)])), 1)) == {"kernel"}
    assert cpp_kernel.load.cache_info().misses == built


@pytest.mark.parametrize("bad", [0.0, math.nan])
def test_every_reduction_over_every_axis(bad):
    kind = optimizer_for(lambda p, g, state, hyper: (reductions_mix(ops, p, g), {}))
    for fused in (True, False):
        (param,) = params = make_params([(3, 70, 1100)])
        give_grads(params, 0)
        param.grad[1, 69, 7] = bad
        expected = reductions_mix(TORCH_OPS, param.detach().double(), param.grad.double())
        kind(params, fused=fused).step()
        torch.testing.assert_close(param, expected.float(), rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize(
    "update",
    [
        lambda m, p, g: p - m.sum(g, 1).reshape(1, 4),
        lambda m, p, g: (
            p - m.sum(g.reshape(2, 8), 0).reshape(2, 4).reshape(8, 1).T @ m.zeros((8, 1))
        ),
        lambda m, p, g: p - m.max(m.norm(g.reshape(2, 8), 1)),
    ],
    ids=["rows as columns", "products", "other axes"],
)
def test_what_leaves_the_parameters_axes_is_declined(update):
    kind = optimizer_for(lambda p, g, state, hyper: (update(ops, p, g), {}))
    ours = train(kind(make_params([(4, 4)])), 1)
    assert backends_of(ours) == {"foreach"}
    (param,), (start,) = params_of(ours), make_params([(4, 4)])
    torch.testing.assert_close(param, update(TORCH_OPS, start, param.grad), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("name", "backend"), [("Adafactor", "foreach"), ("LAMB", "kernel")])
def test_channels_last(name, backend):
    case, results = cases.Case(name, {}), []
    for build in (case.ours, case.reference):
        param = make_params([(4, 3, 2, 5)])[0].detach().to(memory_format=torch.channels_last)
        param.grad = param.sin()
        results.append(build([param]))
        results[-1].step()
    assert backends_of(results[0]) == {backend}
    assert_same(*results)


def test_factored_state_of_a_transposed_parameter():
    case, results = cases.Case("TransformersAdafactor", {}), []
    for build in (case.ours, case.reference):
        param = make_params([(5, 4, 1, 1)])[0].detach().transpose(0, 1)
        param.grad = param.sin()
        results.append(build([param]))
        results[-1].step()
    assert_same(*results)


def test_computed_state_is_laid_out_as_its_parameter():
    def update(p, g, state, hyper):
        return p - state["m"], {"m": 0.9 * state["m"] + g}

    kind = optimizer_for(update, lambda param, hyper: {"m": param.T})
    (start,) = make_params([(4, 4)])
    param, m = start.detach(), start.detach().T
    for step in range(2):
        give_grads([start], step)
        param, m = param - m, 0.9 * m + start.grad
    for fused in (True, False):
        ours = train(kind(make_params([(4, 4)]), fused=fused), 2)
        assert_same(ours, {"params": [param], "state": {0: {"m": m}}})
