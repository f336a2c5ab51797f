"""Options as people, YAML files and other libraries write them."""

import pytest
import torch

import xla_optim

from support.places import Place, assert_filled, not_on_aten, run
from support.training import assert_identical, assert_same, make_params, train

CPU = Place("tensor")


def at_construction(first, second):
    return xla_optim.Adam([{"params": [first]}, {"params": [second], "lr": "1e-3"}])


def in_an_added_group(first, second):
    optimizer = xla_optim.Adam([first])
    optimizer.add_param_group({"params": [second], "lr": "1e-3"})
    return optimizer


def assigned_after_a_step(first, second):
    optimizer = run(xla_optim.Adam([{"params": [first]}, {"params": [second]}]), grad=0.0)
    optimizer.param_groups[1]["lr"] = "1e-3"
    return optimizer


@pytest.mark.parametrize("build", [at_construction, in_an_added_group, assigned_after_a_step])
def test_text_for_a_rate_names_the_option_and_the_group(build, where):
    params = where.zeros()
    with pytest.raises(TypeError, match=r"\blr\b") as error:
        run(build(*params))
    assert "group 1" in str(error.value)
    assert_filled(params, 0)


def test_adafactor_without_a_rate_names_it():
    with pytest.raises((TypeError, ValueError), match=r"\blr\b"):
        xla_optim.Adafactor(CPU.zeros(), lr=None)


@not_on_aten
def test_one_for_master_weights(where):
    def trained(flag):
        return run(xla_optim.Adam(where.zeros(dtype=torch.bfloat16), master_weights=flag), 2)

    assert_identical(trained(1), trained(True))


@pytest.mark.parametrize("option", ["skip_nonfinite", "master_weights"])
def test_text_for_a_flag_is_refused(option):
    with pytest.raises(TypeError, match=option):
        xla_optim.Adam(CPU.zeros(), **{option: "false"})


def test_betas_in_one_tensor(where):
    ours = xla_optim.Adam(make_params([(4,)], where.device), betas=torch.tensor([0.8, 0.9]))
    reference = torch.optim.Adam(make_params([(4,)]), betas=(0.8, 0.9))
    assert_same(train(ours, 3), train(reference, 3))


@pytest.mark.parametrize(
    ("name", "key", "value"), [("Muon", "use_muon", False), ("Adafactor", "relative_step", True)]
)
def test_another_librarys_key_warns(name, key, value):
    groups = [{"params": CPU.zeros(shape=(4, 6)), key: value}]
    with pytest.warns(UserWarning, match=key):
        run(getattr(xla_optim, name)(groups))
