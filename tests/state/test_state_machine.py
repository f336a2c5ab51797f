"""Random sequences of what users do between steps give the same results as with torch.optim."""

import pytest

from support import machine

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("ignore:None of the")]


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
