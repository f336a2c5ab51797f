import gc
import warnings
import weakref

import pytest
import torch
from profiled_training import Training, hook_state, sync

import xla_optim
from xla_optim.tools.profiler import watch, watch_every_optimizer


@pytest.fixture
def caught():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", RuntimeWarning)
        yield caught


@pytest.mark.xla
def test_one_warning_for_many_reads(caught):
    training = Training(tensors=3, extra=lambda param, step: param.grad.sum().item())
    watch(training.optimizer)
    watch(training.optimizer)
    training.run(6)
    [warning] = caught
    assert "Descent: step 2 waited for the device, for 3 host reads" in str(warning.message)
    assert warning.filename.endswith("profiled_training.py")


@pytest.mark.xla
@pytest.mark.parametrize(
    ("fault", "named"),
    [
        (lambda param: param.sum().item(), "1 host read"),
        (lambda param: param.cpu(), "1 host read"),
        (lambda param: param.median(), "1 aten::median CPU fallback"),
    ],
)
def test_fault_that_starts_late(caught, fault, named):
    training = Training(extra=lambda param, step: step > 10 and fault(param))
    watch(training.optimizer)
    training.run(10)
    assert not caught
    training.run(10)
    [warning] = caught
    assert named in str(warning.message)


@pytest.mark.xla
def test_fault_that_comes_only_every_few_steps(caught):
    training = Training(extra=lambda param, step: step % 5 == 0 and param.median())
    watch(training.optimizer)
    training.run(12)
    [warning] = caught
    assert "step 10 waited for the device, for 1 read-back" in str(warning.message)


@pytest.mark.xla
def test_repeated_compiles_warn_but_a_single_one_does_not(caught):
    training = Training.uncompiled()
    watch(training.optimizer)
    training.run(12, lambda loss, step: loss.tanh() if step > 6 else loss)
    assert not caught
    training.run(5, lambda loss, step: loss.abs().pow(1 / step))
    [warning] = caught
    assert "keeps recompiling" in str(warning.message)


@pytest.mark.xla
def test_reads_that_are_not_the_optimizers_habit_are_ignored(caught):
    training = Training(extra=lambda param, step: step == 1 and param.sum().item())
    watch(training.optimizer)
    for _ in range(5):
        training.optimizer.step(closure=lambda: training.backward(lambda x, _: x * bool(x)))
        sync()
        training.params[0].detach().cpu()
    assert not caught


@pytest.mark.xla
def test_every_optimizer_is_watched_until_removed(caught):
    before = hook_state()
    handle = watch_every_optimizer()
    try:
        Training(xla_optim.ASGD).run(9)
        Training(torch.optim.ASGD, device="cpu").run(3)
        assert not caught
        Training(torch.optim.ASGD).run(3)
    finally:
        handle.remove()
    Training(torch.optim.ASGD).run(3)
    [warning] = caught
    assert "Use xla_optim.ASGD" in str(warning.message)
    assert hook_state() == before


def test_watch_changes_no_result_and_keeps_no_optimizer_alive():
    plain, watched = Training(device="cpu"), Training(device="cpu")
    watch(watched.optimizer)
    plain.run(3)
    watched.run(3)
    assert torch.equal(plain.params[0], watched.params[0])
    assert watched.optimizer.step(lambda: "loss") == "loss"
    optimizer = weakref.ref(watched.optimizer)
    del watched
    gc.collect()
    assert optimizer() is None


def test_watch_needs_an_optimizer():
    with pytest.raises(TypeError, match=r"needs a torch\.optim\.Optimizer, not Linear"):
        watch(torch.nn.Linear(1, 1))
