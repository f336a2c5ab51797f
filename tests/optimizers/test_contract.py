"""What code written for torch.optim expects of an optimizer."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch.optim import lr_scheduler

import xla_optim

from support import cases
from support.training import (
    assert_identical,
    assert_same,
    give_grads,
    make_params,
    params_of,
    snapshot,
    sync,
    train,
)


def both(script, device, name="Adam", shapes=cases.SHAPES):
    """Runs `script(optimizer class, params)` for ours and for torch's, and compares the results."""
    ours = script(getattr(xla_optim, name), make_params(shapes, device))
    assert_same(ours, script(getattr(torch.optim, name), make_params(shapes)))


def test_groups_added_later_and_named(device):
    def script(kind, params):
        optimizer = train(kind([{"params": params[:2], "betas": (0.5, 0.6)}], lr=0.1), 2)
        optimizer.add_param_group({"params": params[2:], "amsgrad": True, "lr": 0.01})
        return train(optimizer, 3, start=2)

    both(script, device)
    named = xla_optim.SGD(torch.nn.Linear(2, 2).to(device).named_parameters())
    assert named.state_dict()["param_groups"][0]["param_names"] == ["weight", "bias"]


def test_closure_and_hooks(device):
    params, calls = make_params([(3,)], device), []
    optimizer = xla_optim.SGD(params, lr=0.5)
    for moment in ("step", "state_dict", "load_state_dict"):
        for side in ("pre", "post"):
            register = getattr(optimizer, f"register_{moment}_{side}_hook")
            register(lambda *_, name=f"{side} {moment}": calls.append(name))

    def closure():
        calls.append("closure")
        loss = params[0].square().sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure).item() > 0
    optimizer.load_state_dict(state_dict=optimizer.state_dict())
    assert params[0].abs().max().item() == 0
    assert calls == [
        "pre step",
        "closure",
        "post step",
        "pre state_dict",
        "post state_dict",
        "pre load_state_dict",
        "post load_state_dict",
    ]


SCHEDULERS = {
    "LambdaLR": lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 4),
    "MultiplicativeLR": lambda o: lr_scheduler.MultiplicativeLR(o, lambda step: 0.9),
    "StepLR": lambda o: lr_scheduler.StepLR(o, 2),
    "MultiStepLR": lambda o: lr_scheduler.MultiStepLR(o, [1, 3]),
    "ConstantLR": lr_scheduler.ConstantLR,
    "LinearLR": lr_scheduler.LinearLR,
    "ExponentialLR": lambda o: lr_scheduler.ExponentialLR(o, 0.8),
    "PolynomialLR": lr_scheduler.PolynomialLR,
    "CosineAnnealingLR": lambda o: lr_scheduler.CosineAnnealingLR(o, 4),
    "CosineAnnealingWarmRestarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3),
    "CyclicLR": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2),
    "OneCycleLR": lambda o: lr_scheduler.OneCycleLR(o, 0.1, 10),
    "ReduceLROnPlateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=1),
    "ChainedScheduler": lambda o: lr_scheduler.ChainedScheduler([lr_scheduler.LinearLR(o)] * 2),
    "SequentialLR": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 1)], [3]
    ),
    "SWALR": lambda o: torch.optim.swa_utils.SWALR(o, 0.01),
}


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_schedulers(scheduler, name, device):
    def script(kind, params):
        optimizer = kind(params, lr=0.05)
        schedule = SCHEDULERS[scheduler](optimizer)
        metric = [1.0] if scheduler == "ReduceLROnPlateau" else []
        return train(optimizer, 7, after=lambda: schedule.step(*metric))

    both(script, device, name)


@cases.over(cases.ONE_EACH)
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"]
)
def test_a_copy_trains_on_by_itself(case, clone, device):
    # No 0-d tensors: on torch_xla 2.5 two equal ones share a buffer, which a step then frees.
    original = train(case.ours(make_params(case.shapes[:4], device)), 2)
    twin = clone(original)
    sync()
    train(original, 2, start=2)
    assert_same(train(twin, 2, start=2), original, **case.tolerance)


@cases.over(cases.ONE_EACH)
def test_gradients_are_left_alone_and_may_come_and_go(case, device):
    def missing(step):
        return [(0,), (), (1, 2), (0, 1, 2, 3, 4), ()][step]

    ours = train(case.ours(make_params(case.shapes, device), maximize=True), 5, missing=missing)
    expected = make_params(case.shapes)
    give_grads(expected, 4)
    assert all(
        torch.equal(p.grad.cpu(), q.grad) for p, q in zip(params_of(ours), expected, strict=True)
    )
    if not case.multiplies:
        assert_same(ours, train(case.reference(expected, maximize=True), 5, missing=missing))


