"""`xla_optim.clip_grad_norm_`, and what `run` swaps in, against torch's function on the CPU."""

import functools
import inspect
import math

import pytest
import torch
from torch.nn.utils import clip_grad

import xla_optim
from xla_optim import clipping

from support.training import give_grads, make_params, xla_counts

SHAPES = [(5, 3), (7,), (), (2, 2)]


def with_grads(device, dtypes=(torch.float32,), spoil=None):
    params = [x for dtype in dtypes for x in make_params(SHAPES, device, dtype)]
    give_grads(params, 0, missing=(3,))
    if spoil is not None:
        params[1].grad[2] = spoil
    return params


def outcome(clip, params, *arguments):
    views = [param.grad.view(-1) for param in params if param.grad is not None]
    return clip(params, *arguments).cpu(), [view.cpu() for view in views]


def assert_as_torch(clip, *arguments, rtol=1e-5, **how):
    actual = outcome(clip, with_grads("xla", **how), *arguments)
    expected = outcome(clip_grad.clip_grad_norm_, with_grads("cpu", **how), *arguments)
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=0, equal_nan=True)


def in_two_halves(params, limit, order):
    norm = clipping.total_norm(None, [x.grad for x in params if x.grad is not None], order)
    clipping.clip_with_norm(None, params, limit, norm)
    return norm


def test_the_signature_and_the_cpu_are_torchs():
    def described(function):
        return [(x.name, x.default) for x in inspect.signature(function).parameters.values()]

    assert described(xla_optim.clip_grad_norm_) == described(clip_grad.clip_grad_norm_)
    params = with_grads("cpu")
    xla_optim.clip_grad_norm_(iter(params), 0.5)
    assert torch.cat([x.grad.view(-1) for x in params[:3]]).norm().item() == pytest.approx(0.5)


@pytest.mark.xla
@pytest.mark.parametrize("spoil", [None, math.nan, math.inf])
@pytest.mark.parametrize("order", [2, 1, 0, 3, 0.5, -1, "inf", -math.inf])
def test_every_norm_type_and_gradients_that_are_not_finite(order, spoil):
    assert_as_torch(xla_optim.clip_grad_norm_, 0.01, order, spoil=spoil)


@pytest.mark.xla
@pytest.mark.parametrize("clip", [xla_optim.clip_grad_norm_, in_two_halves])
@pytest.mark.parametrize("limit", [0.5, 1e3])
@pytest.mark.parametrize(
    "dtypes", [(torch.bfloat16,), (torch.float16, torch.float32), (torch.float32, torch.float64)]
)
def test_mixed_dtypes(clip, limit, dtypes):
    assert_as_torch(clip, limit, 2, dtypes=dtypes, rtol=2 * torch.finfo(dtypes[0]).eps)


@pytest.mark.xla
def test_it_is_one_node_and_a_new_limit_compiles_nothing():
    import torch_xla

    with xla_counts() as counts:
        for limit in (0.0, 1.0, 0.3):
            params = make_params([(3, 11), (13,)], "xla")
            give_grads(params, 0)
            norm = xla_optim.clip_grad_norm_(params, limit)
            text = torch_xla._XLAC._get_xla_tensors_text([norm, *(x.grad for x in params)])
            torch_xla.sync()
    assert sum("device_data" not in line for line in text.splitlines() if " = " in line) == 1
    assert (counts.compiles, counts.host_reads) == (1, 0)


@pytest.mark.xla
def test_an_error_leaves_the_gradients_alone():
    params = with_grads("xla", spoil=math.inf)
    with pytest.raises(RuntimeError, match="non-finite"):
        xla_optim.clip_grad_norm_(params, 0.1, error_if_nonfinite=True)
    assert torch.equal(params[0].grad.cpu(), with_grads("cpu")[0].grad)


@pytest.mark.xla
@pytest.mark.parametrize(("limit", "spoil"), [(0.5, None), (0.5, math.nan), (math.inf, math.inf)])
def test_in_place_of_torch_xlas_version_it_keeps_that_ones_results(limit, spoil):
    from torch_xla._patched_functions import clip_grad_norm_ as theirs

    ours = functools.partial(clipping.clip, theirs)
    actual, expected = (outcome(f, with_grads("xla", spoil=spoil), limit) for f in (ours, theirs))
    torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.xla
def test_a_gradient_that_two_parameters_share_is_scaled_twice_as_in_torch():
    def clipped(clip, device):
        params = make_params([(3,), (3,)], device)
        params[0].grad = params[1].grad = torch.full((3,), 2.0).to(device)
        clip(params, 1.0)
        return params[0].grad.cpu()

    expected = clipped(clip_grad.clip_grad_norm_, "cpu")
    torch.testing.assert_close(clipped(xla_optim.clip_grad_norm_, "xla"), expected)
