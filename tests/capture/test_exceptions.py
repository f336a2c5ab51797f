"""An exception or Ctrl-C at any point leaves weights and state whole, and the process usable."""

import inspect
import sys
from pathlib import Path

import pytest
import torch
from capture.runs import Job, Net, assert_equal, compare, plain, start

import xla_optim

from support.training import snapshot, sync

pytestmark = [pytest.mark.xla, pytest.mark.filterwarnings("ignore:xla_optim.capture")]

# Our own frames, and those of the graphs that Dynamo hands over.
SOURCES = (str(Path(xla_optim.__file__).parent), "<eval_with_key>")


class Injected(Exception):
    pass


def inject(action, error=None, at=None):
    """Counts the points where Python would run a signal handler, and raises at one of them."""
    points, caught = 0, None

    def on_event(frame, event, _):
        nonlocal points
        code = frame.f_code
        # Python discards what is raised in a generator that is being closed.
        is_generator = bool(code.co_flags & inspect.CO_GENERATOR)
        if event in ("call", "c_return") and code.co_filename.startswith(SOURCES):
            points += not is_generator
            if points == at and not is_generator:
                raise error

    torch._dynamo.eval_frame.skip_code(on_event.__code__)
    # Python discards what is raised in a weakref's callback too, so it is raised again here.
    discarded, hook = [], sys.unraisablehook
    sys.unraisablehook = discarded.append
    sys.setprofile(on_event)
    try:
        action()
        if discarded:
            raise discarded[0].exc_value
    except BaseException as raised:
        if at is None or points < at:
            raise
        caught = raised
    finally:
        sys.setprofile(None)
        sys.unraisablehook = hook
    return points, caught


class Steady(Job):
    """Its state depends only on the number of updates, so a lost call changes nothing."""

    def __init__(self, wrap, part):
        start()
        super().__init__(wrap, part, lambda: Net(dropout=0.0))
        self.inputs = super().batch()
        sync()

    def batch(self):
        return self.inputs


def spread(total, count):
    return sorted({1 + (total - 1) * i // (count - 1) for i in range(count)})


def check(job, history, done, error, at):
    """Interrupts the call after `done` updates, and returns how many there are afterwards."""
    points, caught = inject(lambda: job.call(job.inputs), error, at)
    # An internal error may end in ordinary tracing, but Ctrl-C must reach the user as it is.
    if error is not Injected and points >= at:
        assert type(caught) is error, (at, caught)
    assert torch.is_grad_enabled() and not torch.compiler.is_compiling(), at
    sync()  # With the traceback still alive, as in the user's handler.
    now = snapshot(job.optimizer)
    updated = torch.equal(now["params"][0], history[done + 1]["params"][0])
    assert updated or caught, at
    assert_equal(now["params"], history[done + updated]["params"])
    job.optimizer.zero_grad()
    assert_equal(snapshot(job.run(1).optimizer), history[done + updated + 1])
    return done + updated + 1


def history_of(steps):
    job = Steady(plain, None)
    return [snapshot(job.optimizer)] + [snapshot(job.run(1).optimizer) for _ in range(steps)]


@pytest.mark.parametrize("part", ["model", "step"])
def test_in_a_first_call(part):
    def fresh():
        torch.compiler.reset()
        return Steady(xla_optim.capture, part)

    history = history_of(2)
    for _ in range(2):  # The first run fills caches.
        job = fresh()
        total, _ = inject(lambda job=job: job.call(job.inputs))
    for trial, at in enumerate(spread(total, 14)):
        check(job := fresh(), history, 0, Injected if trial % 3 == 2 else KeyboardInterrupt, at)
        assert trial % 3 == 2 or job.run(1).traced.products == 0, at


@pytest.mark.parametrize("part", ["model", "step"])
def test_in_a_later_call(part):
    history, job, done = history_of(125), Steady(xla_optim.capture, part).run(3), 4
    total, _ = inject(lambda: job.call(job.inputs))
    sync()
    for trial, at in enumerate(spread(total, 60)):
        done = check(job, history, done, (KeyboardInterrupt, SystemExit, Injected)[trial % 3], at)
    assert job.run(1).traced.products == 0


@pytest.mark.parametrize("part", ["model", "step"])
def test_an_error_of_the_users_own(part):
    def script(job):
        for steps in (0, 3):
            with pytest.raises(RuntimeError) as raised:
                job.run(steps).call(torch.ones(()).to("xla"))
            job.run(1)
            assert "dynamo" not in type(raised.value).__module__
        with (
            job.optimizer.register_step_pre_hook(lambda *_: 1 / 0),
            pytest.raises(ZeroDivisionError),
        ):
            job.call(job.batch())
        sync()
        job.run(3)

    compare(script, part, may_warn=True)


@pytest.fixture(autouse=True)
def autocast_is_left_as_it_was():
    """One level too deep, autocast would go on using its casts of old weights."""
    yield
    torch.autocast_increment_nesting()
    assert torch.autocast_decrement_nesting() == 0
