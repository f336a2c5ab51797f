"""`state_bits=8`."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch

import xla_optim
from xla_optim.state import recoding

from support import cases
from support.places import ALL, marked
from support.training import (
    assert_identical,
    backends_of,
    make_params,
    params_of,
    snapshot,
    sync,
    to_device,
    train,
    xla_counts,
)

NAMES = ("Adam", "AdamW", "NAdam", "RAdam", "LAMB", "RMSprop", "AdEMAMix")
TAKE_IT = (*NAMES, "Lion", *cases.WITH_PRODUCTS)
CASES = [case for case in cases.ONE_EACH if case.name in NAMES]
CODES = ("second_moment_codes", "first_moment_codes")
WITH_MOMENTUM = cases.Case("RMSprop", {"momentum": 0.5})
SHAPES = [(40, 50), (40, 50), (2, 3, 4), ()]


def decoded(state):
    """The format as docs/memory.md gives it, in float64 and without our code."""
    high, codes = (np.asarray(state[key], dtype=np.int64) for key in CODES)
    scale, first = 2 ** (1 - float(state["moment_phase"]) / 2**20), np.abs(codes) % 64
    second = 2 * high + np.abs(codes) // 64
    shifted = 2.0 ** (second // 4 - 85) * (1 + second % 4 / 4)
    ratio = 2.0 ** (first // 4 - 11) * (1 + first % 4 / 4) - 2.0**-11
    root = 2.0 ** (second // 8 - 42) * (1 + second % 8 / 8)
    return np.sign(codes) * ratio * root, (shifted - 2.0**-85) * scale


def weights(optimizer):
    return torch.cat([x.detach().cpu().double().flatten() for x in params_of(optimizer)])


def moved(optimizer):
    start = make_params(
        [x.shape for x in params_of(optimizer)], dtype=params_of(optimizer)[0].dtype
    )
    return weights(optimizer) - torch.cat([x.detach().double().flatten() for x in start])


def distance(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def test_every_code_decodes_as_documented_and_encodes_to_itself():
    high, low = torch.cartesian_prod(torch.arange(256), torch.arange(-127, 128)).unbind(1)
    codes, rule = dict(zip(CODES, (high.byte(), low.char()), strict=True)), xla_optim.Adam.rule
    for phase in (123456, 0):
        stored = codes | {"moment_phase": phase}
        moments = {key: recoding.converted(rule, stored, key) for key in ("exp_avg", "exp_avg_sq")}
        for actual, expected in zip(moments.values(), decoded(stored), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=0)
    codes["first_moment_codes"][low == -64] = 64  # A first moment of zero has no sign.
    torch.testing.assert_close(
        {key: recoding.converted(rule, moments, key) for key in CODES}, codes
    )


def test_a_lone_second_moment_decodes_as_documented():
    codes = np.arange(256)
    stored = {CODES[0]: torch.arange(256, dtype=torch.uint8), "moment_phase": 2**19}
    expected = (2.0 ** (codes // 2 - 85) * (1 + codes % 2 / 2) - 2.0**-85) * math.sqrt(2)
    actual = recoding.converted(xla_optim.RMSprop.rule, stored, "square_avg")
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=0)


@cases.over([*CASES, WITH_MOMENTUM])
@pytest.mark.parametrize("backend", marked(ALL[1:]))
def test_it_follows_float32_on_every_back_end(case, backend, monkeypatch):
    expected = train(case.reference(make_params(SHAPES)), 12)
    on_cpu = train(case.ours(make_params(SHAPES), state_bits=8, foreach=False), 12)
    monkeypatch.setenv("XLA_OPTIM_BACKEND", backend)
    params = make_params(SHAPES, "xla" if backend == "xla" else "cpu")
    ours = train(case.ours(params, state_bits=8), 12)
    assert backends_of(ours) == {backend}
    assert distance(moved(ours), moved(expected)) < 0.15
    # Back ends draw the same noise, so only a last bit can make a rare code differ.
    assert distance(moved(ours), moved(on_cpu)) < 0.01
    sizes = {"RMSprop": 3 if case.options else 1, "AdEMAMix": 4}
    tensors = [x for x in ours.state[params[0]].values() if x.ndim]
    assert sum(x.itemsize for x in tensors) == sizes.get(case.name, 2)


def updates(gradient, steps, **options):
    """The last step's change to each of 4,000 weights, with 8 bits and with torch's float32."""
    params = [torch.zeros(4000, requires_grad=True) for _ in range(2)]
    ours = xla_optim.Adam(params[:1], lr=1.0, state_bits=8, **options)
    theirs = torch.optim.Adam(params[1:], lr=1.0, **options)
    for step in range(steps):
        params[0].grad = params[1].grad = gradient(step)
        for param, optimizer in zip(params, (ours, theirs), strict=True):
            param.data.zero_()
            optimizer.step()
    return params[0].detach().double(), params[1].detach().double()


def assert_near(actual, expected):
    assert distance(actual, expected) < 0.27
    assert float(actual.norm() / expected.norm()) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("scale", [1e-12, 1e-8, 1e-4, 1.0, 1e3, 1e6])
@pytest.mark.parametrize("eps", [1e-8, 1e-30])
def test_at_any_scale_of_gradients(scale, eps):
    assert_near(*updates(lambda _: scale * torch.randn(4000), 300, eps=eps))


def test_rows_that_are_seen_once_in_500_steps():
    assert_near(*updates(lambda step: torch.randn(4000) * (step % 500 == 0), 2502))


@pytest.mark.parametrize("later", [100, 6000])
def test_after_a_hundredfold_drop_in_the_gradient(later):
    assert_near(*updates(lambda step: torch.randn(4000) * (1 if step < 500 else 0.01), 500 + later))


@pytest.mark.parametrize("scale", [1e-20, 1e12, 1e30])
def test_beyond_its_range_steps_stay_bounded(scale):
    actual, _ = updates(lambda step: scale * torch.randn(4000) * (step % 3 == 0), 50, eps=1e-30)
    assert actual.abs().max() < 20


@cases.over(CASES)
def test_zero_gradients_move_nothing(case, device):
    ours = case.ours(make_params(SHAPES, device), state_bits=8, weight_decay=0.0)
    for _ in range(8):
        for param in params_of(ours):
            param.grad = to_device(torch.zeros(param.shape), device)
        ours.step()
        sync()
    assert not moved(ours).any()
    assert not any(entry[CODES[0]].any() for entry in snapshot(ours)["state"].values())


FEATURES = [
    ({"max_grad_norm": 1.0, "skip_nonfinite": True, "ema_decay": 0.5}, torch.float32),
    ({"master_weights": True}, torch.bfloat16),
    ({"rounding": "kahan"}, torch.bfloat16),
    ({"rounding": "stochastic"}, torch.bfloat16),
    ({}, torch.float16),
]


@pytest.mark.parametrize(("options", "dtype"), FEATURES, ids=str)
def test_with_the_other_features(options, dtype, device):
    def run(**more):
        params = make_params(SHAPES, device, dtype)
        groups = [{"params": params[:2]}, {"params": params[2:], "betas": (0.8, 0.9)}]
        return train(xla_optim.AdamW(groups, lr=0.1, **options, **more), 8)

    assert distance(moved(run(state_bits=8)), moved(run())) < 0.15


def test_a_skipped_step_leaves_the_codes_and_their_scale(device):
    ours = train(xla_optim.AdamW(make_params(SHAPES, device), state_bits=8, skip_nonfinite=True), 3)
    before = snapshot(ours)
    params_of(ours)[0].grad = torch.full(SHAPES[0], math.nan).to(device)
    ours.step()
    sync()
    assert_identical(ours, before)


@pytest.mark.xla
@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0, "skip_nonfinite": True}], ids=str)
def test_on_xla_it_compiles_once_reads_nothing_and_donates_the_codes(options):
    params = make_params([(131, 129 + len(options))] * 2 + [(7,)] * 2, "xla")
    ours = xla_optim.AdamW(
        [{"params": params[:1]}, {"params": params[1:]}], state_bits=8, **options
    )
    with xla_counts() as counts:
        train(ours, 4, after=ours.zero_grad)
    assert (counts.compiles, counts.host_reads, counts.fallbacks) == (1, 0, [])
    assert (
        counts.aliased[0] >= 4 + 2 * 3
    )  # The parameters, and two large tensors and a pack for each code.


@cases.over(CASES)
def test_checkpoints_convert_both_ways(case, device):
    def loaded(source, **options):
        params = [to_device(x.detach().cpu(), device).requires_grad_() for x in params_of(source)]
        optimizer = case.ours(params, **options)
        optimizer.load_state_dict(copy.deepcopy(source.state_dict()))
        assert optimizer.param_groups[0].get("state_bits") == options.get("state_bits")
        return optimizer

    floats = train(case.ours(make_params(SHAPES, device)), 5)
    codes = loaded(floats, state_bits=8)
    again = loaded(codes)
    assert CODES[0] in codes.state[params_of(codes)[0]]
    assert not {"exp_avg", "exp_avg_sq", "square_avg"} & codes.state[params_of(codes)[0]].keys()
    expected, actual = snapshot(floats)["state"][0], snapshot(again)["state"][0]
    assert actual.keys() == expected.keys()
    for key in expected:
        assert distance(actual[key], expected[key]) < 0.13, key
    resumed = loaded(train(codes, 2, start=5), state_bits=8)
    assert_identical(train(resumed, 2, start=7), train(codes, 2, start=7))
    assert distance(moved(codes), moved(train(floats, 4, start=5))) < 0.1


@pytest.mark.parametrize(("saved_bits", "bits"), [(None, 8), (8, None)])
def test_a_checkpoint_that_is_laid_over_state_of_the_other_form_wins(saved_bits, bits, device):
    """`set_optimizer_state_dict` does this with a full state dict."""
    saved = train(xla_optim.AdamW(make_params(SHAPES), state_bits=saved_bits), 3).state_dict()
    ours, plain = (
        train(xla_optim.AdamW(make_params(SHAPES, device), state_bits=bits), 1) for _ in range(2)
    )
    laid = {key: x | saved["state"][key] for key, x in ours.state_dict()["state"].items()}
    plain.load_state_dict(copy.deepcopy(saved))
    ours.load_state_dict(saved | {"state": laid})
    assert_identical(train(ours, 2, start=3), train(plain, 2, start=3))


def test_torchs_checkpoint_loads_and_torch_fails_on_the_codes():
    param = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last).requires_grad_()
    theirs, ours = torch.optim.AdamW([param]), xla_optim.AdamW([param], state_bits=8)
    ours.load_state_dict(train(theirs, 3).state_dict())
    state = ours.state[param]
    first, _ = decoded(state)
    assert distance(torch.from_numpy(first), theirs.state[param]["exp_avg"]) < 0.08
    assert {state[key].stride() for key in CODES} == {param.stride()}
    theirs.load_state_dict(ours.state_dict())
    with pytest.raises(KeyError, match="exp_avg"):
        train(theirs, 1)


def test_a_group_can_change_its_form_in_mid_run(device):
    params = make_params(SHAPES, device)
    ours = xla_optim.AdamW([{"params": params[:2], "state_bits": 8}, {"params": params[2:]}])
    train(ours, 4)
    ours.param_groups[0]["state_bits"], ours.param_groups[1]["state_bits"] = None, 8
    train(ours, 4, start=4)
    assert set(ours.state[params[0]]) == {"step", "exp_avg", "exp_avg_sq"}
    assert set(ours.state[params[2]]) == {"step", *CODES, "moment_phase"}
    assert distance(moved(ours), moved(train(torch.optim.AdamW(make_params(SHAPES)), 8))) < 0.1


def test_a_pickle_goes_on_as_the_original_does(device):
    ours = train(xla_optim.AdamW(make_params(SHAPES[:3], device), state_bits=8), 3)
    copied = pickle.loads(pickle.dumps(ours))
    assert_identical(train(copied, 2, start=3), train(ours, 2, start=3))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.pop("moment_phase"), "lacks 'moment_phase'"),
        (lambda state: state.update({CODES[1]: state[CODES[1]].bfloat16()}), "torch.int8"),
        (lambda state: state.update({CODES[0]: state[CODES[0]][:1]}), "shape"),
        (lambda state: state.update(exp_avg_sq=torch.zeros(40, 50)), "has both"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"state_bits": 8}], ids=str)
def test_a_damaged_checkpoint_is_refused(damage, message, options):
    saved = train(xla_optim.AdamW(make_params(SHAPES), state_bits=8), 1).state_dict()
    damage(saved["state"][0])
    ours = xla_optim.AdamW(make_params(SHAPES), **options)
    with pytest.raises(ValueError, match=message):
        ours.load_state_dict(saved)
    assert not ours.state


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((case.name, {"state_bits": 8}) for case in cases.ONE_EACH if case.name not in TAKE_IT),
        *(("AdamW", {"state_bits": bits}) for bits in (4, 16, "8", True)),
        ("AdamW", {"state_bits": 8, "amsgrad": True}),
        ("AdamW", {"state_bits": 8, "state_dtype": torch.bfloat16}),
        ("RMSprop", {"state_bits": 8, "centered": True}),
    ],
    ids=str,
)
def test_what_it_cannot_do_is_refused_and_names_state_dtype(name, options):
    with pytest.raises(ValueError, match="state_dtype"):
        getattr(xla_optim, name)(make_params([(2, 2)]), **options)


def test_float64_is_refused_before_anything_changes():
    ours = xla_optim.AdamW(make_params([(2,)], dtype=torch.float64), state_bits=8)
    with pytest.raises(ValueError, match="float64"):
        train(ours, 1)
    assert not ours.state and not moved(ours).any()


def test_a_second_moment_below_the_smallest_code_is_never_stored_as_zero(device):
    param = to_device(torch.zeros(256), device).requires_grad_()
    param.grad = to_device(torch.full((256,), 1e-14), device)
    optimizer = xla_optim.RMSprop([param], state_bits=8)
    optimizer.step()
    assert optimizer.state[param]["second_moment_codes"].cpu().min() > 0
