"""`xla-optim run --capture` on scripts that know nothing of us, against `run` without the flag."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from support.training import QUICK_COMPILE

pytestmark = pytest.mark.xla

JOB = Path(__file__).parent / "jobs" / "unchanged_models.py"
OFFLINE = ["-m", "support.offline", JOB]
# Otherwise XLA may skip a rounding to bfloat16 in one of the two programs.
EXACT = {"XLA_FLAGS": f"--xla_allow_excess_precision=false {QUICK_COMPILE['XLA_FLAGS']}"}
BATCHES = 6


def run(folder, *words, **env):
    done = subprocess.run(
        [sys.executable, "-m", "xla_optim", "run", *map(str, words)],
        capture_output=True,
        text=True,
        cwd=folder,
        env=os.environ | EXACT | env,
        timeout=600,
    )
    assert done.returncode == 0, f"{done.stdout}\n{done.stderr[-6000:]}"
    ours = [x.partition("xla-optim: ")[2] for x in done.stderr.splitlines()]
    return SimpleNamespace(
        stdout=done.stdout,
        lines=[x for x in ours if x and not x.startswith("using ")],
        results={path.stem: torch.load(path) for path in folder.glob("*.pt")},
    )


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_trained_alike(actual, expected):
    assert_equal(actual["weights"], expected["weights"])
    assert not any(torch.equal(actual["weights"][name], x) for name, x in actual["start"].items())


# One test, because each of pytest's workers would otherwise run the jobs again.
def test_the_flag_captures_each_trained_model_and_changes_no_result(tmp_path_factory):
    usual = run(tmp_path_factory.mktemp("usual"), *OFFLINE, "frameworks")
    captured = run(tmp_path_factory.mktemp("captured"), "--capture", *OFFLINE, "frameworks")
    # torch_xla.launch needs the job to be the main module.
    launched = run(tmp_path_factory.mktemp("launched"), JOB, "launch", XLA_OPTIM_CAPTURE="1")

    for name in ("plain", "compiled", "accelerate", "lightning", "trainer"):
        assert_trained_alike(captured.results[name], usual.results[name])
    check_what_is_captured(captured, usual)
    check_the_trainer(captured.results["trainer"], usual.results["trainer"])
    check_the_worker(launched, usual.results["plain"])


def check_what_is_captured(captured, usual):
    assert usual.lines == []
    assert not any(job["nodes"] for job in usual.results.values())
    assert captured.lines == [
        "capturing Plain",
        "leaving Compiled to the script, which compiles or captures it",
        "capturing Accelerated",
        "capturing Lit",
        "capturing GPT2LMHeadModel",
        "capturing GPT2LMHeadModel",  # The model that resumes.
    ]
    # One node for each forward pass and each backward pass, and none for validation.
    for name in ("plain", "accelerate", "lightning"):
        assert captured.results[name]["nodes"] == 2 * BATCHES, name
    assert captured.results["compiled"]["nodes"] == 0
    assert captured.results["compiled"]["graphs"] == usual.results["compiled"]["graphs"] == 1


def check_the_trainer(actual, expected):
    assert "torch.bfloat16" in actual["dtypes"] and actual["is checkpointing"]
    assert len(actual["evaluations"]) == 3 and actual["generated"].shape == (1, 5)
    # With dropout, a resumed run differs from an unbroken one, under plain `python` too.
    for key in ("resumed", "evaluations", "generated"):
        assert_equal(actual[key], expected[key])
    # Four steps, and two more after resuming.
    assert len(actual["nodes of steps"]) == 6 and all(actual["nodes of steps"])
    assert actual["nodes of inference"] == 0


def check_the_worker(launched, expected):
    worker = launched.results["worker"]
    assert worker["parent"] == int(launched.stdout)
    assert launched.lines == ["capturing Launched"]
    assert worker["nodes"] == 2 * BATCHES
    assert_trained_alike(worker, expected)