@cases.over([case for case in cases.ONE_EACH if not case.multiplies])
def test_empty_tensors(case, device):
    ours = train(case.ours(make_params([(3,), (0,), (0, 2), (0, 2)], device), max_grad_norm=1e9), 2)
    alone = snapshot(train(case.reference(make_params([(3,)])), 2))
    torch.testing.assert_close(params_of(ours)[0].cpu(), alone["params"][0])


@cases.over(cases.ONE_EACH)
@pytest.mark.parametrize("layout", ["transposed", "strided"])
def test_non_contiguous_parameters(case, layout):
    results = []
    for build in (case.ours, case.reference):
        base = make_params([(6, 8)])[0].detach()
        param = (base.t() if layout == "transposed" else base[:, ::2]).requires_grad_()
        train(build([param]), 3)
        results.append(base)
    torch.testing.assert_close(*results, **case.tolerance)


def test_mixed_dtypes_and_devices_in_one_group(device):
    def script(kind, params):
        where = params[0].device
        more = make_params([(4,)], where, torch.float64) + make_params([(2, 2)])
        return train(kind(params + more), 4)

    both(script, device)


def test_parameters_replaced_after_construction(device):
    def script(kind, params):
        optimizer = kind(make_params(cases.SHAPES), lr=0.1)
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.param_groups[0]["params"] = params
        return train(optimizer, 3)

    both(script, device)


def test_data_replaced_between_steps(device):
    def script(kind, params):
        optimizer = train(kind(params, lr=0.1), 2)
        params[0].data = torch.ones(5, 3).to(params[0].device)
        train(optimizer, 2, start=2)
        params[2].data, params[2].grad = torch.ones(9).to(params[0].device), None
        del optimizer.state[params[2]]
        return train(optimizer, 2, start=4)

    both(script, device)


def test_a_parameter_listed_twice_is_stepped_twice(device):
    def script(kind, params):
        with pytest.warns(UserWarning, match="duplicate"):
            optimizer = kind([params[0], params[1], params[0]], lr=0.1)
        train(optimizer, 3)
        return {"params": [p.detach().cpu() for p in params], "state": {}}

    both(script, device)


@cases.over(cases.ONE_EACH)
def test_init_state_takes_no_step_and_changes_no_result(case, device):
    early = case.ours(make_params(case.shapes, device))
    early.init_state()
    before = snapshot(early)
    assert len(before["state"]) == len(case.shapes)
    torch.testing.assert_close(before["params"], make_params(case.shapes), rtol=0, atol=0)
    late = train(case.ours(make_params(case.shapes, device)), 2)
    assert before["state"][0].keys() == snapshot(late)["state"][0].keys()
    assert_identical(train(early, 2), late)


def test_a_sum_over_all_parameters_is_not_passed_off_as_differentiable():
    with pytest.raises(ValueError, match="not differentiable"):
        train(xla_optim.Prodigy(make_params([(2,)]), differentiable=True), 1)


@cases.over(
    [
        c
        for c in cases.ALL
        if c.elementwise and c.name not in ("Lion", "Prodigy") and "lr" not in c.options
    ]
)
def test_differentiable(case):
    def step(param, grad, lr):
        param = param.clone()
        optimizer = case.ours([param], differentiable=True)
        optimizer.param_groups[0]["lr"] = lr
        for scale in (1.0, 0.7, -0.4):
            param.grad = grad * scale + 0.1 * param
            optimizer.step()
        return param

    param, grad = make_params([(3,), (3,)], dtype=torch.float64)
    lr = torch.tensor(0.01, dtype=torch.float64, requires_grad=case.name not in ("ASGD", "Rprop"))
    torch.set_default_dtype(torch.float64)
    try:
        assert torch.autograd.gradcheck(step, (param, grad, lr))
    finally:
        torch.set_default_dtype(torch.float32)


