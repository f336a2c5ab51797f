"""A norm over one replica's share of the model is not taken for the whole."""

import pytest

import xla_optim

from support.places import assert_filled, run

with_each_option = pytest.mark.parametrize(
    ("option", "value"), [("max_grad_norm", 10.0), ("skip_nonfinite", True)]
)


def marked(where, flag):
    """Megatron and AWS Neuron mark every parameter, whether it is split or not."""
    params = where.zeros()
    params[0].tensor_model_parallel, params[1].tensor_model_parallel = False, flag
    return params


@with_each_option
def test_deciding_by_a_share_is_refused(option, value, where):
    params = marked(where, True)
    optimizer = xla_optim.SGD(params, lr=1.0, **{option: value})
    with pytest.raises(ValueError, match=option):
        run(optimizer)
    assert_filled(params, 0)


@with_each_option
def test_whole_parameters_are_accepted(option, value, where):
    params = marked(where, False)
    run(xla_optim.SGD(params, lr=1.0, **{option: value}))
    assert_filled(params, -1)


def test_a_share_trains_without_those_options(where):
    params = marked(where, True)
    run(xla_optim.SGD(params, lr=1.0))
    assert_filled(params, -1)
