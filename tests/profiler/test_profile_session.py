"""How a run is divided into steps and phases, and that profiling leaves no trace."""

import subprocess
import sys
import threading

import pytest
import torch
from profiled_training import Descent, Training, hook_state, of_kind, source, sync

from xla_optim.tools.profiler import ledger, profile, recorder
from xla_optim.tools.profiler.perfetto import render_trace
from xla_optim.tools.profiler.sites import Site


def phases_of(report, number):
    return [span.name for span in report._spans if span.step == number]


@pytest.mark.xla
def test_steps_are_counted_and_probed_ones_are_not_timed():
    training = Training.uncompiled()
    with profile() as report:
        training.run(7)
    assert [step.number for step in report.steps if step.warmup] == [1, 2]
    assert [step.number for step in report.steps if step.probed] == [1, 2, 6]
    assert [step.executions for step in report.steps] == [1] * 7
    assert report.steps[0].compiles == 1 and report.steps[0].compile_ms > 0
    assert phases_of(report, 3) == [
        "forward",
        "backward",
        "forward",
        "optimizer",
        "forward",
        "sync",
    ]
    low, high = sorted(report.steps[index].optimizer_ms for index in (2, 3, 4, 6))[1:3]
    assert report.median_ms["optimizer"] == (low + high) / 2
    assert 0 < report.optimizer_share < 1
    assert report.findings == [] and report.notes == []


@pytest.mark.xla
def test_profiling_changes_neither_graphs_nor_results():
    plain, profiled = (Training(torch.optim.Adam, tensors=2) for _ in range(2))
    plain.run(7)
    with profile() as report:
        profiled.run(7)
    assert report.warmup.compiles == report.steady.compiles == 0
    assert torch.equal(plain.params[1].cpu(), profiled.params[1].cpu())


@pytest.mark.xla
@pytest.mark.parametrize("failing_step", [2, 4])
def test_exception_in_step_keeps_the_report_and_removes_all_hooks(failing_step):
    def fail(param, step):
        if step == failing_step:
            param.add_(torch.ones(7, 7, device="xla"))

    training = Training(extra=fail)
    before = hook_state()
    with pytest.raises(RuntimeError), profile() as report:
        training.run(5)
    assert hook_state() == before
    assert len(report.steps) == failing_step - 1


@pytest.mark.xla
def test_training_may_go_on_after_a_failed_step():
    training = Training(extra=lambda param, step: 1 / (step - 3))
    with profile() as report:
        training.run(2)
        with pytest.raises(ZeroDivisionError):
            training.run(1)
        sync()
        training.run(2, lambda loss, step: loss * bool(loss))
    assert len(report.steps) == 5
    assert "inside" not in of_kind(report, "sync")[0].message


@pytest.mark.xla
def test_closure_is_not_the_optimizers_time():
    training = Training()
    with profile() as report:
        for _ in range(4):
            training.optimizer.step(lambda: training.backward(lambda loss, _: loss * bool(loss)))
            sync()
    assert phases_of(report, 3)[1:6] == ["optimizer", "forward", "backward", "forward", "optimizer"]
    assert {op.name for op in report.ops}.isdisjoint({"sum", "backward"})
    assert "inside" not in of_kind(report, "sync")[0].message


@pytest.mark.xla
def test_optimizers_that_take_turns_each_get_a_warmup():
    first, second = Training.uncompiled(), Training.uncompiled()
    with profile(warmup=1) as report:
        for _ in range(3):
            first.run(1)
            second.run(1)
    assert (report.warmup.steps, report.steady.steps, report.findings) == (2, 4, [])


@pytest.mark.xla
def test_accumulation_and_wrapped_optimizers_make_one_step():
    class Wrapper(Descent):
        def step(self):
            training.optimizer.step()

    training = Training()
    wrapper = Wrapper(training.params)
    with profile() as report:
        for _ in range(4):
            training.backward()
            sync()
            training.backward()
            wrapper.step()
            sync()
    assert [step.executions for step in report.steps] == [2] * 4


@pytest.mark.xla
def test_programs_own_modes_and_cleared_metrics_are_respected():
    import torch_xla.debug.metrics as metrics

    training = Training()
    before = hook_state()
    with profile() as report:
        for _ in range(7):
            with torch.device("cpu"), torch.overrides.BaseTorchFunctionMode():
                training.run(1)
            metrics.clear_all()
            training.params[0].detach().cpu()
            training.params[0].detach().cpu()
    assert hook_state() == before
    assert len(report.steps) == 7 and min(step.host_reads for step in report.steps) >= 0
    assert "After the last whole step, and not counted above: 2 host reads." in report.notes


