"""Groups share their scalar state's coefficients only for as long as that state agrees."""

import torch

import xla_optim

from support.training import assert_same, make_params, train


def test_rates_that_start_equal_and_later_differ_reach_the_weights(device):
    """ASGD steps by a rate that it keeps in its state, and skipping puts that on the device."""

    def run(kind, where, **options):
        optimizer = kind([{"params": [p]} for p in make_params([(2,)] * 2, where)], **options)
        train(optimizer, 1).param_groups[1]["lr"] = 0.5
        return train(optimizer, 3, start=1)

    assert_same(run(xla_optim.ASGD, device, skip_nonfinite=True), run(torch.optim.ASGD, "cpu"))
