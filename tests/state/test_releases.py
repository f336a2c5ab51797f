"""Holds this commit to the pickles and the public surface of every release."""

import ast
import json
import pickle
from pathlib import Path

import pytest
import torch

import xla_optim
from xla_optim.combination import Combined

from support import releases, surface
from support.own_rule import Damped
from support.training import assert_same, make_params, params_of, train

pytestmark = pytest.mark.core

FIXTURES = Path(__file__).parents[1] / "fixtures"
VERSIONS = sorted(path.stem for path in FIXTURES.glob("*.pt"))
PICKLES = [
    pytest.param(
        device, saved, id=f"{version}-{device}-{name}", marks=[pytest.mark.xla] * (device == "xla")
    )
    for version in VERSIONS
    for (device, name), saved in releases.read_pickles(FIXTURES / f"{version}.pickles.xz").items()
]


def surface_of(version):
    return json.loads((FIXTURES / f"{version}.surface.json").read_text())


@pytest.mark.parametrize(("device", "saved"), PICKLES)
def test_pickled_optimizer_opens_whole_and_continues(device, saved):
    optimizer = pickle.loads(saved["pickle"])
    params = params_of(optimizer)
    assert (
        type(optimizer)
        is {**vars(xla_optim), "Damped": Damped, "Combined": Combined}[saved["class"]]
    )
    assert {param.device.type for param in params} == {device}
    assert int(optimizer.skipped_steps) == saved["skipped_steps"]
    for index, entry in saved["saved"]["state"].items():
        live = {key: optimizer.state[params[index]][key].cpu() for key in entry}
        torch.testing.assert_close(live, entry, rtol=0, atol=0, check_dtype=False)
    assert_same(optimizer, saved["saved"], rtol=0, atol=0)
    for group, old in zip(optimizer.state_dict()["param_groups"], saved["groups"], strict=True):
        assert group.items() >= old.items()

    train(optimizer, 3, start=3)
    # Another CPU or torch may round the last bit otherwise, and Muon iterates in bfloat16.
    narrow = params[0].dtype is not torch.float32 or saved["class"] == "Muon"
    rtol = max(1e-5, torch.finfo(params[0].dtype).eps)
    assert_same(optimizer, saved["continued"], rtol=rtol, atol=2e-4 if narrow else 1e-6)
    if saved["skipped_steps"]:
        releases.step_on_nan(optimizer)
        assert int(optimizer.skipped_steps) == saved["skipped_steps"] + 1


@pytest.mark.parametrize("version", VERSIONS)
def test_public_surface_is_kept(version):
    broken = surface.breaks(surface_of(version), surface.describe(inherited=True))
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize("version", VERSIONS)
def test_every_optimizer_takes_every_keyword_option(version):
    keywords = {
        name.removeprefix("option "): ast.literal_eval(default)
        for name, default in surface_of(version)["defaults"].items()
        if name.startswith("option ")
    }
    assert keywords
    for kind in [*surface.optimizer_classes().values(), Damped]:
        kind(make_params([(2, 2)]), **keywords)


@pytest.mark.parametrize(
    ("later", "compatible"),
    [
        (lambda a, b=1, *, c=2, **renamed: 0, True),
        (lambda a, b=1, new=0, *, newer=0, c=2, **more: 0, True),
        (lambda a, new=0, b=1, *, c=2, **more: 0, False),
        (lambda a, b=1, *, new, c=2, **more: 0, False),
        (lambda a, b=3, *, c=2, **more: 0, False),
        (lambda a, *, b=1, c=2, **more: 0, False),
        (lambda renamed, b=1, *, c=2, **more: 0, False),
        (lambda a, b=1, **more: 0, False),
        (lambda a, b=1, *, c=2: 0, False),
    ],
)
def test_only_additions_to_a_signature_are_compatible(later, compatible):
    old, new = (
        {"signatures": {"f": surface.signature(function)}}
        for function in (lambda a, b=1, *, c=2, **more: 0, later)
    )
    assert (not surface.breaks(old, new)) == compatible


def test_only_additions_to_the_rest_are_compatible():
    old = {"names": {"x": ["a"], "y": []}, "tuples": {"x": ["a"]}, "defaults": {"x": "1"}}
    grown = {"names": {"x": ["0", "a"], "y": []}, "tuples": {"x": ["a", "b"]}}
    changed = {"names": {"x": ["b"]}, "tuples": {"x": ["b", "a"]}, "defaults": {"x": "2"}}
    assert surface.breaks(old, {**grown, "defaults": {"x": "1", "y": "2"}}) == []
    assert len(surface.breaks(old, changed)) == 4
