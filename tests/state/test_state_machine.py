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


class Captured(machine.Machine):
    """Our optimizer steps inside `xla_optim.capture`."""

    def take_step(self, optimizer):
        if getattr(self, "captured_for", None) is not optimizer:
            self.captured_for, self.captured = (
                optimizer,
                xla_optim.capture(lambda: optimizer.step()),
            )
        self.captured()

    def train(self, *, synced=True):
        for _ in range(2):  # The second call is warm.
            super().train(synced=synced)


@pytest.mark.xla
@pytest.mark.filterwarnings("error:xla_optim.capture")
def test_with_captured_steps():
    machine.run("xla", machine.cases_for("xla")[0], seed=0, examples=2, rules=6, machine=Captured)
