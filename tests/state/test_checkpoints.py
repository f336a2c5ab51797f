"""State dicts: to and from torch.optim, old ones, misfits, and exact resumption."""

import copy
import io
from pathlib import Path

import pytest
import torch

import xla_optim

from support import cases, releases
from support.host_memory import assert_state_is_not_built_up
from support.training import (
    assert_identical,
    assert_same,
    give_grads,
    make_params,
    params_of,
    run_python,
    snapshot,
    sync,
    to_device,
    train,
    xla_counts,
)


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def continue_in(target, source, state_dict):
    target.load_state_dict(state_dict)
    with torch.no_grad():
        for new, old in zip(params_of(target), params_of(source), strict=True):
            # Copied from the CPU, a 0-d value is a buffer that torch_xla shares, and may donate.
            new.copy_(to_device(old.detach().cpu(), new.device))
    return target


def save_with_xm(state_dict, path):
    import torch_xla.core.xla_model as xm

    xm.save(state_dict, path)
    return torch.load(path, weights_only=True)


def save_distributed(source, target, path):
    import torch.distributed.checkpoint as dcp

    dcp.save({"optimizer": source.state_dict()}, checkpoint_id=path)
    if isinstance(target, xla_optim.Optimizer):
        target.init_state()
    else:
        train(target, 1)
    loaded = {"optimizer": target.state_dict()}
    dcp.load(loaded, checkpoint_id=path)
    return loaded["optimizer"]


@cases.over(cases.IN_TORCH)
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    "route", ["torch.save", "dcp", pytest.param("xm.save", marks=pytest.mark.xla)]
)
def test_both_ways_with_torch(case, route, device, tmp_path):
    def hand_over(source, target, name):
        if route == "dcp":
            saved = save_distributed(source, target, tmp_path / name)
        elif route == "xm.save":
            saved = save_with_xm(source.state_dict(), tmp_path / name)
        else:
            saved = through_a_file(source.state_dict())
        return continue_in(target, source, saved)

    first = train(case.reference(make_params(case.shapes)), 2)
    ours = train(hand_over(first, case.ours(make_params(case.shapes, device)), "in"), 2, start=2)
    last = train(hand_over(ours, case.reference(make_params(case.shapes)), "out"), 2, start=4)
    assert_same(last, train(case.reference(make_params(case.shapes)), 6), **case.tolerance)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_what_a_new_optimizer_lacks_is_loaded_in_place(device, tmp_path):
    def build():
        return xla_optim.SGD(make_params(cases.MATRICES, device), lr=0.1, momentum=0.9)

    source, target = train(build(), 1), build()
    source.param_groups[0]["momentum"] = 0.0
    for _ in range(2):
        source.step(found_inf=to_device(torch.ones(()), device))
        sync()
    target.load_state_dict(save_distributed(source, target, tmp_path))
    assert target.skipped_steps.item() == 2
    assert target.state_dict()["param_groups"] == source.state_dict()["param_groups"]


@pytest.mark.xla
def test_xm_save_of_state_that_is_held_across_steps(tmp_path):
    options = {"lr": 0.1, "skip_nonfinite": True}  # The counts are packed too.
    ours = xla_optim.Adam(make_params(cases.SHAPES, "xla"), **options)
    reference = torch.optim.Adam(make_params(cases.SHAPES), lr=0.1)
    held = train(ours, 1).state_dict()["state"]
    live = dict(enumerate(ours.state[param] for param in params_of(ours)))
    train(reference, 1)
    for step, state in enumerate([held, live, held], 1):
        give_grads(params_of(ours), step)
        ours.step()
        if step < 3:
            sync()
        expected = train(reference, 1, start=step).state_dict()["state"]
        torch.testing.assert_close(save_with_xm(state, tmp_path / "saved.pt"), expected)
    assert_same(train(ours, 1, start=4), train(reference, 1, start=4))


@pytest.mark.xla
def test_state_goes_to_the_device_tensor_by_tensor():
    shapes = [(160, 128)] * 4
    assert_state_is_not_built_up(lambda x: xla_optim.AdamW(make_params(shapes, "xla", x)), shapes)


def with_integer_steps(saved, device):
    for state in saved["state"].values():
        state["step"] = int(state["step"])


def with_steps_on_the_device(saved, device):
    for state in saved["state"].values():
        state["step"] = state["step"].to(device)


def without_newer_options(saved, device):
    for name in (
        "amsgrad",
        "maximize",
        "foreach",
        "capturable",
        "differentiable",
        "fused",
        "decoupled_weight_decay",
    ):
        saved["param_groups"][0].pop(name, None)


def with_foreign_flags(saved, device):
    saved["param_groups"][0].update(fused=True, capturable=True, foreach=True)


@pytest.mark.parametrize(
    "age", [with_integer_steps, with_steps_on_the_device, without_newer_options, with_foreign_flags]
)
def test_old_and_foreign_checkpoints(age, device):
    source = train(torch.optim.AdamW(make_params(cases.SHAPES), lr=0.1), 2)
    saved = through_a_file(source.state_dict())
    age(saved, device)
    ours = continue_in(xla_optim.AdamW(make_params(cases.SHAPES, device)), source, saved)
    assert_same(train(ours, 2, start=2), train(source, 2, start=2))
    assert not ours.param_groups[0]["capturable"]
    if device == "xla":
        with xla_counts() as counts:
            train(ours, 2)
        assert (counts.host_reads, counts.compiles) == (0, 0)


