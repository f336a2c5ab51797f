"""No feature turns a good step into a bad one by leaving the range of a dtype."""

import copy
import math
import warnings

import pytest
import torch

import xla_optim

from support.places import assert_filled, fill_grads, not_on_aten, run, values
from support.training import sync


@pytest.mark.parametrize("name", sorted(xla_optim.optimizers.BY_NAME))
def test_float16_state_is_refused_where_a_rule_divides_by_it(name):
    kind, params = getattr(xla_optim, name), [torch.zeros(2, 2, requires_grad=True)]
    if name in ("SGD", "ASGD", "Rprop", "Lion", "Muon", "NorMuon"):
        assert kind(params, state_dtype=torch.float16).defaults["state_dtype"] is torch.float16
    else:
        with pytest.raises(ValueError, match="divides by its state"):
            kind(params, state_dtype=torch.float16)


def test_float16_state_is_refused_later_too_and_nothing_changes():
    params = [torch.zeros(4, requires_grad=True)]
    optimizer = run(xla_optim.Adam(params))
    with pytest.raises(ValueError, match="group 1"):
        optimizer.add_param_group({"params": [torch.zeros(4)], "state_dtype": torch.float16})
    (group,) = optimizer.param_groups
    group["state_dtype"] = torch.float16
    with pytest.raises(ValueError, match="group 0"):
        run(optimizer)
    assert_filled(params, -1e-3)
    assert optimizer.state[params[0]]["exp_avg_sq"].dtype is torch.float32


@not_on_aten
@pytest.mark.parametrize(
    "options",
    [{}, {"rounding": "kahan"}, {"rounding": "stochastic"}],
    ids=["default", "kahan", "stochastic"],
)
@pytest.mark.filterwarnings("error:.*float16")
def test_float16_parameters_survive_small_gradients(options, where):
    params, wide = where.zeros(dtype=torch.float16), torch.zeros((), requires_grad=True)
    for optimizer in (xla_optim.Adam(params, **options), torch.optim.Adam([wide])):
        run(run(optimizer, 5, grad=1e-3), 5, grad=0.0)
    assert wide.item() == pytest.approx(-0.0084, abs=1e-4)
    assert_filled(params, wide.item(), rel=5e-3)


@not_on_aten
def test_float16_parameters_survive_a_large_momentum(where):
    params = where.zeros(dtype=torch.float16)
    run(xla_optim.SGD(params, lr=1e-4, momentum=0.9), 2, grad=4e4)
    assert_filled(params, -4 * (1 + 1.9), rel=1e-3)


@not_on_aten
def test_kahan_keeps_updates_below_the_range_of_float16(where):
    params = where.zeros(dtype=torch.float16)
    run(xla_optim.SGD(params, lr=2.0**-27, rounding="kahan"), 16)
    assert_filled(params, -(2.0**-23))


@not_on_aten
@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float32, {"state_dtype": torch.bfloat16}), (torch.float16, {"master_weights": True})],
    ids=["bfloat16 state", "master weights"],
)
def test_the_remedies_are_quiet_and_right(dtype, options, where):
    params = where.zeros(dtype=dtype)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        optimizer = xla_optim.Adam(params, lr=1e-4, **options)
    run(run(optimizer, grad=1e-3), grad=0.0)
    assert_filled(params, -0.000167, rel=0.01)


def test_measuring_a_huge_norm_does_not_change_the_step(where):
    huge, ordinary = where.zeros()
    optimizer = xla_optim.SGD([huge, ordinary], lr=1.0, max_grad_norm=math.inf)
    fill_grads([huge], 1e20)
    run(optimizer, params=[ordinary])
    assert_filled([ordinary], -1)
    assert_filled([huge], -1e20)
    assert_filled([optimizer.grad_norm], 2e20)


def test_measuring_an_infinite_norm_does_not_spread_it(where):
    infinite, ordinary = where.zeros()
    optimizer = xla_optim.SGD([infinite, ordinary], lr=1.0, max_grad_norm=math.inf)
    fill_grads([infinite], math.inf)
    run(optimizer, params=[ordinary])
    assert_filled([ordinary], -1)
    assert optimizer.grad_norm.item() == math.inf


@pytest.mark.parametrize("skip_nonfinite", [False, True])
@pytest.mark.parametrize(("grad", "weight"), [(1e20, -(8**-0.5)), (1e-30, -1e-30)])
def test_clipping_gradients_whose_squares_leave_float32(grad, weight, skip_nonfinite, where):
    params = where.zeros()
    optimizer = xla_optim.SGD(params, lr=1.0, max_grad_norm=1.0, skip_nonfinite=skip_nonfinite)
    run(optimizer, grad=grad)
    assert optimizer.grad_norm.item() == pytest.approx(grad * 8**0.5, rel=1e-6, abs=1e-18)
    assert_filled(params, weight)
    assert optimizer.skipped_steps.item() == 0


def load_count(optimizer, key, count):
    checkpoint = copy.deepcopy(optimizer.state_dict())
    for entry in checkpoint["state"].values():
        entry[key] = copy.deepcopy(count)
    optimizer.load_state_dict(checkpoint)


@pytest.mark.parametrize("options", [{}, {"skip_nonfinite": True}], ids=["host", "device"])
@pytest.mark.parametrize(
    "count", [2**31 - 1, torch.tensor(2.0**31), 2**40], ids=["below", "at", "above"]
)
def test_a_count_at_the_end_of_int32(count, options, where):
    params = where.zeros()
    optimizer = run(xla_optim.Adam(params, lr=1.0, **options))
    load_count(optimizer, "step", count)
    run(optimizer, 2)
    uncorrected = [(1 - 0.9**step) / math.sqrt(1 - 0.999**step) for step in (2, 3)]
    assert_filled(params, -1 - sum(uncorrected), rel=1e-4)
    assert all(entry["step"].item() >= 2**31 - 1 for entry in optimizer.state.values())


@not_on_aten
@pytest.mark.parametrize("count", [2**24, 2**26, 2**31])
def test_rounding_noise_does_not_repeat_late_in_a_run(count, where):
    (param,) = where.zeros(1, (256,), torch.bfloat16)
    optimizer = run(xla_optim.SGD([param], lr=1.0, rounding="stochastic"))
    load_count(optimizer, "rounding_step", count)
    patterns = set()
    for _ in range(4):
        param.data.fill_(1.5)
        sync()
        run(optimizer, grad=2.0**-8)  # Half way to the next bfloat16.
        assert set(values(param)) == {1.5, 1.5 - 2.0**-7}
        patterns.add(tuple(values(param)))
    assert len(patterns) == 4
