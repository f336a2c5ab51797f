"""Saving and loading lose nothing silently."""

import copy
import math

import pytest
import torch

import xla_optim

from support.places import assert_filled, run
from support.training import assert_identical, snapshot


def after_one_skip(params):
    return run(run(xla_optim.Adam(params, skip_nonfinite=True)), grad=math.nan)


def assert_counts_on_from_one_skip(optimizer, where):
    assert optimizer.skipped_steps.item() == 1
    assert optimizer.skipped_steps.device.type == where.device
    assert run(optimizer, grad=math.nan).skipped_steps.item() == 2


def test_skipped_steps_after_a_load(where):
    optimizer = xla_optim.Adam(where.zeros(), skip_nonfinite=True)
    optimizer.load_state_dict(after_one_skip(where.zeros()).state_dict())
    assert_counts_on_from_one_skip(optimizer, where)


@pytest.mark.parametrize("flatten", [False, True])
def test_skipped_steps_through_a_distributed_state_dict(flatten, where):
    from torch.distributed.checkpoint import state_dict as dcp

    options = dcp.StateDictOptions(flatten_optimizer_state_dict=flatten)
    old, new = (torch.nn.ParameterList(where.zeros()) for _ in range(2))
    saved = dcp.get_optimizer_state_dict(old, after_one_skip(old.parameters()), options=options)
    optimizer = xla_optim.Adam(new.parameters(), skip_nonfinite=True)
    dcp.set_optimizer_state_dict(new, optimizer, saved, options=options)
    assert_counts_on_from_one_skip(optimizer, where)


def other_names(state):
    names = {"exp_avg": "m", "exp_avg_sq": "v", "step": "t"}
    return {index: {names[key]: x for key, x in entry.items()} for index, entry in state.items()}


def other_indices(state):
    return {index + 100: entry for index, entry in state.items()}


def parameter_names(state):
    return {f"layer{index}.weight": entry for index, entry in state.items()}


@pytest.mark.parametrize("rename", [other_names, other_indices, parameter_names])
def test_state_that_nothing_would_read_is_refused(rename, where):
    optimizer = run(xla_optim.Adam(where.zeros()))
    before, checkpoint = snapshot(optimizer), copy.deepcopy(optimizer.state_dict())
    checkpoint["state"] = rename(checkpoint["state"])
    with pytest.raises(ValueError):
        optimizer.load_state_dict(checkpoint)
    assert_identical(optimizer, before)


def test_saving_while_a_parameter_is_out_of_the_groups(where):
    stays, leaves = where.zeros()
    optimizer = run(xla_optim.Adam([stays, leaves]), 2)
    optimizer.param_groups[0]["params"] = [stays]
    run(optimizer)
    assert optimizer.state_dict()["state"][0]["step"].item() == 3
    assert leaves in optimizer.state
    optimizer.param_groups[0]["params"].append(leaves)
    run(optimizer)
    assert optimizer.state[leaves]["step"].item() == 3
    assert_filled([optimizer.state[leaves]["exp_avg"]], 1 - 0.9**3)
