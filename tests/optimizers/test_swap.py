"""`swap_optimizers`, which is what `xla-optim run` does."""

import contextlib
import copy
import functools
import inspect
import io
import json
import pickle
import sys

import pytest
import torch

import xla_optim
from xla_optim.swap import constructors, forced, stand_in
from xla_optim.tools.cli import main

from support import cases
from support.training import (
    assert_same,
    give_grads,
    make_params,
    params_of,
    snapshot,
    sync,
    train,
    xla_counts,
)

SCRIPTS_OWN = {"max_grad_norm": 1e-3, "rounding": "up", "ema_decay": 0.5, "skipped_steps": "a"}


@pytest.fixture(autouse=True)
def swapped(undoing_swaps):
    xla_optim.swap_optimizers()


@cases.over(cases.IN_TORCH)
def test_it_trains_as_torch_and_its_checkpoints_load_without_us(case, capsys):
    def build():
        params = make_params(case.shapes)
        return case.reference([{"params": params[:1], **SCRIPTS_OWN}, {"params": params[1:]}])

    ours = train(build(), 3)
    kind = getattr(torch.optim, case.name)
    assert isinstance(ours, kind) and isinstance(ours, getattr(xla_optim, case.name))
    assert f"using xla_optim.{case.name} in place of" in capsys.readouterr().err
    saved = copy.deepcopy(ours.state_dict())
    ours.load_state_dict(copy.deepcopy(saved))
    assert ours.param_groups[0].items() >= SCRIPTS_OWN.items()
    assert ours.param_groups[1].keys().isdisjoint(SCRIPTS_OWN)
    pickled = pickle.dumps(ours)
    assert b"xla_optim" not in pickled
    assert isinstance(pickle.loads(pickled), xla_optim.Optimizer)

    constructors.swapped.clear()
    expected, unpickled, loaded = train(build(), 5), pickle.loads(pickled), train(build(), 3)
    loaded.load_state_dict(saved)
    assert type(expected) is type(unpickled) is kind
    for optimizer in (ours, unpickled, loaded):
        train(optimizer, 2, start=3)
        torch.testing.assert_close(params_of(optimizer), params_of(expected), **case.tolerance)


@pytest.mark.xla
def test_a_pickle_from_xla_has_its_packed_state():
    ours, file = train(torch.optim.Adam(make_params(cases.SHAPES, "xla")), 2), io.BytesIO()
    pickle.dump(ours, file)
    constructors.swapped.clear()
    theirs = pickle.loads(file.getvalue())
    sync()
    assert type(theirs) is torch.optim.Adam
    assert_same(train(theirs, 1, start=2), train(ours, 1, start=2))


def test_only_the_very_classes_are_swapped():
    class Adam(torch.optim.Adam):
        def __init__(self, params, rate):
            super().__init__(params, rate)

    params = make_params([(3,)])
    assert type(Adam(params, 0.1)) is Adam
    assert type(torch.optim.LBFGS(params)) is torch.optim.LBFGS
    assert type(xla_optim.AdamW(params)) is xla_optim.AdamW
    assert list(inspect.signature(Adam).parameters) == ["params", "rate"]
    assert "fused" in inspect.signature(torch.optim.AdamW).parameters


def test_our_keywords_stay_torchs_error():
    with pytest.raises(TypeError, match="max_grad_norm"):
        torch.optim.AdamW(make_params([(3,)]), max_grad_norm=1.0)


def test_convert_and_combine_give_our_full_classes():
    swapped = train(torch.optim.AdamW(make_params([(3,)]), lr=0.5), 2)
    converted = xla_optim.convert(swapped)
    assert type(converted) is xla_optim.AdamW
    assert_same(converted, swapped)
    combined = train(xla_optim.combine(swapped, max_grad_norm=1.0), 1)
    assert combined.grad_norm.item() == pytest.approx(params_of(combined)[0].grad.norm().item())


def test_a_patched_class_is_kept(monkeypatch, capsys):
    step = torch.optim.Adam.step
    monkeypatch.setattr(torch.optim.Adam, "step", functools.wraps(step)(lambda self: step(self)))
    assert type(torch.optim.Adam(make_params([(3,)]))) is torch.optim.Adam
    assert "keeping torch.optim.Adam" in capsys.readouterr().err


