"""Whatever the user puts in `optimizer.state` is what the step reads and updates."""

import copy
import json
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import xla_optim

from support import places
from support.places import assert_filled, on, run, values
from support.training import run_python, sync


def with_momentum(where):
    """After one step, so that the buffers are 1 and the weights -1."""
    params = where.zeros()
    return params, run(xla_optim.SGD(params, lr=1.0, momentum=0.5))


def test_an_assigned_dictionary_stays_the_state(where):
    params = where.zeros()
    optimizer, mine = xla_optim.Adam(params), defaultdict(dict)
    for _ in range(3):
        optimizer.state = mine
        run(optimizer, 2)
    assert optimizer.state is mine
    assert_filled([mine[param]["step"] for param in params], 6)
    assert_filled([mine[param]["exp_avg"] for param in params], 1 - 0.9**6)


def test_two_states_take_turns(where):
    params = where.zeros()
    optimizer, first, second = xla_optim.Adam(params), defaultdict(dict), defaultdict(dict)
    for state in (first, second, first, first, second):
        optimizer.state = state
        run(optimizer)
    for state, steps in ((first, 3), (second, 2)):
        assert_filled([state[param]["step"] for param in params], steps)
        assert_filled([state[param]["exp_avg"] for param in params], 1 - 0.9**steps)


def test_two_optimizers_share_one_state(where):
    params = where.zeros()
    first, second = xla_optim.Adam(params), xla_optim.Adam(params)
    second.state = first.state
    for optimizer in (first, second, first, second):
        run(optimizer)
    assert_filled([first.state[param]["step"] for param in params], 4)
    assert_filled([second.state[param]["exp_avg"] for param in params], 1 - 0.9**4)


def test_supplied_tensors_are_updated_in_place(where):
    params = where.zeros()
    optimizer = xla_optim.Adam(params)
    count, mean, square = torch.zeros(()), where.put(torch.zeros(4)), where.put(torch.zeros(4))
    optimizer.state[params[0]] = entry = {"step": count, "exp_avg": mean, "exp_avg_sq": square}
    run(optimizer, 3)
    assert count.item() == 3
    assert_filled([mean], 1 - 0.9**3)
    assert optimizer.state[params[0]] is entry
    assert entry["step"] is count
    assert entry["exp_avg"] is mean


def test_a_count_in_shared_memory_crosses_a_fork():
    output = run_python(Path(__file__).parent / "jobs" / "forked_count.py")
    assert json.loads(output.splitlines()[-1]) == dict.fromkeys(places.CPU, 3)


@places.on(*places.CPU)
def test_swapping_in_parameters_and_state(where):
    swap_in = torch.optim.swap_in_optimizer_params_and_state
    params = where.zeros()
    optimizer = run(xla_optim.AdamW(params, lr=0.1))
    others = {str(index): param.detach().clone() for index, param in enumerate(params)}
    state = copy.deepcopy(optimizer.state_dict())
    for _ in range(5):
        with swap_in(optimizer, others, state):
            run(optimizer)
    assert_filled([entry["step"] for entry in state["state"].values()], 6)
    assert_filled(others.values(), -0.5985, rel=1e-4)
    assert_filled([optimizer.state[param]["step"] for param in params], 1)
    assert_filled(params, -0.1)


# No torch that torch_xla supports has the function yet, so only the recent torch runs this test.
test_swapping_in_parameters_and_state.__test__ = hasattr(
    torch.optim, "swap_in_optimizer_params_and_state"
)


def test_a_held_tensor_follows_the_steps(where):
    params = where.zeros()
    optimizer = run(xla_optim.Adam(params))
    held = dict(optimizer.state[params[0]])
    run(optimizer, 2)
    assert held["step"].item() == 3
    assert_filled([held["exp_avg"]], 1 - 0.9**3)
    assert all(optimizer.state[params[0]][key] is tensor for key, tensor in held.items())


@pytest.mark.parametrize("edit", ["data", "zero_"])
def test_editing_a_tensor_that_was_held_over_a_step(edit, where):
    params, optimizer = with_momentum(where)
    held = optimizer.state[params[0]]["momentum_buffer"]
    run(optimizer)
    if edit == "data":
        held.data = where.put(torch.zeros(4))
    else:
        held.zero_()
    run(optimizer)
    assert values(*params) == [-3.5] * 4 + [-4.25] * 4
    assert_filled([held], 1)


