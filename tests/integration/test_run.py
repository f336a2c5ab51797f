"""`xla-optim run` on scripts that know nothing of us."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.training import QUICK_COMPILE, run_python, torchrun_on_loopback

UNCHANGED = Path(__file__).parent / "jobs" / "unchanged.py"
RUN = ["-m", "xla_optim", "run"]
NO_SHIM = {"TORCH_DISABLE_FUNCTIONALIZATION_META_REF": "0"}


@pytest.mark.xla
@pytest.mark.parametrize(
    ("command", "classes"),
    [
        (
            ["-m", "support.offline", UNCHANGED, "frameworks"],
            ["AdamW", "TransformersAdafactor", "RMSprop"],
        ),
        ([UNCHANGED, "launch"], ["NAdam"]),
    ],
    ids=["trainer and lightning", "launch"],
)
def test_the_losses_are_the_same_on_our_classes(command, classes, tmp_path):
    def results(*prefix):
        lines = run_python(*prefix, *command, env=QUICK_COMPILE, cwd=tmp_path).splitlines()
        return [json.loads(x.removeprefix("result")) for x in lines if x.startswith("result")]

    for name, (kinds, losses), (own, expected) in zip(
        classes, results(*RUN), results(), strict=True
    ):
        assert kinds[0] == f"xla_optim.swap.{name}" and own[0] in kinds
        assert "xla_optim" not in str(own)
        assert len(losses) == 5 and losses == pytest.approx(expected, rel=2e-4)


SCRIPT = """\
import os, signal, sys
assert "torch" not in sys.modules and "startup" not in str(sys.path)
import sitecustomize, torch
optimizer = torch.optim.SGD([torch.ones(1)])
torch.optim.SGD([torch.ones(1)])
print(sys.argv, __name__, input(), sitecustomize.OWN, type(optimizer).__module__, flush=True)
{ending}
"""


@pytest.mark.parametrize(
    ("target", "ending", "code"),
    [
        (["train.py"], "sys.exit(7)", 7),
        (["-m", "train"], "signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM),
    ],
)
def test_arguments_streams_signals_and_the_exit_code_are_the_scripts(
    target, ending, code, tmp_path
):
    (tmp_path / "train.py").write_text(SCRIPT.format(ending=ending))
    (tmp_path / "sitecustomize.py").write_text("OWN = 'kept'")
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(tmp_path)])
    done = subprocess.run(
        [sys.executable, *RUN, *target, "--help", "-m", "a b"],
        input="typed",
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env=os.environ | NO_SHIM | {"PYTHONPATH": path},
    )
    assert done.stdout.endswith(
        "train.py', '--help', '-m', 'a b'] __main__ typed kept xla_optim.swap\n"
    )
    assert done.stderr == "xla-optim: using xla_optim.SGD in place of torch.optim.SGD\n"
    assert done.returncode == code


def test_under_torchrun(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import torch; print(type(torch.optim.Adam([torch.ones(1)])).__module__)")
    assert run_python(*torchrun_on_loopback(), *RUN, script, env=NO_SHIM) == "xla_optim.swap\n"


@pytest.mark.xla
def test_transformers_may_be_what_imports_torch(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "from transformers.optimization import Adafactor, torch\n"
        "print(type(Adafactor([torch.ones(1)])).__name__)"
    )
    assert run_python(*RUN, script, env=NO_SHIM) == "TransformersAdafactor\n"
