"""Holds this commit to the pickles and the public surface of every release."""

import ast
import io
import json
import pickle
from pathlib import Path

import pytest
import torch

import xla_optim
from xla_optim.combination import Combined

from support import narrow_releases, releases, surface
from support.own_rule import Damped
from support.training import assert_same, make_params, params_of, snapshot, to_device, train

FIXTURES = Path(__file__).parents[1] / "fixtures"
VERSIONS = sorted(path.stem for path in FIXTURES.glob("*.pt"))
PICKLES = [
    pytest.param(
        device, saved, id=f"{version}-{device}-{name}", marks=[pytest.mark.xla] * (device == "xla")
    )
    for version in VERSIONS
    for (device, name), saved in releases.read_pickles(FIXTURES / f"{version}.pickles.xz").items()
]
NARROW = [
    pytest.param(*key, saved, id="-".join(key), marks=[pytest.mark.xla] * (key[0] == "xla"))
    for key, saved in releases.read_pickles(FIXTURES / "0.2.0.narrow.xz").items()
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
        own = optimizer.param_groups[0] | optimizer.state[params[index]]
        live = {
            key: torch.as_tensor(own[key], dtype=x.dtype).cpu().reshape(x.shape)
            for key, x in entry.items()
        }
        torch.testing.assert_close(live, entry, rtol=0, atol=0, check_dtype=False)
    assert_same(optimizer, saved["saved"], rtol=0, atol=0)
    for group, old in zip(optimizer.state_dict()["param_groups"], saved["groups"], strict=True):
        assert group.items() >= old.items()

    releases.resume(optimizer)
    # Another CPU or torch may round the last bit otherwise, and Muon iterates in bfloat16.
    narrow = params[0].dtype is not torch.float32 or "Muon" in saved["class"]
    rtol = max(1e-5, torch.finfo(params[0].dtype).eps)
    assert_same(optimizer, saved["continued"], rtol=rtol, atol=2e-4 if narrow else 1e-6)
    if saved["skipped_steps"]:
        releases.step_on_nan(optimizer)
        assert int(optimizer.skipped_steps) == saved["skipped_steps"] + 1


def test_a_pickle_of_a_later_format_is_refused():
    state = xla_optim.SGD(make_params([(1,)])).__getstate__()
    state["_xla_optim"]["format"] += 1
    with pytest.raises(ValueError, match="later release"):
        object.__new__(xla_optim.SGD).__setstate__(state)


@pytest.mark.parametrize("form", ["checkpoint", "pickle"])
@pytest.mark.parametrize(("device", "name", "saved"), NARROW)
def test_narrow_state_opens_whole_and_continues(device, name, saved, form):
    checkpoint = torch.load(io.BytesIO(saved["checkpoint"]), weights_only=True)
    if form == "pickle":
        optimizer = pickle.loads(saved["pickle"])
    else:
        params = [to_device(x, device).requires_grad_() for x in saved["saved"]["params"]]
        optimizer = narrow_releases.build(name, params)
        optimizer.load_state_dict(checkpoint)
    is_migrated = name.startswith("asked-float16") and not name.endswith("undivided")
    migrated = {"state_dtype": torch.float32} if is_migrated else {}
    groups = optimizer.state_dict()["param_groups"]
    for group, old in zip(groups, checkpoint["param_groups"], strict=True):
        assert group.items() >= (old | migrated).items()

    def stored_part(expected):
        """Without the count for the noise, where only one of the two needs it."""
        found = snapshot(optimizer)
        for index, entry in found["state"].items():
            if "rounding_step" not in expected["state"][index]:
                entry.pop("rounding_step", None)
        return found

    assert_same(stored_part(saved["saved"]), saved["saved"], rtol=0, atol=0, check_dtype=False)

    for group in optimizer.param_groups:
        group.setdefault("rounding", "nearest")  # The upgrade step, for the release's results.
    train(optimizer, 3, start=3)
    kept = groups[0].get("state_dtype", torch.float32)
    found, expected = snapshot(optimizer), saved["continued"]
    rtol = max(1e-5, torch.finfo(found["params"][0].dtype).eps)
    torch.testing.assert_close(found["params"], expected["params"], rtol=rtol, atol=2e-4)
    # The release rounded its state to nearest on each of the three steps.
    eps = torch.finfo(torch.bfloat16 if "bfloat16" in name else torch.float16).eps
    for index, entry in expected["state"].items():
        for key in entry.keys() - {"rounding_step", "kahan_compensation"}:
            new, old = found["state"][index][key], entry[key].float()
            assert not old.ndim or new.dtype is kept
            atol = 3 * eps * old.abs().max().item()
            torch.testing.assert_close(new.float(), old, rtol=0, atol=atol)
    if form == "pickle" and not name.endswith("combined"):
        optimizer.add_param_group({"params": make_params([(2, 2)], device)})
        assert optimizer.param_groups[1].get("state_dtype", torch.float32) is kept


@pytest.mark.parametrize("version", VERSIONS)
def test_public_surface_is_kept(version):
    old = surface_of(version)
    old["defaults"]["option rounding"] = "None"  # docs/upgrading.md gives the step.
    broken = surface.breaks(old, surface.describe(inherited=True))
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
