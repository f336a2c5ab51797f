"""Code that recognises, subclasses or decorates optimizers."""

import copy

import pytest
import torch

import xla_optim

from support import cases
from support.places import Place, assert_filled, fill_grads, not_on_aten, run
from support.training import assert_same, make_params

CPU = Place("tensor")
NAMES = ["_store", "_update", "_stepper", "rule", "backends", "skipped_steps", "grad_norm"]


@cases.over(cases.IN_TORCH)
def test_each_class_is_torchs_class(case):
    assert isinstance(case.ours(make_params(case.shapes)), getattr(torch.optim, case.name))


@pytest.mark.parametrize("name", ["Adam", "RAdam", "Lion", "LAMB"])
def test_other_classes_are_not_taken_for_adamw(name):
    assert not isinstance(getattr(xla_optim, name)(CPU.zeros()), torch.optim.AdamW)


@pytest.mark.parametrize("extra", [6, {"warmup": [1, 2]}], ids=["number", "dictionary"])
def test_a_wrapper_adds_to_the_defaults(extra, where):
    reference = run(torch.optim.Adam(CPU.zeros(), lr=0.1), grad=-1.0)
    optimizer = run(xla_optim.Adam(where.zeros(), lr=0.1), grad=-1.0)
    optimizer.defaults["slow_k"] = optimizer.param_groups[0]["slow_k"] = extra
    optimizer.load_state_dict(copy.deepcopy(reference.state_dict()))
    assert_same(run(optimizer), run(reference))


def test_a_group_inherits_a_dictionary_from_the_defaults(where):
    first, second = where.zeros()
    optimizer = xla_optim.SGD([first], lr=1.0)
    optimizer.defaults["schedule"] = {"warmup": [1, 2]}
    optimizer.add_param_group({"params": [second]})
    run(optimizer)
    assert optimizer.param_groups[1]["schedule"] == {"warmup": [1, 2]}
    assert_filled([first, second], -1)


def test_assigning_grad_norm(where):
    params = where.zeros()
    optimizer = xla_optim.SGD(params, lr=1.0)
    optimizer.grad_norm = 3.0
    assert run(optimizer).grad_norm == 3.0
    assert_filled(params, -1)


@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_step_with_no_groups(steps_before, where):
    params = where.zeros()
    optimizer = run(xla_optim.SGD(params, lr=1.0), steps_before)
    optimizer.param_groups.clear()
    run(optimizer, params=params)
    assert_filled(params, -steps_before)
    assert optimizer.state_dict()["param_groups"] == []
    optimizer.add_param_group({"params": params})
    run(optimizer)
    assert_filled(params, -steps_before - 1)


def test_torchs_init_group_makes_the_state(where):
    params = where.zeros()
    optimizer = xla_optim.Adam(params)
    fill_grads(params)
    means, counts = [], []
    optimizer._init_group(optimizer.param_groups[0], [], [], means, [], [], counts)
    run(optimizer, 2)
    assert_filled(counts, 2)
    assert_filled(means, 0.19)


def assert_trains_and_resumes(optimizer, kind):
    run(optimizer)
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert_same(run(optimizer), run(kind(CPU.zeros()), 2))


@pytest.mark.parametrize("name", NAMES)
def test_a_subclass_with_an_attribute_of_its_own(name, where):
    class Mine(xla_optim.AdamW):
        def __init__(self, params):
            super().__init__(params)
            setattr(self, name, "mine")

    optimizer = Mine(where.zeros())
    assert_trains_and_resumes(optimizer, torch.optim.AdamW)
    assert getattr(optimizer, name) == "mine"


@pytest.mark.parametrize("name", NAMES)
def test_a_subclass_with_a_method_of_its_own(name, where):
    optimizer = type("Mine", (xla_optim.AdamW,), {name: lambda self: "mine"})(where.zeros())
    assert_trains_and_resumes(optimizer, torch.optim.AdamW)
    assert getattr(optimizer, name)() == "mine"


@not_on_aten
@pytest.mark.parametrize("name", ["found_inf", "grad_scale"])
def test_the_scalers_names_are_free_where_torch_has_no_fused_step(name, where):
    optimizer = xla_optim.RMSprop(where.zeros())
    setattr(optimizer, name, torch.tensor(2.0))
    assert_trains_and_resumes(optimizer, torch.optim.RMSprop)


def test_every_name_that_we_add_is_free():
    ours, torchs = (set(dir(run(x.AdamW(CPU.zeros())))) for x in (xla_optim, torch.optim))
    # Nobody picks a mangled name, or one with ours in it, by chance.
    names = {name for name in ours - torchs if "__" not in name and "xla_optim" not in name}
    names.discard("_step_supports_amp_scaling")  # torch gives it a meaning.
    optimizer = type("Mine", (xla_optim.AdamW,), dict.fromkeys(names, "mine"))(CPU.zeros())
    assert_trains_and_resumes(optimizer, torch.optim.AdamW)
    assert [name for name in names if getattr(optimizer, name) != "mine"] == []
