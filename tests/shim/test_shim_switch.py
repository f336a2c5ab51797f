"""When the shim is on, and which calls it leaves to torch."""

import threading

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from xla_optim import config, shim, skip_meta_reference

pytestmark = pytest.mark.xla


@pytest.fixture(autouse=True)
def device():
    import torch_xla

    return torch_xla.device()


def fast_calls(function, *args):
    before = shim.fast_path_calls()
    function(*args)
    return shim.fast_path_calls() - before


def is_on():
    calls = fast_calls(torch.ones(2).to("xla").mul_, 2)
    assert shim.is_enabled() == (calls == 1)
    return calls == 1


def test_scopes_nest_and_restore():
    assert not is_on()
    outer = skip_meta_reference()
    with outer:
        with skip_meta_reference(False):
            with outer:
                assert is_on()
            assert not is_on()
        assert is_on()
    assert not is_on()


def test_decorator_restores_after_an_exception():
    @skip_meta_reference()
    def fail():
        raise KeyError(is_on())

    for _ in range(2):
        with pytest.raises(KeyError, match="True"):
            fail()
        assert not is_on()


def test_scopes_of_two_threads_may_overlap():
    entered, may_leave = threading.Event(), threading.Event()

    @skip_meta_reference()
    def hold():
        entered.set()
        may_leave.wait()

    thread = threading.Thread(target=hold, daemon=True)
    with skip_meta_reference():
        thread.start()
        entered.wait()
    still_on = is_on()
    may_leave.set()
    thread.join()
    assert (still_on, is_on()) == (True, False)


@skip_meta_reference()
def test_backward_hooks_take_the_fast_path(device):
    weight = torch.ones(3).to(device).requires_grad_()
    calls = []
    weight.register_post_accumulate_grad_hook(lambda w: calls.append(fast_calls(w.grad.mul_, 3)))
    weight.square().sum().backward()
    assert (calls, weight.grad.tolist()) == ([1], [6, 6, 6])


@skip_meta_reference()
def test_autograd_sees_the_mutation(device):
    weight = torch.ones(3).to(device).requires_grad_()
    (weight * 2).mul_(weight).sum().backward()
    assert weight.grad.tolist() == [4, 4, 4]
    saved = weight.exp()
    assert fast_calls(saved.add_, 1) == 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


@skip_meta_reference()
def test_errors_that_torchs_own_switch_loses(device):
    with pytest.raises(RuntimeError, match="shape"):
        torch.ones(3).to(device).add_(torch.ones(2, 3).to(device))
    if config.torch_release() >= (2, 8):  # torch 2.5 itself lets this one through.
        with pytest.raises(RuntimeError, match=r"cast|Promotion"):
            torch.ones(3, dtype=torch.int64).to(device).add_(0.5)


def double_then_add_one(tensor):
    tensor.view(-1).mul_(2)
    torch._foreach_add_([tensor], 1)


@skip_meta_reference()
def test_functorch_functionalize_is_left_to_torch():
    tensor = torch.ones(2)
    assert fast_calls(torch.func.functionalize(double_then_add_one), tensor) == 0
    assert tensor.tolist() == [3, 3]


def test_torch_compile_is_left_to_torch_and_traces_through_a_scope():
    @torch.compile(backend="aot_eager", fullgraph=True)
    def compiled(tensor):
        with skip_meta_reference():
            double_then_add_one(tensor)

    tensor = torch.ones(2)
    with skip_meta_reference():
        assert fast_calls(compiled, tensor) == 0
    assert tensor.tolist() == [3, 3]
    assert not is_on()


@skip_meta_reference()
def test_dispatch_modes_are_left_to_torch(device):
    class Passthrough(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **(kwargs or {}))

    tensor = torch.ones(2).to(device)
    with Passthrough():
        assert fast_calls(tensor.mul_, 2) == 0
    assert tensor.tolist() == [2, 2]
