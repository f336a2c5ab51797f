"""Optimizer x options x back end x dtype, against torch.optim, the authors' package or NumPy."""

import pytest
import torch

import xla_optim

from support import cases
from support.training import assert_same, backends_of, make_params, params_of, snapshot, train

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


def supports(backend, case, dtype):
    if backend == "aten":
        if dtype is torch.float16:  # Its state is float32, and ATen takes one dtype.
            return False
        sgd = case.name == "SGD" and dtype.itemsize > 2 and "dampening" not in case.options
        return sgd or case.name in ("Adam", "AdamW", "Adagrad")
    return backend != "kernel" or not case.multiplies


def table(dtypes):
    return [
        pytest.param(case, backend, dtype, id=f"{case}-{backend}-{str(dtype)[6:]}", marks=marks)
        for case in cases.ALL
        for dtype in dtypes
        for backend in xla_optim.config.BACKENDS
        for marks in [pytest.mark.xla if backend == "xla" else ()]
        if supports(backend, case, dtype)
    ]


def build(case, backend, dtype, monkeypatch, **options):
    if backend != "xla":
        monkeypatch.setenv("XLA_OPTIM_BACKEND", backend)
    return case.ours(
        make_params(case.shapes, "xla" if backend == "xla" else "cpu", dtype), **options
    )


def test_every_optimizer_is_in_the_table():
    exported = {name: getattr(xla_optim, name) for name in xla_optim.__all__}
    classes = {
        name
        for name, x in exported.items()
        if isinstance(x, type) and issubclass(x, torch.optim.Optimizer)
    }
    assert {case.name for case in cases.ALL} == classes - {"Optimizer"}


@cases.over(cases.ONE_EACH)
@pytest.mark.parametrize("backend", ["aten", "kernel"])
def test_the_table_leaves_out_only_back_ends_that_refuse(case, backend, monkeypatch):
    ours = build(case, backend, torch.float32, monkeypatch)
    if supports(backend, case, torch.float32):
        assert backends_of(ours) == {backend}
    else:
        with pytest.raises(RuntimeError, match=backend):
            train(ours, 1)


@pytest.mark.parametrize(("case", "backend", "dtype"), table(DTYPES[:2]))
def test_wide_dtypes_follow_the_reference(case, backend, dtype, monkeypatch):
    steps = 200 if case.name in ("Adam", "AdamW", "SGD") and dtype is torch.float32 else 15
    ours = train(build(case, backend, dtype, monkeypatch), steps)
    reference = train(case.reference(make_params(case.shapes, dtype=dtype)), steps)
    assert backends_of(ours) == {backend}
    tolerance = case.tolerance
    # The others keep a float32 number in their options or state, as torch does.
    inexact = case.multiplies or case.name in ("NAdam", "ASGD")
    if dtype is torch.float64 and not inexact and not torch.is_tensor(case.options.get("lr")):
        tolerance = {"rtol": 1e-8, "atol": 1e-10}
    assert_same(ours, reference, **tolerance)


@pytest.mark.parametrize(("case", "backend", "dtype"), table(DTYPES[2:]))
def test_narrow_dtypes_compute_in_float32(case, backend, dtype, monkeypatch):
    """Each step equals a float32 step from the same rounded values, rounded once."""
    case = case.in_dtype(dtype)
    ours = build(case, backend, dtype, monkeypatch)
    if backend == "aten":
        ours.param_groups[0]["rounding"] = "nearest"
    reference = case.reference(make_params(case.shapes, via=dtype))
    for step in range(8):
        actual = snapshot(train(ours, 1, start=step))
        expected = snapshot(train(reference, 1, start=step, via=dtype))
        info = torch.finfo(dtype)
        atol = max(case.tolerance["atol"], 1e-5)
        assert_same(actual, expected, rtol=info.eps, atol=atol, check_dtype=False)
        with torch.no_grad():
            for index, param in enumerate(params_of(reference)):
                param.copy_(actual["params"][index])
                for key, value in reference.state[param].items():
                    if value is not None:
                        value.copy_(actual["state"][index][key])
    assert backends_of(ours) == {backend}
    widens = dtype is torch.float16 or case.name == "TransformersAdafactor"
    kept = torch.float32 if widens else dtype
    actual["state"].get(0, {}).pop("second_momentum_buffer", None)  # NorMuon's is always wide.
    assert {x.dtype for x in actual["state"].get(0, {}).values() if x.ndim} <= {kept}


