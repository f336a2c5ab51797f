"""`state_bits=8` for the rules that keep only a first moment."""

import pytest
import torch

from support import cases
from support.training import make_params, params_of, train, xla_counts

MOMENTS = {"Muon": "momentum_buffer", "NorMuon": "momentum_buffer", "Lion": "exp_avg"}
SHAPES = [(40, 50), (40, 50), (30, 8)]
every_rule = cases.over([cases.Case(name, {}) for name in MOMENTS])


def decoded(state, moment):
    """The format as docs/memory.md gives it, without our code."""
    codes, scales = (state[f"{moment}_{part}"].cpu() for part in ("codes", "scales"))
    assert codes.dtype is torch.int8 and scales.shape == (len(codes), 1)
    size = codes.abs().long()
    return codes.sign() * (2.0 ** (size // 16 - 7) * (1 + size % 16 / 16) - 2.0**-7) * scales


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@every_rule
def test_the_moment_stays_close_to_float32(case, device):
    ours = train(case.ours(make_params(SHAPES, device), state_bits=8), 10)
    exact = train(case.reference(make_params(SHAPES)), 10)
    for param, other in zip(params_of(ours), params_of(exact), strict=True):
        moment = MOMENTS[case.name]
        assert 0 < error(decoded(ours.state[param], moment), exact.state[other][moment]) < 0.06


@every_rule
def test_checkpoints_go_both_ways(case, device):
    moment, wide = MOMENTS[case.name], train(case.ours(make_params(SHAPES)), 3)
    narrow = case.ours(make_params(SHAPES, device), state_bits=8)
    narrow.load_state_dict(wide.state_dict())
    state = narrow.state_dict()["state"][0]
    assert error(decoded(state, moment), wide.state_dict()["state"][0][moment]) < 0.03
    wide.load_state_dict(narrow.state_dict())
    torch.testing.assert_close(wide.state_dict()["state"][0][moment], decoded(state, moment))


def test_one_bad_element_spoils_no_other():
    (param,) = make_params([(2, 4)])
    param.grad = torch.tensor([[1.0, -2.0, 0.0, float("inf")], [1e-30, 0.0, -1e-30, 0.0]])
    ours = cases.Case("Lion", {"betas": (0.9, 0.0)}).ours([param], state_bits=8)
    ours.step()
    moment = decoded(ours.state[param], "exp_avg")
    torch.testing.assert_close(moment[0, :3], param.grad[0, :3], rtol=0.07, atol=0)
    torch.testing.assert_close(moment[1], param.grad[1], rtol=0.5, atol=0)


@pytest.mark.xla
@every_rule
def test_it_compiles_once_and_reads_nothing(case):
    ours = case.ours(make_params(SHAPES, "xla"), state_bits=8, weight_decay=0.03)
    with xla_counts() as counts:
        train(ours, 3)
    assert counts.compiles <= 1 and counts.host_reads == 0
