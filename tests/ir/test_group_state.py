"""A rule's scalars for a group and for the whole optimizer."""

import copy
import math
import pickle

import pytest
import torch

import xla_optim
from xla_optim import ops

from support import cases
from support.places import ALL, marked
from support.training import give_grads, make_params, params_of, sync, train, xla_counts


class NormRule(xla_optim.Rule):
    def init_group(self, options):
        return {"k": 0}

    def init_optimizer(self, options):
        return {"squares": options["start"]}

    def update(self, param, grad, state, hyper):
        k, squares = state["k"] + 1, state["squares"] + ops.sum_all(grad * grad, "squares")
        lr = hyper.lr * ops.minimum(k / 3, 1)
        return param - lr * grad / ops.sqrt(squares), {"k": k, "squares": squares}


class Norm(xla_optim.Optimizer):
    rule = NormRule()

    def __init__(self, params, lr=0.5, start=1.0, **options):
        super().__init__(params, {"lr": lr, "start": start}, **options)


def build(device="cpu", shapes=cases.SHAPES, **options):
    params = make_params(shapes, device)
    return Norm([{"params": params[:2]}, {"params": params[2:], "lr": 0.25}], **options)


def assert_trained(optimizer, steps, missing=lambda step: ()):
    params, squares = make_params([x.shape for x in params_of(optimizer)]), 1.0
    for step in range(steps):
        give_grads(params, step, missing=missing(step))
        used = [(i, param) for i, param in enumerate(params) if param.grad is not None]
        squares += sum(param.grad.square().sum().item() for _, param in used)
        for index, param in used:
            lr = (0.5 if index < 2 else 0.25) * min((step + 1) / 3, 1)
            param.data -= lr * param.grad / math.sqrt(squares)
    torch.testing.assert_close([x.detach().cpu() for x in params_of(optimizer)], params)
    for group in optimizer.param_groups:
        assert (int(group["k"]), float(group["squares"])) == (steps, pytest.approx(squares))


@pytest.mark.parametrize("backend", marked(ALL[1:]))
def test_they_advance_once_in_a_step_even_without_gradients(backend, monkeypatch):
    monkeypatch.setenv("XLA_OPTIM_BACKEND", backend)
    missing = {0: (0, 1), 2: range(5), 3: (2,)}
    ours = build("xla" if backend == "xla" else "cpu")
    train(ours, 5, missing=lambda step: missing.get(step, ()))
    assert_trained(ours, 5, lambda step: missing.get(step, ()))


@pytest.mark.xla
def test_on_xla_they_compile_once_and_are_never_read():
    ours = build("xla", [*cases.SHAPES, (977,)])
    with xla_counts() as counts:
        train(ours, 3)
    with xla_counts() as saving:
        ours.load_state_dict(ours.state_dict())
    with xla_counts() as resumed:
        train(ours, 2, start=3)
    assert (counts.compiles, counts.host_reads, counts.executions) == (1, 0, 3)
    assert (saving.compiles, resumed.compiles, resumed.host_reads) == (0, 0, 0)
    assert_trained(ours, 5)


@pytest.mark.parametrize("options", [{}, {"capturable": True}], ids=str)
def test_a_skipped_step_leaves_them_alone(device, options):
    ours = train(build(device, skip_nonfinite=True, **options), 2)
    params_of(ours)[0].grad = torch.full((5, 3), math.inf).to(device)
    ours.step()
    sync()
    assert_trained(train(ours, 1, start=2), 3)


def test_under_capturable_they_stay_the_same_tensors():
    ours = train(build(capturable=True), 1)
    held = [(group["k"], group["squares"]) for group in ours.param_groups]
    assert_trained(train(ours, 2, start=1), 3)
    assert [(int(k), squares) for k, squares in held] == [(3, ours.param_groups[0]["squares"])] * 2


