"""`ema_decay` and `averaged()`."""

import copy
import pickle

import pytest
import torch

import xla_optim

from support import cases
from support.rules import optimizer_for
from support.training import (
    assert_identical,
    assert_same,
    backends_of,
    give_grads,
    make_params,
    params_of,
    snapshot,
    sync,
    train,
    xla_counts,
)


def weights(optimizer):
    return [param.detach().cpu().clone() for param in params_of(optimizer)]


def averaged(optimizer):
    with optimizer.averaged():
        return weights(optimizer)


def follow(optimizer, decays):
    """Trains, and returns the average of the weights that each step left."""
    expected = [x.double() for x in weights(optimizer)]
    for step, decay in enumerate(decays):
        optimizer.param_groups[0]["ema_decay"] = decay
        now = weights(train(optimizer, 1, start=step))
        expected = [
            decay * a + (1 - decay) * x.double() for a, x in zip(expected, now, strict=True)
        ]
    return expected


@cases.over(cases.ONE_EACH)
def test_it_is_the_average_and_changes_no_update(case, device):
    ours = case.ours(make_params(case.shapes, device), ema_decay=0.9)
    expected = follow(ours, [0.1, 0.0, 0.9, 1.0, 0.99])
    torch.testing.assert_close(averaged(ours), [x.float() for x in expected])
    plain = train(case.reference(make_params(case.shapes)), 5)
    torch.testing.assert_close(weights(ours), weights(plain), **case.tolerance)


@pytest.mark.parametrize(
    "mode",
    [{}, {"master_weights": True}, {"rounding": "kahan"}, {"rounding": "stochastic"}],
    ids=str,
)
@pytest.mark.parametrize(
    "backend", [pytest.param("xla", marks=pytest.mark.xla), "kernel", "foreach", "tensor"]
)
def test_it_is_float32_for_narrow_weights(backend, mode, monkeypatch):
    monkeypatch.setenv("XLA_OPTIM_BACKEND", backend)
    params = make_params(cases.SHAPES, "xla" if backend == "xla" else "cpu", torch.bfloat16)
    ours = xla_optim.AdamW(params, lr=0.02, ema_decay=0.9, **mode)
    expected = follow(ours, [0.9] * 3)
    actual = [state["ema"] for state in snapshot(ours)["state"].values()]
    torch.testing.assert_close(actual, [x.float() for x in expected])
    assert backends_of(ours) == {backend}


def test_atens_kernel_does_not_take_it():
    assert backends_of(xla_optim.AdamW(make_params([(2,)]), ema_decay=0.9, fused=True)) == {
        "kernel"
    }


def test_it_starts_from_the_weights_of_the_first_step(device):
    ours = xla_optim.SGD(make_params([(3,)] * 2, device), lr=0.1, ema_decay=0.5)
    ours.init_state()
    with torch.no_grad():
        params_of(ours)[0].fill_(4.0)
    torch.testing.assert_close(averaged(ours), weights(ours), rtol=0, atol=0)
    expected = follow(ours, [0.5])
    torch.testing.assert_close(averaged(ours), [x.float() for x in expected])


def test_the_block_restores_exactly_and_refuses_a_step(device):
    def build():
        params = make_params([*cases.SHAPES, (130, 130)], device, torch.bfloat16)
        return train(xla_optim.Adam(params, lr=0.1, ema_decay=0.9), 2)

    ours = build()
    with pytest.raises(RuntimeError, match="inside averaged"), ours.averaged():
        sync()
        ours.step()
    assert_identical(train(ours, 1, start=2), train(build(), 1, start=2))


def test_a_skipped_step_leaves_it_alone(device):
    def build():
        return xla_optim.SGD(make_params(cases.SHAPES, device), ema_decay=0.5, skip_nonfinite=True)

    ours = build()
    for step in range(2):
        give_grads(params_of(ours), step)
        params_of(ours)[0].grad.fill_(torch.inf)
        ours.step()
        train(ours, 1, start=step)
    assert_identical(ours, train(build(), 2))


def test_checkpoints_and_pickles_keep_it(device):
    def build():
        return xla_optim.Adam(make_params(cases.MATRICES, device), lr=0.1, ema_decay=0.9)

    source, resumed = train(build(), 2), train(build(), 2, start=7)
    resumed.load_state_dict(copy.deepcopy(source.state_dict()))
    with torch.no_grad():
        for param, value in zip(params_of(resumed), weights(source), strict=True):
            param.copy_(value)
    for other in (resumed, pickle.loads(pickle.dumps(source))):
        assert_same(train(other, 2, start=2), train(build(), 4))
        torch.testing.assert_close(averaged(other), averaged(train(build(), 4)))


@pytest.mark.parametrize("value", [0.9, "a script's own", {"of": "a wrapper"}])
def test_only_the_constructor_turns_it_on(value):
    ours = xla_optim.Adam([{"params": make_params(cases.SHAPES), "ema_decay": value}])
    ours.defaults["ema_decay"] = value
    assert_same(train(ours, 2), train(torch.optim.Adam(make_params(cases.SHAPES)), 2))
    with pytest.raises(RuntimeError, match="built with ema_decay"), ours.averaged():
        pass


def test_a_group_can_opt_out():
    params = make_params([(2,)] * 2)
    groups = [{"params": params[:1]}, {"params": params[1:], "ema_decay": None}]
    ours = train(xla_optim.Adam(groups, ema_decay=0.5), 1)
    assert ["ema" in ours.state[param] for param in params] == [True, False]


@pytest.mark.parametrize("decay", [-0.1, 1.5, "0.99", True, float("nan")])
def test_a_bad_decay_is_refused(decay):
    with pytest.raises(ValueError, match="ema_decay must be a number from 0 to 1"):
        xla_optim.SGD(make_params([(1,)]), ema_decay=decay)


def test_sparse_gradients_move_every_rows_average():
    (param,) = make_params([(3, 2)])
    ours = xla_optim.SGD([param], lr=1.0, ema_decay=0.5)
    start = param.detach().clone()
    for row in (0, 1):
        param.grad = torch.zeros(3, 2).index_fill(0, torch.tensor(row), 1).to_sparse()
        ours.step()
    torch.testing.assert_close(averaged(ours)[0], start - torch.tensor([[0.75], [0.5], [0]]))


@pytest.mark.xla
def test_neither_a_warm_up_nor_the_block_compiles_training_again():
    ours = xla_optim.AdamW(make_params([(9, 11), (9, 11), (131, 130)], "xla"), ema_decay=0.0)
    with xla_counts() as counts:
        for step in range(4):
            ours.param_groups[0]["ema_decay"] = step / 3
            train(ours, 1, start=step)
    assert (counts.compiles, counts.host_reads) == (1, 0)
    averaged(ours)
    with xla_counts() as counts:
        train(ours, 2)
        with ours.averaged():
            pass
        train(ours, 2)
    assert (counts.compiles, counts.host_reads) == (0, 0)


def test_a_rules_state_of_the_same_name_is_refused():
    kind = optimizer_for(lambda p, g, state, hyper: (p, state), lambda p, hyper: {"ema": p})
    with pytest.raises(ValueError, match="state named 'ema', which ema_decay needs"):
        train(kind(make_params([(1,)]), ema_decay=0.9), 1)
