"""Parameters that share memory are updated one after the other, as in torch's loop."""

import pytest
import torch

import xla_optim

from support import places
from support.places import assert_filled, on, run, values
from support.training import assert_same, train


def test_tying_after_a_step(where):
    a, b = where.zeros()
    optimizer = run(xla_optim.SGD([a, b], lr=1.0))
    b.data = a.data
    run(optimizer, 2)
    assert_filled([a, b], -5)


def test_untying_after_a_step(where):
    a, b = where.zeros()
    b.data = a.data
    optimizer = run(xla_optim.SGD([a, b], lr=1.0))
    b.data = where.put(torch.zeros(4))
    run(optimizer, 2)
    assert values(a, b) == [-4] * 4 + [-2] * 4


@on(*places.CPU[1:])
def test_averages_of_parameters_tied_after_a_step(where):
    def tied(kind):
        a, b = where.zeros()
        optimizer = run(kind([a, b], lr=1.0))
        b.data = a.data
        return run(optimizer, 2)

    assert_same(tied(xla_optim.ASGD), tied(torch.optim.ASGD))


@pytest.mark.parametrize("groups", [1, 2])
def test_a_parameter_and_a_slice_of_it(groups, where):
    (whole,) = where.zeros(1)
    part = torch.nn.Parameter(whole[:2])
    params = [whole, part] if groups == 1 else [{"params": [whole]}, {"params": [part]}]
    run(xla_optim.SGD(params, lr=1.0), 2)
    assert values(whole) == [-4, -4, -2, -2]
    assert values(part) == [-4, -4]


def test_disjoint_slices_update_their_buffer(where):
    flat = where.put(torch.zeros(8))
    params = [torch.nn.Parameter(flat[:4]), torch.nn.Parameter(flat[4:])]
    run(xla_optim.SGD(params, lr=1.0), 2)
    assert_filled([flat, *params], -2)


@on(*places.CPU)
@pytest.mark.parametrize("size", [6, 100_000], ids=["small", "threaded"])
def test_overlapping_parameters_whose_order_matters(size, where):
    def overlapping(kind):
        flat = torch.linspace(-1, 1, size)
        params = [torch.nn.Parameter(x) for x in (flat[:-2], flat[2:], flat[1:3])]
        return train(kind(params, lr=0.1, weight_decay=2.0), 3)

    assert_same(overlapping(xla_optim.AdamW), overlapping(torch.optim.AdamW))
