"""`xla_optim.combine`."""

import collections
import copy
import math
import pickle

import pytest
import torch

import xla_optim

from support import cases
from support.training import (
    assert_identical,
    give_grads,
    make_params,
    params_of,
    snapshot,
    sync,
    train,
    xla_counts,
)

MUON, ADAMW = cases.Case("Muon", {"lr": 2e-3}), cases.Case("AdamW", {"lr": 0.01})
SHAPES = [(5, 3), (5, 3), (7,), (2, 3, 4)]


def combined(device, shapes=SHAPES, dtype=torch.float32, **options):
    params = make_params(shapes, device, dtype)
    return xla_optim.combine(MUON.ours(params[:2]), ADAMW.ours(params[2:]), **options)


def test_one_norm_and_one_schedule(device):
    ours, params = combined(device, max_grad_norm=1.0), make_params(SHAPES)
    parts = [MUON.reference(params[:2]), ADAMW.reference(params[2:])]
    schedules = [torch.optim.lr_scheduler.StepLR(x, 2) for x in (ours, *parts)]
    for step in range(5):
        train(ours, 1, start=step)
        give_grads(params, step)
        norm = torch.nn.utils.clip_grad_norm_(params, 1.0)
        for stepping in (*parts, *schedules):
            stepping.step()
    torch.testing.assert_close(ours.grad_norm.cpu(), norm)
    torch.testing.assert_close(snapshot(ours)["params"], params, **MUON.tolerance)


def test_one_decision_to_skip(device):
    ours = train(combined(device, dtype=torch.bfloat16, skip_nonfinite=True), 1)
    before = snapshot(ours)
    params_of(ours)[3].grad.fill_(math.inf)
    ours.step()
    sync()
    assert_identical(ours, before)
    assert ours.skipped_steps.item() == 1


@pytest.mark.xla
def test_one_compile_and_no_read():
    ours = combined("xla", [(3, 17), (3, 17), (19,)], max_grad_norm=1.0, skip_nonfinite=True)
    with xla_counts() as counts:
        train(ours, 4)
    assert (counts.compiles, counts.executions, counts.host_reads) == (1, 4, 0)


def test_one_state_dict_and_members_that_follow(device):
    source, resumed = train(combined(device), 2), combined(device)
    resumed.load_state_dict(copy.deepcopy(source.state_dict()))
    with torch.no_grad():
        for param, value in zip(params_of(resumed), snapshot(source)["params"], strict=True):
            param.copy_(value)
    for other in (resumed, pickle.loads(pickle.dumps(source))):
        expected = train(combined(device), 2)
        expected.param_groups[1]["lr"] = other.optimizers[1].param_groups[0]["lr"] = 0.5
        torch.testing.assert_close(*(snapshot(train(x, 1, start=2)) for x in (other, expected)))
        assert len(other.optimizers[0].state_dict()["state"]) == 2


def test_members_bring_their_state_their_options_and_their_modes():
    params = make_params(SHAPES)
    first = train(xla_optim.SGD(params[:1], momentum=0.9, max_grad_norm=2.0, ema_decay=0.5), 1)
    buffer = first.state[params[0]]["momentum_buffer"]
    inner = xla_optim.combine(first, torch.optim.Adam(params[1:2]))
    assert not hasattr(inner, "train")
    ours = xla_optim.combine(inner, xla_optim.AdamWScheduleFree(params[2:]))
    ours.train()
    assert train(ours, 1).state[params[0]]["momentum_buffer"] is buffer
    assert [group["max_grad_norm"] for group in ours.param_groups] == [2.0] * 3
    with ours.averaged():
        assert torch.equal(params[0], ours.state[params[0]]["ema"])


