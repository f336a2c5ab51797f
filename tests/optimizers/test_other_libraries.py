"""Our classes against the real ones of transformers, schedulefree and timm."""

import copy
import itertools
import math

import pytest
import torch
import torch.distributed.checkpoint as dcp

import xla_optim

from support import cases
from support.training import give_grads, make_params, params_of, sync, train, xla_counts

_widths = itertools.count(301)


def peer(module, name):
    return getattr(pytest.importorskip(module), name)


def started(optimizer):
    getattr(optimizer, "train", lambda: None)()
    return optimizer


def weights(optimizer):
    return [param.detach().cpu().clone() for param in params_of(optimizer)]


T5 = {"lr": 1e-3, "relative_step": False, "scale_parameter": False}
ADAFACTOR = ("TransformersAdafactor", "transformers.optimization", "Adafactor")
SCHEDULE_FREE = ("AdamWScheduleFree", "schedulefree", "AdamWScheduleFree")
PAIRS = [
    (*ADAFACTOR, {}),
    (*ADAFACTOR, {"warmup_init": True, "beta1": 0.9, "weight_decay": 0.1}),
    (*ADAFACTOR, {**T5, "clip_threshold": 0.5, "decay_rate": -0.6}),
    (*SCHEDULE_FREE, {}),
    (*SCHEDULE_FREE, {"warmup_steps": 10, "weight_decay": 0.1, "r": 0.5, "betas": (0.8, 0.9)}),
]
over_pairs = pytest.mark.parametrize(("name", "module", "theirs", "options"), PAIRS)


def hundred_steps(ours, device):
    if device != "xla":
        return train(ours, 100)
    with xla_counts() as counts:
        train(ours, 100)
    assert (counts.compiles, counts.host_reads) == (1, 0)
    return ours


@over_pairs
def test_a_hundred_steps(name, module, theirs, options, device):
    shapes = [*cases.SHAPES, (next(_widths),)]
    ours = hundred_steps(
        started(getattr(xla_optim, name)(make_params(shapes, device), **options)), device
    )
    reference = train(started(peer(module, theirs)(make_params(shapes), **options)), 100)
    torch.testing.assert_close(weights(ours), weights(reference), rtol=1e-4, atol=1e-5)
    for param, other in zip(params_of(ours), params_of(reference), strict=True):
        for key, value in reference.state[other].items():
            actual, expected = ours.state[param][key].cpu(), torch.as_tensor(value)
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, check_dtype=False)
    if hasattr(ours, "eval"):
        ours.eval()
        reference.eval()
        torch.testing.assert_close(weights(ours), weights(reference), rtol=1e-4, atol=1e-5)


def test_lamb_leaves_a_group_out_of_the_trust_ratio_as_timm_does(device):
    def groups(where, **more):
        params = make_params([*cases.SHAPES, (77,)], where)
        return [{"params": params[:2]}, {"params": params[2:], "weight_decay": 0.0, **more}]

    ours = hundred_steps(
        xla_optim.LAMB(groups(device, trust_ratio=False), max_grad_norm=1.0), device
    )
    reference = train(peer("timm.optim", "Lamb")(groups("cpu")), 100)
    torch.testing.assert_close(weights(ours), weights(reference), rtol=1e-4, atol=1e-5)


@over_pairs
def test_converting_and_checkpoints_both_ways(name, module, theirs, options, device):
    def build(where):
        return started(peer(module, theirs)(make_params(cases.SHAPES[:4], where), **options))

    ours = xla_optim.convert(train(build(device), 1))
    assert type(ours) is getattr(xla_optim, name)
    train(ours, 2, start=1)
    for step, target in ((3, build("cpu")), (4, xla_optim.convert(build(device)))):
        target.load_state_dict(copy.deepcopy(ours.state_dict()))
        with torch.no_grad():
            for param, value in zip(params_of(target), weights(ours), strict=True):
                param.copy_(value)
        ours = train(target, 1, start=step)
    torch.testing.assert_close(weights(ours), weights(train(build("cpu"), 5)), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("name", "module", "theirs", "options"), [PAIRS[1], PAIRS[4]])
def test_with_clipping_skipping_and_bfloat16(name, module, theirs, options, device):
    params = make_params(cases.SHAPES, device, torch.bfloat16)
    features = {"max_grad_norm": 1.0, "skip_nonfinite": True, "master_weights": True}
    ours = started(getattr(xla_optim, name)(params, **options, **features))
    reference = started(
        peer(module, theirs)(make_params(cases.SHAPES, via=torch.bfloat16), **options)
    )
    for step in range(4):
        give_grads(params, step)
        params[0].grad = torch.full((5, 3), math.nan, dtype=torch.bfloat16).to(device)
        ours.step()
        sync()
        train(ours, 1, start=step).load_state_dict(ours.state_dict())
        give_grads(params_of(reference), step, via=torch.bfloat16)
        torch.nn.utils.clip_grad_norm_(params_of(reference), 1.0)
        reference.step()
    masters = [ours.state[param]["master_weight"].cpu() for param in params]
    torch.testing.assert_close(masters, weights(reference), rtol=1e-4, atol=1e-5)


def test_adafactors_state_is_float32_for_narrow_parameters(device):
    ours = train(xla_optim.TransformersAdafactor(make_params([(3, 4)], device, torch.bfloat16)), 1)
    assert {x.dtype for x in ours.state[params_of(ours)[0]].values()} == {torch.float32}


def test_adafactors_schedule_logs_the_same_rate():
    rates = []
    for kind in (xla_optim.TransformersAdafactor, peer(*ADAFACTOR[1:])):
        optimizer = kind(make_params([(3, 4)]), warmup_init=True)
        schedule = peer(ADAFACTOR[1], "AdafactorSchedule")(optimizer)
        train(optimizer, 3, after=schedule.step)
        rates.append(float(schedule.get_last_lr()[0]))
    assert rates[0] == pytest.approx(rates[1])


