"""Loading runs the constructor's checks, and is all or nothing."""

import copy
import math
import warnings

import pytest
import torch

import xla_optim

from support.places import assert_filled, on, run
from support.training import assert_identical, snapshot


def check_refusal(build, spoil, name, errors=ValueError):
    optimizer, untouched = run(build()), run(build())
    checkpoint = copy.deepcopy(run(build(), 2, grad=-3.0).state_dict())
    checkpoint["param_groups"][0]["lr"] = 0.5
    spoil(checkpoint)
    before, groups = snapshot(optimizer), optimizer.state_dict()["param_groups"]
    with pytest.raises(errors, match=name):
        optimizer.load_state_dict(checkpoint)
    assert_identical(optimizer, before)
    assert optimizer.state_dict()["param_groups"] == groups
    assert_identical(run(optimizer), run(untouched))


def setting(**options):
    return lambda checkpoint: checkpoint["param_groups"][0].update(options)


@pytest.mark.parametrize("count", [-1, torch.tensor(-1.0), torch.tensor(math.nan)], ids=str)
def test_an_impossible_count(count, where):
    def spoil(checkpoint):
        checkpoint["state"][1]["step"] = count

    check_refusal(lambda: xla_optim.Adam(where.zeros()), spoil, "step")


@pytest.mark.parametrize(
    ("option", "value", "name"),
    [("betas", (1.0, 1.0), "beta"), ("eps", -1.0, "eps"), ("weight_decay", -1.0, "weight_decay")],
)
def test_a_value_that_the_constructor_refuses(option, value, name, where):
    check_refusal(lambda: xla_optim.Adam(where.zeros()), setting(**{option: value}), name)


@on("foreach", "tensor", "xla")
def test_an_unknown_adjustment_for_muon(where):
    spoil = setting(adjust_lr_fn="unknown")
    check_refusal(lambda: xla_optim.Muon(where.zeros(shape=(4, 6))), spoil, "unknown")


@pytest.mark.parametrize(("option", "text"), [("skipped_steps", "3"), ("lr", "1e-3")])
def test_text_for_a_number(option, text, where):
    def build():
        return xla_optim.Adam(where.zeros(), skip_nonfinite=True)

    check_refusal(build, setting(**{option: text}), option, (TypeError, ValueError))


def test_a_checkpoint_that_overrides_our_option_warns(where):
    (param,) = where.zeros(1)
    optimizer = xla_optim.SGD([param], lr=1.0, max_grad_norm=1.0)
    checkpoint = xla_optim.SGD(where.zeros(1), lr=1.0, max_grad_norm=5.0).state_dict()
    with pytest.warns(UserWarning, match="max_grad_norm"):
        optimizer.load_state_dict(checkpoint)
    run(optimizer, grad=10.0)
    assert optimizer.param_groups[0]["max_grad_norm"] == 5
    assert_filled([param], -2.5)


def test_a_checkpoint_that_overrides_the_rounding_warns():
    params = [torch.zeros(4, dtype=torch.bfloat16)]
    optimizer = xla_optim.SGD(params, rounding="kahan")
    with pytest.warns(UserWarning, match="rounding"):
        optimizer.load_state_dict(xla_optim.SGD(params, rounding="stochastic").state_dict())
    assert optimizer.param_groups[0]["rounding"] == "stochastic"


@pytest.mark.parametrize("saved", [{}, {"max_grad_norm": 1.0}], ids=["absent", "equal"])
def test_a_checkpoint_that_overrides_only_torchs_options_is_quiet(saved):
    params = [torch.zeros(4)]
    optimizer = xla_optim.SGD(params, lr=1.0, max_grad_norm=1.0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        optimizer.load_state_dict(xla_optim.SGD(params, lr=0.5, **saved).state_dict())
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["max_grad_norm"]) == (0.5, 1)
