"""What autograd does with a captured module is what it does with the module itself."""

import pytest
import torch
from torch import nn

import xla_optim

from support.training import sync

pytestmark = [pytest.mark.xla, pytest.mark.filterwarnings("ignore:xla_optim.capture")]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.spare = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x):
        hidden = nn.functional.dropout(self.first(x), 0.25).tanh()
        return hidden, self.second(hidden).square().sum(), self.spare(x.detach()).exp()


class Views(nn.Linear):
    def forward(self, x, total):
        total[0] += 1
        y = super().forward(x) * 2
        return x.t(), total.view(-1), y, y[0]


class InPlace(nn.Linear):
    def forward(self, x):
        return super().forward(x.relu_())


def ones(*shape):
    return torch.linspace(-1, 2, shape[0] * shape[1]).view(shape).to("xla")


def grads(model):
    return [param.grad for param in model.parameters()]


def message_of(action):
    with pytest.raises(RuntimeError) as raised:
        action()
    return torch.tensor(list(str(raised.value)[:40].encode()))


def a_hook_on_a_result_in_the_middle(model):
    hidden, loss, _ = model(ones(2, 3))
    hidden.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    total = loss + hidden.sum()
    del hidden
    total.backward()
    return grads(model)


def a_retained_gradient(model):
    hidden, loss, _ = model(ones(2, 3))
    hidden.retain_grad()
    loss.backward()
    return [hidden.grad, *grads(model)]


def backward_in_two_parts(model):
    hidden, loss, _ = model(ones(2, 3))
    hidden.backward(*torch.autograd.grad(loss, hidden))
    return grads(model)


def a_gradient_penalty(model):
    x = ones(2, 3).requires_grad_()
    loss = model(2 * x)[1]
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    (loss + slope.square().sum()).backward()
    return [x.grad, *grads(model)]


def separate_losses_with_a_step_between(model):
    _, loss, other = model(ones(2, 3))
    loss.backward()
    xla_optim.SGD(model.parameters(), lr=0.5).step()
    other.sum().backward()
    return grads(model)


def a_hook_on_an_unused_parameter(model):
    model.spare.weight.register_hook(lambda grad: grad * 2)
    model(ones(2, 3))[1].backward()
    return grads(model)


def an_edit_that_autograd_allows(model):
    loss = model(ones(2, 3))[1]
    with torch.no_grad():
        model.first.bias.add_(1)
    sync()
    loss.backward()
    return grads(model)


def an_edit_through_data(model):
    loss = model(ones(2, 3))[1]
    model.second.weight.data.mul_(2)
    loss.backward()
    return grads(model)


def new_data_for_a_weight(model):
    loss = model(ones(2, 3))[1]
    model.second.weight.data = 2 * model.second.weight.data
    loss.backward()
    return grads(model)


def an_edit_of_a_saved_result_through_data(model):
    other = model(ones(2, 3))[2]
    other.data.mul_(2)
    other.sum().backward()
    return grads(model)


def late_hooks_on_an_unused_parameter(model):
    loss = model(ones(2, 3))[1]
    model.spare.weight.register_hook(lambda grad: grad * 2)
    model.spare.bias.register_post_accumulate_grad_hook(lambda param: param.grad.zero_() and None)
    loss.backward()
    return grads(model)


def an_edit_of_a_saved_input(model):
    loss = model(x := ones(2, 3))[1]
    x.add_(1)
    return [message_of(loss.backward)]


def an_edit_of_a_saved_result(model):
    other = model(ones(2, 3))[2]
    return [message_of(other.add_(1).sum().backward)]


def a_second_backward_pass(model):
    loss = model(ones(2, 3))[1]
    loss.backward(retain_graph=True)
    loss.backward()
    return [message_of(loss.backward), *grads(model)]


def results_that_are_views(model):
    x, total = ones(2, 3), ones(2, 3)
    flipped, flat, y, row = model(x, total)
    y.mul_(3)
    row.sum().backward()
    flipped.zero_()
    flat.add_(1)
    return [x, total, row, *grads(model)]


def inputs_that_share_memory(model):
    x = ones(2, 3)
    return [*model(x, x.view(2, 3)), x]


def an_input_with_a_history_that_is_changed(model):
    x = ones(2, 3).requires_grad_()
    hidden = 2 * x
    (model(hidden).sum() + hidden.sum()).backward()
    return [hidden, x.grad, *grads(model)]


def two_passes_through_batch_norm(model):
    (model(ones(4, 3)).sin().sum() * model(ones(4, 3).exp()).cos().sum()).backward()
    return [*model.buffers(), *grads(model)]


def normalized():
    return nn.Sequential(nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3))


@pytest.mark.parametrize(
    ("script", "build", "nodes"),
    [
        (a_hook_on_a_result_in_the_middle, Net, 1),
        (a_retained_gradient, Net, 1),
        (backward_in_two_parts, Net, 2),
        (a_gradient_penalty, Net, 2),
        (separate_losses_with_a_step_between, Net, 3),
        (a_hook_on_an_unused_parameter, Net, 2),
        (an_edit_that_autograd_allows, Net, 2),
        (an_edit_through_data, Net, 2),
        (new_data_for_a_weight, Net, 2),
        (an_edit_of_a_saved_result_through_data, Net, 2),
        (late_hooks_on_an_unused_parameter, Net, 2),
        (an_edit_of_a_saved_input, Net, 1),
        (an_edit_of_a_saved_result, Net, 1),
        (a_second_backward_pass, Net, 3),
        (results_that_are_views, lambda: Views(3, 3), 2),
        (inputs_that_share_memory, lambda: Views(3, 3), 1),
        (an_input_with_a_history_that_is_changed, lambda: InPlace(3, 3), 2),
        (two_passes_through_batch_norm, normalized, 4),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_result_is_that_of_the_uncaptured_module(script, build, nodes):
    import torch_xla
    from torch_xla.debug import metrics

    results = []
    for wrap in (lambda model: model, xla_optim.capture):
        torch.manual_seed(0)
        torch_xla.manual_seed(0)
        metrics.clear_counters()
        tensors = script(wrap(build().to("xla")))
        sync()
        results.append([x if x is None else x.detach().cpu() for x in tensors])
    assert metrics.counter_value("CapturedNode") == nodes
    torch.testing.assert_close(results[1], results[0], rtol=1e-5, atol=1e-6)
