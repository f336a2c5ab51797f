"""A user's own rule gets every back end, and a clear error when it breaks the interface."""

import math

import pytest
import torch

import xla_optim
from xla_optim import ops

from support import cases
from support.rules import elementwise_mix, optimizer_for, shaped_mix
from support.training import backends_of, give_grads, make_params, snapshot, train

BACKENDS = [
    pytest.param("xla", marks=[pytest.mark.xla, pytest.mark.core]),
    "kernel",
    "foreach",
    "tensor",
]


def on(backend, monkeypatch, shapes):
    if backend != "xla":
        monkeypatch.setenv("XLA_OPTIM_BACKEND", backend)
    return make_params(shapes, "xla" if backend == "xla" else "cpu")


@pytest.mark.parametrize("mix", [elementwise_mix, shaped_mix])
@pytest.mark.parametrize("backend", BACKENDS)
def test_primitives_match_torchs(backend, mix, monkeypatch):
    params = on(backend, monkeypatch, cases.MATRICES)
    optimizer = optimizer_for(lambda p, g, state, hyper: (mix(ops, p, g, hyper.lr), {}))(params)
    if backend == "kernel" and mix is shaped_mix:
        with pytest.raises(RuntimeError, match="not element-wise"):
            train(optimizer, 1)
        return
    expected = make_params(cases.MATRICES)
    give_grads(expected, 0)
    actual = snapshot(train(optimizer, 1))["params"]
    torch.testing.assert_close(actual, [mix(torch, p, p.grad, 0.5) for p in expected])
    assert backends_of(optimizer) == {backend}


@pytest.mark.parametrize("backend", BACKENDS)
def test_state_may_start_from_and_swap_with_the_parameter(backend, monkeypatch):
    def init(param, hyper):
        return {"a": param * hyper.lr, "b": param, "fill": ops.zeros_like(param), "rate": 1.0}

    def update(param, grad, state, hyper):
        unused = ops.where(state["rate"] > 9, ops.sqrt(-1 - abs(grad)), 0)
        new = {"a": param, "b": state["a"] + 1, "fill": hyper.lr, "rate": state["rate"] / 2}
        return state["b"] * 2 + unused, new

    result = snapshot(train(optimizer_for(update, init)(on(backend, monkeypatch, [(4,)] * 2)), 2))
    start = make_params([(4,)])[0]
    torch.testing.assert_close(result["params"][0], start + 2)
    expected = {
        "a": 2 * start,
        "b": start + 1,
        "fill": torch.full((4,), 0.5),
        "rate": torch.tensor(0.25),
    }
    torch.testing.assert_close(result["state"][0], expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_quotient_may_replace_another_entry_than_its_divisor(backend, monkeypatch):
    def init(param, hyper):
        return {"a": ops.full_like(param, 4), "b": ops.zeros_like(param)}

    def update(param, grad, state, hyper):
        return param, {"a": grad, "b": grad / state["a"]}

    params = on(backend, monkeypatch, [(4,)])
    state = snapshot(train(optimizer_for(update, init)(params), 1))["state"][0]
    torch.testing.assert_close(state, {"a": params[0].grad.cpu(), "b": params[0].grad.cpu() / 4})


@pytest.mark.parametrize(
    ("update", "error", "message"),
    [
        (lambda p, g, s, h: (p if h.lr > 0 else g, s), TypeError, r"ops\.where"),
        (lambda p, g, s, h: (p - min(g, 1), s), TypeError, r"ops\.where"),
        (lambda p, g, s, h: (p * math.sqrt(h.lr), s), TypeError, r"ops\.sqrt"),
        (lambda p, g, s, h: (p * ops.norm(g).item(), s), TypeError, "read a value back"),
        (lambda p, g, s, h: (p * torch.ones(1), s), TypeError, "not Tensor"),
        (lambda p, g, s, h: (ops.where(g, p, p), s), TypeError, "Expected a condition"),
        (lambda p, g, s, h: (p * h.beta, s), AttributeError, "no option 'beta'. It has: lr"),
        (lambda p, g, s, h: p, TypeError, r"must return \(new_param, new_state\)"),
        (lambda p, g, s, h: (p, {}), ValueError, r"init\(\) made \['n', 'x'\]"),
        (lambda p, g, s, h: (p, {**s, "n": s["n"] * 0.5}), TypeError, "integer counter"),
        (lambda p, g, s, h: (p, {**s, "x": ops.norm(g)}), TypeError, "began as a number"),
        (lambda p, g, s, h: (ops.matmul(p, g), s), ValueError, "Cannot multiply"),
        (lambda p, g, s, h: (p + ops.zeros((4, 2, 3)), s), ValueError, "new value has"),
    ],
)
def test_mistakes_are_explained(update, error, message):
    optimizer = optimizer_for(update, lambda p, h: {"n": 0, "x": 0.0})(make_params([(2, 3)]))
    with pytest.raises(error, match=message):
        train(optimizer, 1)
    assert not optimizer.state


def test_an_optimizer_needs_a_rule():
    with pytest.raises(TypeError, match=r"instance of xla_optim\.Rule"):
        xla_optim.Optimizer(make_params([(1,)]), {})
