"""Loading an earlier count, and state that lies in a buffer of the user's."""

import copy
import math

import torch

import xla_optim

from support.training import make_params, params_of, sync, train


def test_a_combination_that_is_rolled_back_takes_the_saved_count_of_skips(device):
    params = make_params([(3,), (2,)], device)
    members = [xla_optim.SGD([param]) for param in params]
    ours = train(xla_optim.combine(*members, skip_nonfinite=True), 1)

    def skip_a_step():
        params_of(ours)[0].grad.fill_(math.inf)
        ours.step()
        sync()
        return ours.skipped_steps.item()

    assert skip_a_step() == 1
    saved = copy.deepcopy(ours.state_dict())
    assert [skip_a_step(), skip_a_step()] == [2, 3]
    ours.load_state_dict(saved)
    assert skip_a_step() == 2


def test_state_in_one_buffer_is_updated_there_as_in_torch_whatever_its_layout():
    buffers = []
    for kind in (xla_optim.SGD, torch.optim.SGD):
        optimizer = kind(make_params([(3, 4)] * 2), momentum=0.9)
        buffers.append(torch.ones(2, 4, 3))
        state = {index: {"momentum_buffer": x.t()} for index, x in enumerate(buffers[-1])}
        optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
        train(optimizer, 2)
    assert not buffers[1].eq(1).any()
    torch.testing.assert_close(*buffers)