def test_copies_keep_a_subclass_and_the_scripts_own_defaults():
    kind = type(torch.optim.SGD(make_params([(3,)])))
    assert pickle.loads(pickle.dumps(kind)) is kind
    own = type("Own", (kind,), {})
    assert type(copy.deepcopy(own(make_params([(3,)])))) is own
    optimizer = torch.optim.SGD([{"params": make_params([(3,)]), **SCRIPTS_OWN}])
    optimizer.defaults.update(SCRIPTS_OWN)
    assert_same(train(copy.deepcopy(optimizer), 2), train(torch.optim.SGD(make_params([(3,)])), 2))


def stepped_with_gradient_one(optimizer):
    (param,) = params_of(optimizer)
    param.grad = torch.ones(1)
    optimizer.step()
    return param.item()


def test_a_patch_after_the_constructor_takes_effect(monkeypatch):
    optimizer, seen = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1), []
    optimizer.register_step_pre_hook(lambda *_: seen.append(1))
    assert isinstance(optimizer, xla_optim.SGD)
    step = torch.optim.SGD.step
    with monkeypatch.context() as patches:
        patches.setattr(torch.optim.SGD, "step", lambda self: (step(self), step(self)))
        assert (stepped_with_gradient_one(optimizer), len(seen)) == (-2, 2)
    with monkeypatch.context() as patches:
        patches.setattr(sys.modules["torch.optim.sgd"], "sgd", lambda *_, **__: None)
        assert stepped_with_gradient_one(optimizer) == -2
    assert stepped_with_gradient_one(optimizer) == -3


def test_a_groups_initial_accumulator_is_ignored_as_in_torch(device):
    group = {
        "params": [torch.zeros(1).to(device).requires_grad_()],
        "initial_accumulator_value": 10,
    }
    optimizer = torch.optim.Adagrad([group], lr=0.5)
    assert isinstance(optimizer, xla_optim.Adagrad)
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.param_groups[0]["initial_accumulator_value"] == 10
    (param,) = params_of(optimizer)
    param.grad = torch.ones(1).to(device)
    optimizer.step()
    assert param.item() == pytest.approx(-0.5)


def test_slices_are_refused_unless_asked_for_or_the_script_takes_them():
    def run(kind, **options):
        params = make_params([(4, 3)])
        params[0]._is_sharded = True  # As XLA's FSDP marks its shards.
        return snapshot(train(kind(params, **options), 2))

    with pytest.raises(ValueError, match=r"SPMD.*per_shard=True"):
        run(xla_optim.Adafactor)
    results = [run(xla_optim.Adafactor, per_shard=True), run(torch.optim.Adafactor)]
    constructors.swapped.clear()
    torch.testing.assert_close(results, [run(torch.optim.Adafactor)] * 2)


def test_a_parameter_with_gradients_and_no_optimizer_is_named():
    stand_in.look_for_orphans.cache_clear()
    model = type("Aaa", (torch.nn.Linear,), {})(2, 2)
    optimizer = torch.optim.SGD([model.weight])
    model(torch.ones(2)).sum().backward()
    with pytest.warns(RuntimeWarning, match=r"Aaa\.bias.* got gradients"):
        optimizer.step()


def test_a_swapped_step_works_under_torch_compile():
    ours = torch.optim.Adam(make_params([(3,)]))
    give_grads(params_of(ours), 0)
    torch.compile(lambda: ours.step(), backend="eager")()
    constructors.swapped.clear()
    assert_same(ours, train(torch.optim.Adam(make_params([(3,)])), 1))


@pytest.mark.xla
@pytest.mark.parametrize(
    ("name", "options"), [("Adam", {}), ("AdamW", {"amsgrad": True}), ("SGD", {"momentum": 0.9})]
)
def test_syncfree_optimizers_are_swapped(name, options):
    from torch_xla.amp import syncfree

    def run():
        params = make_params(cases.SHAPES[:3], "xla")
        optimizer = getattr(syncfree, name)(params, lr=0.1, weight_decay=0.1, **options)
        for step, is_bad in enumerate((0.0, 1.0, 0.0)):
            give_grads(params, step)
            optimizer.step(found_inf=torch.tensor(is_bad).to("xla"))
            sync()
        return optimizer, [param.detach().cpu() for param in params]

    constructors.swapped.clear()
    expected = run()[1]
    xla_optim.swap_optimizers()
    optimizer, actual = run()
    assert isinstance(optimizer, getattr(xla_optim, name))
    assert isinstance(optimizer, getattr(syncfree, name))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def test_options_apply_unseen_by_the_script_and_survive_loading():
    typed = {"Max-Grad-Norm": " 0.5", "master_weights": "YES", "state_dtype": torch.float32}
    xla_optim.swap_optimizers(options=typed)
    params, expected = (
        make_params([(9,)], dtype=torch.bfloat16),
        make_params([(9,)], via=torch.bfloat16),
    )
    ours = train(torch.optim.AdamW(params, lr=0.01), 2)
    ours.load_state_dict(copy.deepcopy(ours.state_dict()))
    train(ours, 1, start=2)
    assert ours.param_groups[0].keys().isdisjoint(forced.OPTIONS)
    constructors.swapped.clear()
    forced.OPTIONS.clear()
    reference = torch.optim.AdamW(expected, lr=0.01)
    for step in range(3):
        give_grads(expected, step, via=torch.bfloat16)
        torch.nn.utils.clip_grad_norm_(expected, 0.5)
        reference.step()
    torch.testing.assert_close(ours.state[params[0]]["master_weight"], expected[0].detach())