def test_differentiable_gradients_are_torchs(device):
    # Before 2.6, torch's Adam cannot be differentiated through more than one step.
    scales = (1.0, -0.5) if xla_optim.config.torch_release() > (2, 5) else (1.0,)
    results = []
    for kind, where in ((xla_optim.Adam, device), (torch.optim.Adam, "cpu")):
        start, grad = make_params([(3,), (3,)], where)
        param = start.clone()
        optimizer = kind([param], lr=0.1, eps=0.1, differentiable=True)
        for scale in scales:
            param.grad = grad * scale + 0.3
            optimizer.step()
        results.append([x.cpu() for x in torch.autograd.grad(param.square().sum(), (start, grad))])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "options"),
    [("SGD", {}), ("SGD", {"momentum": 0.9}), ("Adagrad", {"lr_decay": 0.1, "maximize": True})],
)
def test_sparse_gradients(name, options):
    weights = []
    for library in (xla_optim, torch.optim):
        torch.manual_seed(0)
        embedding = torch.nn.Embedding(6, 3, sparse=True)
        optimizer = getattr(library, name)(embedding.parameters(), lr=0.1, **options)
        for rows in ([0, 2, 2], [1, 2], [5]):
            optimizer.zero_grad()
            embedding(torch.tensor(rows)).square().sum().backward()
            optimizer.step()
        weights.append(embedding.weight)
    torch.testing.assert_close(*weights)


def test_step_under_inference_mode():
    params = make_params(cases.SHAPES)
    optimizer = xla_optim.NAdam(params, skip_nonfinite=True)
    with torch.inference_mode():
        train(optimizer, 2)
    assert_same(
        train(optimizer, 2, start=2), train(torch.optim.NAdam(make_params(cases.SHAPES)), 4)
    )


def test_state_is_freed_without_the_garbage_collector(device):
    optimizer = train(xla_optim.Adam(make_params([(200, 200)], device)), 2)
    state = weakref.ref(optimizer.state[params_of(optimizer)[0]]["exp_avg"])
    gc.disable()
    try:
        del optimizer
        assert state() is None
    finally:
        gc.enable()


@cases.over(cases.ONE_EACH)
def test_defaults_rebuild_the_optimizer(case):
    optimizer = case.ours(make_params(case.shapes), max_grad_norm=2.0, rounding="kahan")
    assert (
        type(optimizer)(make_params(case.shapes), **optimizer.defaults).defaults
        == optimizer.defaults
    )


def test_two_parameters_on_one_buffer_both_count(device):
    def script(kind, params):
        return train(kind([params[0], torch.nn.Parameter(params[0])], lr=0.1), 3)

    both(script, device, "SGD")


def test_a_parameter_subclass_is_an_ordinary_parameter(device):
    class Tagged(torch.nn.Parameter):
        pass

    (choice,) = xla_optim.Adam([Tagged(torch.ones(2).to(device))]).backends()
    assert choice.backend == ("xla" if device == "xla" else "aten")


def test_a_new_group_takes_the_clipping_in_force():
    optimizer = xla_optim.SGD(make_params([(1,)]), max_grad_norm=1.0)
    optimizer.param_groups[0]["max_grad_norm"] = 3.0
    optimizer.add_param_group({"params": make_params([(1,)])})
    assert optimizer.param_groups[1]["max_grad_norm"] == 3.0


@pytest.mark.parametrize("option", ["fused", "skip_nonfinite", "capturable", "max_grad_norm"])
def test_unscaling_is_claimed_only_when_asked(option, device):
    optimizer = xla_optim.AdamW(make_params([(1,)], device), **{option: 1})
    assert optimizer._step_supports_amp_scaling == (option in ("fused", "skip_nonfinite"))


def test_a_mixin_after_our_class_is_initialised():
    class Counting(torch.optim.Optimizer):
        def __init__(self, *args):
            super().__init__(*args)
            self.count = 0

    class Mixed(xla_optim.AdamW, Counting):
        pass

    assert Mixed(make_params([(1,)])).count == 0


def test_a_scaler_may_step_an_optimizer_without_gradients():
    used, idle = (xla_optim.SGD(make_params([()]), lr=1.0, fused=True) for _ in range(2))
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(params_of(used)[0]).backward()
    scaler.step(used)
    scaler.step(idle)
    torch.testing.assert_close(params_of(used)[0] + 1, params_of(idle)[0])


def test_inference_mode_keeps_the_plan():
    optimizer, plans = xla_optim.AdamW(make_params(cases.SHAPES)), set()
    with torch.inference_mode():
        train(optimizer, 3, after=lambda: plans.add(optimizer._xla_optim_stepper.plan))
    assert len(plans) == 1


def test_a_scripts_own_keys_and_rounding_errors_survive_a_checkpoint():
    source, target = (
        xla_optim.SGD([{"params": make_params([(1,)]), "skipped_steps": count}]) for count in (7, 0)
    )
    source.param_groups[0]["lr"] = -1e-20
    target.load_state_dict(source.state_dict())
    assert (target.param_groups[0]["skipped_steps"], target.param_groups[0]["lr"]) == (7, -1e-20)
