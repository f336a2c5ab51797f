"""A checkpoint loads whole or raises, through torch.distributed.checkpoint too."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as helpers

import xla_optim

from support import cases
from support.training import assert_identical, make_params, params_of, snapshot, to_device, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
SHAPES = [(5, 3), (4, 4)]
FLAT = helpers.StateDictOptions(flatten_optimizer_state_dict=True)


def through_files(saved, optimizer, path, **planner):
    dcp.save({"optimizer": saved}, checkpoint_id=path)
    optimizer.init_state()
    contents = {"optimizer": optimizer.state_dict()}
    dcp.load(contents, checkpoint_id=path, planner=dcp.DefaultLoadPlanner(**planner))
    optimizer.load_state_dict(contents["optimizer"])
    return optimizer


FORMS = [
    {},
    {"state_bits": 8},
    {"rounding": "nearest"},
    {"rounding": "kahan", "max_grad_norm": 1.0},
    {"master_weights": True},
    {"state_dtype": torch.float32, "ema_decay": 0.5},
]


@pytest.mark.parametrize("partial", [False, True])
@pytest.mark.parametrize("other", FORMS[1:], ids=str)
@pytest.mark.parametrize("is_saved", [False, True])
def test_a_distributed_checkpoint_loads_as_a_plain_one(other, is_saved, partial, device, tmp_path):
    def build(options):
        return xla_optim.AdamW(make_params(SHAPES, device, torch.bfloat16), lr=0.1, **options)

    saving, loading = (other, {}) if is_saved else ({}, other)
    saved, plain = train(build(saving), 2).state_dict(), build(loading)
    ours = through_files(saved, build(loading), tmp_path, allow_partial_load=partial)
    plain.load_state_dict(saved)
    assert ours.state_dict()["param_groups"] == plain.state_dict()["param_groups"]
    assert_identical(train(ours, 1, start=2), train(plain, 1, start=2))


@pytest.mark.parametrize(
    "case",
    [cases.Case("SGD", {}), cases.Case("SGD", {"momentum": 0.9}), cases.Case("Lion", {})],
    ids=str,
)
def test_a_16_bit_checkpoint_without_a_count_needs_no_flag(case, device, tmp_path):
    def build(**options):
        return case.ours(make_params(SHAPES, device, torch.bfloat16), **options)

    old = train(build(rounding="nearest"), 2)
    saved, expected = old.state_dict(), snapshot(old)["state"]
    del saved["param_groups"][0]["rounding"]  # As every release up to 0.3.0 wrote it.
    found = snapshot(through_files(saved, build(), tmp_path))["state"]
    assert [entries.pop("rounding_step") for entries in found.values()] == [0, 0]
    torch.testing.assert_close({k: x for k, x in found.items() if x}, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "forms", [*((form, {}) for form in FORMS[1:]), ({}, {"state_bits": 8})], ids=str
)
def test_a_flattened_checkpoint_of_another_form_is_refused(forms, tmp_path):
    model, flat = torch.nn.Linear(2, 2).bfloat16(), FLAT
    first, second = (train(xla_optim.Adam(model.parameters(), **x), 1) for x in forms)
    dcp.save(helpers.get_optimizer_state_dict(model, first, options=flat), checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match="Only one of the checkpoint"):
        dcp.load(
            helpers.get_optimizer_state_dict(model, second, options=flat),
            checkpoint_id=tmp_path,
            planner=dcp.DefaultLoadPlanner(allow_partial_load=True),
        )


def test_a_flattened_checkpoint_needs_no_count():
    model = torch.nn.Linear(2, 2).bfloat16()
    theirs, ours = (x(model.parameters(), momentum=0.9) for x in (torch.optim.SGD, xla_optim.SGD))
    saved = helpers.get_optimizer_state_dict(model, train(theirs, 2), options=FLAT)
    model.zero_grad()
    helpers.set_optimizer_state_dict(model, ours, saved, options=FLAT)
    assert_identical(ours, theirs)


def test_counts_that_another_library_keeps_as_numbers(tmp_path):
    ours, resumed = (xla_optim.Adam(make_params(SHAPES)) for _ in range(2))
    saved = copy.deepcopy(train(ours, 2).state_dict())
    for entries in saved["state"].values():
        entries["step"] = 2
    found = snapshot(through_files(saved, resumed, tmp_path))
    torch.testing.assert_close(found["state"], snapshot(ours)["state"])


def test_state_of_another_shape_is_still_refused(tmp_path):
    saved = train(
        xla_optim.Adam(make_params([(8, 4)]), state_bits=8, ema_decay=0.5), 1
    ).state_dict()
    with pytest.raises(dcp.CheckpointException, match="Size mismatch"):
        through_files(saved, xla_optim.Adam(make_params([(4, 4)]), state_bits=8), tmp_path)


@pytest.mark.parametrize("beta1", [0.9, 0.0])
def test_the_authors_ademamix_checkpoint(beta1, device):
    def build():
        return xla_optim.AdEMAMix(make_params(SHAPES, device), betas=(beta1, 0.99, 0.999))

    ours, resumed = train(build(), 2), build()
    saved = {"param_groups": ours.state_dict()["param_groups"], "state": snapshot(ours)["state"]}
    for entries in saved["state"].values():
        fast = entries.pop("exp_avg")
        entries.update(step=2, exp_avg_fast=fast if beta1 else None)
    for param, value in zip(params_of(resumed), snapshot(ours)["params"], strict=True):
        param.data = to_device(value, device)
    resumed.load_state_dict(saved)
    found, expected = (snapshot(train(x, 2, start=2)) for x in (resumed, ours))
    torch.testing.assert_close(found, expected)


# These keep the same entries, or torch loads the one into the other.
ALIKE = [{"Adam", "AdamW", "RAdam", "LAMB"}, {"SGD", "Muon"}]


@cases.over(cases.ONE_EACH)
def test_the_checkpoint_of_another_rule_is_refused(case):
    saved, accepted = train(case.ours(make_params(SHAPES)), 1).state_dict(), set()
    for other in cases.ONE_EACH:
        optimizer = other.ours(make_params(SHAPES))
        before = copy.deepcopy(optimizer.state_dict())
        try:
            optimizer.load_state_dict(saved)
            accepted.add(other.name)
        except ValueError:
            torch.testing.assert_close(optimizer.state_dict()["state"], before["state"])
            assert optimizer.state_dict()["param_groups"] == before["param_groups"]
    allowed = next((names for names in ALIKE if case.name in names), {case.name})
    assert case.name in accepted
    assert accepted <= allowed | ({"Adam", "AdamW"} if case.name == "NAdam" else set())


def test_an_average_keeps_moving_in_a_run_that_was_not_asked_for_it(device):
    params = make_params(SHAPES, device)

    def resumed(earlier, **options):
        optimizer = xla_optim.Adam(params, **options)
        optimizer.load_state_dict(earlier.state_dict() | {"state": snapshot(earlier)["state"]})
        return optimizer

    without = train(resumed(train(xla_optim.Adam(params, ema_decay=0.5), 2)), 5, start=2)
    unbroken = train(xla_optim.Adam(make_params(SHAPES, device), ema_decay=0.5), 7)
    assert_identical(resumed(without, ema_decay=0.5), unbroken)
