"""What only a real GPU can show. `python profiling/native.py --device cuda --tests` runs these."""

import pytest
import torch

from support import cases
from support.training import assert_same, give_grads, make_params, params_of, train

pytestmark = pytest.mark.cuda

SHAPES = [(300, 500), (5, 3), (1025, 1)]
BACKENDS = [{}, {"fused": True}, {"foreach": True}, {"foreach": False}]


def over_back_ends(table):
    rows = [
        (case, flags)
        for case in table
        for flags in BACKENDS
        if case.elementwise or "fused" not in flags
    ]
    return pytest.mark.parametrize(("case", "flags"), rows, ids=str)


@over_back_ends(cases.ALL)
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16], ids=str
)
def test_parity_with_the_cpu(case, flags, dtype):
    steps = 10 if dtype.itemsize > 2 else 1
    ours = train(case.ours(make_params(SHAPES, "cuda", dtype), **flags), steps)
    expected = train(case.ours(make_params(SHAPES, dtype=dtype), foreach=False), steps)
    rtol = max(1e-4, torch.finfo(dtype).eps)
    assert_same(ours, expected, rtol=rtol, atol=10 * case.tolerance["atol"], equal_nan=True)


@over_back_ends(cases.ONE_EACH)
@pytest.mark.parametrize("features", [{}, {"max_grad_norm": 1.0, "skip_nonfinite": True}], ids=str)
def test_cuda_graph_replay_with_a_live_lr(case, flags, features):
    lr = torch.tensor(1e-2, device="cuda")
    ours = case.ours(make_params(SHAPES, "cuda"), lr=lr, capturable=True, **flags, **features)
    expected = train(case.ours(make_params(SHAPES), lr=1e-2, **features), 2)
    warm_up = torch.cuda.Stream()
    warm_up.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warm_up):
        train(ours, 2)
    torch.cuda.current_stream().wait_stream(warm_up)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ours.step()
    for step in range(2, 9):
        lr.fill_(1e-2 / step)
        expected.param_groups[0]["lr"] = 1e-2 / step
        for param, source in zip(
            params_of(ours), params_of(train(expected, 1, start=step)), strict=True
        ):
            param.grad.copy_(source.grad)
        graph.replay()
    assert_same(ours, expected, rtol=1e-4, atol=10 * case.tolerance["atol"])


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
