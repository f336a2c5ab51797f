"""Each recording checks itself, and one that fails is traced as usual."""

import contextlib
from unittest import mock

import pytest
import torch
from capture.pieces.autograd_functions import Swish, function
from capture.runs import assert_as_uncaptured, assert_equal, both, reasons, traced
from torch import nn

import xla_optim
from xla_optim import config
from xla_optim.capturing.obstacles import Reason

from support.training import sync

pytestmark = pytest.mark.xla


class Around(nn.Module):
    def __init__(self, middle=torch.sin):
        super().__init__()
        self.first, self.second, self.middle = nn.Linear(3, 3), nn.Linear(3, 3), middle

    def forward(self, x):
        return self.second(self.middle(self.first(x)))


def batch():
    return torch.randn(2, 3).to("xla")


def gradients(model, loss_of=torch.sum, steps=3):
    found = []
    for _ in range(steps):
        model.zero_grad()
        loss_of(model(batch())).backward()
        sync()
        found.append([param.grad for param in model.parameters()])
    return found


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.heads = nn.Linear(3, 3), nn.ModuleList(nn.Linear(3, 3) for _ in range(3))

    def forward(self, x):
        hidden = self.trunk(x)
        return [head(hidden) for head in self.heads]


def test_heads_of_one_shape_have_programs_of_their_own():
    def program(wrap):
        model = wrap(Heads().to("xla"))
        return [gradients(model, lambda y, i=i: y[i].mean(), 1) for i in (0, 1, 2, 0)]

    assert_as_uncaptured(program, nodes=8)


@pytest.mark.parametrize("retains", [False, True])
def test_ops_that_hide_what_they_save(retains):
    class Hiding(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.picture = (nn.Parameter(torch.randn(x)) for x in [(3, 3), (1, 4, 6)])

        def forward(self, x):
            hidden = torch.einsum("ij,jk->ik", x, self.weight)
            return hidden, (hidden * nn.functional.max_pool2d(self.picture, 2)).square().sum()

    def program(wrap):
        kept = []

        def loss_of(outputs):
            if retains:
                outputs[0].retain_grad()
                kept.append(outputs[0])
            return outputs[1]

        return [*gradients(wrap(Hiding().to("xla")), loss_of), [x.grad for x in kept]]

    grads = assert_as_uncaptured(program, nodes=3 if retains else 6, may_warn=retains)
    assert all(grad.any() for step in grads for grad in step)


def test_integer_results_serve_as_indices():
    def program(wrap):
        table = torch.randn(4, 2).to("xla")
        pool = wrap(nn.MaxPool1d(2, return_indices=True))  # Its indices are narrow on the device.
        count, look_up = wrap(lambda x: (x > 0).sum(1)), wrap(lambda rows: table[rows] + 1)
        narrow = nn.functional.max_pool1d(batch(), 2, return_indices=True)[1]
        results = [table.index_select(0, count(batch())), table[pool(batch())[1]]]
        return [*results, look_up(torch.zeros(2, 1, dtype=torch.long).to("xla")), look_up(narrow)]

    is_narrow = config.torch_release() > (2, 6)  # Earlier ones widen the indices.
    assert_as_uncaptured(program, nodes=3 if is_narrow else 4, may_warn=True)
    assert reasons() == ({Reason.NARROWED_TYPES} if is_narrow else set())


def test_batched_gradients():
    def program(wrap):
        model = wrap(Around(nn.Dropout()).to("xla"))
        return torch.autograd.functional.jacobian(model, batch(), vectorize=True)

    assert_as_uncaptured(program, nodes=1, may_warn=True)
    assert reasons() == {Reason.UNUSUAL_GRADIENT}


def test_torch_xlas_patched_linear():
    from torch_xla.distributed.fsdp.utils import apply_xla_patch_to_nn_linear

    def program(wrap):
        return gradients(wrap(apply_xla_patch_to_nn_linear(Around().to("xla"))))

    assert_as_uncaptured(program, nodes=6)


def test_a_function_refuses_a_saved_tensor_that_has_changed():
    model = xla_optim.capture(Around().to("xla"), strict=True)
    swish = xla_optim.capture(lambda x: model(Swish.apply(x)).sum(), strict=True)
    loss = swish(x := batch().requires_grad_())
    x.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@contextlib.contextmanager
def without_proofs():
    """Lets every Function into the graph, to try the checks that stand behind the proof."""
    from xla_optim.compat.dynamo import functions

    with mock.patch.object(functions, "_rehearse"):
        yield


def keeping_a_random_mask():
    def forward(ctx, x):
        ctx.mask = torch.rand_like(x)
        return x * ctx.mask

    return function(forward, lambda ctx, grad: grad * ctx.mask)


def keeping_an_input_unsaved():
    def forward(ctx, x):
        ctx.x = x
        return x.sin()

    return function(forward, lambda ctx, grad: grad * ctx.x.cos())


def reading_another_tensor():
    scale = torch.rand(3).to("xla")
    return function(lambda ctx, x: x + 1, lambda ctx, grad: grad * scale)


def leaking():
    kept = []
    made = function(lambda ctx, x: kept.append(x.detach()[0]) or x + 1, lambda ctx, grad: grad)
    made.kept = kept
    return made


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (keeping_a_random_mask, Reason.UNACCOUNTED),
        (keeping_an_input_unsaved, Reason.UNACCOUNTED),
        (reading_another_tensor, Reason.UNACCOUNTED),
        (leaking, Reason.SURVIVOR),
    ],
)
def test_a_recording_that_fails_a_check_is_not_used(make, reason):
    def program(wrap):
        custom = make()
        return gradients(wrap(Around(lambda h: custom.apply(h)).to("xla")))

    with without_proofs():
        assert_as_uncaptured(program, nodes=0, may_warn=True)
    assert reasons() == {reason}


