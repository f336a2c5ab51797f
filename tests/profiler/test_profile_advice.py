"""The profiler's advice is right, and is given once."""

import contextlib
import io
import json
import re
import shutil
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from profiled_training import Training, of_kind, source, sync

import xla_optim
from xla_optim.capturing import obstacles
from xla_optim.tools.profiler import meta_timer, probe, profile, recorder, remedies
from xla_optim.tools.profiler.page import render_page
from xla_optim.tools.profiler.text import render_text

from support.training import run_python

pytestmark = pytest.mark.xla


def test_a_replacement_is_named_only_for_an_equivalent_class():
    import timm.optim
    import transformers

    assert "Use xla_optim.TransformersAdafactor," in remedies.for_optimizer(transformers.Adafactor)
    assert "Use xla_optim.Adafactor," in remedies.for_optimizer(torch.optim.Adafactor)
    for kind in (timm.optim.Lamb, timm.optim.Adafactor, type("Adam", (torch.optim.Adam,), {})):
        assert "Use xla_optim." not in remedies.for_optimizer(kind)


def test_our_small_programs_are_no_recompile():
    training = Training.uncompiled(xla_optim.AdamW, tensors=3, ema_decay=0.9)
    optimizer = training.optimizer
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)
    with profile() as report:
        for step in range(8):
            training.run(1)
            schedule.step()
            if step == 3:
                torch.save(optimizer.state_dict(), io.BytesIO())
            if step == 4:
                optimizer.state[training.params[1]]["exp_avg"].cpu()
            if step == 5:
                with optimizer.averaged():
                    pass
    assert report.steady.compiles >= 2
    assert of_kind(report, "recompile") == []


@pytest.mark.parametrize("shim", [False, True])
def test_an_average_that_is_traced_in_place(shim):
    import timm.utils

    training = Training(xla_optim.SGD, tensors=30)
    model = torch.nn.ParameterList(training.params)
    average = timm.utils.ModelEmaV3(model, foreach=False)
    with profile() as report, xla_optim.skip_meta_reference(shim):
        for _ in range(7):
            training.backward()
            training.optimizer.step()
            average.update(model)
            sync()
    found = of_kind(report, "tracing")
    assert [source(finding) for finding in found] == ["average.update(model)"] * (not shim)
    assert all("ema_decay" in x.remedy and "META_REF" in x.remedy for x in found)


@pytest.mark.parametrize("cleared", [False, True])
def test_gradients_that_are_alive_at_the_sync(cleared):
    training = Training(xla_optim.SGD, shape=(512, 512))
    with profile() as report:
        for _ in range(3):
            training.backward()
            training.optimizer.step()
            if cleared:
                training.optimizer.zero_grad()
            sync()
    assert report.findings == []
    assert ("1.0 MB of gradients are alive" in str(report)) != cleared


def deep(value):
    for _ in range(150):
        value = value.sin()
    return value


class Clock:
    """Time that passes only as ops are traced, or on request, whatever else the machine does."""

    def __init__(self):
        self.slept = 0.0

    def sleep(self, seconds):
        self.slept += seconds

    def perf_counter(self):
        from torch_xla.debug import metrics

        ops = (metrics.counter_value(x) for x in metrics.counter_names() if x.startswith("xla::"))
        self.slept += 1e-7
        return self.slept + 3e-5 * sum(ops)


CLOCK = Clock()


def profile_of(kind, model=deep, wrap=lambda function: function, read=False, steps=9, **options):
    training = Training(kind, **options)

    @wrap
    def step(inputs):
        loss = model(sum(training.params) * inputs).sum()
        loss.backward()
        training.optimizer.step()
        training.optimizer.zero_grad()
        return loss.detach()

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(recorder, "time", CLOCK))
        for module in (meta_timer, probe):  # No single op is slow.
            stack.enter_context(mock.patch.object(module, "time", mock.Mock(perf_counter=float)))
        report = stack.enter_context(profile())
        for _ in range(steps):
            loss = step(training.sample())
            if read:
                loss.item()
            sync()
    return report


