"""`optimizer.state` behaves as torch's does, although small entries are rows of shared tensors."""

import weakref
from collections import defaultdict

import pytest
import torch

import xla_optim

from support import cases
from support.training import assert_same, give_grads, make_params, params_of, sync, train


def move_to_cpu(optimizer, params):
    """As Lightning does after `fit`."""
    for state in optimizer.state.values():
        for key, value in state.items():
            state[key] = value.cpu()


EDITS = {
    "scale": lambda o, p: o.state[p[1]]["exp_avg"].mul_(0.5),
    "scale data": lambda o, p: o.state[p[1]]["exp_avg"].data.mul_(0.5),
    "index": lambda o, p: o.state[p[0]]["exp_avg_sq"].__setitem__(2, 7.0),
    "every value": lambda o, p: [x.add_(1) for s in o.state.values() for x in s.values()],
    "count": lambda o, p: o.state[p[1]]["step"].fill_(40),
    "assign": lambda o, p: o.state[p[0]].__setitem__("exp_avg", torch.ones(5, 3).to(p[0].device)),
    "assign count": lambda o, p: o.state[p[0]].update(step=torch.tensor(9.0)),
    "assign dict": lambda o, p: o.state.__setitem__(
        p[0], {k: 2 * x for k, x in o.state[p[1]].items()}
    ),
    "swap": lambda o, p: o.state.update({p[0]: o.state[p[1]], p[1]: o.state[p[0]]}),
    "copy dict": lambda o, p: o.state.__setitem__(p[0], dict(o.state[p[0]])),
    "detach": lambda o, p: o.state[p[0]].update(exp_avg=o.state[p[0]]["exp_avg"].detach()),
    "pop and put": lambda o, p: o.state[p[0]].update(exp_avg=o.state[p[0]].pop("exp_avg")),
    "set data": lambda o, p: setattr(
        o.state[p[0]]["exp_avg"], "data", torch.ones(5, 3).to(p[0].device)
    ),
    "set count data": lambda o, p: setattr(
        x := o.state[p[0]]["step"], "data", torch.tensor(7).to(x)
    ),
    "zero count data": lambda o, p: (o.state[p[0]]["step"].data.zero_(), sync()),
    "delete": lambda o, p: o.state.__delitem__(p[1]),
    "pop": lambda o, p: o.state.pop(p[0]),
    "clear one": lambda o, p: o.state[p[0]].clear(),
    "clear all": lambda o, p: o.state.clear(),
    "replace store": lambda o, p: setattr(o, "state", defaultdict(dict)),
    "own key": lambda o, p: o.state[p[0]].setdefault("mine", torch.ones(2)),
    "move to cpu": move_to_cpu,
}


@pytest.mark.parametrize(
    "options", [{}, {"skip_nonfinite": True, "capturable": True}], ids=["host", "device"]
)
@pytest.mark.parametrize("edit", EDITS)
def test_edits_have_torchs_effect(edit, options, device):
    ours = xla_optim.Adam(make_params(cases.SHAPES, device), lr=0.1, **options)
    reference = torch.optim.Adam(make_params(cases.SHAPES), lr=0.1)
    for optimizer in (ours, reference):
        EDITS[edit](train(optimizer, 2), params_of(optimizer))
        train(optimizer, 2, start=2)
    assert_same(ours, reference)


def test_held_entries_stay_live(device):
    results = []
    for kind, where in ((xla_optim.Adam, device), (torch.optim.Adam, "cpu")):
        optimizer = train(kind(make_params(cases.SHAPES, where), lr=0.1), 1)
        state = optimizer.state[params_of(optimizer)[1]]
        moment, count = state["exp_avg"], state["step"]
        train(optimizer, 2, start=1)
        seen = moment.cpu().clone()
        moment.zero_()
        train(optimizer, 1, start=3)
        results.append([seen, count, moment.cpu(), state["exp_avg_sq"].cpu()])
    torch.testing.assert_close(*results)


def test_reading_between_step_and_sync(device):
    params = make_params(cases.SHAPES, device)
    optimizer = xla_optim.Adam(params)
    give_grads(params, 0)
    optimizer.step()
    moment = optimizer.state[params[1]]["exp_avg"]
    sync()
    torch.testing.assert_close(moment.cpu(), 0.1 * params[1].grad.cpu())


def test_every_way_to_read_gives_tensors(device):
    params = make_params(cases.SHAPES, device)
    state = train(xla_optim.Adam(params), 1).state[params[0]]
    views = [dict(state), {**state}, state.copy(), state | {}, {} | state, dict(state.items())]
    views += [{key: state.get(key) for key in state}, dict(zip(state, state.values(), strict=True))]
    for view in views:
        assert list(view) == ["step", "exp_avg", "exp_avg_sq"]
        assert all(isinstance(value, torch.Tensor) for value in view.values())
    assert "tensor(" in repr(state)
    assert state.pop("exp_avg").shape == (5, 3)
    assert state.popitem()[1].shape == (5, 3)


@pytest.mark.parametrize(
    "options", [{}, {"skip_nonfinite": True, "capturable": True}], ids=["host", "device"]
)
def test_counts_stay_exact_where_float32_would_stall(options, device):
    params = make_params([(2,)], device)
    optimizer = train(xla_optim.Adam(params, **options), 1)
    optimizer.state[params[0]]["step"] = 2**24 - 2
    optimizer.load_state_dict(train(optimizer, 5).state_dict())
    assert train(optimizer, 2).state[params[0]]["step"].item() == 2**24 + 5


def test_a_held_state_dict_stays_consistent(device):
    optimizer = train(xla_optim.Adam(make_params(cases.SHAPES, device)), 1)
    held = optimizer.state_dict()["state"][0]
    train(optimizer, 2, start=1)
    torch.testing.assert_close(held, optimizer.state_dict()["state"][0])
    assert held["step"] == 3


def test_dropped_state_is_freed_at_once(device):
    optimizer = train(xla_optim.Adam(make_params([(200, 200)], device)), 2)
    state = weakref.ref(optimizer.state[params_of(optimizer)[0]]["exp_avg"])
    optimizer.state.clear()
    assert state() is None


def test_counts_on_the_device_are_widened_before_they_stall(device, monkeypatch):
    monkeypatch.setattr("xla_optim.state.counts.STEPS_BETWEEN_AUDITS", 3)
    params = make_params([(2,)] * 2, device)
    optimizer = train(xla_optim.Adam(params, skip_nonfinite=True, capturable=True), 1)
    optimizer.state[params[0]]["step"].fill_(2**24 - 3)
    train(optimizer, 6)
    assert [optimizer.state[p]["step"].item() for p in params] == [2**24 + 3, 7]
