"""Ctrl-C at any line loses no state, and training goes on."""

import linecache
import sys
from pathlib import Path

import pytest
import torch

import xla_optim

from support.places import fill_grads, on, run, values
from support.training import sync

SOURCES = tuple(str(Path(module.__file__).parent) for module in (xla_optim, torch.optim))
KEYS = {"step", "exp_avg", "exp_avg_sq"}


def trace(action, interrupt_at=None):
    """Counts the optimizer's lines as `action` runs, and raises at one of them."""
    lines, caught = 0, False

    def on_line(frame, event, _):
        nonlocal lines
        source = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        # A tracer sees a `with` line again just before `__exit__`, where no code can be ready.
        if event == "line" and not source.lstrip().startswith("with "):
            lines += 1
            if lines == interrupt_at:
                raise KeyboardInterrupt
        return on_line

    previous = sys.gettrace()
    with torch.enable_grad():  # torch's own step can be interrupted before it restores the mode.
        sys.settrace(
            lambda frame, *_: on_line if frame.f_code.co_filename.startswith(SOURCES) else None
        )
        try:
            action()
        except KeyboardInterrupt:
            caught = True
        finally:
            sys.settrace(previous)
    assert caught == (lines == interrupt_at), f"the interrupt at line {interrupt_at} vanished"
    return lines


def interrupted(prepare, where):
    """What `prepare` built, after an interrupt at each of a spread of the lines of its action."""
    for _ in range(2):  # The first run fills caches.
        total = trace(prepare()[1])
        sync()
    assert total > 0
    trials = 40 if where.device == "xla" else 120
    for line in sorted({1 + (total - 1) * trial // (trials - 1) for trial in range(trials)}):
        optimizer, action = prepare()
        trace(action, line)
        sync()
        yield optimizer, f"interrupted at line {line} of {total}"


def progress(optimizer, params, label):
    """Each parameter's count and first moment."""
    assert [set(optimizer.state.get(param, ())) for param in params] == [KEYS] * len(params), label
    entries = [optimizer.state[param] for param in params]
    return [(entry["step"].item(), values(entry["exp_avg"])[0]) for entry in entries]


def assert_trains_on(optimizer, params, label):
    weights, before = values(*params), progress(optimizer, params, label)
    run(optimizer, params=params)
    expected = [pytest.approx((count + 1, 0.9 * mean + 0.1)) for count, mean in before]
    assert progress(optimizer, params, label) == expected, label
    assert all(old - 0.1 < new < old for old, new in zip(weights, values(*params), strict=True))


def test_interrupting_a_step_that_plans_again(where):
    def prepare():
        params = where.zeros(3)
        optimizer = run(xla_optim.Adam(params), 2)
        fill_grads(params)
        params[2].grad = None
        return optimizer, optimizer.step

    for optimizer, label in interrupted(prepare, where):
        params = optimizer.param_groups[0]["params"]
        *stepped, left_out = progress(optimizer, params, label)
        assert left_out == pytest.approx((2, 0.19)), label
        for count, mean in stepped:
            assert count in (2, 3), label
            assert 0.17 < mean < 0.28, label  # Before the update, after it, or only decayed.
        assert_trains_on(optimizer, params, label)


@on("aten", "kernel", "xla")
def test_interrupting_a_load(where):
    def prepare():
        optimizer = run(xla_optim.Adam(where.zeros(3)), 2)
        checkpoint = run(torch.optim.Adam([torch.zeros(4) for _ in range(3)]), 3).state_dict()
        return optimizer, lambda: optimizer.load_state_dict(checkpoint)

    old, new = [pytest.approx((2, 0.19))] * 3, [pytest.approx((3, 0.271))] * 3
    for optimizer, label in interrupted(prepare, where):
        params = optimizer.param_groups[0]["params"]
        assert progress(optimizer, params, label) in (old, new), label
        assert_trains_on(optimizer, params, label)
