"""Parameters that have a gradient only on some steps, and sparse gradients."""

import random
from unittest import mock

import pytest
import torch

import xla_optim
from xla_optim.step.stepper import Stepper

from support import cases
from support.training import assert_same, backends_of, make_params, params_of, train

BACKENDS = [{}, {"foreach": True}, {"foreach": False}, {"capturable": True}]


def counting_plans():
    return mock.patch.object(Stepper, "_plan", autospec=True, side_effect=Stepper._plan)


@cases.over(cases.ONE_EACH)
@pytest.mark.parametrize("flags", BACKENDS, ids=str)
@pytest.mark.parametrize("features", [{}, {"max_grad_norm": 0.5}], ids=str)
def test_one_plan_serves_every_subset(case, flags, features):
    def missing(step):
        return random.Random(step).sample(range(len(case.shapes)), min(step, 1 + step % 2))

    ours = case.ours(make_params(case.shapes), **flags, **features)
    with counting_plans() as planned:
        train(ours, 7, missing=missing)
    expected = train(case.reference(make_params(case.shapes), **features), 7, missing=missing)
    assert_same(ours, expected, rtol=1e-4, atol=10 * case.tolerance["atol"])
    assert planned.call_count == 1


def test_a_parameter_without_a_gradient_is_not_marked_as_written():
    optimizer = train(xla_optim.NAdam(make_params([(3,), (3,)])), 1)
    version = params_of(optimizer)[1]._version
    train(optimizer, 1, missing=lambda _: [1])
    assert params_of(optimizer)[1]._version == version < params_of(optimizer)[0]._version


def test_a_parameter_that_stays_frozen_leaves_the_plan():
    optimizer = train(xla_optim.Adam(make_params([(3,), (3,)])), 1)
    with counting_plans() as planned:
        train(optimizer, 40, missing=lambda _: [1])
    assert planned.call_count == 1 and optimizer.backends()[0].params == 1


@pytest.mark.parametrize("how", ["deleted", "offloaded"])
def test_the_state_of_an_idle_parameter_may_go(how):
    optimizer = train(xla_optim.Adam(params := make_params([(3,), (3,)])), 1)
    if how == "deleted":
        del optimizer.state[params[1]]
    else:
        optimizer.state[params[1]]["exp_avg"].untyped_storage().resize_(0)
    train(optimizer, 2, missing=lambda _: [1])
    assert optimizer.state[params[0]]["step"] == 3
    assert (params[1] in optimizer.state) == (how == "offloaded")


@pytest.mark.parametrize(
    "options", [{}, {"momentum": 0.9}, {"momentum": 0.9, "maximize": True}], ids=str
)
def test_sparse_rows_that_repeat_and_change(options):
    results = []
    for kind in (xla_optim.SGD, torch.optim.SGD):
        torch.manual_seed(0)
        table = torch.nn.Embedding(9, 2, sparse=True)
        results.append((optimizer := kind(table.parameters(), lr=0.1, **options), table.weight))
        for _ in range(5):
            optimizer.zero_grad()
            table(torch.randint(9, (6,))).square().sum().backward()
            with mock.patch.object(torch.Tensor, "coalesce", side_effect=AssertionError):
                optimizer.step()
            assert table.weight.grad.is_sparse
    torch.testing.assert_close(results[0][1], results[1][1])
    assert backends_of(results[0][0]) == {"kernel" if options else "tensor"}
