"""A captured call follows the code around it, and that code sees what the call did."""

import pytest
import torch
from capture.runs import assert_as_uncaptured, traced
from torch import nn

import xla_optim

from support.training import sync

pytestmark = pytest.mark.xla


def test_autocast_changes_its_dtype_between_calls():
    dtypes = [torch.bfloat16, torch.float16, torch.bfloat16]

    class Casting(nn.Linear):
        def forward(self, x):
            # Dynamo makes a constant of this dtype, so only a guard can notice the change.
            return super().forward(x).float().to(torch.get_autocast_dtype("xla"))

    def program(wrap):
        model, x, results = wrap(Casting(3, 3).to("xla")), torch.randn(2, 3).to("xla"), []
        for dtype in dtypes:
            with torch.no_grad(), torch.autocast("xla", dtype=dtype):
                results.append(model(x))
        return results

    assert [result.dtype for result in assert_as_uncaptured(program, nodes=3)] == dtypes


def test_autograd_notices_that_the_call_changed_a_tensor_saved_before_it():
    class Doubling(nn.Linear):
        def forward(self, x):
            return super().forward(x.mul_(2))

    model = xla_optim.capture(Doubling(3, 3).to("xla"), strict=True)
    weight = torch.ones(2, 3).to("xla").requires_grad_()
    for _ in range(3):
        x = torch.randn(2, 3).to("xla")
        loss = (weight * x).sum()
        with traced() as counts:
            model(x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert counts.products == 0


def test_a_seed_that_is_set_between_a_call_and_the_sync_outlasts_the_sync():
    import torch_xla

    def program(wrap):
        dropout, ones, draws = wrap(nn.Dropout()), torch.ones(8).to("xla"), []
        for seed in (5, 6, 5):
            dropout(ones)
            torch_xla.manual_seed(seed)
            sync()
            draws.append(torch.rand_like(ones).tolist())
        return draws

    draws = assert_as_uncaptured(program, nodes=3)
    assert draws[0] == draws[2] != draws[1]
