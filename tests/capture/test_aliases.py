"""Tensors that are one at the first call, or that a call reaches by two ways."""

import pytest
import torch
from capture.runs import assert_as_uncaptured

import xla_optim

from support.training import sync

pytestmark = pytest.mark.xla


def new(value):
    return torch.full((2, 2), float(value)).to("xla")


def a_copy_through_data(wrap):
    last = new(0)

    @wrap
    def step(x):
        change = 2 * x - last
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
    step = wrap(lambda x: total.add_(2 * x))
    for i in range(8):
        results.append((result := step(new(i))).sum().item())
        if i % 3 == 2:
            result.zero_()
    return results


def a_view_of_what_it_changes(wrap):
    total = new(0)
    step = wrap(lambda x: total.add_(2 * x).detach())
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


def a_change_of_dtype(wrap):
    double = wrap(lambda x: x + x)
    return [double(torch.ones(2, dtype=x).to("xla")) for x in [torch.float32, torch.int32] * 2]


def scalar_arguments(wrap):
    total, add = new(0), wrap(lambda total, step: total.add_(step * 2.0))
    for step in (2.0, 2.0, 3.0, 1.0, 5.0, 0.0):
        add(total, torch.tensor(step).to("xla"))
    return total


def a_scalar_that_equals_a_number(wrap):
    a, b = (torch.tensor(2.5).to("xla") for _ in range(2))
    compute = wrap(lambda x: (x * a + 2.5) * b)
    results = [compute(new(1)).tolist() for _ in range(3)]
    a.fill_(4.0)
    return results, compute(new(1))


def a_number_that_differs_on_every_call(wrap):
    scale = wrap(lambda x, factor: x * factor)
    return [scale(new(1), x + 2.0).tolist() for x in range(12)]


NODES = {
    a_copy_through_data: 8,
    an_argument_that_is_also_a_global: 8,
    arguments_that_share_memory_at_first: 8,
    a_clone_that_changes_later: 8,
    a_result_that_lasts: 8,
    a_view_of_what_it_changes: 8,
    an_entry_of_a_list: 12,
    a_rate_that_is_set_inside: 16,
    a_rate_on_the_cpu: 16,
    a_change_of_dtype: 4,
    scalar_arguments: 6,
    a_scalar_that_equals_a_number: 4,
    a_number_that_differs_on_every_call: 5,  # Capture then gives up.
}


@pytest.mark.parametrize("script", NODES)
def test_the_results_are_those_of_the_uncaptured_run(script):
    assert_as_uncaptured(script, nodes=NODES[script], may_warn=True)


def test_an_input_that_is_changed_through_a_view_of_it():
    def change_and_read(view, whole):
        view.mul_(2)
        return whole.sum() + view.sum()

    def program(wrap):
        call, results = wrap(change_and_read), []
        for is_shared in (False, True):
            whole, other = (torch.arange(4.0).to("xla") for _ in range(2))
            results += [call((whole if is_shared else other)[:2], whole), whole]
        return results

    assert_as_uncaptured(program, nodes=1, may_warn=True)