def test_transposing_state_in_place(where):
    params = where.zeros(shape=(2, 2))
    optimizer = xla_optim.SGD(params, lr=1.0, momentum=0.5)
    for param in params:
        param.grad = where.put(torch.tensor([[0.0, 2.0], [0.0, 0.0]]))
    optimizer.step()
    sync()
    optimizer.state[params[0]]["momentum_buffer"].t_()
    run(optimizer, grad=0.0)
    assert values(*params) == [0, -2, -1, 0, 0, -3, 0, 0]


def test_assigning_inside_a_state_dict(where):
    params, optimizer = with_momentum(where)
    optimizer.state_dict()["state"][0]["momentum_buffer"] = where.put(torch.full((4,), 10.0))
    run(optimizer)
    assert values(*params) == [-7] * 4 + [-2.5] * 4


def test_state_is_made_of_plain_dictionaries(where):
    params = where.zeros()
    optimizer = run(xla_optim.Adam(params))
    entry = optimizer.state[params[0]]
    assert type(entry)({"key": 1}) == {"key": 1}  # How Lightning rebuilds a collection.
    assert type(entry) is dict
    assert type(optimizer.state) is defaultdict
    assert optimizer.state.default_factory is dict


def test_pytrees_see_every_tensor(where):
    params = where.zeros()
    optimizer = run(xla_optim.Adam(params))
    assert [type(leaf) for leaf in tree_leaves(optimizer.state)] == [torch.Tensor] * 6
    optimizer.state = tree_map_only(torch.Tensor, torch.zeros_like, optimizer.state)
    run(optimizer)
    assert_filled([optimizer.state[param]["step"] for param in params], 1)
    assert_filled([optimizer.state[param]["exp_avg"] for param in params], 0.1)


@on(*places.CPU)
def test_each_tensor_has_its_own_storage_off_xla(where):
    optimizer = run(xla_optim.Adam(where.zeros()), 2)
    tensors = [tensor for entry in optimizer.state.values() for tensor in entry.values()]
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == 6


def test_offloading_state_by_resizing_its_storage(where):
    params, expected = where.zeros(), [torch.zeros(4)]
    optimizer = run(xla_optim.Adam(params, lr=0.1))
    reference = run(torch.optim.Adam(expected, lr=0.1))
    for grad in (2.0, -3.0):
        state = [tensor for tensor in tree_leaves(optimizer.state) if tensor.is_cpu]
        saved, before = [tensor.clone() for tensor in state], values(*params)
        for tensor in state:
            tensor.untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="resize and refill it before step"):
            run(optimizer)
        assert values(*params) == before
        squatters = [torch.full_like(tensor, 7) for tensor in saved]  # They take the freed memory.
        for tensor, copied in zip(state, saved, strict=True):
            tensor.untyped_storage().resize_(copied.nbytes)
            tensor.copy_(copied)
        run(optimizer, 2, grad=grad)
        run(reference, 2, grad=grad)
        assert_filled(squatters, 7)
    assert_filled(params, expected[0][0].item())
    for key, tensor in reference.state[expected[0]].items():
        assert_filled([optimizer.state[param][key] for param in params], values(tensor)[0])


@on(*places.CPU)
def test_loading_copies_nothing_off_xla(where):
    checkpoint = copy.deepcopy(run(xla_optim.Adam(where.zeros())).state_dict())
    params = where.zeros()
    optimizer = xla_optim.Adam(params)
    optimizer.load_state_dict(checkpoint)
    run(optimizer)
    for param, saved in zip(params, checkpoint["state"].values(), strict=True):
        for key, tensor in saved.items():
            assert optimizer.state[param][key].data_ptr() == tensor.data_ptr(), key
        assert_filled([saved["exp_avg"]], 0.19)


@on("xla")
def test_loading_copies_another_optimizers_state_on_xla(where):
    (_, source), (params, optimizer) = with_momentum(where), with_momentum(where)
    optimizer.load_state_dict(source.state_dict())
    run(optimizer, 2)
    assert_filled([entry["momentum_buffer"] for entry in source.state.values()], 1)
    run(source, 3)
    assert_filled([optimizer.state[param]["momentum_buffer"] for param in params], 1.75)


def test_loading_its_own_state_dict_keeps_the_tensors(where):
    params, optimizer = with_momentum(where)
    held = optimizer.state[params[0]]["momentum_buffer"]
    optimizer.load_state_dict(optimizer.state_dict())
    run(optimizer)
    assert optimizer.state[params[0]]["momentum_buffer"] is held
    assert_filled([held], 1.5)
