"""Muon on more than matrices, against the NumPy reference on the matrices cut out by hand."""

import copy

import pytest
import torch

import xla_optim

from support import references
from support.training import give_grads, make_params, params_of, sync, train


def grid(x):
    return [block for row in x.chunk(2, 0) for block in row.chunk(3, 1)]


@pytest.mark.parametrize(
    ("shape", "options", "cut"),
    [
        ((4, 2, 3, 3), {"as_matrices": "flatten"}, lambda x: [x.flatten(1)]),
        ((2, 2, 5, 3), {"as_matrices": "stack"}, lambda x: list(x.flatten(0, 1))),
        ((12, 5), {"blocks": 3}, lambda x: x.chunk(3)),
        ((8, 9), {"blocks": (2, 3)}, grid),
        ((2, 8, 9), {"as_matrices": "stack", "blocks": [2, 3]}, lambda x: grid(x[0]) + grid(x[1])),
    ],
)
def test_each_matrix_is_updated_as_if_alone(shape, options, cut, device):
    params, copies = make_params([shape] * 2, device), make_params([shape] * 2)
    pieces = [piece.detach().clone() for param in copies for piece in cut(param)]
    ours, reference = xla_optim.Muon(params, **options), references.Muon(pieces)
    for step in range(4):
        give_grads(params, step)
        grads = [piece for param in params for piece in cut(param.grad.cpu())]
        for piece, grad in zip(pieces, grads, strict=True):
            piece.grad = grad
        ours.step()
        reference.step()
        sync()
    actual = [piece for param in params for piece in cut(param.detach().cpu())]
    torch.testing.assert_close(actual, pieces, rtol=1e-5, atol=2e-4)


def test_the_unclamped_rate_also_shrinks():
    changes = []
    for name in ("original", "spectral_unclamped"):
        params = make_params([(2, 8)])
        give_grads(params, 0)
        xla_optim.Muon(params, lr=1.0, weight_decay=0, adjust_lr_fn=name).step()
        changes.append(params[0] - make_params([(2, 8)])[0])
    torch.testing.assert_close(changes[1], changes[0] * 0.5)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((2, 2, 2), {}, 'as_matrices="flatten" or "stack"'),
        ((4,), {"as_matrices": "stack"}, "only supports 2D"),
        ((4, 4), {"as_matrices": "conv"}, "as_matrices must be one of"),
        ((4, 4), {"blocks": 3}, r"cannot cut shape \(4, 4\) into blocks=3"),
        ((4, 4), {"blocks": 0}, "blocks must be"),
    ],
)
def test_refusals(shape, options, message):
    with pytest.raises(ValueError, match=message):
        xla_optim.Muon([{"params": make_params([shape]), **options}])


def changes(optimizer, steps=4):
    start = copy.deepcopy([x.detach().cpu() for x in params_of(optimizer)])
    ends = [x.detach().cpu() for x in params_of(train(optimizer, steps))]
    return torch.cat([(end - x).flatten() for end, x in zip(ends, start, strict=True)])


def assert_near(actual, expected, share):
    assert (actual - expected).norm() < share * expected.norm()


SHAPES = [(48, 32), (32, 64)]


def test_polar_express_follows_timm(device):
    timm = pytest.importorskip("timm.optim")
    options = {"lr": 0.02, "weight_decay": 0.0, "nesterov": True, "adjust_lr_fn": "original"}
    options["ns_coefficients"] = "polar_express"
    expected = changes(timm.Muon(make_params(SHAPES), **options))
    # The two round to bfloat16 at different points. torch's coefficients are much further off.
    assert_near(changes(xla_optim.Muon(make_params(SHAPES, device), **options)), expected, 0.06)
    usual = changes(xla_optim.Muon(make_params(SHAPES), lr=0.02, weight_decay=0.0))
    assert (usual - expected).norm() > 0.12 * expected.norm()


def test_normuon_follows_pytorch_optimizer(device):
    peer = pytest.importorskip("pytorch_optimizer")
    options = {"lr": 0.02, "weight_decay": 0.1, "momentum": 0.95, "beta2": 0.95}
    group = {"params": make_params(SHAPES), "use_muon": True}
    expected = changes(peer.NorMuon([group], update_scale="match_rms", **options))
    assert_near(changes(xla_optim.NorMuon(make_params(SHAPES, device), **options)), expected, 0.04)


def test_each_iteration_takes_its_own_triple(device):
    triples = [(3.0, -3.2, 1.2), (1.5, -0.5, 0.0)]
    (param,) = make_params([(4, 6)], device)
    give_grads([param], 0)
    x, start = param.grad.cpu() / param.grad.cpu().norm(), param.detach().cpu().clone()
    for a, b, c in triples:
        x = a * x + (b * x @ x.T + c * x @ x.T @ x @ x.T) @ x
    xla_optim.Muon([param], lr=1.0, weight_decay=0, ns_coefficients=triples, ns_steps=2).step()
    assert_near(start - param.detach().cpu(), x, 0.02)


@pytest.mark.parametrize(
    ("coefficients", "message"),
    [("polar", "polar_express"), ([(1, 2, 3)] * 2, "ns_steps is 5"), ([(1, 2)] * 5, "threes")],
)
def test_bad_coefficients_are_refused(coefficients, message):
    with pytest.raises(ValueError, match=message):
        xla_optim.Muon(make_params(SHAPES), ns_coefficients=coefficients)
