"""Prodigy against prodigyopt, and AdEMAMix against pytorch_optimizer."""

import copy
import inspect
import itertools

import pytest
import torch

import xla_optim

from support.places import ALL, marked
from support.training import (
    backends_of,
    make_params,
    params_of,
    random_tensors,
    run_python,
    sync,
    to_device,
    xla_counts,
)

SHAPES = [(5, 3), (5, 3), (7,), (2, 3, 4), ()]
_widths = itertools.count(501)


@pytest.fixture
def prodigyopt():
    return pytest.importorskip("prodigyopt")


def descend(optimizer, steps, start=0):
    """On a noisy bowl. The gradients are computed on the device, and so need no read."""
    params = params_of(optimizer)
    shapes, device = [param.shape for param in params], params[0].device
    targets = random_tensors(shapes, 7777, device, torch.float32)
    for step in range(start, start + steps):
        noises = random_tensors(shapes, step, device, torch.float32)
        for param, target, noise in zip(params, targets, noises, strict=True):
            param.grad = param.detach() - target + noise
        optimizer.step()
        optimizer.zero_grad()
        sync()
    return optimizer


def weights(optimizer):
    return [param.detach().cpu() for param in params_of(optimizer)]


def one_group(params):
    return params


def three_groups(params):
    """The first is frozen, which in prodigyopt leaves its weight decay on."""
    return [
        {"params": params[:1], "lr": 0.0, "weight_decay": 0.1},
        {"params": params[1:3], "weight_decay": 0.01, "eps": 1e-3},
        {"params": params[3:]},
    ]


def follow(build, backend, monkeypatch, shapes):
    monkeypatch.setenv("XLA_OPTIM_BACKEND", backend)
    ours = build(make_params(shapes, "xla" if backend == "xla" else "cpu"))
    if backend == "xla":
        with xla_counts() as counts:
            descend(ours, 200)
        assert (counts.compiles, counts.host_reads) == (1, 0)
    else:
        descend(ours, 200)
    assert backends_of(ours) == {backend}
    return ours


PRODIGY = [
    (one_group, {}),
    (three_groups, {"use_bias_correction": True, "safeguard_warmup": True, "growth_rate": 1.2}),
    (three_groups, {"decouple": False, "beta3": 0.99, "d_coef": 0.5, "lr": 0.5}),
    (one_group, {"betas": (0.0, 0.99), "d0": 1e-4}),
    (one_group, {"slice_p": 4}),
]


@pytest.mark.parametrize(
    ("groups", "options"), PRODIGY, ids=lambda x: getattr(x, "__name__", str(x))
)
@pytest.mark.parametrize("backend", marked(ALL[1:]))
def test_prodigy_follows_prodigyopt(groups, options, backend, monkeypatch, prodigyopt):
    shapes = [*SHAPES, (next(_widths),)]

    def build(params):
        return xla_optim.Prodigy(groups(params), **options)

    if backend == "kernel" and "slice_p" in options:
        with pytest.raises(RuntimeError, match="samples every nth element"):
            follow(build, backend, monkeypatch, shapes)
        return
    ours = follow(build, backend, monkeypatch, shapes)
    theirs = descend(prodigyopt.Prodigy(groups(make_params(shapes)), **options), 200)
    assert theirs.param_groups[0]["d"] > 1e-2
    torch.testing.assert_close(weights(ours), weights(theirs), rtol=1e-4, atol=1e-4)
    for group, expected in zip(ours.param_groups, theirs.param_groups, strict=True):
        for key in ("k", "d", "d_max", "d_hat", "d_numerator", "d_denom"):
            assert float(group[key]) == pytest.approx(expected[key], rel=1e-4), key


def test_prodigy_has_prodigyopts_arguments_and_defaults(prodigyopt):
    ours, theirs = (
        [(x.name, x.default) for x in inspect.signature(kind).parameters.values()]
        for kind in (xla_optim.Prodigy, prodigyopt.Prodigy)
    )
    assert ours[:-1] == theirs


@pytest.mark.parametrize("options", [{}, {"slice_p": 3}, {"betas": (0.0, 0.9)}], ids=str)
def test_prodigys_checkpoints_go_both_ways(options, device, prodigyopt):
    def build(kind, where, values=None):
        values = values or [*make_params(SHAPES[1:]), torch.zeros(2, 2)]
        params = [to_device(x.detach(), where).requires_grad_() for x in values]
        return kind(params, d0=1e-3, **options)

    current = descend(xla_optim.convert(descend(build(prodigyopt.Prodigy, device), 3)), 3, start=3)
    assert type(current) is xla_optim.Prodigy
    for start, kind, where in ((6, prodigyopt.Prodigy, "cpu"), (9, xla_optim.Prodigy, device)):
        target = build(kind, where, weights(current))
        target.load_state_dict(copy.deepcopy(current.state_dict()))
        current = descend(target, 3, start)
    expected = descend(build(prodigyopt.Prodigy, "cpu"), 12)
    torch.testing.assert_close(weights(current), weights(expected), rtol=1e-4, atol=1e-5)


def test_prodigy_waits_while_a_warm_up_has_the_rate_at_zero(device, prodigyopt):
    def run(kind, where):
        optimizer = kind(make_params(SHAPES, where), d0=1e-3)
        for step in range(8):
            optimizer.param_groups[0]["lr"] = max(0.0, (step - 1) / 6)
            descend(optimizer, 1, step)
        return weights(optimizer), int(optimizer.param_groups[0]["k"])

    torch.testing.assert_close(run(xla_optim.Prodigy, device), run(prodigyopt.Prodigy, "cpu"))


