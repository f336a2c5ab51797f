"""transformers, accelerate and Lightning on XLA, each against torch.optim on the same data."""

from pathlib import Path

import pytest

from support.training import QUICK_COMPILE, run_python


@pytest.mark.xla
@pytest.mark.parametrize("framework", ["trainer", "accelerate", "lightning"])
def test_framework(framework, tmp_path):
    job = Path(__file__).parent / "jobs" / "frameworks.py"
    assert "passed" in run_python(
        "-m", "support.offline", job, framework, cwd=tmp_path, env=QUICK_COMPILE
    )
