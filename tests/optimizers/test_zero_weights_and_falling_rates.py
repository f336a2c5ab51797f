"""Branches of the rules that random weights and a steady rate never reach."""

import pytest
import torch

import xla_optim

from support import references
from support.training import assert_same, params_of, snapshot, to_device, train


def zeros(device):
    """As a new bias is, or the second factor of a low-rank adapter."""
    return [torch.nn.Parameter(to_device(torch.zeros(shape), device)) for shape in [(7,), (5, 3)]]


def assert_same_weights(ours, reference):
    expected = [param.detach() for param in params_of(reference)]
    torch.testing.assert_close(snapshot(ours)["params"], expected, rtol=1e-4, atol=1e-8)


def test_lamb_moves_weights_that_start_at_zero(device):
    assert_same(train(xla_optim.LAMB(zeros(device)), 3), train(references.LAMB(zeros("cpu")), 3))


def test_transformers_adafactor_moves_weights_that_start_at_zero(device):
    theirs = pytest.importorskip("transformers.optimization").Adafactor
    ours = train(xla_optim.TransformersAdafactor(zeros(device)), 3)
    assert_same_weights(ours, train(theirs(zeros("cpu")), 3))


def test_schedule_free_weighs_its_average_by_the_largest_rate_so_far(device):
    def run(optimizer):
        optimizer.train()
        for step, lr in enumerate([0.01, 0.02, 0.005, 0.001]):
            optimizer.param_groups[0]["lr"] = lr
            train(optimizer, 1, start=step)
        return optimizer

    theirs = pytest.importorskip("schedulefree").AdamWScheduleFree
    assert_same_weights(run(xla_optim.AdamWScheduleFree(zeros(device))), run(theirs(zeros("cpu"))))
