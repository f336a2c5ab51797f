"""A new transform or codec is one class, works in any place, and needs nothing of a back end."""

import pytest
import torch

import xla_optim
from xla_optim import ops
from xla_optim.ir.graph import apply
from xla_optim.ir.primitives import Op
from xla_optim.transforms import TRANSFORMS
from xla_optim.transforms.base import Transform, scaled
from xla_optim.transforms.clip import Clip
from xla_optim.transforms.codec import Codec
from xla_optim.transforms.noise import Noise
from xla_optim.transforms.storage import Storage

from support import cases
from support.places import ALL, marked
from support.training import (
    assert_same,
    backends_of,
    give_grads,
    make_params,
    params_of,
    sync,
    to_device,
    train,
)


class Centralise(Transform):
    """Gives each slice of a gradient along its first axis a mean of zero."""

    def update(self, param, grad, state):
        if grad.ndim > 1:
            grad = grad - ops.mean(grad, tuple(range(1, grad.ndim)))
        return self.inner.update(param, grad, state)


class Halve(Transform):
    def update(self, param, grad, state):
        return self.inner.update(param, scaled(grad, 0.5), state)


def centralise(params):
    for param in params:
        if param.ndim > 1:
            param.grad -= param.grad.mean(tuple(range(1, param.ndim)), keepdim=True)


def halve(params):
    for param in params:
        param.grad /= 2


def with_transforms(kind, transforms):
    return type("Custom", (kind,), {"_xla_optim_transforms": tuple(transforms)})


def on(backend, monkeypatch):
    monkeypatch.setenv("XLA_OPTIM_BACKEND", backend)
    return make_params(cases.SHAPES, "xla" if backend == "xla" else "cpu")


@pytest.mark.parametrize("scale", [None, 8.0], ids=["plain", "scaled"])
@pytest.mark.parametrize("is_first", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("backend", marked(ALL))
def test_a_transform_before_and_after_clipping(backend, is_first, scale, monkeypatch):
    # ATen's kernels have no place for a mean, but they can take a scaled gradient.
    added, by_hand = (Halve, halve) if backend == "aten" else (Centralise, centralise)
    transforms = list(TRANSFORMS)
    transforms.insert(transforms.index(Clip) + (not is_first), added)
    params, plain = on(backend, monkeypatch), make_params(cases.SHAPES)
    options = {"lr": 0.1, "momentum": 0.5}
    kind = with_transforms(xla_optim.SGD, transforms)
    ours = kind(params, max_grad_norm=1.0, skip_nonfinite=True, **options)
    reference = torch.optim.SGD(plain, **options)
    for step in range(3):
        give_grads(params, step)
        if scale:
            ours.grad_scale = to_device(torch.tensor(scale), params[0].device)
            for param in params:
                param.grad = param.grad * scale
        ours.step()
        sync()
        give_grads(plain, step)
        if is_first:
            by_hand(plain)
        norm = torch.nn.utils.clip_grad_norm_(plain, 1.0)
        if not is_first:
            by_hand(plain)
        reference.step()
        assert ours.grad_norm.item() == pytest.approx(norm.item(), rel=1e-5)
    assert_same(ours, reference)
    assert backends_of(ours) == {backend}


def test_atens_kernels_decline_a_transform_that_they_would_leave_out():
    kind = with_transforms(xla_optim.AdamW, [Centralise, *TRANSFORMS])
    ours = train(kind(make_params([(3, 4), (3,)]), fused=True), 2)
    reference = torch.optim.AdamW(make_params([(3, 4), (3,)]))
    reference.register_step_pre_hook(lambda x, *_: centralise(params_of(x)))
    assert_same(ours, train(reference, 2))
    assert [choice.backend for choice in ours.backends()] == ["kernel", "aten"]


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16], ids=str)
@pytest.mark.parametrize("backend", marked(ALL[1:]))
def test_a_codec_stores_integers_unseen_by_the_rule(backend, dtype, monkeypatch):
    offset = 0 if dtype.is_signed else 128

    class Eighths(Codec):
        entries, stored = ("momentum_buffer",), {"eighths": dtype}

        def encode(self, values, noise):
            return {"eighths": apply(Op.FLOOR, values["momentum_buffer"] * 8) + offset}

        def decode(self, stored):
            return {"momentum_buffer": (stored["eighths"] - offset) / 8}

    class InEighths(Storage):
        def codecs(self, keys):
            return [Eighths()]

    kind = with_transforms(xla_optim.SGD, [*TRANSFORMS[:-1], InEighths])
    ours = train(kind(on(backend, monkeypatch), lr=0.25, momentum=0.5), 2)
    ours.load_state_dict(ours.state_dict())
    train(ours, 1, start=2)
    plain = make_params(cases.SHAPES)
    reference = torch.optim.SGD(plain, lr=0.25, momentum=0.5)

    def store():
        for state in reference.state.values():
            state["momentum_buffer"].mul_(8).floor_().div_(8)

    train(reference, 3, after=store)
    for param, other in zip(params_of(ours), plain, strict=True):
        torch.testing.assert_close(param.detach().cpu(), other.detach())
        eighths = reference.state[other]["momentum_buffer"] * 8 + offset
        assert list(ours.state[param]) == ["eighths"]
        torch.testing.assert_close(ours.state[param]["eighths"].cpu(), eighths.to(dtype))


def test_noise_after_storage_is_refused_by_name():
    order = (*(kind for kind in TRANSFORMS if kind is not Noise), Noise)
    kind = type("Late", (xla_optim.Adam,), {"_xla_optim_transforms": order})
    with pytest.raises(ValueError, match=r"Noise must precede.*Storage, Noise"):
        train(kind(make_params([(3,)]), state_dtype=torch.bfloat16), 1)
