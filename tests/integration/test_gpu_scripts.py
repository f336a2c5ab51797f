"""Scripts that were written for GPUs run unchanged under `xla-optim run`."""

import json
from pathlib import Path

import pytest

from support.training import QUICK_COMPILE, run_python

pytestmark = pytest.mark.xla

JOB = ["-m", "support.offline", Path(__file__).parent / "jobs" / "gpu_scripts.py"]


def results(folder, flags, *names):
    output = run_python(
        "-m", "xla_optim", "run", *flags, *JOB, *names, env=QUICK_COMPILE, cwd=folder
    )
    lines = [json.loads(x[7:]) for x in output.splitlines() if x.startswith("result ")]
    return {key: value for line in lines for key, value in line.items()}


# One test, because each of pytest's workers would otherwise run the jobs again.
def test_checkpointing_and_8_bit_optimizers_work_with_and_without_capture(tmp_path):
    others = ("trainers_names", "cached_ranking", "accelerate_state")
    usual = results(tmp_path, [], "diffusion", "sft", *others)
    captured = results(tmp_path, ["--capture"], "diffusion", "sft", "dpo")

    for name in ("sft", "diffusion"):
        losses = usual[name]["losses"]
        assert (
            captured[name]["losses"] == pytest.approx(losses, rel=1e-3) and losses[-1] < losses[0]
        )
        assert captured[name]["coded"] == usual[name]["coded"] != []
    assert usual["sft"]["is checkpointing"]
    assert "lm_head.weight" in usual["sft"]["coded"]
    assert not any("embed" in name or "norm" in name for name in usual["sft"]["coded"])
    # The frozen encoders are captured too.
    assert captured["diffusion"]["traced"] < usual["diffusion"]["traced"] / 10
    assert captured["warnings of diffusion"] == []
    assert len(captured["warnings of sft"]) <= 1 and len(captured["warnings of dpo"]) <= 1
    assert captured["dpo"][-1] < captured["dpo"][0]

    assert list(usual["trainers_names"].values()) == [5, 0, 6, 0]
    first_pass, second_pass = usual["cached_ranking"]
    assert first_pass == second_pass and 0 in first_pass and any(first_pass)
    saved, later, resumed = usual["accelerate_state"]
    assert saved != later == resumed


def test_the_profiler_explains_an_sft_job(tmp_path):
    profile = ["-m", "xla_optim", "profile", "--json", "--swap"]
    output = run_python(*profile, *JOB, "sft_with_three_lengths", env=QUICK_COMPILE, cwd=tmp_path)
    [report] = json.loads(output)["reports"]
    compiles = [x for x in report["findings"] if x["kind"] == "recompile"]
    by_step = {step: x for x in compiles for step in x["steps"]}
    assert all("Pad inputs" in by_step[step]["remedy"] for step in (4, 6)), compiles
    assert "logging_steps" in by_step[9]["remedy"], compiles
    metric = [x for x in report["findings"] if "if tensor:" in x["message"]]
    assert metric and all("A library makes this read" in x["remedy"] for x in metric)
    assert not any("torch.where" in x["remedy"] for x in report["findings"]), report["findings"]


MIXED_ATTENTION = """
import torch, torch_xla
from torch.nn.functional import scaled_dot_product_attention as attend

torch.manual_seed(0)
query, key, value = (torch.randn(1, 2, 4, 8).to("xla").requires_grad_() for _ in range(3))
with torch.autocast("xla", dtype=torch.bfloat16):
    mixed = attend(query, key, value.bfloat16(), is_causal=True)
expected = attend(*(x.detach().cpu() for x in (query, key, value)), is_causal=True)
torch.testing.assert_close(mixed.float().cpu(), expected, rtol=0, atol=0.03)
mixed.sum().backward()
print(mixed.dtype, query.grad.dtype)
"""


def test_attention_takes_mixed_dtypes_under_autocast(tmp_path):
    (tmp_path / "train.py").write_text(MIXED_ATTENTION)
    output = run_python("-m", "xla_optim", "run", tmp_path / "train.py")
    assert output.split() == ["torch.bfloat16", "torch.float32"]
