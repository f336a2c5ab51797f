import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import cases
from support.training import (
    QUICK_COMPILE,
    assert_same,
    make_params,
    run_python,
    torchrun_on_loopback,
    train,
)

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("command", "env"),
    [
        ("custom_rule.py", {}),
        pytest.param("plain_loop.py --steps 40", {}, marks=pytest.mark.xla),
        pytest.param("captured_step.py --steps 60", {}, marks=pytest.mark.xla),
        pytest.param(
            "spmd_transformer.py --steps 10 --layers 1",
            {"CPU_NUM_DEVICES": "4"},
            marks=pytest.mark.xla,
        ),
        pytest.param("muon_gpt.py --steps 25 --layers 1", {}, marks=pytest.mark.xla),
        pytest.param("finetune_trainer.py --tiny --steps 15", {}, marks=pytest.mark.xla),
    ],
    ids=lambda value: value.split(".")[0] if isinstance(value, str) else "",
)
def test_the_example_learns(command, env):
    assert_learns(*command.split(), env=env)


@pytest.mark.xla
def test_the_captured_fine_tuning_learns(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=384, n_embd=32, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)  # It needs no vocabulary file.
    assert_learns("finetune_captured.py", "--model", tmp_path, "--steps", 10, "--lr", 1e-2, env={})


def killed_and_resumed(command, folder, env):
    """The losses of a run that is killed after a save, and of the next, on another mesh."""
    arguments = [*command, folder, "--steps", 30, "--save-every", 10, "--layers", 1]
    env = env | QUICK_COMPILE | {"GLOO_SOCKET_IFNAME": "lo"}
    options = {"stdout": subprocess.PIPE, "text": True, "env": os.environ | env}
    with subprocess.Popen([sys.executable, *map(str, arguments)], **options) as process:
        first = ""
        for line in process.stdout:
            first += line
            if line.startswith("step 12:"):
                break
        process.terminate()  # torchrun passes this on to its workers, which die at once.
    assert process.returncode != 0
    second = run_python(*arguments, "--replicas", 2, env=env)
    return [dict(re.findall(r"step (\d+): loss (\S+)", output)) for output in (first, second)]


@pytest.mark.parametrize("kind", [pytest.param("fsdpv2", marks=pytest.mark.xla), "fsdp2"])
def test_pretraining_resumes_on_another_mesh(kind, tmp_path):
    pytest.importorskip("transformers")
    command, env = ["-m", "support.offline"], {"CPU_NUM_DEVICES": "4"}
    if kind == "fsdp2":
        command, env = [*torchrun_on_loopback(), "--nproc-per-node=2"], {}
    before, after = killed_and_resumed([*command, EXAMPLES / f"pretrain_{kind}.py"], tmp_path, env)
    assert list(after) == [str(step) for step in range(11, 31)]
    for step in ("11", "12"):  # The second follows an update from the restored state.
        assert float(after[step]) == pytest.approx(float(before[step]), rel=2e-3)
    assert float(after["30"]) < 0.7 * float(before["1"])


def assert_learns(script, *arguments, env):
    output = run_python(
        "-m", "support.offline", EXAMPLES / script, *arguments, env=env | QUICK_COMPILE
    )
    losses = [float(loss) for loss in re.findall(r"step \d+: loss (\S+)", output)]
    assert losses[-1] < 0.85 * losses[0]


def test_the_custom_rule_is_adabelief(device):
    kind = runpy.run_path(str(EXAMPLES / "custom_rule.py"))["AdaBelief"]
    ours = train(kind(make_params(cases.SHAPES, device), lr=0.1), 5)
    assert_same(ours, train(kind(make_params(cases.SHAPES), lr=0.1, foreach=False), 5))
    # After one step the mean is 0.1 g, so the surprise is 0.9 g.
    (param,) = train(kind(make_params([(4,)]), lr=0.09), 1).param_groups[0]["params"]
    torch.testing.assert_close(param, make_params([(4,)])[0] - 0.1 * param.grad.sign())
