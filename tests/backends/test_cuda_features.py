"""The features that only we have, on a real GPU, against the CPU's plain ops."""

import pytest
import torch

import xla_optim
from xla_optim import ops

from support import cases
from support.rules import elementwise_mix, optimizer_for, reductions_mix
from support.training import (
    assert_identical,
    assert_same,
    backends_of,
    give_grads,
    make_params,
    params_of,
    train,
)

pytestmark = pytest.mark.cuda

SHAPES = [(40, 72), (19, 70), (70, 3, 5), (1104,), (1, 6), ()]
FLAGS = pytest.mark.parametrize("flags", [{}, {"fused": True}, {"foreach": True}], ids=str)


@FLAGS
@pytest.mark.parametrize(("case", "dtype"), cases.FEATURES, ids=str)
def test_features_equal_the_cpus(case, dtype, flags):
    # Over more steps, narrow state would amplify a different last bit.
    steps = 1 if dtype.itemsize == 2 or "state_bits" in case.options else 4
    ours = train(case.ours(make_params(SHAPES, "cuda", dtype), **flags), steps)
    expected = train(case.ours(make_params(SHAPES, "cpu", dtype), foreach=False), steps)
    assert_same(ours, expected, rtol=max(1e-5, torch.finfo(dtype).eps), atol=1e-5)
    if flags.get("fused"):
        assert backends_of(ours) <= {"kernel", "aten"}


@pytest.mark.parametrize("reduces", [False, True])
def test_every_primitive(reduces):
    build = optimizer_for(
        lambda p, g, state, hyper: (
            reductions_mix(ops, p, g) if reduces else elementwise_mix(ops, p, g, hyper.lr),
            {},
        )
    )
    shapes = [(9, 20, 72)] if reduces else SHAPES
    ours = train(build(make_params(shapes, "cuda"), fused=True), 2)
    assert backends_of(ours) == {"kernel"}
    assert_same(ours, train(build(make_params(shapes), foreach=False), 2), atol=1e-5)


@FLAGS
@pytest.mark.parametrize("name", ["AdamW", "NAdam", "Adafactor"])
def test_other_gradients_on_every_step(name, flags):
    case, missing = cases.Case(name, cases.GUARDS), lambda step: [step % 3, 5]
    ours = train(case.ours(make_params(SHAPES, "cuda"), **flags), 6, missing=missing)
    expected = train(case.ours(make_params(SHAPES), foreach=False), 6, missing=missing)
    assert_same(ours, expected, rtol=1e-4, atol=1e-5)


@FLAGS
@cases.over([case for case in cases.ONE_EACH if not case.multiplies])
@pytest.mark.parametrize("features", [{}, cases.GUARDS], ids=str)
def test_a_warm_step_never_waits_for_the_gpu(case, flags, features):
    optimizer = train(case.ours(make_params(SHAPES, "cuda"), **flags, **features), 2)
    before = params_of(optimizer)[0].detach().clone()
    give_grads(params_of(optimizer), 2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(params_of(optimizer)[0], before)


@FLAGS
@pytest.mark.parametrize("name", ["AdamW", "SGD", "NAdam"])
def test_torchs_scaler(name, flags):
    def trained(kind, **options):
        params, scaler = make_params(SHAPES, "cuda"), torch.amp.GradScaler(init_scale=64.0)
        optimizer = kind(params, **options)
        for step in range(5):
            loss = sum((x * x).sum() for x in params) * (float("inf") if step == 2 else 1.0)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return params, scaler.get_scale()

    ours, theirs = trained(getattr(xla_optim, name), **flags), trained(getattr(torch.optim, name))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(("case", "dtype"), cases.FEATURES, ids=str)
def test_a_run_resumes_exactly_from_a_checkpoint_on_the_cpu(case, dtype, tmp_path):
    first = train(case.ours(make_params(SHAPES, "cuda", dtype)), 2)
    torch.save(first.state_dict(), tmp_path / "state")
    second = case.ours([x.detach().clone().requires_grad_() for x in params_of(first)])
    second.load_state_dict(torch.load(tmp_path / "state", map_location="cpu"))
    assert_identical(train(second, 2, start=2), train(first, 2, start=2))


def test_steps_on_changing_streams():
    ours = xla_optim.NAdam(make_params(SHAPES, "cuda"), max_grad_norm=1.0, fused=True)
    for step in range(4):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            train(ours, 1, start=step)
        torch.cuda.current_stream().wait_stream(stream)
    assert_same(ours, train(xla_optim.NAdam(make_params(SHAPES), max_grad_norm=1.0), 4))


def test_small_bfloat16_updates_add_up_by_default():
    weight = torch.ones(2**16, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    optimizer = xla_optim.Adam([weight], lr=1e-4)
    for _ in range(1000):
        optimizer.step()
    assert backends_of(optimizer) == {"kernel"}
    assert weight.float().mean().item() == pytest.approx(0.9, rel=0.01)


def test_a_tensor_with_more_elements_than_an_int32_counts():
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("it needs 12 GB of free GPU memory")
    weight = torch.ones(2**31 + 2**20, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    optimizer = xla_optim.SGD([weight], lr=0.5)
    optimizer.step()
    assert backends_of(optimizer) == {"kernel"}
    assert [x.item() for x in weight.aminmax()] == [0.5, 0.5]
