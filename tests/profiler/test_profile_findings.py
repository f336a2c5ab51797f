"""Each planted fault is named, with its line, its count and a remedy."""

import io
import time

import pytest
import torch
from profiled_training import Training, of_kind, source, sync

import xla_optim
from xla_optim.tools.profiler import profile

pytestmark = pytest.mark.xla


def profiled(training, steps, change_loss=None, **options):
    with profile(**options) as report:
        training.run(steps, change_loss)
    return report


def branch_on(loss):
    if loss:
        pass


def save_with_torch_xla(loss):
    import torch_xla.core.xla_model as xm

    xm.save(loss, io.BytesIO())


READS = {
    "loss.item()": lambda loss: loss.item(),
    "if loss:": branch_on,
    "float(loss)": lambda loss: float(loss),
    "int(loss)": lambda loss: int(loss),
    "{loss:.2f}": lambda loss: f"{loss:.2f}",
    "str(loss)": lambda loss: str(loss),
    "loss.tolist()": lambda loss: loss.tolist(),
    "loss.cpu()": lambda loss: loss.cpu(),
    'device="cpu"': lambda loss: loss.to(device="cpu"),
    "force=True": lambda loss: loss.numpy(force=True),
    "alpha=loss": lambda loss: torch.add(loss, loss, alpha=loss),
    "copy_(loss)": lambda loss: torch.zeros(()).copy_(loss),
    "FloatTensor": lambda loss: loss.type(torch.FloatTensor),
    "torch.save": lambda loss: torch.save(loss, io.BytesIO()),
    "xm.save": save_with_torch_xla,
}


@pytest.mark.parametrize("spelling", READS)
def test_host_read_however_spelled(spelling):
    def read(loss, step):
        READS[spelling](loss.detach())

    report = profiled(Training(), 5, read)
    [finding] = of_kind(report, "sync")
    assert (finding.file, finding.count, finding.steps) == (__file__, 3, (3, 4, 5))
    assert spelling in source(finding)
    assert [step.host_reads for step in report.steps] == [1] * 5
    assert report.steady.fallbacks == 0


def test_branch_on_a_tensor_points_to_where_and_max_grad_norm():
    [finding] = profiled(Training(), 4, lambda loss, step: branch_on(loss)).findings
    assert "if tensor:" in finding.message
    assert "where" in finding.remedy and "max_grad_norm" in finding.remedy


def test_reads_of_cpu_tensors_and_uploads_are_not_host_reads():
    def harmless(loss, step):
        return loss * torch.tensor(step + 0.5).to("xla") * torch.tensor(2.5).item()

    assert profiled(Training(), 5, harmless).findings == []


def test_rare_read_is_located_and_blamed_for_its_compile():
    def log(loss, step):
        if step == 4:
            loss.item()

    report = profiled(Training.uncompiled(), 5, log)
    assert [(f.kind, f.steps, source(f)) for f in report.findings] == [
        ("recompile", (4,), "loss.item()"),
        ("sync", (4,), "loss.item()"),
    ]


def test_reads_in_the_warmup_count_only_if_nothing_follows():
    def first_only(loss, step):
        if step == 1:
            loss.item()

    assert profiled(Training(), 4, first_only).findings == []
    short = profiled(Training(), 1, first_only)
    assert [source(finding) for finding in short.findings] == ["loss.item()"]
    assert "within the warm-up" in short.notes[0]


def test_fallback_op():
    def fall_back(loss, step):
        loss.detach().median()

    report = profiled(Training(), 7, fall_back)
    [finding] = report.findings
    assert (finding.kind, finding.count, source(finding)) == (
        "fallback",
        5,
        "loss.detach().median()",
    )
    assert "aten::median" in finding.message
    assert (report.steady.fallbacks, report.steady.host_reads) == (5, 0)


@pytest.mark.parametrize(("steps", "located"), [(7, False), (16, True)])
def test_periodic_fallback_is_located_once_its_period_is_known(steps, located):
    def fall_back(loss, step):
        if step % 5 == 0:
            loss.detach().median()

    [finding] = of_kind(profiled(Training(), steps, fall_back), "fallback")
    assert finding.count == steps // 5
    if located:
        assert source(finding) == "loss.detach().median()"
    else:
        assert finding.file is None and "no probed step showed the line" in finding.message


def test_read_in_a_backward_hook_is_put_on_the_backward_call():
    training = Training()
    training.params[0].register_hook(lambda grad: grad * (2.5 if grad.sum().item() else 0.5))
    [finding] = of_kind(profiled(training, 4), "sync")
    assert finding.count == 2 and ".backward()" in source(finding)


def test_changing_constant_is_told_from_numbers_that_may_change():
    def change(loss, step):
        loss = loss * (step + 0.25)
        return loss.abs().pow(step + 0.5)

    [finding] = profiled(Training.uncompiled(), 6, change).findings
    assert (finding.kind, finding.count, finding.steps) == ("recompile", 4, (3, 4, 5, 6))
    assert "pow got 2.5 in step 2, 4.5 in step 4" in finding.message
    assert "pow(step + 0.5)" in source(finding)