@pytest.mark.xla
def test_default_device_is_not_taken_for_a_meta_reference():
    training = Training()
    before = hook_state()
    torch.set_default_device("cpu")
    try:
        with profile() as report:
            training.run(5)
            torch.set_default_device(None)
            training.run(2)
    finally:
        torch.set_default_device(None)
        # torch 2.9 leaves a None there, on which its own get_default_device() fails.
        del torch._GLOBAL_DEVICE_CONTEXT.device_context
    assert hook_state() == before
    assert report.ops and not any(op.meta_ms for op in report.ops)


@pytest.mark.xla
def test_compiled_model_is_not_traced_again():
    from torch._dynamo.utils import counters

    training = Training()
    squash = torch.compile(lambda loss: loss.to(torch.float32).tanh(), backend="openxla")
    graphs = counters["stats"]["unique_graphs"]
    with profile() as report:
        training.run(7, lambda loss, step: squash(loss))
    assert counters["stats"]["unique_graphs"] == graphs + 1
    assert len(report.steps) == 7 and report.ops and report.findings == []
    assert "torch.compile is in use" in report.notes[0]


@pytest.mark.xla
def test_read_at_a_graph_break_gets_its_line():
    @torch.compile(backend="eager")
    def squash(loss):
        return loss if loss.item() else loss.tanh()

    with profile() as report:
        Training().run(4, lambda loss, step: squash(loss))
    [finding] = of_kind(report, "sync")
    assert (finding.count, finding.origin) == (2, None)
    # torch 2.5 gives the code it rewrites the first line of the function.
    assert "loss.item()" in source(finding) or source(finding).startswith("@torch.compile")


@pytest.mark.xla
def test_long_run_keeps_few_steps_and_all_counts(monkeypatch):
    monkeypatch.setattr(recorder, "KEPT_STEPS", 10)
    monkeypatch.setattr(recorder, "_KEPT_SPANS", 50)
    with profile() as report:
        Training().run(60, lambda loss, step: loss * bool(loss))
    assert [step.number for step in report.steps] == [1, 2, *range(51, 61)]
    [finding] = report.findings
    assert finding.count == report.steady.host_reads == 58 and len(finding.steps) == 20
    assert len(render_trace([report])["traceEvents"]) < 120


def test_endless_new_lines_are_merged_and_still_counted():
    book = ledger.Ledger()
    for step in range(1, 2001):
        book.located[ledger.Transfer("sync", ".item()", None, Site("generated.py", step))] += 1
        book.close_step(step, warmup=False)
    tallies = book.tallies(warmup=False)
    assert book.overflowed and len(tallies) == 501
    assert sum(tally.count for tally in tallies.values()) == 2000


def test_steps_on_another_thread_are_noted():
    thread = threading.Thread(target=Training(device="cpu").run, args=(2,))
    with pytest.warns(RuntimeWarning, match="No optimizer step"), profile() as report:
        thread.start()
        thread.join()
    assert report.steps == [] and "Other threads" in report.notes[1]


def test_run_without_xla_warns():
    with pytest.warns(RuntimeWarning, match="Nothing ran on an XLA device"), profile() as report:
        Training(torch.optim.Adam, device="cpu").run(3)
    assert len(report.steps) == 3 and report.findings == []


def test_report_cannot_be_read_early_and_profiles_do_not_nest():
    before = hook_state()
    with pytest.warns(RuntimeWarning), profile() as report:
        with pytest.raises(AttributeError, match="only after the profile"):
            _ = report.findings
        with pytest.raises(RuntimeError, match="do not nest"), profile():
            pass
    assert hook_state() == before


@pytest.mark.parametrize(("warmup", "error"), [(-1, ValueError), (1.5, TypeError)])
def test_bad_warmup(warmup, error):
    with pytest.raises(error, match="warmup must be"), profile(warmup=warmup):
        pass


def test_torch_xla_is_not_imported_before_the_script(tmp_path):
    (tmp_path / "check.py").write_text("import sys; print('torch_xla' in sys.modules)")
    command = [sys.executable, "-m", "xla_optim", "profile", tmp_path / "check.py"]
    assert subprocess.check_output(command, text=True).startswith("False\n")
