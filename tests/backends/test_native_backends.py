"""How a back end is chosen off XLA, and what is particular to each."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import xla_optim
from xla_optim.backends.eager import foreach
from xla_optim.backends.fused import cpp_kernel, kernel

from support import cases
from support.training import (
    assert_identical,
    assert_same,
    backends_of,
    give_grads,
    make_params,
    params_of,
    train,
)

LARGE = [(300, 500), (7,), (70001,), (3, 3)]


@pytest.mark.parametrize(
    ("name", "flags", "backend", "reason"),
    [
        ("AdamW", {}, "aten", "ATen has"),
        ("AdamW", {"max_grad_norm": 1.0}, "kernel", "generated kernel"),
        ("AdamW", {"fused": True, "foreach": True}, "aten", "fused=True"),
        ("AdamW", {"foreach": True}, "foreach", "foreach=True"),
        ("AdamW", {"foreach": True, "fused": False}, "foreach", "foreach=True"),
        ("AdamW", {"foreach": False}, "tensor", "foreach=False"),
        ("AdamW", {"fused": False}, "tensor", "fused=False"),
        ("AdamW", {"differentiable": True}, "tensor", "differentiable"),
        ("NAdam", {}, "kernel", "generated kernel"),
        ("NAdam", {"fused": True}, "kernel", "fused=True"),
        ("LAMB", {}, "kernel", "generated kernel"),
        ("Adafactor", {"fused": True}, "kernel", "fused=True"),
        ("Muon", {}, "foreach", "multiplies"),
    ],
)
def test_flags_choose_the_back_end(name, flags, backend, reason):
    optimizer = getattr(xla_optim, name)(make_params([(3, 2), (3, 2)]), **flags)
    (choice,) = optimizer.backends()
    assert (choice.group, choice.params, choice.backend) == (0, 2, backend)
    assert reason in choice.reason


def test_fused_without_a_fused_path_is_an_error():
    optimizer = xla_optim.Muon(make_params([(3, 2)]), fused=True)
    with pytest.raises(RuntimeError, match=r"no fused path.*multiplies"):
        train(optimizer, 1)


def test_a_gradient_that_changes_layout_changes_the_back_end():
    optimizers = [kind(make_params([(4, 4)])) for kind in (xla_optim.Adam, torch.optim.Adam)]
    for optimizer in optimizers:
        (param,) = params_of(train(optimizer, 2))
        param.grad = param.grad.t()
        optimizer.step()
    assert backends_of(optimizers[0]) == {"foreach"}
    assert_same(*optimizers)


@pytest.mark.parametrize(("name", "backend"), [("Adam", "aten"), ("RAdam", "kernel")])
def test_channels_last_stays_fused(name, backend):
    results = []
    for library in (xla_optim, torch.optim):
        torch.manual_seed(0)
        conv = torch.nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        results.append(getattr(library, name)(conv.parameters(), lr=0.01))
        for _ in range(3):
            conv(torch.randn(1, 3, 4, 4)).square().sum().backward()
            results[-1].step()
    assert backends_of(results[0]) == {backend}
    assert_same(*results)


def test_without_a_compiler_training_goes_on(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "no-compiler"))
    monkeypatch.setenv("XLA_OPTIM_CACHE_DIR", str(tmp_path))
    cpp_kernel.load.cache_clear()
    kernel._warn_once.cache_clear()
    with pytest.warns(UserWarning, match=r"Install g\+\+"):
        ours = train(xla_optim.NAdam(make_params(cases.SHAPES)), 2)
    assert backends_of(ours) == {"foreach"}
    assert_same(ours, train(torch.optim.NAdam(make_params(cases.SHAPES)), 2))


def test_one_kernel_serves_all_shapes_values_and_thread_counts():
    train(xla_optim.NAdam(make_params([(2,)]), lr=0.5), 1)
    built, threads, results = cpp_kernel.load.cache_info().misses, torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(train(xla_optim.NAdam(make_params(LARGE), weight_decay=0.1), 3))
    finally:
        torch.set_num_threads(threads)
    assert cpp_kernel.load.cache_info().misses == built
    assert_identical(*results)
    assert_same(
        results[0], train(torch.optim.NAdam(make_params(LARGE), weight_decay=0.1), 3), atol=1e-5
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@cases.over(cases.ONE_EACH[:3] + cases.ONE_EACH[6:7])
def test_default_back_end_is_right_on_long_narrow_tensors(case, dtype):
    """Vector loops are separate code from the tails that small tensors exercise."""
    ours = train(case.ours(make_params(LARGE, dtype=dtype), lr=0.1), 1)
    expected = train(case.reference(make_params(LARGE, via=dtype), lr=0.1), 1, via=dtype)
    assert_same(ours, expected, rtol=torch.finfo(dtype).eps, atol=1e-4, check_dtype=False)


def test_kernels_follow_state_whose_memory_moved():
    ours = train(xla_optim.NAdam(make_params(cases.SHAPES)), 2)
    for state in ours.state.values():
        state["exp_avg"].data = state["exp_avg"].clone()
    assert_same(train(ours, 2, start=2), train(torch.optim.NAdam(make_params(cases.SHAPES)), 4))


@pytest.mark.parametrize("name", ["Adam", "NAdam"])
def test_autograd_notices_a_fused_update(name):
    params = make_params([(3,)])
    loss = params[0].square().sum()
    train(getattr(xla_optim, name)(params), 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops, self.largest_new = set(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.ops.add(op.__name__.split(".")[0])
        if not op.is_view and not op._schema.is_mutable:
            made = result if isinstance(result, list | tuple) else [result]
            size = sum(x.numel() for x in made if isinstance(x, torch.Tensor))
            self.largest_new = max(self.largest_new, size)
        return result


@cases.over([case for case in cases.ONE_EACH if case.elementwise])
def test_foreach_allocates_one_chunk_at_a_time(case, monkeypatch):
    monkeypatch.setattr(foreach, "_CPU_CHUNK_PER_THREAD", 4096)
    params = make_params(LARGE)
    ours = train(case.ours(params, foreach=True), 1)
    give_grads(params, 1)
    with Recorder() as recorder:
        ours.step()
    assert recorder.largest_new <= 4096 * torch.get_num_threads()
    assert_same(ours, train(case.reference(make_params(LARGE)), 2), atol=1e-5)


@cases.over(cases.ONE_EACH)
def test_capturable_steps_use_no_host_data(case):
    """On the meta device any read raises. This is what a CUDA graph needs of a step."""
    params = [torch.empty(shape, device="meta", requires_grad=True) for shape in case.shapes]
    optimizer = case.ours(
        params, capturable=True, foreach=True, max_grad_norm=1.0, skip_nonfinite=True
    )
    for param in params:
        param.grad = torch.empty_like(param)
    optimizer.step()
    optimizer.param_groups[0]["lr"] = torch.empty((), device="meta")
    optimizer.step()
    with Recorder() as recorder:
        optimizer.step()
    assert recorder.ops
    assert not recorder.ops & {"_local_scalar_dense", "lift_fresh", "item"}


def test_an_unknown_device_gets_plain_ops():
    (param,) = params = [torch.empty(3, device="meta", requires_grad=True)]
    param.grad = torch.empty_like(param)
    optimizer = xla_optim.AdamW(params)
    optimizer.step()
    assert backends_of(optimizer) == {"tensor"}
    assert optimizer.state[param]["step"].item() == 1


@cases.over(cases.ONE_EACH)
def test_a_tensor_subclass_gets_plain_ops(case):
    from torch.testing._internal.two_tensor import TwoTensor

    params = [TwoTensor(p.detach(), p.detach().clone()) for p in make_params(case.shapes)]
    expected, ours = make_params(case.shapes), case.ours(params)
    reference = case.reference(expected)
    for step in range(3):
        train(reference, 1, start=step)
        for param, source in zip(params, expected, strict=True):
            param.grad = TwoTensor(source.grad, source.grad.clone())
        ours.step()
    assert backends_of(ours) == {"tensor"}
    torch.testing.assert_close([p.b for p in params], expected, **case.tolerance)


@pytest.mark.parametrize("name", ["AdamW", "NAdam"])
@pytest.mark.parametrize("disguise", ["zeros", "negated", "subclass"])
def test_gradients_without_ordinary_memory(disguise, name):
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    optimizers = [getattr(lib, name)(make_params([(100,)])) for lib in (xla_optim, torch.optim)]
    for optimizer in optimizers:
        (param,) = params_of(train(optimizer, 1))
        if disguise == "zeros":
            param.grad = None
            param.sgn().sum().backward()
        else:
            param.grad = {"negated": torch._neg_view, "subclass": AsyncCollectiveTensor}[disguise](
                param.grad
            )
        optimizer.step()
    assert_same(*optimizers)
