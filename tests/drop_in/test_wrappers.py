"""Wrappers that keep their own entries in the state train, save and resume as on torch.optim."""

import io

import pytest
import torch
from torch.utils._pytree import tree_map_only

import xla_optim

from support.places import wherever_installed
from support.training import assert_same, make_params, params_of, snapshot, sync

SHAPES = [(3, 2), (3, 2), (4,)]


class SharpnessAware(torch.optim.Optimizer):
    """Steps with the gradient at a point uphill (SAM, Foret et al., 2021).

    It has the inner optimizer's groups, defaults and state, and torch's own checkpoint methods.
    """

    def __init__(self, inner, radius=0.05):
        super().__init__(inner.param_groups, {**inner.defaults, "radius": radius})
        self.inner = inner
        self.lend()

    def lend(self):
        self.inner.param_groups, self.inner.state = self.param_groups, self.state

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.lend()

    def step(self, closure):
        closure()
        params = params_of(self)
        norm = sum(param.grad.square().sum() for param in params).sqrt()
        origins = [param.detach().clone() for param in params]
        for param in params:
            param.data.add_(param.grad * (self.param_groups[0]["radius"] / norm))
        closure()
        for param, origin in zip(params, origins, strict=True):
            param.data = origin
        self.inner.step()
        for param, origin in zip(params, origins, strict=True):
            self.state[param]["last_seen"] = origin.clone()


def descend(optimizer, steps):
    def closure():
        for param in params_of(optimizer):
            param.grad = None
            (param - 1).square().sum().backward()

    for _ in range(steps):
        optimizer.step(closure)
        sync()
    return optimizer


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(tree_map_only(torch.Tensor, lambda x: x.cpu(), state_dict), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def check_against_torch(wrap, where):
    reference = descend(wrap(torch.optim.AdamW(make_params(SHAPES), lr=0.1)), 3)
    ours = descend(wrap(xla_optim.AdamW(make_params(SHAPES, where.device), lr=0.1)), 3)
    assert_same(ours, reference)
    resumed = []
    for source in (ours, reference):
        params = [torch.nn.Parameter(where.put(x)) for x in snapshot(source)["params"]]
        resumed.append(wrap(xla_optim.AdamW(params)))
        resumed[-1].load_state_dict(through_a_file(source.state_dict()))
    descend(reference, 3)
    for optimizer in (ours, *resumed):
        assert_same(descend(optimizer, 3), reference)


def test_sharpness_aware_minimization(where):
    check_against_torch(SharpnessAware, where)


@pytest.fixture
def lookahead():
    return pytest.importorskip("timm.optim").Lookahead


@wherever_installed
def test_timms_lookahead(lookahead, where):
    check_against_torch(lambda inner: lookahead(inner, k=2), where)


@wherever_installed
def test_timms_lookahead_from_a_plain_checkpoint(lookahead, where):
    checkpoint = descend(torch.optim.AdamW(make_params(SHAPES), lr=0.1), 2).state_dict()

    def resumed(kind, device):
        optimizer = lookahead(kind(make_params(SHAPES, device)), k=2)
        optimizer.load_state_dict(through_a_file(checkpoint))
        return descend(optimizer, 4)

    assert_same(resumed(xla_optim.AdamW, where.device), resumed(torch.optim.AdamW, "cpu"))
