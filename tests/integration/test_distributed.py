"""Jobs that need a process, or several, of their own. Each script asserts as it goes."""

from pathlib import Path

import pytest

from support.training import QUICK_COMPILE, run_python

JOBS = Path(__file__).parent / "jobs"


@pytest.mark.xla
@pytest.mark.parametrize("job", ["training", "checkpoints", "sharded_state"])
def test_spmd(job, tmp_path):
    env = {"CPU_NUM_DEVICES": "4"} | QUICK_COMPILE
    output = run_python("-m", "support.offline", JOBS / "spmd.py", job, tmp_path, env=env)
    assert "passed" in output


@pytest.mark.xla
def test_launch_zero_and_fsdp():
    assert "passed" in run_python("-m", "support.offline", JOBS / "replicas.py")


@pytest.mark.once
def test_ddp_and_fsdp2_on_two_gloo_ranks(tmp_path):
    assert run_python(JOBS / "gloo.py", tmp_path / "store").count("passed") == 2


@pytest.mark.xla
def test_soak():
    assert "passed" in run_python(JOBS / "soak.py")


@pytest.mark.xla
@pytest.mark.parametrize(
    ("job", "env"),
    [("soak", {"XLA_COMPILATION_CACHE_SIZE": "8"}), ("spmd", {"CPU_NUM_DEVICES": "4"})],
)
def test_replays(job, env):
    assert "passed" in run_python(JOBS / "replay.py", job, env=env | QUICK_COMPILE)