def test_prodigy_takes_the_betas_of_its_first_group_and_says_so(prodigyopt):
    def build(kind):
        params = make_params(SHAPES)
        return kind([{"params": params[:2]}, {"params": params[2:], "betas": (0.5, 0.5)}], d0=1e-2)

    with pytest.warns(UserWarning, match="takes betas from its first group"):
        ours = descend(build(xla_optim.Prodigy), 5)
    torch.testing.assert_close(weights(ours), weights(descend(build(prodigyopt.Prodigy), 5)))


def test_narrow_state_leaves_prodigys_starting_point_exact(device):
    ours = descend(xla_optim.Prodigy(make_params(SHAPES, device), state_dtype=torch.bfloat16), 3)
    state = ours.state[params_of(ours)[0]]
    assert state["s"].dtype is torch.bfloat16
    assert torch.equal(state["p0"].cpu(), make_params(SHAPES)[0])


def test_prodigy_refuses_a_shard_of_the_model_unless_asked():
    params = make_params(SHAPES)
    params[0]._fsdp_flattened = True
    with pytest.raises(ValueError, match=r"sums over all parameters.*per_shard=True"):
        descend(xla_optim.Prodigy(params), 1)
    assert descend(xla_optim.Prodigy(params, per_shard=True), 2).param_groups[0]["k"] == 2
    with pytest.raises(ValueError, match="FSDP2 or SPMD"):
        xla_optim.Prodigy(params, fsdp_in_use=True)


def test_run_swaps_prodigyopts_class_and_takes_state_bits(prodigyopt):
    script = """
import copy, torch, xla_optim
from optimizers.test_prodigy_and_ademamix import SHAPES, descend, make_params, weights
from prodigyopt import Prodigy

expected = descend(Prodigy(make_params(SHAPES), d0=1e-3), 8)
xla_optim.swap_optimizers()
swapped = descend(Prodigy(make_params(SHAPES), d0=1e-3), 4)
assert isinstance(swapped, xla_optim.Prodigy) and isinstance(swapped, Prodigy)
assert type(Prodigy(make_params(SHAPES), fsdp_in_use=True)) is Prodigy
copied = copy.deepcopy(swapped)
for optimizer in (swapped, copied):
    torch.testing.assert_close(weights(descend(optimizer, 4, 4)), weights(expected))
    assert optimizer.param_groups[0]["k"] == 8

xla_optim.swap_optimizers(options={"state_bits": 8})
small = descend(torch.optim.AdamW(make_params(SHAPES)), 3)
assert all("first_moment_codes" in state for state in small.state.values())
copied = copy.deepcopy(small)
assert all("exp_avg" in state for state in copied.state.values())
torch.testing.assert_close(weights(descend(copied, 1, 3)), weights(descend(small, 1, 3)))
print("passed")
"""
    assert "passed" in run_python(
        "-c", script, env={"TORCH_DISABLE_FUNCTIONALIZATION_META_REF": "0"}
    )


@pytest.mark.parametrize("warmup", [None, 120])
@pytest.mark.parametrize("backend", marked(ALL[1:]))
def test_ademamix_follows_pytorch_optimizer(warmup, backend, monkeypatch):
    kind, shapes = pytest.importorskip("pytorch_optimizer").AdEMAMix, [*SHAPES, (next(_widths),)]
    options = {"lr": 1e-2, "betas": (0.9, 0.99, 0.999)}

    def groups(params):
        return [{"params": params[:2], "weight_decay": 0.1}, {"params": params[2:], "alpha": 2.0}]

    def build(params):
        return xla_optim.AdEMAMix(
            groups(params), beta3_warmup=warmup, alpha_warmup=warmup, **options
        )

    ours = follow(build, backend, monkeypatch, shapes)
    theirs = kind(
        groups(make_params(shapes)), t_alpha_beta3=warmup, weight_decouple=True, **options
    )
    for step in range(200):
        descend(theirs, 1, step)
        if step + 1 == warmup:  # Past its end, their schedule for beta3 runs into a pole.
            for group in theirs.param_groups:
                group["t_alpha_beta3"] = None
    torch.testing.assert_close(weights(ours), weights(theirs), rtol=1e-4, atol=1e-5)


def test_a_limited_estimate_catches_up_with_its_earlier_maximum(prodigyopt):
    ours, theirs = (
        descend(kind(make_params(SHAPES), growth_rate=1.02), 10)
        for kind in (xla_optim.Prodigy, prodigyopt.Prodigy)
    )
    for optimizer in (ours, theirs):
        optimizer.param_groups[0].update(d_max=5.0, d_coef=1e-9)
        descend(optimizer, 5, start=10)
    for key in ("d", "d_max"):
        assert float(ours.param_groups[0][key]) == pytest.approx(theirs.param_groups[0][key], 1e-2)


def test_a_new_group_shows_the_estimate_so_far():
    optimizer = descend(xla_optim.Prodigy(make_params(SHAPES)), 10)
    optimizer.add_param_group({"params": make_params([(2,)])})
    first, new = optimizer.state_dict()["param_groups"]
    assert (new["k"], new["d"]) == (10, first["d"]) and new["d"] > 1e-5
