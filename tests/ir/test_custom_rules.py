"""A user's own rule gets every back end, and a clear error when it breaks the interface."""

import math
import re
from pathlib import Path

import pytest
import torch

import xla_optim
from xla_optim import ops, optimizers

from support import cases
from support.rules import batched_mix, elementwise_mix, optimizer_for, shaped_mix
from support.training import backends_of, give_grads, make_params, snapshot, train

BACKENDS = [
    pytest.param("xla", marks=pytest.mark.xla),
    "kernel",
    "foreach",
    "tensor",
]


def on(backend, monkeypatch, shapes):
    if backend != "xla":
        monkeypatch.setenv("XLA_OPTIM_BACKEND", backend)
    return make_params(shapes, "xla" if backend == "xla" else "cpu")


@pytest.mark.parametrize("mix", [elementwise_mix, shaped_mix, batched_mix])
@pytest.mark.parametrize("backend", BACKENDS)
def test_primitives_match_torchs(backend, mix, monkeypatch):
    params = on(backend, monkeypatch, cases.MATRICES)
    optimizer = optimizer_for(lambda p, g, state, hyper: (mix(ops, p, g, hyper.lr), {}))(params)
    if backend == "kernel" and mix is not elementwise_mix:
        with pytest.raises(RuntimeError, match="multiplies or transposes"):
            train(optimizer, 1)
        return
    expected = make_params(cases.MATRICES)
    give_grads(expected, 0)
    actual = snapshot(train(optimizer, 1))["params"]
    torch.testing.assert_close(actual, [mix(torch, p, p.grad, 0.5) for p in expected])
    assert backends_of(optimizer) == {backend}


@pytest.mark.parametrize("backend", BACKENDS)
def test_sums_over_all_parameters_may_build_on_each_other(backend, monkeypatch):
    def update(param, grad, state, hyper):
        mean = ops.sum_all(grad, "sum") / ops.sum_all(ops.full_like(grad, 1), "elements")
        spread = ops.sqrt(ops.sum_all((hyper.lr * (grad - mean)) ** 2, "squares"))
        return param - (grad - mean) / spread * ops.sum_all(1, "tensors"), {}

    params, expected = on(backend, monkeypatch, cases.SHAPES), make_params(cases.SHAPES)
    optimizer = optimizer_for(update)([{"params": params[:2]}, {"params": params[2:]}])
    give_grads(expected, 0)
    grads = torch.cat([param.grad.flatten() for param in expected])
    spread = (0.5 * (grads - grads.mean())).norm()
    torch.testing.assert_close(
        snapshot(train(optimizer, 1))["params"],
        [param - (param.grad - grads.mean()) / spread * 5 for param in expected],
    )


def test_built_in_rules_use_no_private_hook():
    source = "".join(map(Path.read_text, Path(optimizers.__file__).parent.glob("*.py")))
    assert not re.findall(r"hyper\._|import .*\b(?:apply|tensor_op|Op)\b", source)
    assert not [name for name in vars(xla_optim.Rule) if re.match("_[a-z]", name)]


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
        (lambda p, g, s, h: (p @ g, s), ValueError, "in @"),
        (lambda p, g, s, h: (ops.sqrt("4"), s), TypeError, r"ops\.sqrt: .* not '4'"),
        (lambda p, g, s, h: (ops.sum(p, (0, 2)), s), IndexError, r"ops\.sum: .* dim=2"),
        (lambda p, g, s, h: (ops.mean(p, (0, -2)), s), ValueError, r"ops\.mean: .* different"),
        (lambda p, g, s, h: (ops.max(h.lr), s), TypeError, r"ops\.max: expected a tensor"),
        (lambda p, g, s, h: (ops.round_to(p, torch.int8), s), TypeError, r"ops\.round_to: "),
        (lambda p, g, s, h: (ops.zeros_like(None), s), TypeError, r"ops\.zeros_like: "),
        (lambda p, g, s, h: (p.reshape(4, -1), s), ValueError, "reshape cannot"),
        (lambda p, g, s, h: (p.transpose(0, 2), s), IndexError, "transpose got dim=2"),
        (
            lambda p, g, s, h: (p * ops.sum_all(g, "a") * ops.sum_all(p, "a"), s),
            ValueError,
            "named",
        ),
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