@pytest.mark.xla
@pytest.mark.parametrize(
    ("name", "options"),
    [("Adam", {}), ("AdamW", {}), ("SGD", {}), ("SGD", {"momentum": 0.9, "dampening": 0.5})],
)
def test_syncfree_checkpoints(name, options, tmp_path):
    from torch_xla.amp import syncfree

    def run(optimizer, steps):
        for step in steps:
            give_grads(params_of(optimizer), step)
            optimizer.step(found_inf=torch.tensor(0.0).to("xla"))
            sync()
        return optimizer

    source, ours = (
        getattr(library, name)(make_params(cases.MATRICES, "xla"), lr=0.1, **options)
        for library in (syncfree, xla_optim)
    )
    saved = save_with_xm(run(source, [0, 1]).state_dict(), tmp_path / "saved.pt")
    run(continue_in(ours, source, saved), [2, 3])
    reference = train(getattr(torch.optim, name)(make_params(cases.MATRICES), lr=0.1, **options), 4)
    torch.testing.assert_close(
        snapshot(ours)["params"], snapshot(reference)["params"], rtol=1e-4, atol=1e-5
    )


def saved_by(kind, shapes=cases.SHAPES, change=lambda saved: None):
    saved = train(kind(make_params(shapes), lr=0.5), 1).state_dict()
    change(saved)
    return saved


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: saved_by(torch.optim.RMSprop),
            "parameter 0 of group 0 lacks 'exp_avg'",
        ),
        (lambda: saved_by(torch.optim.Adamax), "parameter 0 of group 0 lacks 'exp_avg_sq'"),
        (
            lambda: saved_by(torch.optim.Adam, [*cases.SHAPES[:4], (2,)]),
            "'exp_avg' of parameter 4 of group 0",
        ),
        (lambda: saved_by(torch.optim.Adam, cases.SHAPES[:2]), "has 2 parameters, not 5"),
        (
            lambda: saved_by(torch.optim.Adam, change=lambda s: s["state"][3].pop("step")),
            "parameter 3 of group 0 lacks 'step'",
        ),
        (
            lambda: saved_by(torch.optim.Adam, change=lambda s: s["param_groups"].clear()),
            "different number of parameter groups",
        ),
        (
            lambda: saved_by(
                torch.optim.Adam, change=lambda s: s["state"].update({"0": s["state"].pop(0)})
            ),
            "are text",
        ),
        (lambda: torch.nn.Linear(1, 1).state_dict(), "has no 'state'"),
    ],
)
def test_a_misfit_is_refused_and_changes_nothing(make, message, device):
    optimizer = train(xla_optim.Adam(make_params(cases.SHAPES, device)), 2)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(make())
    assert_identical(
        train(optimizer, 1, start=2), train(xla_optim.Adam(make_params(cases.SHAPES, device)), 3)
    )


def test_loading_shares_nothing_and_loses_nothing(device):
    shapes = [*cases.SHAPES, (200, 200)]
    source = train(xla_optim.Adam(make_params(shapes, device)), 2)
    source.state["global"] = 5
    source.state[params_of(source)[0]]["mine"] = torch.ones(2)
    # As in torch, loading off XLA shares the checkpoint's tensors.
    saved = source.state_dict() if device == "xla" else copy.deepcopy(source.state_dict())
    target = continue_in(xla_optim.Adam(make_params(shapes, device)), source, saved)
    assert target.state.pop("global") == source.state.pop("global")
    train(source, 2, start=2)
    assert_identical(train(target, 2, start=2), source)


@pytest.mark.xla
def test_the_checkpoint_itself_is_not_changed_on_xla():
    device = "xla"
    saved = saved_by(torch.optim.Adam)
    original = copy.deepcopy(saved["state"])
    optimizer = xla_optim.Adam(make_params(cases.SHAPES, device))
    optimizer.load_state_dict(saved)
    train(optimizer, 2)
    torch.testing.assert_close(saved["state"], original, rtol=0, atol=0)


def test_a_plain_checkpoint_gains_master_weights(device):
    source = train(torch.optim.Adam(make_params(cases.SHAPES, dtype=torch.bfloat16)), 1)
    ours = xla_optim.Adam(make_params(cases.SHAPES, device, torch.bfloat16), master_weights=True)
    result = snapshot(train(continue_in(ours, source, source.state_dict()), 1, start=1))
    expected = snapshot(train(source, 1, start=1))["params"][0].float()
    torch.testing.assert_close(result["state"][0]["master_weight"], expected, rtol=2**-7, atol=0)


def test_a_new_process_resumes_bit_for_bit(device, tmp_path):
    torch.save(releases.record(device), tmp_path / "saved.pt")
    script = f"""
import sys, torch
from support import releases
{"import torch_xla" if device == "xla" else ""}
releases.check(torch.load(sys.argv[1], weights_only=True), {device!r}, exact=True)
"""
    run_python("-c", script, tmp_path / "saved.pt")


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[1].glob("fixtures/*.pt")), ids=lambda p: p.stem
)
def test_checkpoints_of_every_release_open_whole(path, device):
    releases.check(torch.load(path, weights_only=True), device, exact=False)


def test_a_checkpoint_that_can_work_loads_with_a_word_on_what_is_ignored():
    saved, optimizer = saved_by(torch.optim.NAdam), xla_optim.Adam(make_params(cases.SHAPES))
    with pytest.warns(UserWarning, match="ignores 'momentum_decay'.*NAdam"):
        optimizer.load_state_dict(saved)
    assert train(optimizer, 1).state[params_of(optimizer)[0]]["step"] == 2
