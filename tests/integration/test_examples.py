import re
import runpy
from pathlib import Path

import pytest
import torch

from support import cases
from support.training import QUICK_COMPILE, assert_same, make_params, run_python, train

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
