"""Tensors that are one at a traced call, or that a call reaches by two ways."""

import warnings

import pytest
import torch

import xla_optim

from support.training import sync

pytestmark = [pytest.mark.xla, pytest.mark.core]


def new(value):
    return torch.full((2, 2), float(value)).to("xla")


def a_copy_through_data(wrap):
    last = new(0)

    @wrap
    def step(x):
        change = x - last
        last.data.copy_(x)
        return change

    return [step(new(i * i)).sum().item() for i in range(8)]


def an_argument_that_is_also_a_global(wrap):
    known = new(3)
    step = wrap(lambda x: x - known)
    return [step(known if i < 5 else new(i)).sum().item() for i in range(8)]


def arguments_that_share_memory_at_first(wrap):
    step = wrap(lambda x, y: x - 2 * y)
    pairs = ((x := new(i), x.detach() if i < 5 else new(1)) for i in range(8))
    return [step(*pair).sum().item() for pair in pairs]


def a_clone_that_changes_later(wrap):
    first = new(3)
    second, results = first.clone(), []
    step = wrap(lambda x, y: x * first - second + y)
    for i in range(8):
        if i == 6:
            second.add_(1)
        results.append(step(x := new(i), x.clone() if i < 6 else new(1)).sum().item())
    return results


def a_result_that_lasts(wrap):
    total, results = new(0), []
    step = wrap(lambda x: total.add_(x))
    for i in range(8):
        results.append((result := step(new(i))).sum().item())
        if i % 3 == 2:
            result.zero_()
    return results


def a_view_of_what_it_changes(wrap):
    total = new(0)
    step = wrap(lambda x: total.add_(x).detach())
    return [result.sum().item() for result in [step(new(i)) for i in range(8)]]


def an_entry_of_a_list(wrap):
    memory, kept, results = [new(1)], [], []
    step = wrap(lambda x: -x if memory[0] is None else x + memory[0].mul_(2))
    for i in range(12):
        if i in (5, 10):
            kept.append(memory[0])
            memory[0] = new(7) if i == 5 else None
        results.append((1 * step(new(i))).sum().item())
    return results


def a_rate_that_is_set_inside(wrap, rate=0.5):
    param = new(1).requires_grad_()
    optimizer = xla_optim.SGD([param], lr=rate)

    @wrap
    def step(x, lr):
        if isinstance(rate, float):
            optimizer.param_groups[0]["lr"] = lr
        else:
            rate.mul_(0.5)
        (param * x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    for i in range(8):
        step(new(1), 0.25 if i == 5 else 0.5)
        sync()
    return param.tolist()


def a_rate_on_the_cpu(wrap):
    return a_rate_that_is_set_inside(wrap, torch.tensor(0.5))


@pytest.mark.parametrize(
    ("script", "warning"),
    [
        (a_copy_through_data, None),
        (an_argument_that_is_also_a_global, "changed between two calls"),
        (arguments_that_share_memory_at_first, None),
        (a_clone_that_changes_later, None),
        (a_result_that_lasts, None),
        (a_view_of_what_it_changes, "Return a clone"),
        (an_entry_of_a_list, None),
        (a_rate_that_is_set_inside, "changes an optimizer's options"),
        (a_rate_on_the_cpu, "a number that is on the CPU"),
    ],
)
def test_the_results_are_those_of_the_uncaptured_run(script, warning):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert script(xla_optim.capture) == script(lambda function: function)
    messages = [str(x.message) for x in caught if "capture" in str(x.message)]
    assert [str(warning) in message for message in messages] == [True] * bool(warning), messages
