"""Inference mode, and lazy, meta and fake tensors."""

import copy

import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode

import xla_optim

from support import places
from support.places import assert_filled, fill_grads, on, run
from support.training import assert_same, train


@pytest.mark.parametrize("through", ["state_dict", "state"])
def test_reading_state_in_inference_mode(through, where):
    params = where.zeros()
    optimizer = run(xla_optim.Adam(params), 2)
    with torch.inference_mode():
        state = optimizer.state_dict()["state"] if through == "state_dict" else optimizer.state
        read = [{key: x.cpu() for key, x in entry.items()} for entry in state.values()]
    assert_filled([entry["step"] for entry in read], 2)
    assert_filled([entry["exp_avg"] for entry in read], 0.19)
    run(optimizer)
    assert_same(optimizer, run(torch.optim.Adam(places.Place("tensor").zeros()), 3))


@on(*places.CPU)
def test_a_step_in_inference_mode_between_ordinary_ones(where):
    optimizer = run(xla_optim.Adam(where.zeros()))
    with torch.inference_mode():
        run(optimizer)
    assert_same(run(optimizer), run(torch.optim.Adam(where.zeros()), 3))


def test_loading_the_optimizer_before_its_lazy_model(where):
    model = torch.nn.Linear(3, 2)
    original = train(torch.optim.Adam(model.parameters()), 2)
    lazy = torch.nn.LazyLinear(2, device=where.device)
    optimizer = xla_optim.Adam(lazy.parameters())
    optimizer.load_state_dict(copy.deepcopy(original.state_dict()))
    lazy.load_state_dict(model.state_dict())
    assert_same(train(optimizer, 2, start=2), train(original, 2, start=2))


@on(*places.CPU)
def test_a_lazy_layer_that_joins_later(where):
    (param,), lazy = where.zeros(1), torch.nn.LazyLinear(2)
    optimizer = run(xla_optim.Adam([param, *lazy.parameters()]), params=[param])
    assert list(optimizer.state_dict()["state"]) == [0]
    lazy(torch.ones(3))
    run(optimizer)
    assert [entry["step"].item() for entry in optimizer.state.values()] == [2, 1, 1]


def test_fused_adagrad_on_a_meta_model():
    model = torch.nn.Linear(3, 2, device="meta")
    total = xla_optim.Adagrad(model.parameters(), fused=True).state[model.weight]["sum"]
    assert (total.device.type, total.shape) == ("meta", (2, 3))


def test_stepping_and_loading_on_a_meta_model():
    model = torch.nn.Linear(3, 2, device="meta")
    checkpoint = run(xla_optim.Adam(model.parameters()), 2).state_dict()
    optimizer = xla_optim.Adam(model.parameters())
    optimizer.load_state_dict(checkpoint)
    state = run(optimizer).state[model.weight]
    assert (state["exp_avg"].device.type, state["exp_avg"].shape) == ("meta", (2, 3))
    assert state["step"].item() == 3


@pytest.mark.parametrize(
    ("name", "options", "key"),
    [("Adam", {}, "exp_avg"), ("SGD", {"momentum": 0.9}, "momentum_buffer")],
)
def test_stepping_on_fake_tensors(name, options, key):
    with FakeTensorMode():
        model = torch.nn.Linear(3, 2)
        optimizer = getattr(xla_optim, name)(model.parameters(), **options)
        for _ in range(2):
            fill_grads(model.parameters())
            optimizer.step()
        moment = optimizer.state_dict()["state"][0][key]
    assert isinstance(moment, FakeTensor)
    assert moment.shape == (2, 3)
