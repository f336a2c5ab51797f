"""What importing the package does, and what happens when the shim cannot run."""

import json
import os
import warnings

import pytest
import torch

from xla_optim import build_cache, config, shim, skip_meta_reference

IMPORT_ONLY = """
import sys, torch, xla_optim
assert "torch_xla" not in sys.modules
assert "xla_optim" not in torch._C._dispatch_dump("aten::add_.Tensor")
assert not xla_optim.shim.is_enabled()
"""

TRAIN = """
import json, sys, warnings, torch

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    other_library = torch.library.Library("aten", "IMPL")
    other_library.impl("exp_", lambda tensor: tensor, "Functionalize")
print("importing xla_optim", file=sys.stderr)

import xla_optim
assert "torch_xla" not in sys.modules
assert "xla_optim" not in torch._C._dispatch_dump("aten::exp_"), "another library's op was taken"
import torch_xla
from torch_xla.debug import metrics

def train():
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 2).to("xla")
    optimizer = torch.optim.Adam(model.parameters())
    before = xla_optim.shim.fast_path_calls()
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.ones(3).to("xla")).square().sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        torch_xla.sync()
    return {
        "weight": model.weight.tolist(),
        "fast calls": xla_optim.shim.fast_path_calls() - before,
        "compiles": metrics.metric_data("CompileTime")[0],
        "aliased": max(count for _, count in metrics.metric_data("InputOutputAliasCount")[2]),
    }

on = train()
with xla_optim.skip_meta_reference(False):
    print(json.dumps([on, train()]))
"""


@pytest.fixture
def unloaded(monkeypatch, tmp_path):
    """The loader as it is in a new process with an empty cache."""
    monkeypatch.setattr(shim, "_library", None)
    monkeypatch.setattr(shim, "_has_failed", False)
    monkeypatch.setenv("XLA_OPTIM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def test_import_changes_nothing_and_checks_the_environment(run_python, tmp_path):
    result = run_python("-c", IMPORT_ONLY, XLA_OPTIM_CACHE_DIR=str(tmp_path), XLA_OPTIM_WACH="1")
    assert "Did you mean XLA_OPTIM_WATCH?" in result.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.xla
def test_variable_turns_the_shim_on_for_unmodified_adam(run_python):
    name = "TORCH_DISABLE_FUNCTIONALIZATION_META_REF"
    result = run_python("-c", TRAIN, **{name: "1"})
    on, off = json.loads(result.stdout)
    assert on.pop("fast calls") >= 3 * 2 * 5  # Steps, parameters, and Adam's in-place ops.
    assert off.pop("fast calls") == 0
    assert on == off  # The second run adds no compile: its graphs are the same.
    assert on["aliased"] >= 6  # Two parameters and their two moments.
    assert "Overriding" not in result.stderr.split("importing xla_optim")[1]


@pytest.mark.xla
@pytest.mark.parametrize("cause", ["apt install g", "supports torch up to"])
def test_unavailable_shim_warns_once_and_training_goes_on(unloaded, monkeypatch, tmp_path, cause):
    import torch_xla

    if cause == "apt install g":
        monkeypatch.setenv("CXX", "no-such-compiler")
    else:
        monkeypatch.setattr(config, "torch_release", lambda: (3, 0))
    tensor = torch.ones(2).to(torch_xla.device())
    with pytest.warns(UserWarning, match=cause) as caught:
        for _ in range(3):
            with skip_meta_reference():
                tensor.mul_(2)
    assert [warning.filename for warning in caught] == [__file__]
    assert tensor.tolist() == [8, 8]
    with pytest.raises(build_cache.BuildError, match=cause):
        shim.build()


@pytest.mark.xla
def test_build_fills_the_cache_and_leaves_the_shim_off(monkeypatch):
    monkeypatch.setattr(shim, "_library", None)
    assert shim.build().is_relative_to(os.environ["XLA_OPTIM_CACHE_DIR"])
    assert not shim.is_enabled()


def test_without_torch_xla_there_is_nothing_to_build(unloaded, monkeypatch, tmp_path):
    monkeypatch.setattr(shim, "_has_torch_xla", lambda: False)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with skip_meta_reference(), pytest.raises(build_cache.BuildError, match="not installed"):
            shim.build()
    assert list(tmp_path.iterdir()) == []


def test_decorator_without_parentheses_is_an_error():
    with pytest.raises(TypeError, match="with the parentheses"):
        skip_meta_reference(print)
