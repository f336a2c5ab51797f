"""16-bit parameters that learn."""

import pytest
import torch

import xla_optim

from support import cases
from support.training import (
    assert_identical,
    backends_of,
    make_params,
    params_of,
    snapshot,
    sync,
    to_device,
    train,
)

MODES = [{"master_weights": True}, {"rounding": "kahan"}, {"rounding": "stochastic"}]
over_modes = pytest.mark.parametrize("mode", MODES, ids=["master", "kahan", "stochastic"])


@pytest.fixture(
    params=[
        pytest.param("xla", marks=pytest.mark.xla),
        "kernel",
        "foreach",
        "tensor",
    ]
)
def where(request, monkeypatch):
    """The device that goes with each back end."""
    monkeypatch.setenv("XLA_OPTIM_BACKEND", request.param)
    return "xla" if request.param == "xla" else "cpu"


def push(optimizer, steps, gradient=1.0):
    for param in params_of(optimizer):
        param.grad = to_device(torch.full(param.shape, gradient, dtype=param.dtype), param.device)
    for _ in range(steps):
        optimizer.step()
        sync()
    return optimizer


def ones(where, count=1, size=2048, dtype=torch.bfloat16):
    return [to_device(torch.ones(size, dtype=dtype), where).requires_grad_() for _ in range(count)]


@over_modes
def test_small_updates_add_up(mode, where):
    (param,) = ones(where)
    optimizer = push(xla_optim.AdamW([param], lr=1e-4, **mode), 300)
    assert param.cpu().float().mean().item() == pytest.approx(0.9697, abs=1.5e-3)
    second_moment = optimizer.state[param]["exp_avg_sq"].cpu().float().mean().item()
    assert second_moment == pytest.approx(1 - 0.999**300, rel=0.01)


def test_rounded_to_nearest_they_vanish_as_in_torch(where):
    (param,) = ones(where)
    push(xla_optim.AdamW([param], lr=1e-4, rounding="nearest"), 30)
    assert param.cpu().eq(1).all()


@cases.over(cases.ONE_EACH)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_master_weights_follow_float32(case, dtype, device):
    ours = snapshot(
        train(case.ours(make_params(case.shapes, device, dtype), master_weights=True), 8)
    )
    expected = snapshot(train(case.reference(make_params(case.shapes, via=dtype)), 8, via=dtype))
    masters = [state.pop("master_weight") for state in ours["state"].values()]
    torch.testing.assert_close(masters, expected["params"], **case.tolerance)
    torch.testing.assert_close(ours["state"], expected["state"])
    torch.testing.assert_close(ours["params"], [x.to(dtype) for x in masters], rtol=0, atol=0)


@cases.over(cases.ONE_EACH)
@pytest.mark.parametrize("rounding", ["kahan", "stochastic"])
def test_every_rule_takes_every_rounding(case, rounding, device):
    params = make_params(case.shapes, device, torch.bfloat16)
    ours = snapshot(train(case.ours(params, rounding=rounding, state_dtype=torch.float32), 3))
    reference = case.reference(make_params(case.shapes, via=torch.bfloat16))
    expected = snapshot(train(reference, 3, via=torch.bfloat16))["params"]
    actual = [
        param.float() + ours["state"][index].get("kahan_compensation", 0)
        for index, param in enumerate(ours["params"])
    ]
    rtol = 1e-4 if rounding == "kahan" else 3 * 2**-7
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=2e-4)


