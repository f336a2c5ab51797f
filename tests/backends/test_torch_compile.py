"""`step()` under torch.compile."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import xla_optim

from support import cases
from support.training import assert_same, give_grads, make_params, params_of, train, xla_counts

SHAPES = [(5, 3), (4, 6)]


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()


def scheduled(optimizer, step_function, steps, via=None):
    for step in steps:
        group = optimizer.param_groups[0]
        group["lr"] = 0.01 / (step + 1)
        if "betas" in group:
            group["betas"] = (0.9 - 0.05 * step, 0.99 - 0.01 * step, *group["betas"][2:])
        give_grads(params_of(optimizer), step, via=via)
        step_function()
    return optimizer


def compiled_steps(case, backend, dtype=torch.float32):
    counter = CompileCounterWithBackend(backend)
    ours = case.ours(make_params(SHAPES, dtype=dtype))
    step = torch.compile(lambda: ours.step(), backend=counter)
    scheduled(ours, step, range(1))
    with torch._dynamo.config.patch(error_on_recompile=True):
        scheduled(ours, step, range(1, 8))
    assert counter.frame_count == 1
    return ours


def check(case, backend):
    reference = case.reference(make_params(SHAPES))
    expected = scheduled(reference, reference.step, range(8))
    assert_same(compiled_steps(case, backend), expected, **case.tolerance)


@cases.over(cases.ONE_EACH)
def test_one_graph_and_no_recompile(case):
    check(case, "aot_eager")


def test_inductor():
    check(cases.Case("RAdam", {"max_grad_norm": 1.0, "skip_nonfinite": True}), "inductor")


def test_inductor_keeps_the_rounding():
    case = cases.Case("SGD", {"rounding": "kahan"})
    ours = compiled_steps(case, "inductor", torch.bfloat16)
    eager = case.ours(make_params(SHAPES, dtype=torch.bfloat16))
    assert_same(ours, scheduled(eager, eager.step, range(8)), rtol=2**-6, atol=1e-5)
    exact = torch.optim.SGD(make_params(SHAPES, via=torch.bfloat16))
    scheduled(exact, exact.step, range(8), via=torch.bfloat16)
    sums = [p.float() + ours.state[p]["kahan_compensation"] for p in params_of(ours)]
    torch.testing.assert_close(sums, params_of(exact), rtol=1e-4, atol=1e-4)


def test_compiled_and_eager_steps_mix():
    ours = xla_optim.Adam(make_params(SHAPES))
    compiled = torch.compile(ours.step, backend="eager")
    for step in range(4):
        give_grads(params_of(ours), step)
        (compiled if step % 2 else ours.step)()
    assert_same(ours, train(torch.optim.Adam(make_params(SHAPES)), 4))


@pytest.mark.xla
@cases.over(cases.ONE_EACH)
def test_openxla(case):
    counter = CompileCounterWithBackend("openxla")
    ours = case.ours(make_params(SHAPES, "xla"))
    step = torch.compile(lambda: ours.step(), backend=counter)
    scheduled(ours, step, range(1))
    with xla_counts() as counts, torch._dynamo.config.patch(error_on_recompile=True):
        scheduled(ours, step, range(1, 6))
    assert (counts.compiles, counts.executions, counts.host_reads) == (0, 5, 0)
    assert counter.frame_count == 0  # The update is one XLA computation already.
    reference = case.reference(make_params(SHAPES))
    assert_same(
        ours,
        scheduled(reference, reference.step, range(6)),
        rtol=1e-5,
        atol=10 * case.tolerance["atol"],
    )


@pytest.mark.xla
def test_openxla_with_forward_and_backward():
    def run(kind, device, wrap):
        torch.manual_seed(0)
        model = torch.nn.Linear(3, 2).to(device)
        optimizer = kind(model.parameters(), lr=0.1)

        @wrap
        def step(inputs):
            optimizer.zero_grad()
            model(inputs).square().sum().backward()
            optimizer.step()

        for number in range(6):
            optimizer.param_groups[0]["lr"] *= 0.9
            with xla_counts() as counts:
                step(torch.randn(4, 3).to(device))
            assert number < 2 or counts.compiles == 0
        return optimizer

    ours = run(xla_optim.AdamW, "xla", torch.compile(backend="openxla"))
    assert_same(ours, run(torch.optim.AdamW, "cpu", lambda function: function), rtol=1e-4)