@pytest.mark.parametrize("read", [False, True])
@pytest.mark.parametrize("kind", [xla_optim.Adam, torch.optim.SGD])
def test_a_step_that_would_gain_from_capture(kind, read):
    report = profile_of(kind, read=read)
    [advice] = [x for x in report.advice if x.kind == "capture"]
    assert "`xla-optim run --capture " in advice.remedy and "capture(model)" in advice.remedy
    assert re.search(r"pays after about [\d,]+ steps", advice.remedy)
    assert len(of_kind(report, "sync")) == read
    assert report.steady.captured_nodes == 0 and report.steady.traced_ops > 7 * 300
    assert "Nothing is captured" in str(report) and report.uncaptured == []


def test_a_captured_step_is_counted_and_not_told_to_capture():
    report = profile_of(xla_optim.Adam, wrap=xla_optim.capture)
    assert report.advice == [] and report.findings == [] and report.top_finding is None
    assert report.steady.captured_nodes == 7 * 2 and 0 < report.steady.traced_ops < 7 * 100
    assert "A step replays 2 captured nodes, and still traces" in str(report)


def test_slow_loading_is_not_put_down_to_tracing():
    report = profile_of(xla_optim.Adam, lambda value: CLOCK.sleep(0.1) or value)
    assert report.advice == []


def test_what_capture_leaves_out_is_listed_with_its_line_and_cause():
    def model(value):
        if value.square().sum() > 0:
            value = value.cos()
        return value

    with pytest.warns(RuntimeWarning, match="on every call"):
        report = profile_of(xla_optim.Adam, model, xla_optim.capture)
    [part] = [x for x in report.uncaptured if "before this profile" not in x.message]
    assert source(part) == "if value.square().sum() > 0:"
    assert "needs the value of a tensor" in part.message and "torch.where" in part.remedy
    assert "Not captured:" in str(report) and part.message in render_page([report], "train.py")
    assert part.line in [x["line"] for x in report.to_dict()["uncaptured"]]
    assert profile_of(xla_optim.Adam, torch.sin).uncaptured == []


@pytest.mark.parametrize(("savings", "first"), [((9.0, 1.0), "[sync]"), ((1.0, 9.0), "[capture]")])
def test_what_saves_most_is_shown_first(savings, first):
    report = profile_of(xla_optim.Adam, read=True)
    report.findings = [replace(report.findings[0], saving_ms=savings[0])]
    report.advice = [replace(report.advice[0], saving_ms=savings[1])]
    shown = re.findall(r"\[\w+\]", render_text(report))
    assert shown[0] == first == f"[{report.top_finding.kind}]" and len(shown) == 2


def test_a_cost_of_every_step_goes_before_a_compile_that_happened_once():
    training = Training.uncompiled(torch.optim.Adam)
    with profile() as report:
        training.run(8, lambda loss, step: loss.tanh() if step >= 4 else loss)
    assert [finding.kind for finding in report.findings] == ["tracing", "recompile"]


def test_reads_that_are_joined_count_each_step_once():
    report = profile_of(torch.optim.ASGD, torch.sin, steps=30)
    [finding] = of_kind(report, "sync")
    assert finding.count > 28 and " in steps 3-30," in finding.message


def test_a_syncfree_optimizer_is_told_to_run():
    from torch_xla.amp import syncfree

    report = profile_of(syncfree.AdamW, torch.sin, tensors=10)
    [advice] = [x for x in report.findings + report.advice if "Use xla_optim.AdamW," in x.remedy]
    assert "`xla-optim run " in advice.remedy and "Rule" not in str(report)


def test_under_run_an_optimizer_that_was_kept_is_not_told_to_run(monkeypatch):
    monkeypatch.setattr("xla_optim.swap.constructors.is_active", lambda: True)
    assert "xla-optim run" not in remedies.for_optimizer(torch.optim.Adam)


