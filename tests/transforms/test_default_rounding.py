"""16-bit weights learn with no option."""

import dataclasses

import pytest
import torch

import xla_optim
from xla_optim.backends import choice
from xla_optim.backends.platform import Platform

from support import cases
from support.graphs import captured
from support.places import Place, fill_grads, not_on_aten, run
from support.training import assert_identical, make_params, sync, train, xla_counts

narrow = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.fixture
def where(request, monkeypatch):
    monkeypatch.setenv("XLA_OPTIM_BACKEND", request.param)
    return Place(request.param)


def ones(where, dtype=torch.bfloat16, size=4096):
    return torch.nn.Parameter(where.put(torch.ones(size, dtype=dtype)))


def mean(tensor):
    return tensor.detach().cpu().float().mean().item()


@not_on_aten
@narrow
def test_adam_moves_by_steps_that_are_too_small_for_the_dtype(where, dtype):
    optimizer = run(xla_optim.Adam([param := ones(where, dtype)], lr=1e-4), 1000)
    state = optimizer.state[param]
    assert (mean(param), mean(state["exp_avg_sq"])) == pytest.approx((0.9, 0.632), abs=3e-3)
    assert list(state) == ["step", "exp_avg", "exp_avg_sq"]
    assert state["exp_avg"].dtype is (torch.float32 if dtype is torch.float16 else dtype)


@cases.over(cases.ONE_EACH)
def test_the_default_is_stochastic_and_adds_only_a_missing_count(case):
    def trained(dtype, **options):
        return train(case.ours(make_params(case.shapes, dtype=dtype), **options), 3)

    default, asked = trained(torch.bfloat16), trained(torch.bfloat16, rounding="stochastic")
    assert_identical(asked, default)
    assert default.param_groups[0].keys() == trained(torch.float32).param_groups[0].keys()
    usual = next(iter(trained(torch.float32).state.values()), {}).keys()
    added = next(iter(default.state.values())).keys() - usual
    assert added == (set() if "step" in usual else {"rounding_step"})


def test_the_streams_of_one_element_are_independent():
    param = ones(Place("kernel"), size=2**16)
    optimizer = run(xla_optim.Adam([param], lr=2**-9, betas=(0.3, 0.7)))
    rounded = torch.stack([param.detach(), *list(optimizer.state[param].values())[1:]]).float()
    assert [len(row.unique()) for row in rounded] == [2, 2, 2]
    torch.testing.assert_close(torch.corrcoef(rounded), torch.eye(3), rtol=0, atol=0.02)


@not_on_aten
def test_infinities_and_nans_stay_what_they_are(where):
    values = torch.tensor([torch.inf, -torch.inf, torch.nan, torch.finfo(torch.bfloat16).max, 0])
    param = torch.nn.Parameter(where.put(values.repeat(64).bfloat16()))
    run(xla_optim.SGD([param]), 3, grad=0.0)
    torch.testing.assert_close(param.cpu().float(), values.repeat(64), equal_nan=True)


def test_prodigy_finds_its_rate(device):
    def rate(dtype):
        (param,) = make_params([(64, 64)], device, dtype)
        optimizer = xla_optim.Prodigy([param])
        for _ in range(60):
            param.grad = param.detach() - 3
            optimizer.step()
            sync()
        return float(optimizer.param_groups[0]["d"])

    assert 1e-2 < rate(torch.float32) / 3 < rate(torch.bfloat16) < 3 * rate(torch.float32)


@pytest.mark.xla
def test_it_compiles_once_and_reads_nothing():
    optimizer = xla_optim.AdamW(make_params([(23, 3), (23, 3), (131, 129)], "xla", torch.bfloat16))
    sync()
    with xla_counts() as counts:
        train(optimizer, 4)
    assert (counts.compiles, counts.host_reads) == (1, 0)


def test_float32_state_of_the_users_own_stays_float32(device):
    optimizer = train(xla_optim.Adam(make_params([(3,)], device, torch.bfloat16)), 1)
    (state,) = optimizer.state.values()
    state["exp_avg_sq"] = state["exp_avg_sq"].float()
    train(optimizer, 2)
    assert state["exp_avg_sq"].dtype is torch.float32


def test_no_weight_runs_away_under_optimizers_that_take_one_step_each():
    param = ones(Place("kernel"))
    for _ in range(50):
        run(xla_optim.SGD([param], lr=1e-4))
    assert 0.98 < param.min() < 1


def test_it_compiles_with_dynamic_shapes():
    ours, eager = (xla_optim.AdamW(make_params([(3,)], dtype=torch.bfloat16)) for _ in range(2))
    fill_grads(ours.param_groups[0]["params"])
    torch.compile(lambda: ours.step(), backend="eager", dynamic=True)()
    assert_identical(ours, run(eager))


def test_a_differentiable_step_rounds_to_nearest():
    start = torch.ones(4, dtype=torch.bfloat16, requires_grad=True)
    (param := start.clone()).grad = torch.ones_like(start)
    optimizer = xla_optim.SGD([param], lr=0.5, weight_decay=1.0, differentiable=True)
    optimizer.step()
    assert torch.autograd.grad(param.sum(), start)[0].tolist() == [0.5] * 4


@pytest.mark.triton
@pytest.mark.parametrize(
    ("dtype", "options", "backend"),
    [
        (torch.bfloat16, {}, "kernel"),
        (torch.float16, {}, "kernel"),
        (torch.bfloat16, {"foreach": True}, "foreach"),
        (torch.bfloat16, {"rounding": "nearest"}, "aten"),
    ],
)
def test_cuda_keeps_a_fused_path(dtype, options, backend, monkeypatch):
    optimizer = xla_optim.AdamW(make_params([(3,)], dtype=dtype), **options)
    (batch,) = optimizer._xla_optim_stepper.expected_batches(optimizer.param_groups, {})
    monkeypatch.setattr(Platform, "is_capturing", lambda *_: False)
    on_cuda = dataclasses.replace(batch, device=torch.device("cuda"))
    assert choice.choose(on_cuda, compiling=False)[0] == backend


@pytest.mark.parametrize("options", [{}, {"momentum": 0.5, "dampening": 0.5}], ids=str)
def test_a_replayed_sgd_needs_no_flag_and_draws_new_noise(options, monkeypatch):
    monkeypatch.setattr(Platform, "replays_steps", lambda *_: True)
    replayed, stepped = (
        run(xla_optim.SGD([ones(Place("foreach"))], lr=1e-3, foreach=True, **options))
        for _ in range(2)
    )
    fill_grads(replayed.param_groups[0]["params"])
    graph = captured(replayed)
    for _ in range(5):
        graph.replay()
    assert_identical(replayed, run(stepped, 5))