def test_a_backward_pass_that_cannot_be_recorded_later_is_traced():
    from xla_optim.capturing.recording import Recording

    def program(wrap):
        return gradients(wrap(Heads().to("xla")), lambda outputs: outputs[1].sum())

    with mock.patch.object(Recording, "_trace_backward_again", side_effect=ValueError):
        assert_as_uncaptured(program, nodes=3, may_warn=True)
    assert reasons() == {Reason.FAILED}


def test_hooks_on_saved_tensors_fire_on_every_call():
    def program(wrap):
        model, packed = wrap(Around().to("xla")), []
        gradients(model, steps=1)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: packed.append(1) or x, lambda x: x):
            grads = gradients(model)
        return grads, len(packed), gradients(model, steps=1)

    assert assert_as_uncaptured(program, nodes=4, may_warn=True)[1] > 3
    assert reasons() == {Reason.INTERCEPTED}


def test_a_function_mode_sees_each_op_once():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            return 2 * result if function is torch.sin else result

    def program(wrap):
        model = wrap(Around().to("xla"))
        first = gradients(model, steps=1)
        with Doubling():
            return first, model(batch()), model(batch())

    assert_as_uncaptured(program, nodes=2, may_warn=True)
    assert reasons() == {Reason.INTERCEPTED}


def test_a_dispatch_key_that_a_recording_cannot_copy():
    def program(wrap):
        model, x = wrap(Around().to("xla")), batch()
        with torch._C._IncludeDispatchKeyGuard(torch._C.DispatchKey.Conjugate):
            return model(x)

    assert_as_uncaptured(program, nodes=0, may_warn=True)
    assert reasons() == {Reason.OTHER_SURROUNDINGS}


def test_the_autocast_that_xla_cuda_follows_reaches_the_recording():
    """XLA:CPU's tensors ignore it, so an op notes what the recording's thread has."""
    from xla_optim.capturing.tracing import Trace

    seen, call = [], Trace.call

    def noting(*arguments):
        seen.append((torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")))
        return call(*arguments)

    model, before = (
        xla_optim.capture(Around().to("xla"), strict=True),
        torch.get_autocast_dtype("cuda"),
    )
    with mock.patch.object(Trace, "call", noting), traced() as counts:
        model(batch())
        try:
            torch.set_autocast_enabled("cuda", True)
            torch.set_autocast_dtype("cuda", torch.bfloat16)
            model(batch())
        finally:
            torch.set_autocast_enabled("cuda", False)
            torch.set_autocast_dtype("cuda", before)
    assert (seen, counts.nodes) == ([(False, before), (True, torch.bfloat16)], 2)


def test_a_late_patch_of_a_tensors_method_takes_effect():
    def program(wrap):
        model = wrap(Around(lambda h: h.sin() @ h.T @ h).to("xla"))
        results = [model(batch())]
        for name in ("sin", "__matmul__"):
            original = getattr(torch.Tensor, name)
            with mock.patch.object(torch.Tensor, name, lambda *x, op=original: 2 * op(*x)):
                results.append(model(batch()))
        return results

    actual, expected, nodes = both(program, may_warn=True)
    assert_equal(actual, expected)
    assert nodes >= 3 and Reason.NOT_ALLOWED in reasons()


def test_other_tracers_see_the_module_itself():
    model = xla_optim.capture(Around().to("xla"))
    graph = torch.fx.symbolic_trace(nn.Sequential(model))
    with traced() as counts:
        torch.testing.assert_close(graph(x := batch()).cpu(), model(x).cpu())
    assert counts.nodes == 1


def test_a_comment_does_not_hide_a_read():
    def scaled(y):
        return y * y.sum().item()  # before optimizer.step()

    with pytest.raises(RuntimeError, match="needs the value of a tensor"):
        xla_optim.capture(Around(scaled).to("xla"), strict=True)(batch())
