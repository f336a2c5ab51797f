"""Under torch's GradScaler we behave as torch does for the same flags."""

import math
from types import SimpleNamespace

import pytest
import torch

import xla_optim

from support.offline import forbid_metadata_queries
from support.places import assert_filled, wherever_installed
from support.training import sync

with_each_flag = pytest.mark.parametrize(
    "flags",
    [{}, {"fused": True}, {"skip_nonfinite": True}, {"max_grad_norm": 10.0}],
    ids=lambda flags: "".join(flags) or "plain",
)


class Forwarding:
    """The scaler reads the optimizer's attributes through this, but sets its own on the wrapper."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Stepping(Forwarding):
    def step(self, closure=None):
        return self.inner.step(closure)


def new_scaler(where):
    scaler = torch.amp.GradScaler("cpu")
    scaler._device = where.device
    return scaler


def backward(scaler, params, where, grad=1.0):
    for param in params:
        param.grad = None
    factor = where.put(torch.full((4,), grad))
    scaler.scale(sum((param * factor).sum() for param in params)).backward()


def scaled_step(scaler, optimizer, params, where, grad=1.0):
    backward(scaler, params, where, grad)
    scaler.step(optimizer)
    scaler.update()
    sync()


@with_each_flag
@pytest.mark.parametrize("wrap", [Forwarding, Stepping])
def test_a_wrapper_takes_the_unscaled_step_and_skips_an_overflow(wrap, flags, where):
    params, scaler = where.zeros(), new_scaler(where)
    wrapper = wrap(xla_optim.SGD(params, lr=1.0, **flags))
    for grad, weight in [(1.0, -1), (math.inf, -1), (1.0, -2)]:
        scaled_step(scaler, wrapper, params, where, grad)
        assert_filled(params, weight)
    assert scaler.get_scale() == 32768


@with_each_flag
@pytest.mark.parametrize("unscale_first", [False, True])
def test_gradients_are_unscaled_after_the_step(unscale_first, flags, where):
    params, scaler = where.zeros(), new_scaler(where)
    optimizer = xla_optim.SGD(params, lr=1.0, **flags)
    backward(scaler, params, where)
    if unscale_first:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    sync()
    assert_filled(params, -1)
    assert_filled([param.grad for param in params], 1)


def test_an_overflow_does_not_call_step(where):
    params, scaler, calls = where.zeros(), new_scaler(where), []
    optimizer = xla_optim.SGD(params, lr=1.0)
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    for grad in (math.inf, 1.0, math.nan):
        scaled_step(scaler, optimizer, params, where, grad)
    assert len(calls) == 1
    assert_filled(params, -1)


@wherever_installed
def test_accelerate_sees_a_skipped_step(where, monkeypatch):
    forbid_metadata_queries()
    module = pytest.importorskip("accelerate.optimizer")
    # The real ones are process-wide, and would choose the device.
    state = SimpleNamespace(distributed_type=None, sync_gradients=True, is_xla_gradients_synced=1)
    monkeypatch.setattr(module, "AcceleratorState", lambda: state)
    monkeypatch.setattr(module, "GradientState", lambda: state)
    params, scaler = where.zeros(), new_scaler(where)
    optimizer = module.AcceleratedOptimizer(xla_optim.SGD(params, lr=1.0), False, scaler)
    skipped = []
    for grad in (1.0, math.inf, 1.0):
        backward(scaler, params, where, grad)
        optimizer.step()
        sync()
        skipped.append(optimizer.step_was_skipped)
    assert skipped == [False, True, False]
    assert_filled(params, -2)
