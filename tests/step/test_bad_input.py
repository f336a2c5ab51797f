"""Bad input gets an error that names its cause, and changes nothing."""

import warnings

import pytest
import torch

import xla_optim
from xla_optim.compat import xla_runtime

from support import cases
from support.training import (
    assert_identical,
    give_grads,
    make_params,
    run_python,
    snapshot,
    to_device,
    train,
)


def spoil_with_integers(optimizer, params):
    params.append(to_device(torch.ones(2, dtype=torch.int32), params[0].device))
    params[-1].grad = params[-1].clone()
    optimizer.param_groups[1]["params"].append(params[-1])
    return optimizer.param_groups[1]["params"].pop


def spoil_entry(key, value):
    def spoil(optimizer, params):
        state = optimizer.state[params[3]]
        good, state[key] = state[key], value
        return lambda: state.update({key: good})

    return spoil


def spoil_option(name, value):
    def spoil(optimizer, params):
        group = optimizer.param_groups[1]
        good, group[name] = dict(group), value
        return lambda: (group.clear(), group.update(good))

    return spoil


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (spoil_with_integers, TypeError, "parameter 3 of group 1 is torch.int32"),
        (
            spoil_entry("exp_avg", torch.ones(4)),
            ValueError,
            r"'exp_avg' of parameter 1 of group 1 .* \(2, 3, 4\), found shape \(4,\)",
        ),
        (spoil_entry("step", torch.ones(2)), ValueError, "'step' of parameter 1 .* one number"),
        (spoil_entry("exp_avg", "zeros"), ValueError, "found str"),
        (spoil_option("lr", torch.ones(2)), ValueError, "Tensor lr must be 1-element"),
        (spoil_option("lr", {"a": 1}), TypeError, "'lr' in group 1 must be a number"),
        (spoil_option("lr", "1e-3"), TypeError, "'1e-3'"),
        (spoil_option("rounding", "up"), ValueError, "rounding must be one of"),
        (spoil_option("max_grad_norm", 1.0), ValueError, "every parameter group"),
    ],
)
def test_a_refused_step_changes_nothing(spoil, error, message, device):
    def build():
        params = make_params(cases.SHAPES, device)
        return params, train(xla_optim.Adam([{"params": params[:2]}, {"params": params[2:]}]), 2)

    params, optimizer = build()
    before = snapshot(optimizer)
    mend = spoil(optimizer, params)
    with pytest.raises(error, match=message):
        optimizer.step()
    mend()
    assert_identical(optimizer, before)
    assert_identical(train(optimizer, 1, start=2), train(build()[1], 1, start=2))


def test_a_failing_closure_leaves_the_optimizer_usable(device):
    optimizer = train(xla_optim.Adam(make_params(cases.SHAPES, device)), 1)
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    assert_identical(
        train(optimizer, 1, start=1), train(xla_optim.Adam(make_params(cases.SHAPES, device)), 2)
    )


@pytest.mark.xla
def test_a_failure_just_before_the_commit_leaves_the_optimizer_usable(monkeypatch):
    optimizer = train(xla_optim.NAdam(make_params(cases.SHAPES, "xla")), 1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(xla_runtime, "upload", lambda *_: 1 / 0)
        optimizer.step()
    assert_identical(
        train(optimizer, 1, start=1), train(xla_optim.NAdam(make_params(cases.SHAPES, "xla")), 2)
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"lr": -1}, ValueError, "Invalid learning rate: -1"),
        ({"eps": float("nan")}, ValueError, "Invalid epsilon value: nan"),
        ({"max_grad_nrom": 1}, TypeError, "unexpected keyword argument 'max_grad_nrom'"),
        ({"master_weights": True, "rounding": "kahan"}, ValueError, "Choose one"),
        ({"state_dtype": torch.int8}, ValueError, "state_dtype must be one of"),
        ({"max_grad_norm": 0}, ValueError, "positive number"),
        ({"max_grad_norm": 1, "grad_norm_type": 1}, ValueError, "2 or inf"),
        ({"grad_norm_type": float("inf")}, ValueError, "no effect without max_grad_norm"),
        ({"differentiable": True, "skip_nonfinite": True}, ValueError, "with skip_nonfinite"),
        ({"differentiable": True, "fused": True}, RuntimeError, "does not support"),
    ],
)
def test_refused_at_construction(options, error, message):
    with pytest.raises(error, match=message):
        xla_optim.AdamW(make_params([(2,)]), **options)


