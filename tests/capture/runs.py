"""Runs one program with and without capture, and compares the two."""

import contextlib
import sys
import time
import traceback
import warnings
from types import SimpleNamespace
from unittest import mock

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_map_only

import xla_optim
from xla_optim.capturing import obstacles
from xla_optim.compat import xla_graphs

from support.training import snapshot, sync

PRODUCTS = ("mm", "matmul", "einsum", "linear", "convolution")


def plain(model_or_function):
    return model_or_function


def start():
    import torch_xla

    sync()
    torch.manual_seed(0)
    torch_xla.manual_seed(0)


def on_cpu(tree):
    return tree_map_only(torch.Tensor, lambda x: x.detach().cpu().clone(), tree)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@contextlib.contextmanager
def traced():
    """Counts the ops that the block traces lazily, the products among them, and recorded nodes."""
    from torch_xla.debug import metrics

    def read():
        ops = {x: metrics.counter_value(x) for x in metrics.counter_names() if x[:5] == "xla::"}
        products = (count for name, count in ops.items() if any(x in name for x in PRODUCTS))
        return sum(ops.values()), sum(products), metrics.counter_value("CapturedNode") or 0

    counts, before = SimpleNamespace(), read()
    yield counts
    changes = (new - old for new, old in zip(read(), before, strict=True))
    counts.ops, counts.products, counts.nodes = changes


@contextlib.contextmanager
def our_warnings(allowed=False):
    """Records them: a filter that raises would change the path that capture takes."""
    ours = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield ours
    ours += [x for x in caught if str(x.message).startswith("xla_optim.capture")]
    assert allowed or not ours, [f"{x.filename}:{x.lineno}: {x.message}" for x in ours]


def reasons():
    """Why capture has fallen back, since the last `both` began."""
    return {report.reason for report in obstacles.reported.values()}


def forget():
    """Dynamo keeps its variants on code objects, which programs share, and capture its failures."""
    from xla_optim.capturing import frames

    torch.compiler.reset()
    obstacles.reported.clear()
    for strict in (False, True):
        frames.compiler(strict=strict)._histories.clear()


def both(program, *, may_warn=False):
    """`program(wrap)` with capture and without, from the same seeds, and the nodes recorded."""
    results, nodes, add_node = [], [], xla_graphs.call

    def counting(*arguments):  # Programs clear torch_xla's counters.
        nodes.append(None)
        return add_node(*arguments)

    forget()
    for wrap in (plain, xla_optim.capture):
        start()
        with our_warnings(may_warn), mock.patch.object(xla_graphs, "call", counting):
            results.append(on_cpu(program(wrap)))
    return *results[::-1], len(nodes)


def assert_as_uncaptured(program, *, nodes, may_warn=False):
    """`nodes` is how many recorded nodes the whole program adds, so that falling back fails."""
    actual, expected, count = both(program, may_warn=may_warn)
    assert_equal(actual, expected)
    assert count == nodes, f"{count} recorded nodes"
    return actual


def assert_same_outcome(actual, expected):
    """For trees with text and other objects. XLA may round a fused op in its own way."""
    (leaves, shape), (expected_leaves, expected_shape) = map(tree_flatten, (actual, expected))
    assert shape == expected_shape, (actual, expected)
    for leaf, other in zip(leaves, expected_leaves, strict=True):
        if torch.is_tensor(other):
            torch.testing.assert_close(leaf, other, rtol=1e-4, atol=1e-6, equal_nan=True)
        else:
            assert (type(leaf), leaf) == (type(other), other)


class Net(nn.Module):
    def __init__(self, dropout=0.25, norm=nn.Identity):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
        self.norms = nn.ModuleList([norm(4), norm(4)])
        self.dropout, self.head, self.gain = nn.Dropout(dropout), nn.Linear(4, 1), 1.5

    def forward(self, x):
        for layer, norm in zip(self.layers, self.norms, strict=True):
            x = norm(layer(x)).tanh()
        return self.head(self.dropout(x) * self.gain)


class Job:
    """A small training run. `wrap` is applied to its model, or to its whole step."""

    def __init__(self, wrap, part="model", build=Net, optimizer=None, device="xla"):
        self.model, self.device = build().to(device), device
        self.optimizer = (optimizer or sgd)(self.model)
        self.weight, self.total = (torch.full((1,), x).to(device) for x in (2.0, 0.0))
        self.rows, self.losses, self.data = 5, [], torch.Generator().manual_seed(0)
        self.wrap, self.part = wrap, part
        self.call = wrap(self.step) if part == "step" else self.step
        if part == "model":
            wrap(self.model)

    def batch(self):
        return torch.randn(self.rows, 4, generator=self.data).to(self.device)

    def step(self, inputs, *, update=True):
        loss = (self.model(inputs).square().mean() * self.weight).sum()
        loss.backward()
        self.total += loss.detach()
        if update:
            self.optimizer.step()
            self.optimizer.zero_grad()
        return {"loss": loss.detach(), "name": "mean square"}

    def run(self, steps, **arguments):
        for _ in range(steps):
            with traced() as self.traced:
                result = self.call(self.batch(), **arguments)
                sync()
            self.losses.append(result["loss"].item())
        return self

    def outcome(self):
        grads = {name: p.grad for name, p in self.model.named_parameters() if p.grad is not None}
        tensors = dict(self.model.state_dict()), grads, self.total
        return on_cpu([self.losses, *tensors, snapshot(self.optimizer)])


class Mixed(Job):
    def step(self, inputs):
        with torch.autocast("xla", dtype=torch.bfloat16):
            output = self.model(inputs)
        assert output.dtype == torch.bfloat16
        (loss := output.float().square().mean()).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {"loss": loss.detach()}


def sgd(model):
    return xla_optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def adamw(model):
    return xla_optim.AdamW(model.parameters(), lr=0.01)


def compare(script, part="model", *, nodes=2, may_warn=False, kind=Job, **options):
    """`script(job)` ends as without capture. Its last step adds `nodes`, and traces no product."""
    jobs = []

    def program(wrap):
        jobs.append(job := kind(wrap, part, **options))
        script(job)
        return job.outcome()

    actual, expected, _ = both(program, may_warn=may_warn)
    assert_equal(actual, expected)
    usual, captured = jobs
    assert captured.traced.nodes == nodes, captured.traced
    assert captured.traced.products == 0 < usual.traced.products, (captured.traced, usual.traced)
    return captured


def run_checks(*checks):
    """For a job. Runs every check even if one fails, since a process is slow to start."""
    failed = []
    for check in checks:
        began = time.process_time()
        try:
            check()
        except Exception:
            traceback.print_exc(limit=-6, file=sys.stdout)
            failed.append(check.__name__)
        print(f"{check.__name__}: {time.process_time() - began:.1f} s", flush=True)
    assert checks and not failed, failed
    print("passed")