def test_refusals_change_nothing():
    params = make_params(SHAPES)
    first, second = xla_optim.SGD(params[:2]), xla_optim.SGD(params[2:], max_grad_norm=2.0)
    with pytest.raises(
        ValueError, match="parameter 0 of group 0 of optimizer 1 is also in optimizer 0"
    ):
        xla_optim.combine(first, xla_optim.SGD(params[1:]))
    with pytest.raises(ValueError, match=r"not 1\.0 and 2\.0"):
        xla_optim.combine(first, second, max_grad_norm=1.0)
    with pytest.raises(TypeError, match="skip_nonfinite"):
        xla_optim.combine(first, second, skip_nonfinite="false")
    assert "max_grad_norm" not in first.param_groups[0]
    for optimizer in (xla_optim.combine(first, second), first):
        with pytest.raises(RuntimeError, match="takes no more groups"):
            optimizer.add_param_group({"params": make_params([(1,)])})


def test_shard_state_needs_spmd(device):
    with pytest.raises(RuntimeError, match="SPMD"):
        combined(device).shard_state(None, "data")


def test_loading_into_a_member_takes_effect(device):
    source = train(ADAMW.ours(make_params(SHAPES[2:], device)), 3)
    source.param_groups[0]["lr"] = 0.25
    ours = train(combined(device), 1)
    muon_state = snapshot(ours.optimizers[0])["state"]
    member = ours.optimizers[1]
    member.load_state_dict(copy.deepcopy(source.state_dict()))
    assert ours.param_groups[1]["lr"] == 0.25
    torch.testing.assert_close(snapshot(ours.optimizers[0])["state"], muon_state)
    with torch.no_grad():
        for param, value in zip(params_of(member), snapshot(source)["params"], strict=True):
            param.copy_(value)
    give_grads(params_of(ours), 3)
    for param, grad_of in zip(params_of(source), params_of(member), strict=True):
        param.grad = grad_of.grad
    ours.step()
    source.step()
    sync()
    torch.testing.assert_close(snapshot(member), snapshot(source))
    member.state = collections.defaultdict(dict)
    steps = snapshot(train(ours, 1))["state"]
    assert [steps[index]["step"] for index in (2, 3)] == [1, 1]


@pytest.mark.filterwarnings("error:Detected call of")
@pytest.mark.parametrize("join", [xla_optim.convert, xla_optim.combine])
def test_the_schedulers_hooks_and_loading_of_the_original_keep_acting(join):
    def run(wrap):
        original, seen = torch.optim.AdamW(make_params(SHAPES), lr=0.1), []
        schedule = torch.optim.lr_scheduler.LambdaLR(original, lambda step: step / 4)
        original.register_step_post_hook(lambda *_: seen.append(original.param_groups[0]["lr"]))
        optimizer = train(wrap(original), 2, after=schedule.step)
        saved = copy.deepcopy(original.state_dict())
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        train(optimizer, 2, start=2, after=schedule.step)
        original.load_state_dict(saved)
        return snapshot(train(optimizer, 2, start=4, after=schedule.step)), seen

    torch.testing.assert_close(run(join), run(lambda optimizer: optimizer))


def test_no_relative_steps_inside_averaged():
    params = make_params(SHAPES)
    members = [xla_optim.SGD(some, ema_decay=0.5) for some in (params[:2], params[2:])]
    ours = train(xla_optim.combine(*members), 2)
    before = snapshot(ours)
    for outer, inner in ((members[0], ours), (ours, members[1])):
        with outer.averaged(), pytest.raises(RuntimeError, match="inside averaged"):
            inner.step()
    assert_identical(ours, before)


def test_schedule_free_modes_and_the_average_nest_or_raise():
    ours = xla_optim.AdamWScheduleFree(make_params(SHAPES), lr=0.1, ema_decay=0.5)
    ours.train()
    before = snapshot(train(ours, 3))
    with ours.averaged(), pytest.raises(RuntimeError, match="before the block"):
        ours.eval()
    ours.eval()
    with ours.averaged(), pytest.raises(RuntimeError, match="before the block"):
        ours.train()
    ours.train()
    assert_identical(ours, before)
