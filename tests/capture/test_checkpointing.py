"""torch's gradient checkpointing on XLA, as `xla-optim run` gives it, with and without capture."""

import functools

import pytest
import torch
import torch.utils.checkpoint
from capture.runs import assert_same_outcome, both, plain, reasons, start, traced
from torch import nn

import xla_optim
from xla_optim.capturing.obstacles import Reason

from support.training import sync, xla_counts

pytestmark = pytest.mark.xla
KINDS = pytest.mark.parametrize("is_reentrant", [False, True])
STEPS = 3


@pytest.fixture(autouse=True)
def swapped(undoing_swaps):
    xla_optim.swap_optimizers()


class Block(nn.Module):
    def __init__(self, norm=nn.LayerNorm):
        super().__init__()
        self.inner, self.norm, self.dropout = nn.Linear(4, 4), norm(4), nn.Dropout(0.5)

    def forward(self, x, gain=1.0):
        return x + self.dropout(self.norm(self.inner(x)).tanh()) * gain


class Stack(nn.Module):
    def __init__(self, block=Block, **options):
        super().__init__()
        self.first, self.blocks = nn.Linear(4, 4), nn.ModuleList(block() for _ in range(3))
        self.options = options

    def forward(self, x):
        x = nn.functional.dropout(self.first(x), 0.2)
        for block in self.blocks:
            block = functools.partial(block, gain=0.5)
            x = (
                torch.utils.checkpoint.checkpoint(block, x, **self.options)
                if self.options
                else block(x)
            )
        return nn.functional.dropout(x, 0.2).square().mean()


def trained(wrap, build, backward=torch.Tensor.backward):
    model = wrap(build().to("xla"))
    optimizer = xla_optim.SGD(model.parameters(), lr=0.1)
    for _ in range(STEPS):
        with traced() as trained.last_step:
            for _ in range(2):
                backward(model(torch.randn(5, 4).to("xla")))
            optimizer.step()
            optimizer.zero_grad()
            sync()
    return dict(model.state_dict())


def barriers_before(model):
    import torch_xla

    model(torch.randn(5, 4).to("xla")).backward()
    grads = [param.grad for param in model.parameters()]
    return torch_xla._XLAC._get_xla_tensors_hlo(grads).count(" opt-barrier(")


@KINDS
@pytest.mark.parametrize("wrap", [plain, xla_optim.capture], ids=["plain", "captured"])
def test_both_passes_draw_the_same_dropout_behind_a_barrier(wrap, is_reentrant):
    start()
    expected = trained(plain, Stack)
    start()
    build = functools.partial(Stack, use_reentrant=is_reentrant)
    torch.testing.assert_close(trained(wrap, build), expected)
    if wrap is not plain:
        assert (trained.last_step.nodes, trained.last_step.products) == (4, 0)
    with xla_counts() as counts:
        trained(wrap, build)
    assert counts.compiles == counts.host_reads == 0
    assert barriers_before(wrap(build().to("xla"))) == 3


@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_backward_pass_that_is_traced_as_usual_has_the_same_dropout():
    def program(wrap):
        build = functools.partial(Stack, use_reentrant=False)
        return trained(wrap, build, lambda loss: loss.backward(create_graph=True))

    actual, expected, nodes = both(program, may_warn=True)
    assert_same_outcome(actual, expected)
    assert nodes == 2 * STEPS and reasons() == {Reason.SECOND_DERIVATIVE}


class Counting(Block):
    calls = 0

    def forward(self, x, gain):
        self.calls = (self.calls + 1) % 2
        return super().forward(x, gain)


class Writing(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x, gain):
        self.total.add_(x.detach().sum())
        return super().forward(x, gain)


@KINDS
@pytest.mark.parametrize("block", [Counting, Writing, functools.partial(Block, nn.BatchNorm1d)])
def test_a_block_with_effects_has_them_in_both_passes(block, is_reentrant):
    build = functools.partial(Stack, block, use_reentrant=is_reentrant)
    actual, expected, _ = both(lambda wrap: trained(wrap, build), may_warn=True)
    assert_same_outcome(actual, expected)
    assert Reason.IMPURE_BLOCK in reasons()


class Scoped(Block):
    def __init__(self):
        super().__init__()
        self.scope = type("Scope", (), {})()
        self.scope.gain = None

    def forward(self, x, gain):
        before, self.scope.gain = self.scope.gain, gain
        try:
            return super().forward(x, self.scope.gain)
        finally:
            self.scope.gain = before


def test_a_block_may_set_an_attribute_and_put_it_back():
    build = functools.partial(Stack, Scoped, use_reentrant=False)
    actual, expected, nodes = both(lambda wrap: trained(wrap, build))
    assert_same_outcome(actual, expected)
    assert nodes == 4 * STEPS


@KINDS
def test_frozen_embeddings_that_are_given_a_gradient(is_reentrant):
    def build():
        model = Stack(use_reentrant=is_reentrant)
        model.first.requires_grad_(False).register_forward_hook(
            lambda *x: x[2].requires_grad_(True)
        )
        return model

    actual, expected, nodes = both(lambda wrap: trained(wrap, build))
    assert_same_outcome(actual, expected)
    assert nodes >= 4 * STEPS and trained.last_step.products <= 2


@KINDS
def test_autocast_holds_in_the_second_pass(is_reentrant):
    weight, seen = torch.ones(4, 4).to("xla").requires_grad_(), []

    def block(_):
        seen.append((product := weight @ weight).dtype)
        return product.tanh()

    with torch.autocast("xla", dtype=torch.bfloat16):
        on_the_cpu = torch.ones(1, requires_grad=True)
        loss = torch.utils.checkpoint.checkpoint(
            block, on_the_cpu, use_reentrant=is_reentrant
        ).sum()
    loss.backward()
    assert seen == [torch.bfloat16] * 2


@KINDS
def test_a_loop_that_runs_as_python_has_its_blocks_recorded(is_reentrant):
    class Reading(Stack):
        def forward(self, x):
            x = self.first(x)
            for block in self.blocks:
                x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=is_reentrant)
                x.sum().item()
            return x.mean()

    actual, expected, nodes = both(lambda wrap: trained(wrap, Reading), may_warn=True)
    assert_same_outcome(actual, expected)
    assert nodes >= 2 * STEPS * 2 * 3 and reasons() == {Reason.READ}


def test_the_generators_state_can_be_saved_and_restored_as_on_cuda():
    helpers, ones = torch.utils.checkpoint, torch.ones(64).to("xla")
    start()
    devices, states = helpers.get_device_states(ones, ones)
    first, second, third = (nn.functional.dropout(ones).cpu() for _ in range(3))
    helpers.set_device_states(devices, states)
    again = [nn.functional.dropout(ones).cpu() for _ in range(2)]
    with torch.random.fork_rng(devices=devices):
        helpers.set_device_states(devices, states)
        again.append(nn.functional.dropout(ones).cpu())
    again.append(nn.functional.dropout(ones).cpu())
    assert not torch.equal(first, second)
    torch.testing.assert_close(again, [first, second, first, third])