def test_they_are_saved_as_numbers_and_pickled(device):
    ours = train(build(device), 2)
    saved = copy.deepcopy(ours.state_dict())
    assert [type(saved["param_groups"][1][key]) for key in ("k", "squares")] == [int, float]
    unpickled = pickle.loads(pickle.dumps(ours))
    assert_trained(train(unpickled, 2, start=2), 4)
    fresh = Norm([{"params": group["params"]} for group in ours.param_groups])
    fresh.load_state_dict(saved)
    assert_trained(train(fresh, 2, start=2), 4)


def test_a_new_group_starts_its_own_and_joins_the_optimizers():
    ours = train(build(), 2)
    ours.add_param_group({"params": make_params([(2,)])})
    first, _, new = train(ours, 1).param_groups
    assert (first["k"], new["k"], new["squares"]) == (3, 1, first["squares"])


def test_in_a_combined_optimizer(device):
    ours, other = build(device), xla_optim.SGD(make_params([(3,)], device))
    combined = xla_optim.combine(ours, other)
    for step in range(3):
        give_grads(params_of(ours), step)
        give_grads(params_of(other), step)
        combined.step()
        sync()
        combined.load_state_dict(combined.state_dict())
    assert_trained(ours, 3)
    assert "k" not in other.param_groups[0]
    with pytest.raises(ValueError, match="Give all of their groups to one optimizer"):
        xla_optim.combine(build(), build())


@pytest.mark.parametrize("value", [None, "many", torch.zeros(2)], ids=repr)
def test_a_bad_value_is_refused_before_anything_changes(value):
    ours = train(build(), 1)
    saved = ours.state_dict()
    saved["param_groups"][1]["k"] = value
    with pytest.raises(ValueError, match="'k' of group 1 must be one number"):
        ours.load_state_dict(saved)
    ours.param_groups[1]["k"] = value
    with pytest.raises(ValueError, match="'k' of group 1 must be one number"):
        ours.step()
    ours.param_groups[1]["k"] = 1
    assert_trained(ours, 1)


def test_a_checkpoint_that_lacks_them_is_refused():
    ours = train(build(), 1)
    saved = ours.state_dict()
    del saved["param_groups"][0]["squares"]
    with pytest.raises(ValueError, match="Group 0 lacks 'squares'"):
        ours.load_state_dict(saved)


def test_they_cannot_depend_on_one_parameter():
    class Wrong(NormRule):
        def update(self, param, grad, state, hyper):
            return param, {"k": state["k"], "squares": ops.sum(grad)}

    with pytest.raises(TypeError, match=r"share 'squares'.*ops\.sum_all"):
        train(type("Wrong", (Norm,), {"rule": Wrong()})(make_params([(2,)])), 1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("xla", marks=pytest.mark.xla)])
def test_a_differentiable_step_is_differentiated_through_them(device):
    class SumOfRates(xla_optim.Rule):
        def init_group(self, options):
            return {"rates": 0.0}

        def update(self, param, grad, state, hyper):
            rates = state["rates"] + hyper.lr
            return param - rates * grad, {"rates": rates}

    class Summing(xla_optim.Optimizer):
        rule = SumOfRates()

    lr = torch.tensor(0.5, device=device, requires_grad=True)
    param = torch.zeros(2, device=device, requires_grad=True).clone()
    param.retain_grad()
    optimizer = Summing([param], {"lr": lr}, differentiable=True)
    for _ in range(3):
        param.grad = torch.ones_like(param)
        optimizer.step()
    assert torch.autograd.grad(param[0], lr)[0].item() == -(1 + 2 + 3)


@pytest.mark.xla
def test_a_step_without_gradients_leaves_them_on_the_device():
    optimizer = build("xla", skip_nonfinite=True)
    for step in range(3):
        give_grads(params_of(optimizer), step, missing=range(5) if step == 1 else ())
        optimizer.step()
        sync()
        assert optimizer.param_groups[0]["squares"].is_xla
    assert_trained(optimizer, 3, lambda step: range(5) if step == 1 else ())