def test_changing_shape():
    def change(loss, step):
        return loss * torch.ones(step + 1).to("xla").sum()

    [finding] = profiled(Training.uncompiled(), 4, change).findings
    assert "shape (3) in step 2, (5) in step 4" in finding.message
    assert "torch.ones" in source(finding) and "Pad" in finding.remedy


def test_branch_that_turns_on_late():
    def change(loss, step):
        return loss.tanh() if step >= 4 else loss

    [finding] = profiled(Training.uncompiled(), 5, change).findings
    assert finding.steps == (4,) and "tanh" in finding.message and "tanh" in source(finding)


def test_one_off_compile_names_the_hyperparameter():
    training = Training.uncompiled()

    def schedule(loss, step):
        training.optimizer.param_groups[0]["lr"] = 0.0 if step == 4 else 0.125

    [finding] = profiled(training, 5, schedule).findings
    assert finding.steps == (4,) and "['lr'] went from 0.125 to 0" in finding.message


def test_missing_sync():
    training = Training.uncompiled()
    with profile() as report:
        for _ in range(4):
            training.backward()
            training.optimizer.step()
            training.params[0].sum().item()
    sync()
    [finding] = of_kind(report, "recompile")
    assert finding.steps == (3, 4) and "torch_xla.sync()" in finding.remedy


def test_slow_decomposition():
    def slow_double(tensor):
        time.sleep(0.05)
        return tensor * 2

    library = torch.library.Library("profiler_test", "DEF")
    library.define("slow_double(Tensor tensor) -> Tensor")
    library.impl("slow_double", slow_double, "CompositeImplicitAutograd")
    training = Training(extra=lambda param, step: torch.ops.profiler_test.slow_double(param))
    report = profiled(training, 3)
    library._destroy()

    [op] = [op for op in report.ops if op.name == "slow_double"]
    assert op.calls == 1 and op.total_ms >= op.meta_ms >= 50
    [finding] = report.findings
    assert finding.kind == "tracing" and "slow_double(param)" in source(finding)
    assert "skip_meta_reference" in finding.remedy and "ops.where" in finding.remedy


def test_clipping_points_to_max_grad_norm():
    training = Training()
    with profile() as report:
        for _ in range(3):
            training.backward()
            torch.nn.utils.clip_grad_norm_(training.params, 1.5)
            training.optimizer.step()
            sync()
    [finding] = of_kind(report, "tracing")
    assert "clip_grad_norm_" in source(finding) and "max_grad_norm" in finding.remedy
    assert "xla_optim.clip_grad_norm_" in finding.remedy and "xla-optim run" in finding.remedy


def test_torch_adam_is_slow_in_meta_references():
    report = profiled(Training(torch.optim.Adam, tensors=3), 7)
    ops = {op.name: op for op in report.ops}
    assert ops["lerp_"].calls == 3 and 0 < ops["lerp_"].meta_ms < ops["lerp_"].total_ms
    assert ops["sqrt"].meta_ms == 0
    assert [op.total_ms for op in report.ops] == sorted(op.total_ms for op in report.ops)[::-1]
    [finding] = report.findings
    assert finding.kind == "tracing" and finding.origin.startswith("torch/optim/adam.py:")
    assert source(finding) == "self.optimizer.step()"
    assert "xla_optim.Adam," in finding.remedy and "META_REF=1" in finding.remedy


@pytest.mark.parametrize(("name", "file"), [("ASGD", "asgd.py"), ("Adafactor", "_adafactor.py")])
def test_torch_optimizers_that_read_values_back(name, file):
    report = profiled(Training(getattr(torch.optim, name)), 4)
    reads = of_kind(report, "sync")
    assert sum(finding.count for finding in reads) == report.steady.host_reads >= 4
    for finding in reads:
        assert finding.origin.startswith(f"torch/optim/{file}:")
        assert f"Use xla_optim.{name}," in finding.remedy


def test_torch_rprop_falls_back_and_recompiles():
    report = profiled(Training.uncompiled(torch.optim.Rprop), 3)
    [recompile], fallbacks = of_kind(report, "recompile"), of_kind(report, "fallback")
    assert "depends on the data" in recompile.message
    assert sum(finding.count for finding in fallbacks) == report.steady.fallbacks > 0
    for finding in [recompile, *fallbacks]:
        assert "aten::nonzero" in finding.message and "xla_optim.Rprop" in finding.remedy
        assert finding.origin.startswith("torch/optim/rprop.py:")


OURS = (
    "Adam AdamW SGD Adamax NAdam RAdam Adagrad Adadelta RMSprop Rprop ASGD Adafactor Muon Lion LAMB"
)


@pytest.mark.parametrize("name", OURS.split())
def test_nothing_is_found_in_our_optimizers(name):
    report = profiled(Training(getattr(xla_optim, name), shape=(3, 4), tensors=2), 8, warmup=1)
    assert report.findings == [] and report.notes == []
    assert report.optimizers == [f"xla_optim.{name}"]
    assert (report.steady.executions, report.steady.compiles) == (7, 0)


def test_nothing_is_found_with_our_clipping_and_skipping():
    training = Training(xla_optim.AdamW, max_grad_norm=1.0, skip_nonfinite=True)
    report = profiled(training, 4, warmup=1)
    assert report.findings == [] and report.steady.executions == 3