@pytest.mark.parametrize("options", [{"lr": None}, {"relative_step": False}])
def test_torchs_adafactor_points_to_the_other(options):
    with pytest.raises(TypeError, match=r"xla_optim\.TransformersAdafactor"):
        xla_optim.Adafactor(make_params([(1,)]), **options)


def test_schedule_free_modes(device):
    ours = xla_optim.AdamWScheduleFree(make_params(cases.SHAPES, device, torch.bfloat16), lr=0.1)
    with pytest.raises(RuntimeError, match="call its train"):
        train(ours, 1)
    before = weights(train(started(ours), 5))
    ours.eval()
    assert not torch.equal(weights(ours)[0], before[0])
    with pytest.raises(RuntimeError, match="call its train"):
        ours.step()
    torch.testing.assert_close(weights(started(ours)), before, rtol=0, atol=0)


def test_schedule_free_counts_for_each_group_as_its_authors_do(device):
    def run(kind, where):
        params, rates = make_params(cases.SHAPES, where), []
        optimizer = started(kind([{"params": params[:2]}, {"params": params[2:]}], warmup_steps=6))

        def log():
            rates.append([group["scheduled_lr"] for group in optimizer.param_groups])

        log()
        # One parameter comes late, and so does the whole second group.
        train(optimizer, 8, missing=lambda step: (0, 2, 3, 4) if step < 4 else (), after=log)
        keys = ("k", "weight_sum", "lr_max")
        return weights(optimizer), rates, [[g[x] for x in keys] for g in optimizer.param_groups]

    expected = run(peer(*SCHEDULE_FREE[1:]), "cpu")
    torch.testing.assert_close(run(xla_optim.AdamWScheduleFree, device), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_schedule_free_resumes_exactly_from_eval_mode(device, dtype):
    def build():
        return xla_optim.AdamWScheduleFree(make_params(cases.SHAPES, device, dtype), lr=0.1)

    first, second = train(started(build()), 5), build()
    first.eval()
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    with torch.no_grad():
        for param, value in zip(params_of(second), weights(first), strict=True):
            param.copy_(value)
    unbroken = weights(train(started(build()), 7))
    for optimizer in (first, second):
        resumed = weights(train(started(optimizer), 2, start=5))
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
        assert set(optimizer.state[params_of(optimizer)[0]]) == {"step", "z", "exp_avg_sq"}


def test_schedule_free_takes_old_counters_from_the_parameter_that_went_furthest():
    ours = xla_optim.AdamWScheduleFree(make_params([(2,), (2,)]))
    saved = ours.state_dict()
    saved["state"] = {
        index: {"z": torch.ones(2), "exp_avg_sq": torch.ones(2)}
        | {"step": torch.tensor(step), "weight_sum": torch.tensor(step / 4), "lr_max": 0.5}
        for index, step in enumerate([1.0, 6.0])
    }
    saved["param_groups"][0].update(k=1, weight_sum=0.25, lr_max=0.5)
    ours.load_state_dict(saved)
    assert [ours.param_groups[0][key] for key in ("k", "weight_sum", "lr_max")] == [6, 1.5, 0.5]
    assert set(ours.state[params_of(ours)[1]]) == {"step", "z", "exp_avg_sq"}
    assert "weight_sum" in saved["state"][0]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_schedule_free_opens_an_old_distributed_checkpoint_inside_combine(tmp_path):
    def build():
        first, second = make_params([(2,), (3,)])
        return started(
            xla_optim.combine(xla_optim.AdamWScheduleFree([first]), xla_optim.SGD([second]))
        )

    old = copy.deepcopy(train(build(), 3).state_dict())
    group = old["param_groups"][0]
    counters = {key: group.pop(key) for key in ("k", "weight_sum", "lr_max", "scheduled_lr")}
    for key in ("weight_sum", "lr_max"):
        old["state"][0][key] = torch.tensor(counters[key], dtype=torch.float64)
    dcp.save({"optimizer": old}, checkpoint_id=tmp_path)
    ours = train(build(), 1)
    ours.eval()  # Its state now has an entry that the checkpoint lacks.
    contents = {"optimizer": ours.state_dict()}
    dcp.load(contents, checkpoint_id=tmp_path)
    ours.load_state_dict(contents["optimizer"])
    assert {key: ours.param_groups[0][key] for key in counters} == counters
    expected = {key: old["state"][0][key] for key in ("step", "z", "exp_avg_sq")}
    torch.testing.assert_close(ours.state[params_of(ours)[0]], expected, rtol=0, atol=0)


def test_a_tiny_t5_moves_over_in_mid_run(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(
        vocab_size=16,
        d_model=16,
        d_kv=4,
        d_ff=16,
        num_layers=1,
        num_heads=2,
        dropout_rate=0.0,
        decoder_start_token_id=0,
    )

    def run(then):
        torch.manual_seed(0)
        model, losses = transformers.T5ForConditionalGeneration(config), []
        optimizer, tokens = transformers.Adafactor(model.parameters()), torch.randint(1, 16, (8, 5))
        for step in range(30):
            if step == 10 and then:
                torch.save(optimizer.state_dict(), tmp_path / "saved.pt")
                optimizer = then(model.parameters())
                optimizer.load_state_dict(torch.load(tmp_path / "saved.pt", weights_only=True))
            loss = model(input_ids=tokens, labels=tokens).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    unbroken = run(None)
    assert unbroken[-1] < 0.9 * unbroken[10]
    assert run(xla_optim.TransformersAdafactor) == pytest.approx(unbroken, rel=1e-4)
