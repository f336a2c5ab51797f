"""For a real GPU: `python profiling/native.py --device cuda --tests` runs these.

Those that can also run on CPU tensors, with a stand-in for CUDA graphs, do so everywhere.
"""

import gc
import weakref
from contextlib import nullcontext

import pytest
import torch

import xla_optim

from support import cases
from support.graphs import captured, warm_up
from support.training import assert_same, give_grads, make_params, params_of, train

SHAPES = [(300, 500), (5, 3), (1025, 1)]
BACKENDS = [{}, {"fused": True}, {"foreach": True}, {"foreach": False}]
GPU = pytest.param("cuda", marks=pytest.mark.cuda)


@pytest.fixture(params=["cpu", GPU])
def device(request):
    return request.param


def over_back_ends(table):
    rows = [
        (case, flags)
        for case in table
        for flags in BACKENDS
        if not case.multiplies or "fused" not in flags
    ]
    return pytest.mark.parametrize(("case", "flags"), rows, ids=str)


def check_parity(case, flags, device, dtype):
    """A 16-bit step is a float32 step, rounded once."""
    steps, via = (10, None) if dtype.itemsize > 2 else (1, dtype)
    case = case.in_dtype(dtype)
    if flags.get("foreach") and torch.is_tensor(case.options.get("lr")):
        flags = flags | {"capturable": True}  # As torch does, the constructor asks for that.
    ours = train(case.ours(make_params(SHAPES, device, dtype), **flags), steps)
    params = make_params(SHAPES, dtype=torch.float32 if via else dtype, via=via)
    expected = train(case.reference(params), steps, via=via)
    rtol = max(1e-4, torch.finfo(dtype).eps)
    assert_same(ours, expected, rtol=rtol, atol=10 * case.tolerance["atol"], check_dtype=not via)


@pytest.mark.cuda
@over_back_ends(cases.ALL)
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16], ids=str
)
def test_parity_with_the_cpu(case, flags, dtype):
    check_parity(case, flags, "cuda", dtype)


@cases.over(cases.ONE_EACH)
def test_parity_on_long_cpu_tensors(case):
    """The tensors of test_parity.py are too short for vector loops and threads."""
    check_parity(case, {}, "cpu", torch.float32)


def replay(graph, ours, expected, steps):
    for step in steps:
        give_grads(params_of(expected), step)
        for param, source in zip(params_of(ours), params_of(expected), strict=True):
            param.grad.copy_(source.grad)
        expected.step()
        graph.replay()


@cases.over(cases.ONE_EACH)
@pytest.mark.parametrize("foreach", [True, False])
def test_replays_equal_steps(case, foreach, device):
    def groups(device):
        params = make_params(SHAPES, device)
        return [{"params": params[:2]}, {"params": params[2:], "lr": 0.003}]

    ours = warm_up(case.ours(groups(device), capturable=True, foreach=foreach), 2)
    expected = train(case.reference(groups("cpu")), 2)
    replay(captured(ours), ours, expected, range(2, 8))
    assert_same(ours, expected, rtol=1e-4, atol=10 * case.tolerance["atol"])


@pytest.mark.parametrize(
    ("case", "steps"),
    [
        (cases.Case("SGD", {"foreach": True}), 0),
        (cases.Case("SGD", {"momentum": 0.9, "dampening": 0.5, "foreach": True}), 1),
        (cases.Case("Muon", {}), 1),
    ],
    ids=str,
)
def test_what_has_no_counts_needs_no_capturable(case, steps, device):
    ours = warm_up(case.ours(make_params(SHAPES, device)), steps)
    expected = train(case.reference(make_params(SHAPES)), steps)
    give_grads(params_of(ours), 0)
    replay(captured(ours), ours, expected, range(steps, 4))
    torch.testing.assert_close(
        [x.cpu() for x in params_of(ours)], params_of(expected), rtol=1e-4, atol=2e-3
    )


