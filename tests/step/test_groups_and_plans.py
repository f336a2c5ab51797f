"""Groups share batches, plans are kept, and the whole optimizer's state is saved."""

import copy

import numpy as np
import pytest
import torch

import xla_optim
from xla_optim.ir import settings
from xla_optim.step import stepper

from support import cases
from support.training import assert_same, make_params, to_device, train, xla_counts


def layerwise(kind, shapes, device, **options):
    params = make_params(shapes, device)
    return kind(
        [{"params": [p], "lr": 1e-3 * (1 + i % 7)} for i, p in enumerate(params)], **options
    )


def plan_of(optimizer):
    return optimizer._xla_optim_stepper.plan


@cases.over(cases.ONE_EACH)
@pytest.mark.parametrize("options", [{}, {"skip_nonfinite": True}, {"foreach": True}], ids=str)
def test_one_group_for_each_parameter(case, options, device):
    def missing(step):
        return (1,) if step == 2 else ()

    ours = train(layerwise(case.ours, case.shapes, device, **options), 4, missing=missing)
    reference = train(layerwise(case.reference, case.shapes, "cpu"), 4, missing=missing)
    assert_same(ours, reference, **case.tolerance)
    assert len(plan_of(ours).batches) <= len(set(case.shapes))
    assert [choice.group for choice in ours.backends()] == list(range(len(case.shapes)))


def test_scalar_state_may_follow_each_groups_numbers(device):
    ours = train(layerwise(xla_optim.ASGD, [(2,)] * 3, device, skip_nonfinite=True), 3)
    for group in ours.param_groups:
        group["lr"] = 0.01
    equal = xla_optim.ASGD(ours.param_groups[:2], skip_nonfinite=True)
    assert_same(ours, train(layerwise(torch.optim.ASGD, [(2,)] * 3, "cpu"), 3))
    train(equal, 1).param_groups[1]["lr"] = 0.5
    etas = [state["eta"].item() for state in train(equal, 2).state.values()]
    assert etas == pytest.approx([0.01, 0.5], rel=1e-3)


@pytest.mark.parametrize("late", [(), (1,)], ids=["together", "late"])
def test_groups_whose_rates_are_tensors_share_a_batch(device, late):
    def build(kind, device, wrap, **options):
        params = make_params([(3, 2)] * 5, device)
        groups = [{"params": params[i : i + 2], "lr": wrap(0.01 * (i + 1))} for i in (0, 2, 4)]
        return train(kind(groups, **options), 3, missing=lambda step: () if step else late)

    def as_tensor(lr):
        return to_device(torch.tensor(lr), device)

    ours = build(xla_optim.AdamW, device, as_tensor)
    assert_same(ours, build(torch.optim.AdamW, "cpu", float))
    assert len(plan_of(ours).batches) == 1


def test_a_thousand_groups(device):
    ours = train(layerwise(xla_optim.SGD, [(2,)] * 1000, device, momentum=0.9), 2)
    assert len(plan_of(ours).batches) == 1
    assert_same(ours, train(layerwise(torch.optim.SGD, [(2,)] * 1000, "cpu", momentum=0.9), 2))


@pytest.mark.xla
def test_rates_that_start_equal_and_later_differ_compile_nothing():
    params = make_params([(13, 2)] * 5, "xla")
    ours = xla_optim.AdamW(
        [{"params": params[:2]}, {"params": params[2:4]}, {"params": params[4:]}]
    )
    with xla_counts() as counts:
        train(ours, 2)
        for number, group in enumerate(ours.param_groups):
            group.update(lr=0.1 * number, betas=(0.3 * number, 0.9), weight_decay=number)
        train(ours, 2)
    assert (counts.compiles, counts.host_reads) == (1, 0)


def test_alternating_gradients_do_not_plan_again(device):
    def missing(step):
        return [(0,), (1, 2), ()][step % 3]

    ours, plans = xla_optim.Adam(make_params(cases.SHAPES, device)), []
    train(ours, 9, missing=missing, after=lambda: plans.append(plan_of(ours)))
    assert len(set(plans)) == (3 if device == "xla" else 2)
    assert_same(ours, train(torch.optim.Adam(make_params(cases.SHAPES)), 9, missing=missing))


def test_the_kept_plans_are_bounded():
    ours = xla_optim.SGD(params := make_params([(1,)] * 70, "meta"))
    train(ours, len(params), missing=lambda step: (step,))
    assert len(ours._xla_optim_stepper._plans) == stepper.KEPT_PLANS


@pytest.mark.parametrize("value", [0.5, 1, True, (0.5, 0.6), [0.5, 0.6], torch.tensor(0.25), "no"])
def test_every_change_of_an_option_is_seen(value):
    name = "betas" if isinstance(value, tuple | list) else "amsgrad" if value is True else "lr"
    ours, reference = (train(x.Adam(make_params([(2,)])), 1) for x in (xla_optim, torch.optim))
    ours.param_groups[0][name] = reference.param_groups[0][name] = value
    if isinstance(value, str):
        with pytest.raises(TypeError, match="'lr' in group 0"):
            ours.step()
        return
    for optimizer in (ours, reference):
        optimizer.state.clear()
    assert_same(train(ours, 2), train(reference, 2))


def test_a_momentum_that_is_zero_just_now_survives_a_checkpoint():
    source = train(xla_optim.SGD(make_params([(2,)]), momentum=0.9), 1)
    assert "switched_on" not in source.state_dict()["param_groups"][0]
    source.param_groups[0]["momentum"] = 0.0
    resumed = xla_optim.SGD(make_params([(2,)]))
    resumed.load_state_dict(copy.deepcopy(source.state_dict()))
    programs = [plan_of(train(x, 1)).batches[0].program for x in (source, resumed)]
    assert [list(program.tensors) for program in programs] == [["momentum_buffer"]] * 2


CHANGING_OPTIONS = {
    "list": ({"betas": [0.9, 0.99]}, lambda group: group["betas"].__setitem__(0, 0.5)),
    "tensor": ({"lr": torch.tensor(0.1)}, lambda group: group["lr"].mul_(0.5)),
    "numpy": ({"lr": np.float32(0.125)}, lambda group: group.update(lr=group["lr"] / 2)),
    "int": ({"weight_decay": 0}, lambda group: group.update(weight_decay=1)),
}


@pytest.mark.parametrize("kind", CHANGING_OPTIONS)
def test_new_numbers_of_any_type_are_seen_without_reading_groups_again(kind, monkeypatch):
    options, edit = CHANGING_OPTIONS[kind]
    ours, reference = (
        train(make([{"params": [p], **copy.deepcopy(options)} for p in params]), 1)
        for make in (xla_optim.AdamW, torch.optim.AdamW)
        for params in [make_params([(2,)] * 3)]
    )
    reads, read = [], settings.read
    monkeypatch.setattr(settings, "read", lambda *args: reads.append(args) or read(*args))
    for optimizer in (ours, reference):
        edit(optimizer.param_groups[1])
        train(optimizer, 2, start=1)
    assert reads == []
    assert_same(ours, reference)


def test_an_option_that_becomes_a_list_or_a_tensor_is_watched_from_then_on():
    results = []
    for kind in (xla_optim.AdamW, torch.optim.AdamW):
        optimizer = train(layerwise(kind, [(2,)] * 2, "cpu"), 1)
        betas, lr = [0.9, 0.999], torch.tensor(0.1)
        optimizer.param_groups[1].update(betas=betas, lr=lr)
        train(optimizer, 1, start=1)
        betas[0] = 0.1
        lr.mul_(3)
        results.append(train(optimizer, 2, start=2))
    assert_same(*results)
