"""Muon on more than matrices, against the NumPy reference on the matrices cut out by hand."""

import pytest
import torch

import xla_optim

from support import references
from support.training import give_grads, make_params, sync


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