def test_a_capture_that_would_go_wrong_is_refused(device):
    with pytest.raises(RuntimeError, match="needs capturable=True"):
        captured(warm_up(xla_optim.Adam(make_params(SHAPES, device)), 1))
    fresh = xla_optim.Adam(make_params(SHAPES, device), capturable=True)
    give_grads(params_of(fresh), 0)
    with pytest.raises(RuntimeError, match="Take one ordinary"):
        captured(fresh)
    assert not fresh.state
    with pytest.raises(RuntimeError, match="Take one ordinary"):
        captured(xla_optim.SGD(params_of(fresh), skip_nonfinite=True, foreach=True))


def replace_state(optimizer):
    for state in optimizer.state.values():
        state.update({key: x.clone() for key, x in state.items()})
    optimizer.step()


DISTURBANCES = {
    "init_state": lambda optimizer: optimizer.init_state(),
    "replace state": replace_state,
    "load": lambda optimizer: optimizer.load_state_dict(optimizer.state_dict()),
    "miss a gradient": lambda optimizer: train(optimizer, 1, missing=lambda step: (1,)),
    "capture again": lambda optimizer: captured(warm_up(optimizer, 1), nullcontext),
}


@pytest.mark.parametrize("name", ["AdamW", "NAdam"])
@pytest.mark.parametrize("disturbance", DISTURBANCES)
def test_what_a_graph_points_at_lives_as_long_as_the_optimizer(disturbance, name, device):
    optimizer = getattr(xla_optim, name)(make_params(SHAPES, device), capturable=True, fused=True)
    captured(warm_up(optimizer, 1), nullcontext)
    state = [x for entries in optimizer.state.values() for x in entries.values()]
    grads = [param.grad for param in params_of(optimizer)]
    watched = list(map(weakref.ref, [*optimizer._xla_optim_stepper.plan.runners, *state, *grads]))
    del state, grads
    DISTURBANCES[disturbance](optimizer)
    assert all(ref() is not None for ref in watched)
    del optimizer
    if disturbance == "load":
        gc.collect()
        assert all(ref() is None for ref in watched)


@pytest.mark.cuda
@over_back_ends(cases.ONE_EACH)
@pytest.mark.parametrize("features", [{}, {"max_grad_norm": 1.0, "skip_nonfinite": True}], ids=str)
def test_cuda_graph_replay_with_a_live_lr(case, flags, features):
    lr = torch.tensor(1e-2, device="cuda")
    ours = case.ours(make_params(SHAPES, "cuda"), lr=lr, capturable=True, **flags, **features)
    expected = train(case.reference(make_params(SHAPES), lr=1e-2, **features), 2)
    graph = captured(warm_up(ours, 2))
    for step in range(2, 9):
        lr.fill_(1e-2 / step)
        expected.param_groups[0]["lr"] = 1e-2 / step
        replay(graph, ours, expected, [step])
    assert_same(ours, expected, rtol=1e-4, atol=10 * case.tolerance["atol"])


@pytest.mark.cuda
@cases.over(
    [case for case in cases.IN_TORCH if case.elementwise and case.name not in ("SGD", "ASGD")]
)
def test_foreach_peaks_below_torchs(case):
    def peak(build):
        params = [torch.randn(2**22, device="cuda", requires_grad=True) for _ in range(40)]
        optimizer = build(params, foreach=True)
        give_grads(params, 0)
        optimizer.step()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        optimizer.step()
        return torch.cuda.max_memory_allocated() - before

    assert peak(case.ours) <= peak(case.reference)


def test_many_graphs_keep_no_more_than_a_few(device):
    optimizer = warm_up(
        xla_optim.SGD(make_params(SHAPES, device), max_grad_norm=1.0, foreach=True), 1
    )
    watched = []
    for step in range(12):
        give_grads(params_of(optimizer), step)
        captured(optimizer, nullcontext)
        watched += map(weakref.ref, (params_of(optimizer)[0].grad, optimizer.grad_norm))
    assert sum(ref() is not None for ref in watched) == 3
