"""The global norm, skipped steps, and both GradScaler protocols."""

import inspect
import math

import pytest
import torch

import xla_optim

from support import cases
from support.training import (
    assert_identical,
    assert_same,
    give_grads,
    make_params,
    params_of,
    snapshot,
    sync,
    to_device,
    train,
    xla_counts,
)


@cases.over(cases.ONE_EACH)
@pytest.mark.parametrize("norm_type", [2, math.inf])
def test_clipping_is_torchs(case, norm_type, device):
    def groups(where):
        params = make_params(case.shapes, where) + make_params([(2, 2)], where, torch.float64)
        return [{"params": params[:2]}, {"params": params[2:], "lr": 3e-3}]

    limit = 8.0 if norm_type == 2 else 2.3  # Some steps are under it.
    ours = case.ours(groups(device), max_grad_norm=limit, grad_norm_type=norm_type)
    reference = case.reference(groups("cpu"))
    for step in range(6):
        give_grads(params_of(reference), step)
        torch.testing.assert_close(
            [param.grad.cpu() for param in params_of(train(ours, 1, start=step))],
            [param.grad for param in params_of(reference)],
            rtol=0,
            atol=0,
        )
        norm = torch.nn.utils.clip_grad_norm_(params_of(reference), limit, norm_type)
        reference.step()
        assert ours.grad_norm.device.type == device
        torch.testing.assert_close(ours.grad_norm.cpu(), norm, rtol=1e-6, atol=0, check_dtype=False)
    assert_same(ours, reference, **case.tolerance)


@pytest.mark.parametrize("backend", ["aten", "kernel", "foreach", "tensor"])
@pytest.mark.parametrize("capturable", [False, True])
def test_every_native_back_end_clips_and_skips(backend, capturable, monkeypatch):
    monkeypatch.setenv("XLA_OPTIM_BACKEND", backend)
    shapes = [*cases.SHAPES, (400, 400)]
    ours = xla_optim.AdamW(
        make_params(shapes), max_grad_norm=1.0, skip_nonfinite=True, capturable=capturable
    )
    reference = torch.optim.AdamW(make_params(shapes))
    for step in range(3):
        poisoned_step(ours, math.nan)
        train(ours, 1, start=step)
        give_grads(params_of(reference), step)
        torch.nn.utils.clip_grad_norm_(params_of(reference), 1.0)
        reference.step()
    assert_same(ours, reference)


def test_the_norm_spans_devices_and_narrow_dtypes(device):
    params = [to_device(torch.zeros(4, dtype=torch.float16), device), torch.zeros(9)]
    params[0].grad = to_device(torch.full((4,), 6e4, dtype=torch.float16), device)
    params[1].grad = torch.full((9,), 3e4)
    optimizer = xla_optim.SGD(params, lr=1.0, max_grad_norm=5.0)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(1.5e5)
    assert [param[0].item() for param in params] == pytest.approx([-2, -1])


def poisoned_step(optimizer, poison):
    params = params_of(optimizer)
    give_grads(params, 99)
    grad = params[-1].grad.cpu()
    grad.view(-1)[-1] = poison
    params[-1].grad = to_device(grad, params[-1].device)
    optimizer.step()
    sync()


@cases.over([*cases.ONE_EACH, cases.Case("SGD", {"momentum": 0.9, "dampening": 0.5})])
def test_skipped_steps_leave_no_trace(case, device):
    ours = case.ours(make_params(case.shapes, device), skip_nonfinite=True)
    assert ours.skipped_steps.item() == 0
    for step, poison in enumerate([math.nan, math.inf, -math.inf]):
        poisoned_step(ours, poison)
        train(ours, 1, start=step)
    assert (ours.skipped_steps.item(), ours.skipped_steps.device.type) == (3, device)
    assert_same(ours, train(case.reference(make_params(case.shapes)), 3), **case.tolerance)


@pytest.mark.parametrize(
    "mode",
    [
        {"master_weights": True},
        {"rounding": "kahan"},
        {"rounding": "stochastic", "max_grad_norm": 1.0},
    ],
    ids=str,
)
def test_skipping_covers_the_precision_state(mode, device):
    params = make_params(cases.SHAPES, device, torch.bfloat16)
    optimizer = train(xla_optim.AdamW(params, skip_nonfinite=True, **mode), 2)
    before = snapshot(optimizer)
    poisoned_step(optimizer, math.nan)
    assert_identical(optimizer, before)


def test_a_huge_finite_gradient_is_not_skipped(device):
    optimizer = xla_optim.SGD(make_params([(3,)], device), skip_nonfinite=True)
    poisoned_step(optimizer, 3e38)
    assert optimizer.skipped_steps.item() == 0


def test_found_inf_as_an_argument(device):
    """How torch_xla's GradScaler and users of syncfree call it."""
    ours = xla_optim.Adam(make_params(cases.SHAPES, device))
    assert "found_inf" in inspect.signature(ours.step).parameters
    for step, found in [(7, 1.0), (0, 0.0), (8, 2.0), (1, 0.0)]:
        give_grads(params_of(ours), step)
        ours.step(found_inf=to_device(torch.tensor(found), device))
        sync()
    train(ours, 1, start=2)
    assert ours.skipped_steps.item() == 2
    assert_same(ours, train(torch.optim.Adam(make_params(cases.SHAPES)), 3))
    with pytest.raises(ValueError, match="found_inf must be a tensor"):
        ours.step(found_inf=True)


def scaled_step(scaler, optimizer, step, *, unscale):
    (param,) = params_of(optimizer)
    inputs = torch.tensor([1.0, -2.0, math.inf if step in (0, 3) else step]).to(param.device)
    optimizer.zero_grad()
    scaler.scale((param * inputs).square().sum()).backward()
    if unscale:
        scaler.unscale_(optimizer)
    if not isinstance(optimizer, xla_optim.Optimizer):
        torch.nn.utils.clip_grad_norm_([param], 5.0)
    scaler.step(optimizer)
    scaler.update()
    sync()


def check_scaler(scaler, device, unscale, **flags):
    ours = xla_optim.Adam(make_params([(3,)], device), lr=0.1, max_grad_norm=5.0, **flags)
    reference, theirs = torch.optim.Adam(make_params([(3,)]), lr=0.1), torch.amp.GradScaler("cpu")
    for step in range(6):
        scaled_step(scaler, ours, step, unscale=unscale)
        scaled_step(theirs, reference, step, unscale=True)
    assert_same(ours, reference)
    assert ours.skipped_steps.item() == 2
    return ours


with_and_without_unscale = pytest.mark.parametrize("unscale", [False, True])


@with_and_without_unscale
def test_torch_grad_scaler_on_cpu(unscale):
    check_scaler(torch.amp.GradScaler("cpu"), "cpu", unscale, fused=True)


@pytest.mark.xla
@with_and_without_unscale
def test_grad_scaler_on_xla_reads_nothing_back(unscale):
    import torch_xla.amp

    # Up to 2.8 torch_xla has a scaler of its own, which passes `found_inf=`.
    own = getattr(torch_xla.amp, "GradScaler", None)
    scaler = own() if own else torch.amp.GradScaler("xla")
    scaler._enabled, scaler._device = True, "xla"
    optimizer = check_scaler(scaler, "xla", unscale, **({} if own else {"fused": True}))
    with xla_counts() as counts:
        for step in range(4):
            scaled_step(scaler, optimizer, step, unscale=unscale)
    assert (counts.host_reads, counts.executions, counts.compiles) == (0, 4, 0)
