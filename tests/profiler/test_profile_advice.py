"""The profiler's advice is right, and is given once."""

import io
import time

import pytest
import torch
from profiled_training import Training, of_kind, source, sync

import xla_optim
from xla_optim.profiler import profile, remedies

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


def test_a_step_that_would_gain_from_capture():
    def advice(kind, wrap):
        training = Training(kind)

        @wrap
        def step(inputs):
            time.sleep(0.05)  # In place of a large model.
            (training.params[0] * inputs).sum().backward()
            training.optimizer.step()
            training.optimizer.zero_grad()

        with profile() as report:
            for _ in range(7):
                step(training.sample())
                sync()
        return [finding.kind for finding in report.advice]

    assert advice(xla_optim.Adam, lambda function: function) == ["capture"]
    assert advice(xla_optim.Adam, xla_optim.capture) == []
    assert advice(torch.optim.SGD, lambda function: function) == []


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