@pytest.mark.parametrize("flags", [{}, {"foreach": False}], ids=str)
def test_factored_state_is_rounded_stochastically_too(flags, device):
    params = make_params(cases.SHAPES, device, torch.bfloat16)
    ours = snapshot(train(xla_optim.Adafactor(params, rounding="kahan", **flags), 2))["state"]
    reference = torch.optim.Adafactor(make_params(cases.SHAPES, via=torch.bfloat16))
    expected = snapshot(train(reference, 2, via=torch.bfloat16))["state"]
    for key in ("row_var", "col_var"):
        torch.testing.assert_close(ours[3][key].float(), expected[3][key], rtol=2**-6, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "mode", [{"rounding": "nearest"}, {"master_weights": True}], ids=["stored", "computed"]
)
def test_rounding_to_nearest_is_torchs_for_every_value(mode, dtype, where):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    every = every[~((every.abs() < 1e-30) & (every != 0))]  # XLA flushes float32 subnormals.
    param = to_device(every, where).requires_grad_()
    param.grad = to_device(every, where)
    lr = -(2**-8 if dtype is torch.bfloat16 else 2**-11)  # Makes ties, and overflows at the top.
    optimizer = xla_optim.SGD([param], **mode)
    optimizer.param_groups[0]["lr"] = lr
    optimizer.step()
    expected = (every.float() - lr * every.float()).to(dtype)
    torch.testing.assert_close(param.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_stochastic_rounding_is_unbiased_and_independent(dtype, where):
    params, spacing = ones(where, 2, 2**14, dtype), torch.finfo(dtype).eps
    optimizer = xla_optim.SGD(params, lr=0.25 * spacing, rounding="stochastic")
    rng = torch.get_rng_state()
    first = torch.stack([p.detach().cpu().float() for p in params_of(push(optimizer, 1, -1.0))])
    second = params_of(push(optimizer, 1, -1.0))[0].detach().cpu().float() - first[0]
    ups = torch.cat([first - 1, second[None], first[:1].roll(1) - 1]) / spacing
    assert set(ups.unique().tolist()) == {0, 1}
    torch.testing.assert_close(ups.mean(1), torch.full((4,), 0.25), rtol=0, atol=0.012)
    torch.testing.assert_close(torch.corrcoef(ups), torch.eye(4), rtol=0, atol=0.03)
    assert torch.equal(torch.get_rng_state(), rng)


def test_all_back_ends_and_seeds_draw_the_same_noise(where, monkeypatch):
    def run(device, seed):
        torch.manual_seed(seed)
        params = [*ones(device, 2, (3, 50)), *ones(device, 1, (300, 500))]
        return snapshot(push(xla_optim.SGD(params, lr=2**-10, rounding="stochastic"), 3))

    result = run(where, 1)
    monkeypatch.setenv("XLA_OPTIM_BACKEND", "tensor")
    assert_identical(result, run("cpu", 2))


@pytest.mark.parametrize("mode", MODES[:2], ids=["master", "kahan"])
def test_weights_loaded_into_the_model_win(mode, where):
    (param,) = ones(where)
    optimizer = push(xla_optim.SGD([param], lr=1e-3, **mode), 1)
    with torch.no_grad():
        param.copy_(torch.full((2048,), 2.0**-10))
    assert params_of(push(optimizer, 1, 0.0))[0].cpu().eq(2.0**-10).all()


@pytest.mark.parametrize(
    ("param_dtype", "state_dtype"),
    [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)],
    ids=str,
)
def test_state_dtype(param_dtype, state_dtype, where):
    params = make_params([(4,)], where, param_dtype)
    optimizer = train(xla_optim.NAdam(params, state_dtype=state_dtype), 2)
    dtypes = {key: x.dtype for key, x in optimizer.state[params[0]].items()}
    scalars = {"step": torch.float32, "mu_product": torch.float32}
    assert dtypes == {**scalars, "exp_avg": state_dtype, "exp_avg_sq": state_dtype}
    assert len(backends_of(optimizer)) == 1


def test_a_narrow_average_keeps_moving(where):
    (param,) = ones(where, size=1024, dtype=torch.float32)
    optimizer = xla_optim.Adam([param], state_dtype=torch.bfloat16)
    risen = 1 - 0.999**1000
    fallen = risen * 0.999**2000 + 0.01**2 * (1 - 0.999**2000)
    for steps, gradient, expected in ((1000, 1.0, risen), (2000, 0.01, fallen)):
        average = push(optimizer, steps, gradient).state[param]["exp_avg_sq"].cpu()
        assert average.dtype is torch.bfloat16
        assert average.float().mean().item() == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("dtype", "state_dtype", "options"),
    [
        (torch.float32, torch.float16, {}),
        (torch.bfloat16, torch.bfloat16, {}),
        (torch.float16, torch.bfloat16, {"master_weights": True}),
        (torch.float64, torch.float32, {}),
        (torch.float64, torch.bfloat16, {}),
        (torch.float64, torch.float16, {}),
    ],
    ids=str,
)
def test_state_that_is_asked_to_be_narrow_is_unbiased(dtype, state_dtype, options, where):
    """Each buffer is a quarter of the way from -1 to a neighbour, first above and then below."""
    (param,) = ones(where, size=2**14, dtype=dtype)
    eps = torch.finfo(state_dtype).eps
    for gap in (eps / 2, -eps):
        optimizer = xla_optim.SGD([param], momentum=1.0, state_dtype=state_dtype, **options)
        push(push(optimizer, 1, -1.0), 1, gap / 4)
        moved = (optimizer.state[param]["momentum_buffer"].cpu().double() + 1) / gap
        assert set(moved.tolist()) == {0, 1}
        assert moved.mean().item() == pytest.approx(0.25, abs=0.012)


def test_noise_does_not_make_a_centered_variance_negative():
    (param,) = ones("cpu", dtype=torch.float32)
    options = {"lr": 1e-3, "alpha": 0.9, "centered": True, "foreach": True}
    optimizer = push(xla_optim.RMSprop([param], state_dtype=torch.bfloat16, **options), 100, 0.7)
    before = param.detach().clone()
    steps = before - params_of(push(optimizer, 1, 0.7))[0]
    assert steps.min() > 0
    assert steps.max() < 1.05e-3 / torch.finfo(torch.bfloat16).eps ** 0.5


def test_float16_parameters_without_state_need_no_transform():
    optimizer = push(
        xla_optim.SGD(ones("cpu", dtype=torch.float16), lr=0.5, foreach=True, rounding="nearest"), 1
    )
    (batch,) = optimizer._xla_optim_stepper.plan.batches
    assert batch.program.outline == (False, None, None, None)


@over_modes
def test_float32_parameters_pay_nothing(mode):
    ours = train(xla_optim.Adam(make_params(cases.SHAPES), **mode), 2)
    assert_identical(ours, train(xla_optim.Adam(make_params(cases.SHAPES)), 2))
