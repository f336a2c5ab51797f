import pytest
import torch

import xla_optim

from support import cases
from support.training import assert_same, make_params, params_of, train


@cases.over(cases.IN_TORCH)
def test_a_converted_optimizer_carries_on(case, device):
    def build(where):
        params = make_params(case.shapes, where)
        return case.reference(
            [{"params": params[:1], "lr": 3e-3, "tag": "a"}, {"params": params[1:]}]
        )

    original = train(build(device), 1)
    converted = xla_optim.convert(original)
    assert type(converted) is getattr(xla_optim, case.name)
    assert converted.param_groups[0]["tag"] == "a"
    assert params_of(converted)[0] is params_of(original)[0]
    assert xla_optim.convert(converted) is converted
    assert_same(train(converted, 2, start=1), train(build("cpu"), 3), **case.tolerance)


def test_a_tensor_lr_stays_live():
    lr = torch.tensor(0.1)
    assert (
        xla_optim.convert(torch.optim.SGD(make_params([(1,)]), lr=lr)).param_groups[0]["lr"] is lr
    )


class Adam(torch.optim.Adam):
    pass


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (Adam, "A subclass"),
        (torch.optim.LBFGS, "line search"),
        (torch.optim.SparseAdam, "sparse gradients"),
        (list, "only certain classes"),
    ],
)
def test_refusals_give_the_reason(kind, reason):
    with pytest.raises(TypeError, match=reason):
        xla_optim.convert(kind(make_params([(1,)])))