@pytest.mark.parametrize("command", ["run", "profile"])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("roundng=kahan", "Choose from: rounding, master_weights"),
        ("rounding=stocastic", "Choose one of: nearest, kahan, stochastic"),
        ("max_grad_norm=1,0", "follows max_grad_norm"),
        ("max_grad_norm", "a positive number"),
        ("rounding=kahan,rounding=nearest", "given twice"),
        ("rounding=kahan, master_weights=true", "Choose one."),
    ],
)
def test_a_bad_option_is_refused_before_the_script_starts(command, text, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([command, "--option", text, __file__])
    assert message in capsys.readouterr().err


def with_gradient_100(kind=None, **options):
    param = torch.zeros(1, 1, requires_grad=True)
    param.grad = torch.full((1, 1), 100.0)
    return param, (kind or torch.optim.SGD)([param], lr=1, **options)


@pytest.mark.parametrize("change", [xla_optim.convert, xla_optim.combine])
def test_options_outlast_a_conversion(change):
    xla_optim.swap_optimizers(options={"max_grad_norm": 1})
    param, optimizer = with_gradient_100()
    saved, changed = optimizer.state_dict(), change(optimizer)
    optimizer.load_state_dict(saved)
    changed.step()
    assert param.item() == pytest.approx(-1)
    _, optimizer = with_gradient_100()
    optimizer.param_groups[0]["max_grad_norm"] = 5
    with pytest.raises(ValueError, match="run has set max_grad_norm=1"):
        change(optimizer)


@pytest.mark.parametrize(("name", "value"), [("max_grad_norm", 1), ("state_bits", 8)])
def test_a_late_patch_that_would_lose_an_option_is_an_error(name, value, monkeypatch):
    xla_optim.swap_optimizers(options={name: value})
    param, optimizer = with_gradient_100(torch.optim.Adam)
    step = torch.optim.Adam.step
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: step(self))
    with pytest.raises(RuntimeError, match=f"cannot apply {name}.*patched"):
        optimizer.step()
    assert param.item() == 0


def test_an_optimizer_that_is_not_swapped_cannot_ignore_an_option(capsys):
    xla_optim.swap_optimizers(options={"max_grad_norm": 1, "state_dtype": "bf16"})
    param, optimizer = with_gradient_100(type("Own", (torch.optim.SGD,), {}))
    with pytest.raises(RuntimeError, match=r"cannot apply max_grad_norm=1\.0 to Own"):
        optimizer.step()
    assert param.item() == 0
    param, optimizer = with_gradient_100(xla_optim.SGD, max_grad_norm=2)
    optimizer.step()
    assert param.item() == pytest.approx(-2)
    assert "state_dtype=torch.bfloat16 does not apply to SGD" in capsys.readouterr().err


def test_eight_bits_apply_where_they_can(capsys):
    xla_optim.swap_optimizers(options={"state_bits": 8})
    params = make_params([(2, 2)] * 3)
    adam = train(
        torch.optim.AdamW([{"params": params[0]}, {"params": params[1], "amsgrad": True}]), 1
    )
    sgd = train(torch.optim.SGD(params[2:], momentum=0.9), 1)
    for optimizer in (adam, sgd):
        optimizer.load_state_dict(optimizer.state_dict())
    assert ["first_moment_codes" in adam.state[x] for x in params[:2]] == [True, False]
    assert sgd.state[params[2]]["momentum_buffer"].dtype is torch.float32
    lines = capsys.readouterr().err
    assert "not apply where AdamW has amsgrad" in lines and "not apply where SGD has no" in lines


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_eight_bits_resume_from_a_distributed_checkpoint_of_floats(tmp_path):
    import torch.distributed.checkpoint as dcp

    floats = train(torch.optim.AdamW(make_params([(9,)])), 2)
    dcp.save(floats.state_dict(), checkpoint_id=tmp_path)
    expected = xla_optim.AdamW(make_params([(9,)]), state_bits=8)
    expected.load_state_dict(floats.state_dict())
    xla_optim.swap_optimizers(options={"state_bits": 8})
    codes = train(torch.optim.AdamW(make_params([(9,)])), 1)
    dcp.load(contents := codes.state_dict(), checkpoint_id=tmp_path)
    codes.load_state_dict(contents)
    torch.testing.assert_close(snapshot(codes)["state"], snapshot(expected)["state"])


