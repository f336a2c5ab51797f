"""What other devices get, shown with dispatch traces and with batches that only name a device."""

import dataclasses

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import xla_optim
from xla_optim import config
from xla_optim.backends import choice, platforms
from xla_optim.backends.fused import aten, triton_kernel

from support import cases
from support.training import (
    assert_identical,
    assert_same,
    backends_of,
    give_grads,
    make_params,
    params_of,
    run_python,
    snapshot,
    train,
)


def chosen_on(device, optimizer):
    (batch,) = optimizer._xla_optim_stepper.expected_batches(optimizer.param_groups, {})
    return choice.choose(dataclasses.replace(batch, device=torch.device(device)), compiling=False)[
        0
    ]


@pytest.mark.parametrize("device", ["xpu", "hpu", "privateuseone"])
def test_fused_is_accepted_on_any_device(device):
    optimizer = xla_optim.AdamW(make_params([(3,)]), fused=True)
    assert chosen_on(device, optimizer) == "tensor"
    key = {"privateuseone": "PrivateUse1"}.get(device, device.upper())
    with torch.library._scoped_library("aten", "IMPL") as vendor:
        vendor.impl("_fused_adamw_", lambda *args, **kwargs: None, key)
        assert chosen_on(device, optimizer) == "aten"


def test_cuda_gets_the_kernels_that_this_torch_has(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(triton_kernel, "is_available", lambda: True)
    has_adagrad = bool(torch.version.cuda) and config.torch_release() >= (2, 9)
    assert (chosen_on("cuda", xla_optim.Adagrad(make_params([(3,)]))) == "aten") == has_adagrad
    monkeypatch.setattr(aten, "has_own_kernel", lambda *_: True)
    mixed = xla_optim.AdamW(make_params([(3,)]), state_dtype=torch.bfloat16)
    assert chosen_on("cuda", mixed) == "kernel"  # ATen would round the state to nearest.
    assert chosen_on("cuda", xla_optim.AdamW(make_params([(3,)]))) == "aten"
    assert chosen_on("cuda", xla_optim.AdamW(make_params([(3,)]), max_grad_norm=1.0)) == "kernel"
    assert chosen_on("cuda", xla_optim.NAdam(make_params([(3,)]))) == "kernel"
    monkeypatch.setattr(triton_kernel, "is_available", lambda: False)
    halves = xla_optim.AdamW(make_params([(3,)], dtype=torch.float16), fused=True)
    assert chosen_on("cuda", halves) == "foreach"


def test_a_private_use_device_defaults_to_the_fused_kernels_that_it_has():
    """A kernel registered for PrivateUse1 stands in for TorchTPU's."""

    def default(name, **options):
        return chosen_on("privateuseone", getattr(xla_optim, name)(make_params([(3,)]), **options))

    assert default("AdamW") == "tensor"
    with torch.library._scoped_library("aten", "IMPL") as vendor:
        vendor.impl("_fused_adamw_", lambda *args, **kwargs: None, "PrivateUse1")
        assert default("AdamW") == "aten"
        assert default("Adam") == default("Lion") == default("AdamW", fused=False) == "tensor"
        vendor.impl("_foreach_add_.List", lambda *args, **kwargs: None, "PrivateUse1")
        assert (default("AdamW"), default("Lion"), default("NAdam")) == ("aten", *["foreach"] * 2)


@pytest.mark.parametrize("flags", [{}, {"foreach": True}, {"foreach": False}], ids=str)
def test_a_plan_outlasts_handles_that_change(flags, monkeypatch):
    """CPU storages whose memory moves before each step stand in for TorchTPU's handles."""
    monkeypatch.setattr(choice, "_fastest_first", lambda _: ("aten", "kernel"))
    monkeypatch.setitem(
        platforms._BY_TYPE, "cpu", platforms.platform_of(torch.device("privateuseone"))
    )
    ours = train(xla_optim.AdamW(make_params([(3,), (5, 3)]), **flags), 1)
    plan, params = ours._xla_optim_stepper.plan, params_of(ours)
    for step in range(1, 4):
        for tensor in [*params, *(ours.state[param]["exp_avg"] for param in params)]:
            before, storage = tensor.data_ptr(), tensor.untyped_storage()
            storage.resize_(storage.nbytes() + 64)
            assert tensor.data_ptr() != before
        train(ours, 1, start=step)
    assert ours._xla_optim_stepper.plan is plan
    assert_same(ours, train(torch.optim.AdamW(make_params([(3,), (5, 3)])), 4))

    # Parameters that come to overlap are still found, and stepped in turn.
    results = []
    for kind, own in ((xla_optim.SGD, flags), (torch.optim.SGD, {"foreach": False})):
        memory = torch.ones(8)
        params = [memory[:4], memory[4:]]
        optimizer = train(kind(params, lr=0.5, weight_decay=0.5, **own), 1)
        params[1].data = memory[2:6]
        train(optimizer, 1)
        results.append(memory)
    torch.testing.assert_close(*results)


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += not op.is_view
        return op(*args, **(kwargs or {}))


FEATURES = [
    cases.Case("AdamW", {"max_grad_norm": 1.0, "skip_nonfinite": True}),
    cases.Case("AdamW", {"master_weights": True}),
    cases.Case("AdamW", {"rounding": "kahan"}),
    cases.Case("AdamW", {"rounding": "stochastic", "ema_decay": 0.9}),
    cases.Case("NAdam", {"capturable": True}),
]


@cases.over(FEATURES)
def test_launches_follow_the_chunks_and_not_the_tensors(case):
    def launches(count):
        params = [torch.empty(3, 4, device="meta", dtype=torch.bfloat16) for _ in range(count)]
        for param in params:
            param.grad = torch.empty_like(param)
        optimizer = case.ours(params, foreach=True)
        optimizer.step()
        assert optimizer.state[params[0]]["step"] is not None
        with Launches() as recorded:
            optimizer.step()
        return recorded.count

    assert launches(100) == launches(5) < 250


@pytest.mark.parametrize("name", ["NAdam", "Lion", "RMSprop"])
def test_a_device_with_foreach_ops_gets_a_few_ops_for_all_tensors(name, monkeypatch):
    """The meta device stands in for a vendor's."""
    monkeypatch.setattr(choice, "private_use_name", lambda: "meta")
    monkeypatch.setattr(choice, "has_own_kernel", lambda op, _: op.startswith("_foreach_"))

    def launches(count):
        params = [torch.empty(3, 4, device="meta") for _ in range(count)]
        for param in params:
            param.grad = torch.empty_like(param)
        (optimizer := getattr(xla_optim, name)(params)).step()
        with Launches() as recorded:
            optimizer.step()
        return recorded.count

    assert launches(100) == launches(5) < 60


def test_joined_tensors_keep_their_own_noise_and_counts():
    results = []
    for foreach in (True, False):
        params = make_params([(4, 3, 2, 5), (7,), (4, 3, 2, 5)], dtype=torch.bfloat16)
        params[0].data = params[0].data.to(memory_format=torch.channels_last)
        results.append(
            xla_optim.SGD(params, 0.25, rounding="stochastic", capturable=True, foreach=foreach)
        )
        for step in range(3):
            for param in params:
                param.grad = None if (step, param.ndim) == (0, 1) else param.detach().sin()
            results[-1].step()
    assert_identical(*results)


@pytest.mark.parametrize("flags", [{}, {"fused": True}, {"foreach": True}], ids=str)
def test_float32_gradients_for_bfloat16_weights(flags):
    params = make_params([(70,), (5, 3)], dtype=torch.bfloat16)
    wide = make_params([(70,), (5, 3)], via=torch.bfloat16)
    give_grads(params, 0)
    for param, other in zip(params, wide, strict=True):
        param.grad.data = param.grad.float() * 1.001  # As `grad_dtype` gives from torch 2.10.
        other.grad = param.grad.clone()
    case = cases.Case("AdamW", {"max_grad_norm": 1.0})
    ours, reference = case.ours(params, master_weights=True, **flags), case.reference(wide)
    ours.step()
    reference.step()
    assert backends_of(ours) == {"foreach" if "foreach" in flags else "kernel"}
    actual = snapshot(ours)
    masters = [state.pop("master_weight") for state in actual["state"].values()]
    torch.testing.assert_close(actual["params"], [x.bfloat16() for x in masters], rtol=0, atol=0)
    assert_same(actual | {"params": masters}, reference)
    plain = xla_optim.AdamW(params, **flags)
    plain.step()
    assert backends_of(plain) == backends_of(ours)


FORKING = """
import os, signal, sys, torch, xla_optim
torch.set_num_threads(2)
params = [torch.zeros(10000) for _ in range(20)]
for param in params:
    param.grad = torch.ones(10000)
optimizer = getattr(xla_optim, sys.argv[1])(params, lr=1.0)
optimizer.step()
if not os.fork():
    signal.alarm(30)
    optimizer.step()
    os._exit(params[-1][-1].item() > -1.5)
sys.exit(os.wait()[1] != 0)
"""


@pytest.mark.parametrize("name", ["Adam", "Lion"])
def test_a_forked_child_can_step(name):
    assert run_python("-c", FORKING, name) == ""
