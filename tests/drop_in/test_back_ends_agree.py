"""The result does not depend on the back end or on the layout in memory."""

import pytest
import torch

import xla_optim

from support import cases
from support.places import on, values
from support.training import assert_same, backends_of, give_grads, make_params, sync, train


@on("foreach", "tensor", "xla")
@pytest.mark.parametrize(("before", "after"), [(0, 5), (5, 0)])
def test_changing_muons_iterations_after_a_step(before, after, where):
    case = cases.Case("Muon", {"ns_steps": before})

    def trained(build, device):
        optimizer = train(build(make_params([(4, 6), (4, 6)], device)), 1)
        optimizer.param_groups[0]["ns_steps"] = after
        return train(optimizer, 2, start=1)

    assert_same(trained(case.ours, where.device), trained(case.reference, "cpu"), **case.tolerance)


@on("kernel", "foreach", "tensor")
@pytest.mark.parametrize(
    "lay_out",
    [lambda x: x.contiguous(memory_format=torch.channels_last), lambda x: x.mT.contiguous().mT],
    ids=["channels_last", "transposed"],
)
def test_stochastic_rounding_ignores_the_layout(lay_out, where, monkeypatch):
    def rounded(lay_out, backend):
        monkeypatch.setenv("XLA_OPTIM_BACKEND", backend)
        param = lay_out(torch.full((8, 4, 3, 3), 1.5, dtype=torch.bfloat16))
        param.grad = torch.full_like(param, 2.0**-8)
        optimizer = xla_optim.SGD([param], lr=1.0, rounding="stochastic")
        optimizer.step()
        assert backends_of(optimizer) == {backend}
        return values(param)

    assert rounded(lay_out, where.backend) == rounded(torch.clone, "tensor")


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_listed_twice_counts_once_in_the_norm(where):
    ours, theirs = make_params([(4,), (4,)], where.device), make_params([(4,), (4,)])
    optimizer = xla_optim.SGD([*ours, ours[0]], lr=1.0, max_grad_norm=1.0)
    reference = torch.optim.SGD([*theirs, theirs[0]], lr=1.0)
    for step in range(2):
        give_grads(ours, step)
        optimizer.step()
        sync()
        give_grads(theirs, step)
        norm = torch.nn.utils.clip_grad_norm_(theirs, 1.0)
        reference.step()
        assert optimizer.grad_norm.item() == pytest.approx(norm.item())
    assert_same(optimizer, reference)