@cases.over(cases.ALL)
@pytest.mark.parametrize("backend", ["default", "foreach", "tensor"])
def test_capturable_keeps_the_scalar_maths_in_tensors(case, backend, monkeypatch):
    if backend != "default":
        monkeypatch.setenv("XLA_OPTIM_BACKEND", backend)

    def missing(step):
        return (1,) if step in (3, 4) else ()

    ours = train(case.ours(make_params(case.shapes), capturable=True), 15, missing=missing)
    reference = train(case.reference(make_params(case.shapes)), 15, missing=missing)
    assert_same(ours, reference, **case.tolerance)


@cases.over(cases.ALL)
@pytest.mark.xla
def test_scalar_maths_on_the_xla_device(case):
    ours = train(case.ours(make_params(case.shapes, "xla"), skip_nonfinite=True), 15)
    assert_same(ours, train(case.reference(make_params(case.shapes)), 15), **case.tolerance)


@cases.over([case for case in cases.IN_TORCH if case.elementwise])
@pytest.mark.parametrize(
    "backend", [pytest.param("xla", marks=pytest.mark.xla), "kernel", "foreach", "tensor"]
)
def test_complex_parameters(case, backend, monkeypatch):
    ours = train(build(case, backend, torch.complex64, monkeypatch), 8)
    assert_same(ours, train(case.reference(make_params(case.shapes, dtype=torch.complex64)), 8))
    assert backends_of(ours) == {backend}


@cases.over([case for case in cases.IN_TORCH if case.elementwise])
@pytest.mark.parametrize(
    "backend", [pytest.param("xla", marks=pytest.mark.xla), "kernel", "foreach", "tensor"]
)
def test_nan_and_inf_spread_as_in_torch(case, backend, monkeypatch):
    ours = build(case, backend, torch.float32, monkeypatch)
    reference = case.reference(make_params(case.shapes))
    for optimizer in (ours, reference):
        train(optimizer, 6)
        param = params_of(optimizer)[2]
        with torch.no_grad():
            param.copy_(torch.tensor([1, 1, 1, 1, torch.inf, -torch.inf, torch.nan]))
        param.grad = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, 1, 1, 1]).to(param.device)
        optimizer.step()
    assert_same(ours, reference, equal_nan=True)


LONG_ROWS = [(33, 32)] * 3  # Their state is packed, but each parameter is updated on its own.


@cases.over([case for case in cases.ONE_EACH if case.elementwise])
@pytest.mark.xla
def test_packs_with_long_rows(case):
    def missing(step):
        return (1,) if step == 0 else ()  # From then on, the rows' counts differ.

    ours = case.ours(make_params(LONG_ROWS, "xla"))
    ours.init_state()
    reference = case.reference(make_params(LONG_ROWS))
    assert_same(*(train(x, 8, missing=missing) for x in (ours, reference)), **case.tolerance)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.complex64, {}),
        (torch.float32, {"state_dtype": torch.float64, "amsgrad": True, "max_grad_norm": 1.0}),
        (torch.bfloat16, {"master_weights": True}),
    ],
    ids=["complex", "clipped", "master"],
)
@pytest.mark.xla
def test_packs_with_long_rows_and_options(dtype, options):
    ours = snapshot(train(xla_optim.AdamW(make_params(LONG_ROWS, "xla", dtype), **options), 4))
    case = cases.Case(
        "AdamW", {x: options[x] for x in options.keys() & {"amsgrad", "max_grad_norm"}}
    )
    via = dtype if "master_weights" in options else None
    params = make_params(LONG_ROWS, dtype=torch.float32 if via else dtype, via=via)
    expected = snapshot(train(case.reference(params), 4, via=via))
    if via:
        masters = [state.pop("master_weight") for state in ours["state"].values()]
        torch.testing.assert_close(ours["params"], [x.to(dtype) for x in masters], rtol=0, atol=0)
        ours["params"] = masters
    if "state_dtype" in options:
        for state in expected["state"].values():
            state.update({key: x.to(options["state_dtype"]) for key, x in state.items() if x.ndim})
    assert_same(ours, expected)
