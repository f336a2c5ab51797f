"""Random sequences of what users do between steps give the same results as with torch.optim."""

import pytest

import xla_optim

from support import machine

pytestmark = pytest.mark.filterwarnings("ignore:None of the")


@pytest.mark.parametrize(
    ("where", "case"),
    [(where, case) for where in machine.ON_CPU for case in machine.cases_for(where)],
    ids=str,
)
def test_on_cpu(where, case):
    machine.run(where, case, seed=0, examples=3)


@pytest.mark.xla
@pytest.mark.parametrize("case", machine.CASES, ids=str)
def test_on_xla(case):
    # Shortening a failure would compile for minutes. `python -m support.machine` does that.
    machine.run("xla", case, seed=0, examples=2, rules=10, shrink=False)


def step_with_a_model(optimizer, grads):
    """Makes the gradients again, from a forward and a backward pass, and then steps."""
    loss = sum([(param * grad).sum() for param, grad in grads])
    loss.backward()
    optimizer.step()


class Captured(machine.Machine):
    """Our optimizer steps inside `xla_optim.capture`, on gradients from a recorded pass."""

    recorded_steps = 0

    def take_step(self, optimizer):
        from torch_xla.debug import metrics

        grads = [(x, x.grad) for x in self.ours.params if x.grad is not None]
        if not grads:
            optimizer.step()
            return
        for param, _ in grads:
            param.grad = None
        before = metrics.counter_value("CapturedNode") or 0
        xla_optim.capture(step_with_a_model)(optimizer, grads)
        assert metrics.counter_value("CapturedNode") == before + 2
        Captured.recorded_steps += 1

    def train(self, *, synced=True):
        for _ in range(2):  # The second call is warm.
            super().train(synced=synced)


@pytest.mark.xla
@pytest.mark.filterwarnings("error:xla_optim.capture")
def test_with_captured_steps():
    machine.run("xla", machine.cases_for("xla")[0], seed=0, examples=2, rules=6, machine=Captured)
    assert Captured.recorded_steps
