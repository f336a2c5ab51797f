"""Each optimizer's docstring: its arguments are listed, its example trains, its equations hold."""

import doctest
import inspect
import re
import textwrap

import pytest
import torch

import xla_optim
from xla_optim.optimizers import BY_NAME

_DECAY = {"weight_decay": 0.1}
# Options that give every term of the equations an effect. A second row takes the other branches.
_EQUATION_CASES = [
    *((name, _DECAY | {"eps": 0.01}) for name in ("Adadelta", "Adam", "AdamW", "Adamax", "LAMB")),
    *((name, _DECAY | {"eps": 0.01}) for name in ("NAdam", "RAdam", "RMSprop", "Muon")),
    ("NorMuon", _DECAY | {"eps": 0.01}),
    *((name, _DECAY) for name in ("Adafactor", "Lion", "SGD")),
    ("Adagrad", _DECAY | {"eps": 0.01, "lr_decay": 0.1, "initial_accumulator_value": 0.5}),
    ("AdEMAMix", _DECAY | {"eps": 0.01, "beta3_warmup": 6, "alpha_warmup": 4}),
    ("Prodigy", _DECAY | {"eps": 0.01, "d0": 0.1, "d_coef": 50.0}),
    ("ASGD", _DECAY | {"lambd": 0.1, "t0": 3}),
    ("LAMB", {"trust_ratio": False}),
    ("Muon", {"nesterov": False}),
    ("RMSprop", {"centered": True, "momentum": 0.9}),
    ("Rprop", {"step_sizes": (0.02, 0.06)}),
    ("SGD", {"momentum": 0.9, "dampening": 0.2}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("TransformersAdafactor", _DECAY | {"relative_step": False, "beta1": 0.9, "eps": (0.1, 1e-3)}),
    ("TransformersAdafactor", {"lr": None, "scale_parameter": False}),
    ("TransformersAdafactor", {"lr": None, "warmup_init": True}),
]


def _on_tensors(function):
    return lambda *args: function(*(torch.as_tensor(x, dtype=torch.float64) for x in args))


_FUNCTIONS = {
    "max": _on_tensors(torch.maximum),
    "min": _on_tensors(torch.minimum),
    "sqrt": _on_tensors(torch.sqrt),
    "exp": _on_tensors(torch.exp),
    "log": _on_tensors(torch.log),
    "sum": torch.sum,
    "sign": torch.sign,
    "norm": torch.linalg.vector_norm,
    "where": lambda test, a, b: _on_tensors(lambda a, b: torch.where(test, a, b))(a, b),
    "mean": lambda x, dim: x.mean(dim, keepdim=True),
    "rms": lambda x: x.square().mean().sqrt(),
}


def test_every_exported_optimizer_is_in_the_table():
    exported = [getattr(xla_optim, name) for name in xla_optim.__all__]
    classes = {x for x in exported if isinstance(x, type) and issubclass(x, xla_optim.Optimizer)}
    assert classes - {xla_optim.Optimizer} == set(BY_NAME.values())


@pytest.mark.parametrize("name", BY_NAME)
def test_every_argument_is_described(name):
    kind = BY_NAME[name]
    section = inspect.cleandoc(kind.__doc__).partition("\nArgs:\n")[2].partition("\n\n")[0]
    described = re.findall(r"\w+", " ".join(re.findall(r"^    (\S.*?):", section, re.MULTILINE)))
    assert sorted(described) == sorted(
        [*inspect.signature(kind).parameters, *kind.rule.extra_options]
    )


@pytest.mark.parametrize("name", BY_NAME)
def test_the_example_moves_the_weights(name):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 3)
    before = model.weight.detach().clone()
    names = {"xla_optim": xla_optim, "model": model, "loss": model(torch.randn(2, 4)).sum()}
    for example in doctest.DocTestParser().get_examples(BY_NAME[name].__doc__):
        exec(example.source, names)
    assert type(names["optimizer"]) is BY_NAME[name]
    assert model.weight.isfinite().all() and (model.weight != before).all()


@pytest.mark.parametrize(("name", "options"), _EQUATION_CASES)
def test_the_equations_are_what_a_step_computes(name, options):
    """The equations are Python, and run here as they are printed."""
    block = inspect.cleandoc(BY_NAME[name].__doc__).partition("::\n\n")[2].partition("\n\n")[0]
    torch.manual_seed(0)
    for shape in [(5, 3)] if "Muon" in name else [(5, 3), (4,)]:
        start = torch.randn(shape, dtype=torch.float64)
        param = torch.nn.Parameter(start.clone())
        optimizer = BY_NAME[name]([param], **{"lr": 0.05, "foreach": False} | options)
        names = _starting_values(optimizer) | {"p": start.clone(), "p0": start}
        for t in range(1, 9):
            param.grad = torch.randn_like(param)
            exec(textwrap.dedent(block), names := names | {"t": t, "grad": param.grad.clone()})
            optimizer.step()
        change = names["p"] - start
        tolerance = (0.05 if "Muon" in name else 1e-6) * change.abs().max()  # Muon rounds.
        torch.testing.assert_close(param.detach() - start, change, rtol=0, atol=tolerance)
        if name == "ASGD":
            torch.testing.assert_close(optimizer.state[param]["ax"], names["ax"])


def _starting_values(optimizer):
    group = {**optimizer.rule.extra_options, **optimizer.param_groups[0]}
    if isinstance(optimizer, xla_optim.Adafactor):
        group["eps"] = (torch.finfo(torch.float64).eps, group["eps"][1])
    return {
        **_FUNCTIONS,
        **dict.fromkeys(("m", "v", "u", "b", "row", "col", "ax", "previous", "s", "r"), 0),
        **dict.fromkeys(("mu", "mu_product"), 1),
        **dict.fromkeys(("eta", "size"), group["lr"]),
        **dict(zip(("beta1", "beta2", "beta3"), group.get("betas", ()), strict=False)),
        "total": group.get("initial_accumulator_value"),
        **group,
    }