@pytest.mark.parametrize("shim", [False, True])
def test_a_shim_that_is_on_is_not_advised(shim):
    library = torch.library.Library("profiler_shim_test", "DEF")
    library.define("slow_(Tensor(a!) tensor) -> Tensor(a!)")
    library.impl("slow_", lambda x: time.sleep(0.05) or x, "CompositeImplicitAutograd")
    slow = torch.ops.profiler_shim_test.slow_
    training = Training(extra=lambda param, step: slow(param))

    def change(loss, step):
        slow(loss.detach())

    with profile() as report, xla_optim.skip_meta_reference(shim):
        training.run(3, change)
    library._destroy()
    assert ["META_REF" in x.remedy for x in of_kind(report, "tracing")] == [not shim] * 2


def test_the_trainer_gets_remedies_that_its_user_can_apply(tmp_path):
    """In a process of its own, since accelerate keeps state for the whole process."""
    shutil.copy(Path(__file__).with_name("trainer_job.py"), tmp_path / "train.py")
    program = "train.py adamw_torch_xla 1 7"
    output = run_python("-m", "xla_optim", "profile", "--json", *program.split(), cwd=tmp_path)
    [report] = json.loads(output)["reports"]

    def remedy(words):
        [finding] = [x for x in report["findings"] + report["advice"] if words in x["message"]]
        return finding["remedy"]

    assert [x["kind"] for x in report["findings"]].count("sync") == 2
    assert "logging_steps" in remedy("(the Trainer's logging)")
    assert f"`xla-optim run --capture {program}`" in remedy("attention mask")
    assert f"`xla-optim run {program}`" in remedy("gradient clipping")
    assert f"`xla-optim run {program}`" in remedy("of the optimizer's ops")
    for text in (x["remedy"] for x in report["findings"] + report["advice"]):
        assert not re.search("torch.where|Rule|Save less", text) and text.count(". ") <= 1


@pytest.mark.parametrize(
    ("caller", "remedy"), [("script", "clips already"), ("transformers.trainer", "The Trainer")]
)
def test_an_option_that_is_set_is_not_advised(caller, remedy):
    training = Training(xla_optim.AdamW, max_grad_norm=1.0)
    measure = eval(
        "lambda x: clip(x, 1e9)", {"__name__": caller, "clip": torch.nn.utils.clip_grad_norm_}
    )
    with profile() as report:
        for _ in range(3):
            training.backward()
            measure(training.params)
            training.optimizer.step()
            sync()
    [finding] = report.findings
    assert remedy in finding.remedy and "Pass max_grad_norm" not in finding.remedy


def test_one_cause_with_one_remedy_is_shown_once():
    with profile() as report:
        Training.uncompiled(torch.optim.Rprop).run(3)
    assert {"recompile", "fallback"} <= {finding.kind for finding in report.findings}
    assert len(of_kind(report, "fallback")) == 1
    assert str(report).count("Remedy: Use xla_optim.Rprop") == 1 and "1 finding:" in str(report)


@pytest.mark.parametrize("kind", [torch.optim.SGD, xla_optim.AdamW])
def test_slices_that_move_are_blamed_and_not_the_schedule(kind):
    training = Training.uncompiled(kind, lr=0.01)

    def cutmix(loss, step):
        training.optimizer.param_groups[0]["lr"] *= 0.9
        mixed = training.sample()
        mixed[step : 2 * step + 7] = 0
        return loss * mixed.sum()

    with profile() as report:
        training.run(24, cutmix)  # More steps than can be probed.
    found = of_kind(report, "recompile")
    assert sum(x.count for x in found) == 22
    assert all("bounds of a slice" in x.remedy and "lr" not in x.message for x in found), found


def test_a_frozen_model_that_is_still_traced_is_named():
    obstacles.reported.clear()  # As in a process of its own.

    def network(name):
        layers = [torch.nn.Linear(4, 4) for _ in range(20)]
        return type(name, (torch.nn.Sequential,), {})(*layers).to("xla")

    encoder, model = network("Encoder").requires_grad_(False), xla_optim.capture(network("Trained"))
    optimizer = xla_optim.SGD(model.parameters())
    with profile() as report:
        for _ in range(4):
            model(encoder(torch.ones(2, 4).to("xla"))).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            sync()
    assert report.steady.captured_nodes == 4
    assert [x.message.partition(",")[0] for x in report.uncaptured] == ["Encoder is not captured"]
