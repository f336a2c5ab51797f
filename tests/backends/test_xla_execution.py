"""What a step costs on XLA, in compiles, executions, host reads and buffers."""

import itertools
import math
import threading

import pytest
import torch

import xla_optim
from xla_optim.compat import xla_runtime, xla_writes
from xla_optim.compat.tensors import storage_id

from support import cases
from support.training import (
    assert_same,
    give_grads,
    make_params,
    params_of,
    run_python,
    snapshot,
    sync,
    train,
    xla_counts,
)

pytestmark = pytest.mark.xla

_sizes = itertools.count(31)
LARGE = (130, 130)  # Too large to pack.


def unseen_shapes():
    """XLA's compile cache outlives a test, so counting compiles takes new shapes."""
    size = next(_sizes)
    return [(size, 2), (size, 2), (3, size), LARGE]


def scramble(group, step):
    """Moves every number, through the values that torch_xla treats specially."""
    static = ("ns_steps", "slice_p")
    wave = (0.0, 1.0, 0.5, 1e-5, abs(math.sin(step)))
    for place, (name, value) in enumerate(group.items()):
        new = wave[(step + place * (step // 5)) % 5]
        if name == "betas":
            group[name] = (new * 0.99, wave[step % 5] * 0.99, *value[2:])
        elif isinstance(value, float | int) and not isinstance(value, bool) and name not in static:
            group[name] = new


def count_buffers(optimizer):
    """The device tensors that hold the parameters and their state."""
    entries = [entry for state in optimizer.state.values() for entry in state.values()]
    return len({storage_id(x) for x in [*params_of(optimizer), *entries] if x.is_xla})


SCHEDULED = [
    cases.Case(
        case.name, {"momentum": 0.5, "dampening": 0.1} if case.name == "SGD" else {"momentum": 0.5}
    )
    if case.name in ("SGD", "RMSprop")
    else case
    for case in cases.ONE_EACH
]


@cases.over(SCHEDULED)
def test_one_compile_whatever_the_schedule(case):
    steps = 1000 if case.name in ("Adam", "AdamW", "SGD") else 30
    optimizer = case.ours(make_params(unseen_shapes(), "xla"))
    numbers = itertools.count()
    with xla_counts() as counts:
        train(optimizer, steps, after=lambda: scramble(optimizer.param_groups[0], next(numbers)))
    assert (counts.compiles, counts.executions, counts.host_reads) == (1, steps, 0)
    assert counts.fallbacks == []
    assert counts.aliased == [count_buffers(optimizer)]


FEATURES = [
    {"master_weights": True},
    {"rounding": "kahan", "skip_nonfinite": True},
    {"rounding": "stochastic", "max_grad_norm": 1.0, "grad_norm_type": math.inf},
    {"state_dtype": torch.float32, "max_grad_norm": 1.0},
    {
        "master_weights": True,
        "state_dtype": torch.bfloat16,
        "max_grad_norm": 1.0,
        "skip_nonfinite": True,
    },
]


@pytest.mark.parametrize("options", FEATURES, ids="-".join)
@pytest.mark.parametrize("name", ["AdamW", "Adafactor"])
def test_features_cost_no_compile_read_or_buffer(name, options):
    params = make_params(unseen_shapes(), "xla", torch.bfloat16) + make_params([(4,)], "xla")
    groups = [{"params": params[:2]}, {"params": params[2:], "lr": 0.1}]
    optimizer = getattr(xla_optim, name)(groups, **options)

    def reschedule():
        for group in optimizer.param_groups:
            group.update({key: group[key] / 2 for key in ("lr", "max_grad_norm") if key in group})

    with xla_counts() as counts:
        train(optimizer, 6, after=reschedule)
    assert (counts.compiles, counts.executions, counts.host_reads) == (1, 6, 0)
    assert counts.aliased == [count_buffers(optimizer)]


def small_model():
    width = next(_sizes)
    layers = [
        torch.nn.Linear(3, width),
        torch.nn.Tanh(),
        torch.nn.Linear(width, width),
        torch.nn.Linear(width, 1),
    ]
    return torch.nn.Sequential(*layers)


def model_step(model, optimizer, step):
    inputs = torch.linspace(0, step + 1, 6).view(2, 3).to(next(model.parameters()).device)
    optimizer.zero_grad()
    loss = model(inputs).square().mean()
    loss.backward()
    optimizer.step()
    return loss


def twins(**options):
    """The same model with our AdamW on XLA, and with torch's on the CPU."""
    import copy

    model = small_model()
    on_xla = copy.deepcopy(model).to("xla")
    ours = xla_optim.AdamW(on_xla.parameters(), **options)
    return (on_xla, ours), (model, torch.optim.AdamW(model.parameters()))


@pytest.mark.parametrize("flag", ["foreach", "fused", "capturable"])
def test_a_real_loop_compiles_once_with_any_flag(flag):
    ours, reference = twins(**{flag: True})
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(o, 0.01, 30) for _, o in (ours, reference)]
    with xla_counts() as counts:
        for step in range(25):
            losses = [model_step(*pair, step) for pair in (ours, reference)]
            for scheduler in schedulers:
                scheduler.step()
            sync()
    assert (counts.compiles, counts.host_reads, counts.fallbacks) == (1, 0, [])
    torch.testing.assert_close(losses[0].cpu(), losses[1], rtol=1e-3, atol=1e-5)


def test_all_groups_share_one_ir_node():
    import torch_xla

    params = make_params(unseen_shapes(), "xla")
    optimizer = xla_optim.Adam([{"params": [p], "lr": 0.1 * i} for i, p in enumerate(params)])
    give_grads(params, 0)
    optimizer.step()
    nodes = [x for x in torch_xla._XLAC._get_xla_tensors_text(params).splitlines() if " = " in x]
    assert len([node for node in nodes if "xla::device_data" not in node]) == 1
    sync()


def test_each_buffer_is_donated_to_its_own_new_value(tmp_path):
    """Any other pairing is still "aliased", but makes XLA copy the tensors."""
    script = """
import torch_xla, xla_optim
from support.training import make_params, train
params = make_params([(150, 150)] * 3, "xla")
train(xla_optim.AdamW([{"params": params[1:]}, {"params": params[:1]}]), 2)
"""
    run_python("-c", script, env={"XLA_FLAGS": f"--xla_dump_to={tmp_path} --xla_dump_hlo_as_text"})
    (program,) = tmp_path.glob("*cpu_after_optimizations.txt")
    assert program.read_text().count("may-alias") == 9
    assert " copy(" not in program.read_text()


def test_lr_on_the_device_stays_live_and_is_never_read():
    from support.training import to_device

    shapes, lr = unseen_shapes(), to_device(torch.tensor(0.1), "xla")
    ours = xla_optim.NAdam(make_params(shapes, "xla"), lr=lr)
    reference = train(torch.optim.NAdam(make_params(shapes), lr=0.1), 3)
    with xla_counts() as counts:
        train(ours, 3)
    lr.mul_(0.5)
    reference.param_groups[0]["lr"] = 0.05
    assert (counts.compiles, counts.host_reads) == (1, 0)
    assert_same(train(ours, 3, start=3), train(reference, 3, start=3))


def test_a_schedule_through_zero_momentum_matches_torch():
    results = []
    for kind, device in ((xla_optim.SGD, "xla"), (torch.optim.SGD, "cpu")):
        optimizer = kind(make_params(cases.SHAPES, device), lr=0.1, dampening=0.3)
        for step, momentum in enumerate([0, 0, 0.9, 0.9, 0, 0.5, 0.5]):
            optimizer.param_groups[0]["momentum"] = momentum
            train(optimizer, 1, start=step)
        results.append(optimizer)
    assert_same(*results)


def test_views_see_the_update_and_versions_advance():
    params, expected = make_params(cases.SHAPES, "xla"), make_params(cases.SHAPES)
    views, version = [params[0][1:3], params[0].data, params[0].detach().t()], params[0]._version
    train(xla_optim.Adam(params, lr=0.1), 3)
    train(torch.optim.Adam(expected, lr=0.1), 3)
    for view, value in zip(views, [expected[0][1:3], expected[0], expected[0].t()], strict=True):
        torch.testing.assert_close(view.cpu(), value)
    assert params[0]._version > version


@pytest.mark.parametrize("origin", ["own buffer", "slice of a buffer", "transposed later"])
def test_views_made_and_edited_in_the_middle_of_a_run(origin):
    results = []
    for kind, device in ((xla_optim.Adam, "xla"), (torch.optim.Adam, "cpu")):
        start = torch.arange(24.0).view(6, 4)
        sliced = origin == "slice of a buffer"
        param = torch.nn.Parameter(start.to(device)[:4] if sliced else start[:4].to(device))
        optimizer = train(kind([param], lr=0.1), 3)
        if origin == "transposed later":
            param.data = param.data.t()
        train(optimizer, 2, start=3)
        param.data[1].mul_(2)  # A view that is gone by the next step.
        train(optimizer, 3, start=5)
        held, old = param.detach()[2], param.data
        train(optimizer, 2, start=8)
        seen = held.cpu().clone()
        param.data = torch.ones(4, 4).to(device)
        new_view = param.detach()[0]
        train(optimizer, 3, start=10)
        results.append([seen, old.cpu(), new_view.cpu(), param.detach().cpu()])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("origin", ["ours", "detached", "slice of a buffer", "transposed later"])
def test_unpacked_state_with_views_and_edits_in_the_middle_of_a_run(origin):
    results = []
    for kind, device in ((xla_optim.SGD, "xla"), (torch.optim.SGD, "cpu")):
        (param,) = make_params([(4, 4)], device)
        optimizer, buffer = kind([param], lr=0.1, momentum=0.9), torch.ones(6, 4).to(device)
        state = train(optimizer, 1).state[param]
        if origin == "detached":
            state["momentum_buffer"] = torch.ones(4, 4).to(device).detach()
        elif origin == "slice of a buffer":
            state["momentum_buffer"] = buffer[1:5]
        momentum = train(optimizer, 3, start=1).state[param]["momentum_buffer"]
        if origin == "transposed later":
            momentum.t_()
        train(optimizer, 3, start=4)
        momentum[1].mul_(2)  # A view that is gone by the next step.
        train(optimizer, 3, start=7)
        held, old, copy = momentum[2], momentum.data, momentum * 1
        train(optimizer, 3, start=10)
        seen = held.cpu().clone()
        momentum.data = torch.ones(4, 4).to(device)
        train(optimizer, 3, start=13)
        results.append([x.detach().cpu() for x in (seen, old, copy, buffer, momentum[0], param)])
    torch.testing.assert_close(*results)


def test_steady_steps_swap_the_state_under_its_wrappers_and_compile_nothing(monkeypatch):
    optimizer = train(xla_optim.AdamW(make_params([LARGE, (3, next(_sizes))], "xla")), 1)
    slow_writes = []
    monkeypatch.setattr(xla_writes, "replace", lambda *args: slow_writes.append(args))
    entries = [x for state in optimizer.state.values() for x in state.values() if x.is_xla]
    ids = list(map(xla_runtime.tensor_id, entries))
    with xla_counts() as counts:
        train(optimizer, 3, start=1)
    assert (slow_writes, counts.compiles, counts.executions) == ([], 0, 3)
    assert min(map(xla_runtime.tensor_id, entries)) > max(ids)


def test_a_copy_of_a_parameter_does_not_follow_it():
    params = make_params(cases.SHAPES, "xla")
    optimizer = train(xla_optim.Adam(params, lr=0.1), 1)
    copy, before = params[0].detach().clone(), params[0].detach().cpu()
    train(optimizer, 2)
    assert torch.equal(copy.cpu(), before)
    assert not torch.equal(params[0].cpu(), before)


def test_parameters_that_are_views_of_one_buffer():
    results = []
    for kind, device in ((xla_optim.Adam, "xla"), (torch.optim.Adam, "cpu")):
        flat = torch.arange(12.0).to(device)
        train(kind([part.detach().requires_grad_() for part in (flat[:4], flat[4:])], lr=0.1), 3)
        results.append(flat.cpu())
    torch.testing.assert_close(*results)


def test_steps_and_in_place_edits_without_a_sync_between():
    results = []
    for kind, device in ((xla_optim.Adam, "xla"), (torch.optim.Adam, "cpu")):
        params = make_params(cases.SHAPES, device)
        optimizer = kind(params, lr=0.1)
        for step in range(4):
            give_grads(params, step)
            optimizer.step()
            params[0].data.clamp_(-0.5, 0.5)
            if step % 2:
                sync()
        results.append(optimizer)
    assert_same(*results)


def test_gradients_edited_through_a_view():
    case, results = cases.Case("SGD", {"lr": 0.1, "max_grad_norm": 9.0}), []
    for build, device in ((case.ours, "xla"), (case.reference, "cpu")):
        params = make_params([(4,), (4,)], device)
        optimizer, flat = build(params), torch.arange(8.0).to(device)
        params[0].grad, params[1].grad = flat[:4], flat[4:]
        flat.mul_(2)
        params[0].grad.data.add_(1)
        optimizer.step()
        results.append(optimizer)
    assert_same(*results)


def test_under_torch_xla_compile():
    import torch_xla

    ours, reference = twins()
    compiled = torch_xla.compile(model_step)
    with xla_counts() as counts:
        for step in range(5):
            compiled(*ours, step)
            model_step(*reference, step)
    assert (counts.compiles, counts.executions) == (1, 5)
    assert_same(ours[1], reference[1], rtol=1e-4)


def test_eager_mode_runs_the_update_as_one_program():
    import torch_xla

    shapes = unseen_shapes()
    params = make_params(shapes, "xla")
    optimizer = xla_optim.AdamW(params)
    torch_xla.experimental.eager_mode(True)
    try:
        with xla_counts() as counts:
            for step in range(4):
                give_grads(params, step)
                optimizer.step()
                assert xla_runtime.is_eager()
                assert not xla_runtime.is_pending(params)
        result = snapshot(optimizer)
    finally:
        torch_xla.experimental.eager_mode(False)
    assert (counts.compiles, counts.executions) == (1, 4)
    assert_same(result, train(torch.optim.AdamW(make_params(shapes)), 4))


def test_with_functionalization_off():
    script = """
import torch, torch_xla
from support import cases
from support.training import *
for case in cases.ONE_EACH[:3]:
    params, expected = make_params(case.shapes, "xla"), make_params(case.shapes)
    assert not torch._is_functional_tensor(params[0])
    ours = case.ours(params)
    with xla_counts() as counts:
        train(ours, 5)
    assert_same(ours, train(case.reference(expected), 5))
    assert counts.host_reads == 0 and counts.compiles == 1, counts
    view = params[0].detach()[1]  # In this mode torch_xla cuts views loose at each sync.
    ours.step()
    torch.testing.assert_close(view.cpu(), params[0].cpu()[1])
"""
    run_python("-c", script, env={"XLA_DISABLE_FUNCTIONALIZATION": "1"})


def test_more_parameters_than_one_computation_takes(monkeypatch):
    monkeypatch.setattr("xla_optim.backends.xla.runner.MAX_PARAMS", 4)
    monkeypatch.setattr("xla_optim.step.batching.MAX_MEMBERS", 4)
    shapes = [(2,)] * 11
    ours = train(xla_optim.Adam(make_params(shapes, "xla"), max_grad_norm=1e9), 3)
    assert len(ours._xla_optim_stepper.plan.runners) == 3
    assert_same(ours, train(torch.optim.Adam(make_params(shapes)), 3))


def test_threads_share_one_computation():
    from xla_optim.backends.xla import computation

    shapes, barrier = unseen_shapes(), threading.Barrier(4)
    optimizers = [xla_optim.Adamax(make_params(shapes, "xla")) for _ in range(4)]
    for optimizer in optimizers:
        give_grads(params_of(optimizer), 0)
    built = computation._build.cache_info().misses
    threads = [threading.Thread(target=lambda o=o: (barrier.wait(), o.step())) for o in optimizers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert computation._build.cache_info().misses == built + 1
    for optimizer in optimizers:
        assert_same(optimizer, train(torch.optim.Adamax(make_params(shapes)), 1))


@pytest.mark.parametrize("options", [{}, {"skip_nonfinite": True}], ids=["host", "device"])
def test_reading_saving_and_loading_state_leave_the_training_graph_alone(options):
    model, optimizer = twins(**options)[0]
    held = []
    for step in range(2):
        held.append(model_step(model, optimizer, step))
        sync()

    def read_all():
        return [x.cpu() for state in optimizer.state.values() for x in state.values()]

    # A state dict cuts up the packs with one program. A row that is read alone has its own.
    for look, most_compiles in (
        (read_all, 12),
        (lambda: [list(state.values()) for state in optimizer.state.values()], 0),
        (optimizer.state_dict, 1),
        (lambda: (optimizer.state_dict(), read_all()), 0),
        (
            lambda: [
                s.update({k: x.to(x.device)})
                for s in optimizer.state.values()
                for k, x in s.items()
            ],
            0,
        ),
        (lambda: optimizer.load_state_dict(optimizer.state_dict()), 0),
    ):
        with xla_counts() as counts:
            held.append(look())
        assert counts.compiles <= most_compiles
        with xla_counts() as counts:
            for step in range(2):
                held.append(model_step(model, optimizer, step))
                sync()
        assert (counts.compiles, counts.host_reads, counts.executions) == (0, 0, 2)


def test_threads_leave_eager_mode_on():
    import torch_xla

    first, second = xla_runtime.lazily(), xla_runtime.lazily()
    torch_xla.experimental.eager_mode(True)
    try:
        for call in (first.__enter__, second.__enter__):  # As two replicas may interleave.
            call()
        first.__exit__(None, None, None)
        assert not torch_xla.experimental.is_eager_mode()
        second.__exit__(None, None, None)
        assert torch_xla.experimental.is_eager_mode()
    finally:
        torch_xla.experimental.eager_mode(False)
