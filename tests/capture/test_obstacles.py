"""What cannot be recorded is traced as usual, that part alone, with one warning for its line."""

import inspect
import warnings

import pytest
import torch
from torch import nn

import xla_optim
from xla_optim import config

from support.training import sync

pytestmark = pytest.mark.xla

calls = []


@torch.library.custom_op("xla_optim_tests::noted", mutates_args=())
def noted(x: torch.Tensor) -> torch.Tensor:
    calls.append(None)
    return x + 1


noted.register_fake(torch.empty_like)
noted.register_autograd(lambda ctx, grad: grad)


def a_read(x):
    return x * x.sum().item()


def a_branch(x):
    return x.sin() if x.sum() > 0 else x.cos()


def a_fallback(x):
    return x * torch.lgamma(x.detach().abs() + 1)


def a_number_drawn_on_the_host(x):
    return x * torch.rand(())


def a_custom_op(x):
    return noted(x)


def a_print(x):
    return print(end="") or x


CAUSES = {
    a_read: "needs the value of a tensor",
    a_branch: "needs the value of a tensor",
    a_fallback: "needs the CPU",
    a_number_drawn_on_the_host: "not on the XLA device",
    a_custom_op: "custom or collective op",
    a_print: "leaves a call of print to Python",
}


def model_around(middle):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)

        def forward(self, x):
            return self.second(middle(self.first(x))).square().sum()

    torch.manual_seed(0)
    return Model().to("xla")


def train(model, steps=3):
    calls.clear()
    optimizer = xla_optim.SGD(model.parameters(), lr=0.01)
    for _ in range(steps):
        model(torch.randn(2, 3).to("xla")).backward()
        optimizer.step()
        optimizer.zero_grad()
        sync()
    return [param.detach().cpu() for param in model.parameters()], len(calls)


def train_captured(middle, steps=3):
    """The outcome, our warnings, and how many matrix products one more forward pass traces."""
    from torch_xla.debug import metrics

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outcome = train(model := xla_optim.capture(model_around(middle)), steps)
        metrics.clear_counters()
        model(torch.ones(2, 3).to("xla"))
    return outcome, caught, metrics.counter_value("xla::addmm")


@pytest.mark.parametrize("middle", CAUSES)
def test_the_rest_is_recorded_and_one_warning_names_the_line(middle):
    outcome, caught, products = train_captured(middle)
    expected = train(model_around(middle))
    torch.testing.assert_close(outcome[0], expected[0])
    assert outcome[1] == expected[1]
    (warning,) = caught
    assert CAUSES[middle] in str(warning.message)
    assert (warning.filename, warning.lineno) == (__file__, inspect.getsourcelines(middle)[1] + 1)
    assert products is None


@pytest.mark.parametrize("middle", CAUSES)
def test_strict_raises_there_every_time(middle):
    model = xla_optim.capture(model_around(middle), strict=True)
    place = f"test_obstacles.py:{inspect.getsourcelines(middle)[1] + 1}: .*{CAUSES[middle]}"
    for _ in range(2):
        with pytest.raises(RuntimeError, match=place):
            train(model)
    sync()


def test_a_python_value_that_keeps_changing_is_not_compiled_for_ever():
    def counting():
        count = [0]

        def middle(x):
            count[0] += 1
            return x * (1 + count[0] / 8)

        return middle

    from torch._dynamo.utils import counters

    before = counters["stats"]["unique_graphs"]
    outcome, caught, _ = train_captured(counting(), steps=40)
    torch.testing.assert_close(outcome[0], train(model_around(counting()), 40)[0])
    assert caught and all("keeps changing" in str(x.message) for x in caught)
    assert counters["stats"]["unique_graphs"] - before <= 20  # Five for each of three frames.


def test_a_mistake_in_the_shapes_is_the_users_own_error_and_spoils_nothing():
    from torch_xla.debug import metrics

    model = xla_optim.capture(model_around(torch.sin))
    with warnings.catch_warnings(), pytest.raises(RuntimeError) as raised:
        warnings.simplefilter("ignore")
        # torch itself refuses this one. With a wrong width, torch_xla 2.5 and 2.7 would abort.
        model(torch.ones(()).to("xla"))
    assert type(raised.value) is RuntimeError and "xla_optim" not in str(raised.value)
    metrics.clear_counters()
    train(model)
    # Before 2.7, Dynamo never comes back to code that it has once left to Python.
    assert metrics.counter_value("CapturedNode") == (6 if config.torch_release() > (2, 6) else None)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"function": 3}, TypeError),
        ({"function": nn.Linear}, TypeError),
        ({"function": nn.ReLU(), "strict": "false"}, TypeError),
        ({"function": torch.compile(nn.ReLU(), backend="eager")}, ValueError),
    ],
)
def test_bad_arguments(arguments, error):
    with pytest.raises(error, match=r"capture|strict"):
        xla_optim.capture(**arguments)