def test_16_bit_weights_learn_unless_the_option_says_nearest():
    def moved():
        param = torch.ones(4096, dtype=torch.bfloat16, requires_grad=True)
        optimizer, param.grad = torch.optim.SGD([param], lr=1e-3), torch.ones_like(param)
        optimizer.step()
        return 1 - param.float().mean().item()

    assert moved() == pytest.approx(1e-3, rel=0.1)
    xla_optim.swap_optimizers(options={"rounding": "nearest"})
    assert moved() == 0
    with pytest.raises(RuntimeError, match="cannot apply rounding=nearest"):
        train(xla_optim.SGD(make_params([(3,)], dtype=torch.bfloat16)), 1)


def test_prodigy_shows_python_numbers(device):
    prodigyopt = pytest.importorskip("prodigyopt")
    constructors.swapped.clear()
    theirs = train(prodigyopt.Prodigy(make_params([(9,)])), 4).param_groups[0]
    xla_optim.swap_optimizers()
    given = {"params": make_params([(9,)], device)}
    ours = train(prodigyopt.Prodigy([given]), 2)
    assert isinstance(ours, xla_optim.Prodigy)
    given["lr"] = 0.5
    assert ours.param_groups[0]["lr"] == 0.5
    given["lr"] = 1.0
    ours.load_state_dict(ours.state_dict())
    with xla_counts() if device == "xla" else contextlib.nullcontext() as counts:
        train(ours, 2, start=2, after=lambda: list(ours.__getstate__()["param_groups"][0].items()))
    assert device == "cpu" or counts.host_reads == 0
    (group,) = ours.param_groups
    assert json.loads(json.dumps(group, default=str))["k"] == 4
    for shown in (group, {**group}, dict(group), group.copy(), copy.deepcopy(group)):
        numbers = json.loads(json.dumps({key: shown.get(key) for key in ("d", "d_max", "k")}))
        assert numbers == pytest.approx({key: theirs[key] for key in numbers}, rel=1e-3)
        assert isinstance(shown, dict) and type(shown["k"]) is int


@pytest.mark.parametrize(
    ("backend", "is_kept"), [("undefined", True), ("nccl", True), ("gloo", False)]
)
def test_prodigy_is_left_alone_where_fsdp_may_run(backend, is_kept, monkeypatch):
    prodigyopt = pytest.importorskip("prodigyopt")
    xla_optim.swap_optimizers()
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_backend", lambda: backend)
    assert (type(prodigyopt.Prodigy(make_params([(3,)]))) is prodigyopt.Prodigy) == is_kept


@pytest.mark.parametrize(
    ("options", "is_sparse", "dtype", "is_torchs"),
    [
        ({}, False, torch.float32, False),
        ({}, True, torch.float32, True),
        ({"foreach": False}, False, torch.float32, True),
        ({"fused": True}, False, torch.float32, True),
        ({"foreach": False}, False, torch.bfloat16, False),  # torch's would lose small updates.
    ],
)
def test_torchs_step_runs_where_ours_is_no_faster(options, is_sparse, dtype, is_torchs, capsys):
    param = torch.zeros(3, 2, dtype=dtype, requires_grad=True)
    optimizer = torch.optim.SGD([param], lr=1, momentum=0.5, **options)
    schedule, seen = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), []
    optimizer.register_step_pre_hook(lambda *_: seen.append(1))
    for _ in range(2):
        param.grad = torch.ones_like(param).to_sparse() if is_sparse else torch.ones_like(param)
        optimizer.step()
        schedule.step()
    assert param.unique().tolist() == [-1.75] and len(seen) == 2
    assert (optimizer._xla_optim_stepper.plan is None) == is_torchs
    assert ("going back to torch.optim.SGD's own step" in capsys.readouterr().err) == is_torchs