def test_a_refused_group_is_not_added():
    optimizer = xla_optim.Muon(make_params([(2, 2)]))
    with pytest.raises(ValueError, match="2D"):
        optimizer.add_param_group({"params": make_params([(2,)])})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (xla_optim.Adam, "Adam does not support sparse gradients"),
        (lambda p: xla_optim.Adagrad(p, weight_decay=0.1), "not compatible with sparse"),
    ],
)
def test_unsupported_sparse_gradients(build, message):
    (param,) = make_params([(3, 2)])
    param.grad = torch.ones(3, 2).to_sparse()
    with pytest.raises(RuntimeError, match=message):
        build([param]).step()


@pytest.mark.xla
def test_sparse_gradients_on_xla():
    # torch refuses to attach one directly, so attach it first and swap the data afterwards.
    class Param(torch.nn.Parameter):
        grad = torch.ones(3, 2).to_sparse()

    optimizer = xla_optim.SGD([Param(torch.ones(3, 2).to("xla"))])
    with pytest.raises(RuntimeError, match="XLA does not support sparse gradients"):
        optimizer.step()


@pytest.mark.xla
def test_one_warning_when_the_model_moved_after_the_optimizer_was_built():
    model = torch.nn.Linear(2, 2)
    optimizer = xla_optim.Adam(model.parameters())
    model.to("xla")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            model(torch.ones(2).to("xla")).sum().backward()
            optimizer.step()
    (warning,) = caught
    assert "build the optimizer after model.to" in str(warning.message)


def test_no_warning_for_an_idle_parameter(device):
    params = make_params(cases.SHAPES, device)
    give_grads(params, 0, missing=(1,))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        optimizer = xla_optim.Adam(params)
        optimizer.step()
    assert params[1] not in optimizer.state


def test_mismatched_versions_are_named(tmp_path):
    info = tmp_path / "torch_xla-2.3.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: torch_xla\nVersion: 2.3.0\n")
    (tmp_path / "torch_xla.py").write_text("raise ImportError('undefined symbol')")
    script = """
import warnings
with warnings.catch_warnings(record=True) as caught:
    import xla_optim
print(*(w.message for w in caught))
from xla_optim.tools.cli import main
print("status", main(["doctor"]), main(["bench"]))
"""
    output = run_python("-c", script, cwd=tmp_path)
    assert (
        output.count(f"torch {torch.__version__} and torch_xla 2.3.0 do not match") == 1
    )  # By doctor.
    assert "status 1 2" in output


def test_import_starts_and_changes_nothing():
    script = """
import os, sys, torch
before = dict(os.environ)
import xla_optim
assert dict(os.environ) == before
assert not torch.cuda.is_initialized()
print([name for name in ("torch_xla", "torch._dynamo", "triton") if name in sys.modules])
"""
    assert run_python("-c", script).strip() == "[]"


@pytest.mark.xla
def test_a_torch_xla_that_imports_is_used_whatever_its_version():
    script = """
import importlib.metadata, warnings, torch
real = importlib.metadata.version
importlib.metadata.version = lambda name: "2.1.0+git" if name == "torch_xla" else real(name)
with warnings.catch_warnings(record=True) as caught:
    import xla_optim
assert not caught
import torch_xla
param = torch.zeros(1).to("xla").requires_grad_()
param.grad = torch.ones(1).to("xla")
xla_optim.SGD([param], lr=0.5).step()
print(param.item())
"""
    assert run_python("-c", script).strip() == "-0.5"


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("LAMB", "trust_ratio", "false"),
        ("Adam", "amsgrad", "false"),
        ("SGD", "nesterov", "no"),
        ("SGD", "dampening", "0.1"),
        ("Muon", "ns_steps", "5"),
        ("Muon", "ns_coefficients", 3.0),
        ("Adafactor", "eps", 1e-3),
        ("TransformersAdafactor", "beta1", "0.5"),
        ("Prodigy", "decouple", "False"),
        ("AdamWScheduleFree", "r", "1"),
    ],
)
def test_an_option_of_the_wrong_type_is_named(name, option, value):
    kind, params = getattr(xla_optim, name), make_params([(2, 2)])
    with pytest.raises(TypeError, match=f"'{option}' must be"):
        kind(params, **{option: value})
    with pytest.raises(TypeError, match=f"'{option}' in group 0 must be"):
        kind([{"params": params, option: value}])


def test_bad_options_in_the_environment_fail_the_import():
    with pytest.raises(AssertionError, match="ValueError: max_grad_norm='banana'"):
        run_python("-c", "import xla_optim", env={"XLA_OPTIM_OPTIONS": "max_grad_norm=banana"})
